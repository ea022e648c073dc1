"""How the scales of a block-scaled product reach its instructions: in registers, or in tensor memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

from glasstile import ir
from glasstile.diagnostics import remark
from glasstile.isa.nvidia import block_scale, scaled_tcgen05, tcgen05, wgmma
from glasstile.isa.nvidia.mma import Mma
from glasstile.passes.gemm.operands import Operand
from glasstile.passes.gemm.plan import Atom, Piece


def remark_instruction(gemm: ir.Gemm) -> None:
    message = f"the tensor cores apply the scales, as `kind::{block_scale.kind_of(gemm).name}`"
    remark("gemm", "block-scaled", message, gemm.loc)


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


def shaping_dtype(gemm: ir.Gemm) -> ir.DType:
    """Return the type whose rules for shapes and sums a `tcgen05` product follows. Pairs of float4 are no integers."""
    return ir.FLOAT8_E4M3 if gemm.scales else gemm.a.buffer.dtype


def fits_scales(gemm: ir.Gemm, m: int, n: int) -> bool:
    """Whether `tcgen05` instructions of that shape, in one block, each start at a chunk of the product's scales."""
    return not gemm.scales or (m == ir.CHUNK_ROWS and (n % ir.CHUNK_ROWS == 0 or n == gemm.mnk[1]))


def chunk_copies(words: ir.Region, column: ir.Expr, columns: int, paired: bool) -> list[ir.Call]:
    """Return the copies that fill so many columns of tensor memory from consecutive words of shared memory."""
    # In a cluster, the high bits of a shared address say which block it is in.
    start = ir.cast(ir.Address(words.buffer, words.origin) >> 4 & wgmma.ADDRESS_MASK, ir.UINT64)
    first, step = start | ir.Const(scaled_tcgen05.CHUNK_DESCRIPTOR, ir.UINT64), scaled_tcgen05.CHUNK_BYTES >> 4
    return [
        ir.Call(scaled_tcgen05.CopyChunk(paired), (column + at * ir.CHUNK_COLUMNS, first + at * step))
        for at in range(columns // ir.CHUNK_COLUMNS)
    ]


def scaled_call(
    call: ir.Call, gemm: ir.Gemm, n: int, corner: tuple[int, int], step: ir.Expr, columns: Sequence[ir.Expr]
) -> ir.Call:
    """Return one `tcgen05.mma` of a product, with the scales of its first row and column if the product has any.

    `columns` are the addresses at which each operand's scales start in tensor memory.
    """
    if not gemm.scales:
        return call
    kind, (a, b), (result, left, right, _, keep) = block_scale.kind_of(gemm), Operand.both(gemm), call.inputs
    instruction, addresses, first_bytes = scaled_tcgen05.ScaledMma(kind.name, paired=gemm.paired, n=n), [], []
    for scales, rows, row, start in zip(gemm.operand_scales, gemm.mnk, corner, columns):
        held = scales._replace(layout=ir.ScaleLayout.TENSOR_MEMORY)
        _, column, byte = held.place(rows, row, step * kind.depth, held.start)
        addresses.append(start + ir.cast(column, ir.INT32))
        first_bytes.append(ir.cast(byte, ir.UINT32))
    product = tcgen05.Product(tcgen05.LANES * gemm.blocks, n, a.dtype, b.dtype, not a.k_major, not b.k_major)
    return ir.Call(instruction, (result, left, right, instruction.descriptor(product, *first_bytes), keep, *addresses))
