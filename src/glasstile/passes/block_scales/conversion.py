"""A block-scaled product as plain ones, for chips and shapes that have no instruction for it.

    gemm(a, b, c, scales)    becomes    for step in range(k / 32):
                                          a_scaled[i, k] = bfloat16(a[i, step * 32 + k] * its scale); likewise b
                                          gemm(a_scaled, b_scaled, c)

An element times its scale has at most six significant bits, so it is exact wherever it is in bfloat16's range.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.diagnostics import Location, remark
from glasstile.isa.nvidia.block_scale import PAIRS, kind_of
from glasstile.passes.gemm.operands import Operand

STEP = ir.MX_BLOCK  # of k that is converted at a time


def scaled_element(operand: Operand, scales: ir.Scales, row: ir.Expr, k: ir.Expr) -> ir.Expr:
    """Return an element times its scale, in bfloat16."""
    if operand.dtype == PAIRS:
        value = ir.float4_in(ir.Load(operand.buffer, operand.at(row, k // 2)), k)
    else:
        value = ir.Load(operand.buffer, operand.at(row, k))
    bits = scales.shifted_word(operand.shape[0], row, k) & (0x7F if scales.dtype == ir.FLOAT8_E4M3 else 0xFF)
    scale = ir.bitcast(ir.cast(bits, ir.UINT8), scales.dtype)
    return ir.cast(ir.cast(value, ir.FLOAT32) * ir.cast(scale, ir.FLOAT32), ir.BFLOAT16)


def remark_conversion(reason: str, loc: Location) -> None:
    message = f"the operands are scaled into bfloat16 and multiplied as such: {reason}"
    remark("gemm", "converted-block-scales", message, loc, slow=True)


def converted(gemm: ir.Gemm, reason: str) -> ir.Stmt:
    """Return the loop that does the work of a product into a fragment."""
    remark_conversion(reason, gemm.loc)
    step, loc, fills, regions = ir.Var("step"), gemm.loc, [], []
    for operand, scales in zip(Operand.both(gemm), gemm.operand_scales):
        shape, at = (operand.shape[0], STEP), (ir.Var("row"), ir.Var("column"))
        held = ir.Buffer(f"{operand.buffer.name}_scaled", ir.BFLOAT16, shape, ir.Scope.FRAGMENT, loc=loc)
        store = ir.Store(held, at, scaled_element(operand, scales, at[0], step * STEP + at[1]), loc=loc)
        fills.append(ir.Parallel(at, shape, (store,), loc=loc))
        regions.append(ir.Region.whole(held))
    clear = gemm.clear & ir.eq(step, 0)
    plain = replace(gemm, a=regions[0], b=regions[1], transpose_a=False, transpose_b=True, clear=clear, scales=())
    steps = gemm.mnk[2] * kind_of(gemm).depth // STEP**2
    return ir.For(step, ir.Const(steps), (*fills, plain), loc=loc)
