"""Which atomic operations a chip has an instruction for, and the word in which the blocks of a grid meet."""

from __future__ import annotations

from glasstile import ir
from glasstile.isa.chips import Chip

# It is no argument: CUDA gives one to each cooperative launch. Between barriers all its bits but the highest are zero.
GRID_COUNTER = ir.Buffer("grid_counter", ir.UINT32, (1,), ir.Scope.GLOBAL)


def has_atomic(chip: Chip, op: str, dtype: ir.DType) -> bool:
    """Whether an `ir.Atomic` needs no loop of compare-and-swap."""
    if op in ("load", "store", "cas"):
        return True
    if dtype.bits >= 32:
        return op in ("add", "exchange") or not dtype.is_float
    in_16_bits = (dtype == ir.FLOAT16 and chip.has("ptx")) or (dtype == ir.BFLOAT16 and chip.has("bf16_arithmetic"))
    return op == "add" and in_16_bits
