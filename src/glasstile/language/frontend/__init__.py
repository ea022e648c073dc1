"""From a Python function to a program: reading its source, rewriting its syntax and running it."""
