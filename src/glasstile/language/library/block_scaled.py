"""Products whose operands have a scale for each block along k: MXFP8, MXFP4 and NVFP4."""

from __future__ import annotations

from typing import Any

from glasstile import ir
from glasstile.arith import Facts
from glasstile.language.ops.tiles import GemmWarpPolicy, matrix, product_of
from glasstile.language.tracer.extents import expanded
from glasstile.language.tracer.tracing import emit, error, settled
from glasstile.language.tracer.values import to_index, to_int

_LAYOUTS = {each.value: each for each in (ir.ScaleLayout.ROWS, ir.ScaleLayout.INTERLEAVED)}


def _check_format(gemm: ir.Gemm, both: list[ir.Scales]) -> None:
    granularities = [each.granularity for each in both]
    if gemm.a.buffer.dtype.bits != 8 or not gemm.a.buffer.dtype.is_float:
        raise error(
            "dtype", f"a block-scaled product multiplies tiles of fp8 or float4_e2m1fn, not {gemm.a.buffer.dtype}"
        )
    if ir.NVFP4_BLOCK in granularities:
        if granularities[0] != granularities[1] or not all(each.float4 for each in both):
            message = "a granularity of 16 means NVFP4, so both must be 16, and both operands float4_e2m1fn"
            raise error("value", message, "for the MX formats, use 32 or a multiple of it")
    elif any(each % ir.MX_BLOCK for each in granularities):
        raise error("value", f"a scale covers 16 elements or a multiple of 32, and these cover {granularities}")
    unit = both[0].word_depth if ir.NVFP4_BLOCK in granularities else ir.MX_BLOCK
    if gemm.mnk[2] % unit:
        raise error("shape", f"K of this block-scaled product must be a multiple of {unit}, not {gemm.mnk[2]}")


def _check_words(scales: ir.Scales, name: str, rows: int, depth: int) -> None:
    words, start = scales.words.buffer, Facts().simplify(expanded(scales.start))
    if not words.dtype.is_integer or words.dtype.bits != 32:
        fix = 'for a tile of bytes, pass `T.view(scales, dtype="uint32")`'
        raise error("dtype", f"the scales `{words.name}` must be packed in fours, as uint32", fix)
    if words.tensor_memory:
        raise error(
            "layout", f"the scales `{words.name}` are in tensor memory, and the result is not", "pass a shared tile"
        )
    (height, width), known = scales.words.extents[-2:], ir.as_int(start)
    assert isinstance(width, int)
    count = ir.ceildiv(depth, scales.word_depth)
    fix = f"give each row a word for each {scales.word_depth} elements"
    if scales.layout is ir.ScaleLayout.ROWS:
        count = ir.ceildiv((known or 0) + depth, scales.word_depth)
        fits, wanted = width >= count and (known or 0) >= 0, "or more"
        fix += ", counted from `k_start` = 0"
    else:
        fits, wanted = width == count and rows % ir.CHUNK_LANES == 0, f"in multiples of {ir.CHUNK_LANES} rows"
    if height != rows or not fits:
        message = f"in the layout {scales.layout.value!r}, {name} needs {rows} x {count} words {wanted}"
        raise error("layout", f"{message}, and `{words.name}` is {height} x {width}", fix)


def _scales(
    gemm: ir.Gemm, operands: Any, words: Any, k_start: Any, sizes: Any, layout: ir.ScaleLayout
) -> list[ir.Scales]:
    start, both = settled("k_start", to_index(k_start, "`k_start`")), []
    for name, operand, given, size in zip("AB", operands, words, sizes):
        granularity = to_int(size, f"`sf_{name.lower()}_granularity_k`", least=1)
        is_float4 = getattr(operand, "narrow", None) == "float4_e2m1fn"
        both.append(ir.Scales(matrix(given, f"SF{name}"), start, granularity, layout, is_float4))
    _check_format(gemm, both)
    return both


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
    """`T.gemm` of A and B times their scales, into a fragment. `ir.ScaleLayout` describes each `sf_layout`."""
    if (layout := _LAYOUTS.get(str(sf_layout or ir.ScaleLayout.ROWS.value))) is None:
        raise error("layout", f"there is no layout of scales {sf_layout!r}", f"use {' or '.join(map(repr, _LAYOUTS))}")
    gemm = product_of(A, B, C, transpose_A, transpose_B, policy, clear_accum)
    both = _scales(gemm, (A, B), (SFA, SFB), k_start, (sf_a_granularity_k, sf_b_granularity_k), layout)
    for scales, name, rows in zip(both, "AB", gemm.mnk):
        _check_words(scales, name, rows, gemm.mnk[2])
    if layout is ir.ScaleLayout.INTERLEAVED:  # a tile of whole words starts with its first scale
        both = [each if gemm.mnk[2] % each.word_depth else each._replace(start=ir.ZERO) for each in both]
    emit(gemm.with_scales(*both))
