"""The operations of the language: each appends IR statements to the trace."""
