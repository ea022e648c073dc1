"""What users hold: `gt.compile`, `gt.jit`, and the kernel object, whose methods reach the tools below this package."""
