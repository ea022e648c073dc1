"""Fragments that are too large for a block's registers are computed a chunk at a time."""

from glasstile.passes.tile_opts.long_rows.stream import stream_fragments

__all__ = ["stream_fragments"]
