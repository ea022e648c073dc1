"""What each statement and instruction does in the simulator."""
