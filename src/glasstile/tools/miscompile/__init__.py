"""Finding the pass that changed a program's result."""
