"""Products whose left operand is stored in the 2:4 sparse form."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from glasstile import ir
from glasstile.language.ops.loops import Parallel
from glasstile.language.ops.memory import allocate
from glasstile.language.ops.tiles import GemmWarpPolicy, matrix, product_of
from glasstile.language.tracer.buffers import Element
from glasstile.language.tracer.dtypes import as_dtype
from glasstile.language.tracer.tracing import emit, error
from glasstile.language.tracer.values import Value, select

_GROUP_BITS = 4  # two positions of two bits each (PTX ISA, "Sparse matrix storage")


def group_of(dtype: Any) -> tuple[int, int]:
    """Return how many elements of a group the sparse form keeps, and the size of the group."""
    return (1, 2) if as_dtype(dtype).bits == 32 else (2, 4)


def columns_per_word(a_dtype: Any, meta_dtype: Any) -> int:
    """The dense columns that one element of the metadata describes."""
    return as_dtype(meta_dtype).bits // _GROUP_BITS * group_of(a_dtype)[1]


def element_of(region: ir.Region, transposed: bool, row: Value, column: Value) -> Element:
    offsets = (column, row) if transposed else (row, column)
    last = (start + offset.expr for start, offset in zip(region.origin[-2:], offsets))
    return Element(region.buffer, (*region.origin[:-2], *last))


def gemm_sp(
    A_sparse: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    annotations: Any = None,
) -> None:
    """`T.gemm`, where `A_sparse` has the half of A that is kept. `E` has its positions, row by row, low bits first."""
    kept, positions = matrix(A_sparse, "A"), matrix(E, "E")
    dtype = kept.buffer.dtype
    if not positions.buffer.dtype.is_integer or dtype.bits > 32:
        raise error("dtype", "a sparse product takes elements of up to 32 bits, and their positions in integers")
    rows, half = kept.extents[-2:][:: -1 if transpose_A else 1]
    (count, group), per_word = group_of(dtype), columns_per_word(dtype, positions.buffer.dtype)
    described = positions.extents[-2:][:: -1 if transpose_E else 1]
    if (described[0], described[1] * per_word) != (rows, 2 * half):
        message = f"`{E!r}` describes a {described[0]} x {described[1] * per_word} matrix, but A is {rows} x {2 * half}"
        raise error("shape", message, f"each of its elements stands for {per_word} columns")
    dense = allocate(f"{kept.buffer.name}_dense", (rows, 2 * half), dtype, "local.fragment")
    loop = Parallel(rows, 2 * half)
    row, column = loop.open(["row", "column"])
    word = element_of(positions, transpose_E, row, column // per_word)
    value: Any = Value(ir.Const(0, dtype))
    for at in range(count):
        position = (word >> (column % per_word // group * _GROUP_BITS + 2 * at) & 3) // (4 // group)
        candidate = element_of(kept, transpose_A, row, column // group * count + at)
        value = select(position == column % group, candidate, value)
    dense[row, column] = value
    loop.close()
    product = product_of(dense, B, C, False, transpose_B, policy, clear_accum)
    emit(replace(product, sparse=(kept, positions, bool(transpose_A), bool(transpose_E))))
