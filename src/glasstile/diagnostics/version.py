"""The release's number, below everything that shows it."""

__version__ = "0.1.0"
