"""Tile operations are expanded, folded and moved, with their layouts known or before."""
