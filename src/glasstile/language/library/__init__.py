"""Names of the language that are written in terms of its operations."""
