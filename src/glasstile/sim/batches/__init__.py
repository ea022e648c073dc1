"""Running many small blocks as one, so that they share the cost of interpreting each statement."""
