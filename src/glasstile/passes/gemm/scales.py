"""How the scales of a block-scaled product reach its instructions."""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import Any

from glasstile import ir
from glasstile.isa.nvidia import block_scale
from glasstile.isa.nvidia.mma import Mma
from glasstile.passes.gemm.plan import Atom, Piece


def scale_word(scales: ir.Scales, block: int, count: int, rows: int, row: Any, k: Any) -> ir.Expr:
    """Return the scales of `count` blocks from element `k` on, in the low bytes of a uint32.

    That element lies at a multiple of `count` blocks. A scale of a coarser granularity is repeated.
    """
    if scales.granularity == block or count == 1:
        return ir.cast(scales.shifted_word(rows, row, k), ir.UINT32)
    found = (ir.cast(scales.shifted_word(rows, row, k + at * block), ir.UINT32) for at in range(count))
    return reduce(or_, ((word & 0xFF) << 8 * at for at, word in enumerate(found)))


def scaled_warp_atom(gemm: ir.Gemm) -> Atom:
    """Its k counts bytes, so the fragments are those of fp8."""
    a, b, fp8 = gemm.a.buffer.dtype, gemm.b.buffer.dtype, Mma(ir.FLOAT8_E4M3, ir.FLOAT8_E4M3)
    pieces = Piece(a, fp8.a, fp8.a_order), Piece(b, fp8.b, fp8.b_order), Piece(ir.FLOAT32, fp8.c, fp8.c_order)
    return Atom("mma", *pieces, block_scale.ScaledMma(block_scale.kind_of(gemm), a, b))
