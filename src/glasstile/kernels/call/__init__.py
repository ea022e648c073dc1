"""Calling a built program, on a GPU or in the simulator."""
