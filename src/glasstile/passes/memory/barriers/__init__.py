"""Implicit barriers and proxy fences become explicit."""

from glasstile.passes.memory.barriers.fences import place_fences
from glasstile.passes.memory.barriers.place import place_barriers

__all__ = ["place_barriers", "place_fences"]
