"""Block-scaled products: their operands and scales take the form that the instructions want, or are converted."""

from glasstile.passes.block_scales.chunks import order_scales
from glasstile.passes.block_scales.forms import prepare_block_scales

__all__ = ["order_scales", "prepare_block_scales"]
