"""A block-scaled product as plain ones, for chips and shapes that have no instruction for it.

    gemm(a, b, c, scales)    becomes    for step in range(k / 32):
                                          a_scaled[i, k] = bfloat16(a[i, step * 32 + k] * its scale); likewise b
                                          gemm(a_scaled, b_scaled, c)

An element times its scale has at most six significant bits, so it is exact wherever it is in bfloat16's range.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.diagnostics import remark
from glasstile.isa.nvidia.block_scale import PAIRS, depth_of
from glasstile.isa.nvidia.tcgen05 import Commit
from glasstile.passes.gemm.operands import Operand
from glasstile.passes.tile_opts.tiles import parallel

_STEP = ir.MX_BLOCK  # of k that is converted at a time


def _scaled_element(operand: Operand, scales: ir.Scales, row: ir.Expr, k: ir.Expr) -> ir.Expr:
    """Return an element times its scale, in bfloat16."""
    if operand.dtype == PAIRS:
        value = ir.float4_in(ir.Load(operand.buffer, operand.at(row, k // 2)), k)
    else:
        value = ir.Load(operand.buffer, operand.at(row, k))
    bits = scales.shifted_word(operand.shape[0], row, k) & (0x7F if scales.dtype == ir.FLOAT8_E4M3 else 0xFF)
    scale = ir.bitcast(ir.cast(bits, ir.UINT8), scales.dtype)
    return ir.cast(ir.cast(value, ir.FLOAT32) * ir.cast(scale, ir.FLOAT32), ir.BFLOAT16)


def converted(gemm: ir.Gemm, reason: str, issuer: int = 0) -> ir.Body:
    """Return the loop that does a product's work. One into tensor memory goes through shared tiles, and waits.

    Its commit is left to the thread `issuer`.
    """
    step, loc, fills, regions = ir.Var("step"), gemm.loc, [], []
    message = f"the operands are scaled into bfloat16 and multiplied as such: {reason}"
    remark("gemm", "converted-block-scales", message, loc, slow=True)
    scope = ir.Scope.SHARED if isinstance(gemm, ir.TensorMemoryGemm) else ir.Scope.FRAGMENT
    for operand, scales in zip(Operand.both(gemm), gemm.operand_scales):
        shape, at = (operand.shape[0], _STEP), (ir.Var("row"), ir.Var("column"))
        held = ir.Buffer(f"{operand.buffer.name}_scaled", ir.BFLOAT16, shape, scope, loc=loc)
        store = ir.Store(held, at, _scaled_element(operand, scales, at[0], step * _STEP + at[1]), loc=loc)
        fills.append(ir.Parallel(at, shape, (store,), loc=loc))
        regions.append(ir.Region.whole(held))
    clear, commit = gemm.clear & ir.eq(step, 0), ir.Body()
    plain = replace(gemm, a=regions[0], b=regions[1], transpose_a=False, transpose_b=True, clear=clear, scales=())
    if isinstance(plain, ir.TensorMemoryGemm):
        if plain.barrier is not None:
            commit = (ir.If(ir.eq(ir.THREAD, issuer), (ir.Call(Commit(), (plain.barrier,), loc=loc),), loc=loc),)
        plain = replace(plain, wait=True, barrier=None)
    return ir.For(step, ir.Const(depth_of(gemm) // _STEP), (*fills, plain), loc=loc), *commit


def copied_by_threads(copy: ir.ScaleCopy) -> ir.Stmt:
    """Return the loop that fills the first 32 lanes of scales kept in shared memory, for the conversion."""

    def word(at: tuple[ir.Var, ...]) -> ir.Stmt:
        lane, column = at
        flat = column // ir.CHUNK_COLUMNS * ir.CHUNK_ROWS + lane * ir.CHUNK_COLUMNS + column % ir.CHUNK_COLUMNS
        value = ir.Load(copy.src.buffer, copy.src.at(ir.unravel(flat, copy.src.shape)))
        return ir.Store(copy.dst.buffer, copy.dst.at(at), ir.cast(value, copy.dst.buffer.dtype), loc=copy.loc)

    return parallel((ir.CHUNK_LANES, copy.dst.shape[-1]), word, copy.loc)
