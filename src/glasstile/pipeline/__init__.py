"""The pass manager, and the list of passes for each kind of target."""

from glasstile.pipeline.manager import Observer, check_order, run_passes
from glasstile.pipeline.order import TILE_PASSES, legalize, passes_for

__all__ = ["TILE_PASSES", "Observer", "check_order", "legalize", "passes_for", "run_passes"]
