"""Products whose operands have a scale for each block along k: MXFP8, MXFP4 and NVFP4."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from glasstile import ir
from glasstile.arith import Facts
from glasstile.isa.nvidia import tcgen05
from glasstile.language.library.tensor_memory import start_product
from glasstile.language.ops.memory import allocate
from glasstile.language.ops.tiles import GemmWarpPolicy, matrix, product_of
from glasstile.language.ops.warp import sync_warp
from glasstile.language.tracer.buffers import static_region
from glasstile.language.tracer.extents import expanded
from glasstile.language.tracer.tracing import emit, error, here, settled
from glasstile.language.tracer.values import to_index, to_int
from glasstile.layout import AnySwizzle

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


def _words(given: Any, name: str, in_tensor_memory: bool) -> ir.Region:
    region = matrix(given, name)
    _check_packed(region.buffer)
    if region.buffer.tensor_memory != in_tensor_memory:
        message = f"`{region.buffer.name}` and the result must both be in tensor memory, or neither"
        fix = "copy the scales there with `T.tcgen05_cp_warpx4`" if in_tensor_memory else "pass their shared tile"
        raise error("layout", message, fix)
    if in_tensor_memory and (region.extents[-2] < tcgen05.LANES or ir.as_int(region.origin[-2]) != 0):  # type: ignore[operator]
        raise error(
            "layout", f"scales lie in all {tcgen05.LANES} lanes, so `{region.buffer.name}` needs that many rows"
        )
    return region


def _check_packed(words: ir.Buffer) -> None:
    if not words.dtype.is_integer or words.dtype.bits != 32:
        fix = 'for a tile of bytes, pass `T.view(scales, dtype="uint32")`'
        raise error("dtype", f"the scales `{words.name}` must be packed in fours, as uint32", fix)


def _check_extents(scales: ir.Scales, name: str, rows: int, depth: int) -> None:
    words, start = scales.words.buffer, Facts().simplify(expanded(scales.start))
    (height, width), known = scales.words.extents[-2:], ir.as_int(start)
    assert isinstance(width, int)
    count = ir.ceildiv(depth, scales.word_depth)
    fix = f"give each row a word for each {scales.word_depth} elements"
    if scales.layout is ir.ScaleLayout.ROWS:
        count = ir.ceildiv((known or 0) + depth, scales.word_depth)
        fits, wanted = width >= count and (known or 0) >= 0, "or more"
        fix += ", counted from `k_start` = 0"
    elif scales.layout is ir.ScaleLayout.TENSOR_MEMORY:
        columns = count * ir.ceildiv(rows, ir.CHUNK_ROWS) * ir.CHUNK_COLUMNS
        if width >= columns:
            return
        message = f"the scales of {name} take {columns} columns of tensor memory, and `{words.name}` has {width}"
        raise error("layout", message, f"allow 4 for each 128 rows and each {scales.word_depth} elements")
    else:
        fits, wanted = width == count and rows % ir.CHUNK_LANES == 0, f"in multiples of {ir.CHUNK_LANES} rows"
    if height != rows or not fits:
        message = f"in the layout {scales.layout.value!r}, {name} needs {rows} x {count} words {wanted}"
        raise error("layout", f"{message}, and `{words.name}` is {height} x {width}", fix)


def _scaled(gemm: ir.Gemm, operands: Any, words: Any, k_start: Any, sizes: Any, sf_layout: Any = None) -> ir.Gemm:
    layout, is_by_hand = _LAYOUTS.get(str(sf_layout or ir.ScaleLayout.ROWS.value)), gemm.c.buffer.tensor_memory
    if layout is None:
        raise error("layout", f"there is no layout of scales {sf_layout!r}", f"use {' or '.join(map(repr, _LAYOUTS))}")
    (m, n, k), start, both = gemm.mnk, settled("k_start", to_index(k_start, "`k_start`")), []
    if is_by_hand:
        layout = ir.ScaleLayout.TENSOR_MEMORY
        if gemm.a.buffer.tensor_memory:
            raise error("type", "a block-scaled product reads A from shared memory", "use `T.alloc_shared`")
        if m % ir.CHUNK_ROWS or (n > tcgen05.MOST_N and n % ir.CHUNK_ROWS):
            raise error("shape", f"with scales, M is a multiple of 128, and so is an N above 256; this is {m} x {n}")
    for name, operand, given, size in zip("AB", operands, words, sizes):
        granularity = to_int(size, f"`sf_{name.lower()}_granularity_k`", least=1)
        is_float4 = getattr(operand, "narrow", None) == "float4_e2m1fn"
        both.append(ir.Scales(_words(given, f"SF{name}", is_by_hand), start, granularity, layout, is_float4))
    _check_format(gemm, both)
    for scales, name, rows in zip(both, "AB", (m, n)):
        _check_extents(scales, name, rows, k)
    if layout is ir.ScaleLayout.INTERLEAVED:  # a tile of whole words starts with its first scale
        both = [each if k % each.word_depth else each._replace(start=ir.ZERO) for each in both]
    return gemm.with_scales(*both)


def gemm_blockscaled(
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
    mbar: Any = None,
    use_2cta: bool = False,
    sf_layout: str | None = None,
    annotations: Any = None,
) -> None:
    """`T.gemm` of A and B times their scales. `ir.ScaleLayout` describes each `sf_layout`."""
    gemm = product_of(A, B, C, transpose_A, transpose_B, policy, clear_accum, mbar, bool(use_2cta))
    start_product(_scaled(gemm, (A, B), (SFA, SFB), k_start, (sf_a_granularity_k, sf_b_granularity_k), sf_layout))


def tcgen05_gemm_blockscaled(
    A: Any,
    B: Any,
    C: Any,
    SFA_tmem: Any,
    SFB_tmem: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    clear_accum: Any = False,
    wg_wait: int = 0,
    mbar: Any = None,
    *,
    k_start: Any,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    use_2cta: bool = False,
) -> None:
    """`T.tcgen05_gemm` of A and B times their scales, which are in tensor memory too."""
    gemm = product_of(A, B, C, transpose_A, transpose_B, GemmWarpPolicy.Square, clear_accum, mbar, bool(use_2cta))
    if not gemm.c.buffer.tensor_memory:
        fix = "use `T.alloc_tmem`, or `T.gemm_blockscaled`"
        raise error("type", f"the result `{gemm.c.buffer.name}` must be in tensor memory", fix)
    sizes = sf_a_granularity_k, sf_b_granularity_k
    start_product(_scaled(replace(gemm, wait=False), (A, B), (SFA_tmem, SFB_tmem), k_start, sizes))


def _chunks(smem_src: Any) -> tuple[ir.Region, int]:
    """Return consecutive words of shared memory, and how many chunks they are."""
    region = static_region(smem_src, "the scales")
    words, count = region.buffer, math.prod(region.shape)
    if words.scope is not ir.Scope.SHARED or words.tensor_memory:
        raise error("type", f"the scales `{words.name}` must be in shared memory", "use `T.alloc_shared`")
    _check_packed(words)
    if count % ir.CHUNK_ROWS or not count or region.extents[region.axes[0] + 1 :] != words.shape[region.axes[0] + 1 :]:
        message = f"scales are consecutive chunks of {ir.CHUNK_ROWS} words, and `{smem_src!r}` has shape {region.shape}"
        raise error("layout", message, "take whole rows of the tile, and pad it to a word for each of 128 rows")
    return region, count // ir.CHUNK_ROWS


def tcgen05_cp_warpx4(smem_src: Any, tmem_dst: Any, tmem_col_offset: Any = 0, *, use_2cta: bool = False) -> None:
    """Start the copy of each 128 words of scales to four columns of tensor memory. Later products see it."""
    (source, count), given = _chunks(smem_src), static_region(tmem_dst, "the destination")
    if not given.buffer.tensor_memory:
        raise error("type", f"`{given.buffer.name}` must be in tensor memory", "use `T.alloc_tmem`")
    target, offset = _words(tmem_dst, "the destination", True), settled("column", to_index(tmem_col_offset))
    columns, first = count * ir.CHUNK_COLUMNS, ir.as_int(offset) or 0
    if not 0 <= first <= target.shape[-1] - columns:
        message = (
            f"these scales take columns {first} to {first + columns - 1}, and `{tmem_dst!r}` has {target.shape[-1]}"
        )
        raise error("layout", message, "allow 4 columns for each 128 words")
    origin, extents = (*target.origin[:-1], target.origin[-1] + offset), (*target.extents[:-2], tcgen05.LANES, columns)
    emit(ir.ScaleCopy(source, ir.Region(target.buffer, origin, extents), bool(use_2cta)))


def tcgen05_sf_warp_transpose(smem_src: Any) -> None:
    """One warp reorders each 128 words in place, from one for each row to the order that `tcgen05_cp_warpx4` takes."""
    (region, count), lane = _chunks(smem_src), ir.THREAD % ir.CHUNK_LANES
    held, part = allocate("scales", (ir.CHUNK_COLUMNS,), region.buffer.dtype, "local").buffer, ir.Var("part")

    def each_part(store: ir.Store, kind: ir.LoopKind) -> None:
        emit(ir.with_fresh_vars((ir.For(part, ir.Const(ir.CHUNK_COLUMNS), (replace(store, loc=here()),), kind),))[0])

    for first in range(0, count * ir.CHUNK_ROWS, ir.CHUNK_ROWS):
        old, new = (
            region.at(ir.unravel(first + each, region.shape))
            for each in (part * ir.CHUNK_LANES + lane, lane * ir.CHUNK_COLUMNS + part)
        )
        each_part(ir.Store(held, (part,), ir.Load(region.buffer, old)), ir.LoopKind.UNROLLED)
        sync_warp()
        each_part(ir.Store(region.buffer, new, ir.Load(held, (part,))), ir.LoopKind.VECTORIZED)


def make_blockscaled_gemm_layout(C: Any, A: Any, transpose_A: bool = False) -> AnySwizzle:
    """A layout for `T.annotate_layout` that changes nothing: a result in tensor memory has only one."""
    return AnySwizzle()
