"""Building a program for a chip, with its options, hooks and dumps."""
