"""Questions that passes ask of a kernel. Nothing here changes one."""
