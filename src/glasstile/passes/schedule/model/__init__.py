"""The schedule as data: its steps, its multi-buffered tiles, and which statements use what each load brings."""
