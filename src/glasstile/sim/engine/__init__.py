"""The interpreter: memory, threads, control flow, and the scheduling of blocks."""
