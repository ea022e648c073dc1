"""When each tile operation runs, and in which threads: pipelining, overlap, roles and persistent blocks."""
