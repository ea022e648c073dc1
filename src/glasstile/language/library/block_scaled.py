"""Products of NVFP4 operands: 4-bit floats, with an unsigned e4m3 scale for each 16 along k."""

from __future__ import annotations

from typing import Any

from glasstile import ir
from glasstile.diagnostics import remark
from glasstile.language.library.sparse import element_of
from glasstile.language.ops.loops import Parallel, grid
from glasstile.language.ops.memory import allocate
from glasstile.language.ops.tiles import GemmWarpPolicy, matrix, product_of
from glasstile.language.tracer.buffers import Handle
from glasstile.language.tracer.tracing import emit, error, here
from glasstile.language.tracer.values import Value, to_expr, to_index, wrap

_BLOCK, _WORD = 16, 64  # the elements that one scale covers, and a word of four scales
_CHUNK_ROWS = 32
_STEP = 32  # of k that is converted at a time
_LAYOUTS = ("rowmajor", "blockscaled_chunk_kmajor")


def _scaled(operand: Any, name: str, transposed: bool, scales: Any, k_start: Value, layout: str, step: Value) -> Handle:
    """Return one step of the operand times its scales, over (m or n, k). Each such product is exact in bfloat16."""
    if getattr(operand, "narrow", None) != "float4_e2m1fn":
        raise error("dtype", f"{name} of a block-scaled product is a tile of float4_e2m1fn, and `{operand!r}` is not")
    values, words = matrix(operand, name), matrix(scales, f"SF{name}")
    (rows, depth), (word_rows, word_columns) = values.extents[-2:][:: -1 if transposed else 1], words.extents[-2:]
    assert isinstance(rows, int) and isinstance(depth, int) and isinstance(word_columns, int)
    if not words.buffer.dtype.is_integer or words.buffer.dtype.bits != 32:
        raise error("dtype", f"the scales `{scales!r}` must be packed in fours, as uint32")
    if depth % _WORD:
        raise error("shape", f"K of a block-scaled product is a multiple of {_WORD}, not {depth}")
    in_chunks, count = layout != "rowmajor", depth // _WORD
    if word_rows != rows or word_columns < count or (in_chunks and (word_columns != count or rows % _CHUNK_ROWS)):
        wanted = f"{rows} x {count} words" + (f", in multiples of {_CHUNK_ROWS} rows" if in_chunks else " or more")
        message = f"in the layout {layout!r}, {name} needs {wanted}, and `{scales!r}` is {word_rows} x {word_columns}"
        raise error("layout", message)
    result = allocate(f"{values.buffer.name}_scaled", (rows, _STEP), ir.BFLOAT16, "local.fragment")
    loop = Parallel(rows, _STEP)
    row, column = loop.open(["row", "column"])
    k = step * _STEP + column
    if in_chunks:
        flat = k // _WORD * rows + row % _CHUNK_ROWS * (rows // _CHUNK_ROWS) + row // _CHUNK_ROWS
        word = element_of(words, False, flat // count, flat % count)
    else:
        word = element_of(words, False, row, k_start // _WORD + k // _WORD)
    bits = word >> k % _WORD // _BLOCK * 8 & 0x7F
    scale = wrap(ir.bitcast(to_expr(bits, ir.UINT8), ir.FLOAT8_E4M3))
    result[row, column] = element_of(values, transposed, row, k).astype("float32") * scale.astype("float32")
    loop.close()
    return result


def mma_gemm_blockscaled(
    A: Any,
    B: Any,
    C: Any,
    SFA: Any,
    SFB: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    *,
    k_start: Any,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    sf_layout: str | None = None,
) -> None:
    """`T.gemm` of A and B times their scales.

    With the layout "rowmajor", word `(k_start + k) // 64` of a row has the scales of its element `k`, low byte first.
    With "blockscaled_chunk_kmajor", `SFA` has just this tile's words, ordered by word, `row % 32` and `row // 32`.
    """
    if (sf_a_granularity_k, sf_b_granularity_k) != (_BLOCK, _BLOCK):
        raise error("value", f"NVFP4 has a scale for each {_BLOCK} elements, so both granularities must be {_BLOCK}")
    if (layout := sf_layout or _LAYOUTS[0]) not in _LAYOUTS:
        raise error("layout", f"there is no layout of scales {sf_layout!r}", f"use {' or '.join(map(repr, _LAYOUTS))}")
    start = Value(to_index(k_start, "`k_start`"))
    whole = product_of(A, B, C, transpose_A, transpose_B, policy, clear_accum)
    steps = grid(ir.ceildiv(whole.mnk[2], _STEP))
    step = steps.open(["step"])
    a = _scaled(A, "A", bool(transpose_A), SFA, start, layout, step)
    b = _scaled(B, "B", not transpose_B, SFB, start, layout, step)
    emit(product_of(a, b, C, False, True, policy, wrap(whole.clear & ir.eq(step.expr, 0))))
    steps.close()
    message = "the operands are scaled into bfloat16 and multiplied as such: no block-scaled instruction is used"
    remark("gemm", "converted-block-scales", message, here(), slow=True)
