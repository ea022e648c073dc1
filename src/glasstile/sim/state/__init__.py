"""What a run keeps: bytes with their marks, sets of threads, vector clocks, and accesses."""
