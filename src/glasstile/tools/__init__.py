"""Tools that look inside compiled kernels."""
