"""Which block of the launch does the work of each block of the user's grid, and in what order."""
