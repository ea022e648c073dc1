"""Decoding and showing what a kernel printed."""
