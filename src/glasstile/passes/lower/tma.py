"""Copies between global and shared memory as TMA instructions: when that is exact, and the boxes that it takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from glasstile import ir
from glasstile.arith import Facts
from glasstile.diagnostics import CompileError
from glasstile.isa.chips import TMA_STRIDE_LIMIT_BYTES
from glasstile.isa.nvidia.copies import (
    IM2COL_BITS,
    IM2COL_MOST_STRIDE,
    TMA_ALIGNMENT_BYTES,
    TmaLoad,
    TmaPrefetch,
    TmaStore,
)
from glasstile.layout import Swizzled
from glasstile.layout.memory import CHUNK_BYTES
from glasstile.passes.context import Context
from glasstile.passes.layouts.swizzle import checked, flat_storage, layout_through, takes_whole_panels

# The limits of cuTensorMapEncodeTiled.
_MOST_DIMENSIONS = 5
_LONGEST_BOX = 256
_MOST_INSTRUCTIONS = 64  # for one copy; beyond that the threads are quicker
_ADDED_TYPES = (ir.FLOAT32, ir.FLOAT16, ir.BFLOAT16, ir.INT32, ir.UINT32)
CLUSTER = 2  # the blocks that share a multicast load


class _Unfit(Exception):
    """Why a copy cannot be TMA's."""


class _Dimension(NamedTuple):
    """One dimension of a tensor map, and the copy's part of it. `axis` counts along the copy's `shape`."""

    size: Any
    step: Any
    origin: ir.Expr
    axis: int | None


def _sides(copy: ir.Copy) -> tuple[ir.Region, ir.Region]:
    """Return the global region and the shared one."""
    return (copy.src, copy.dst) if copy.src.buffer.scope is ir.Scope.GLOBAL else (copy.dst, copy.src)


def copy_bytes(copy: ir.Copy) -> int:
    """Return the bytes that land in one block's shared memory, the zeros past the tensor's edge included."""
    return math.prod(copy.src.shape) * copy.src.buffer.dtype.bytes


def _swizzle(tile: ir.Region) -> Swizzled | None:
    layout = tile.buffer.root.layout
    swizzled = layout_through(tile.buffer, layout)
    if layout is not None and swizzled is None:
        raise _Unfit(f"`{tile.buffer.name}` has a layout that TMA cannot write or read")
    return swizzled


def _alignment_bytes(tile: ir.Region) -> int:
    swizzled = _swizzle(tile)
    return swizzled.alignment_bytes if swizzled else TMA_ALIGNMENT_BYTES


def _tile_steps(tile: ir.Region) -> list[int]:
    """Return how far apart neighbours along each of the region's axes lie, within one panel."""
    steps = list(tile.buffer.steps)
    if swizzled := _swizzle(tile):
        steps[-2] = swizzled.panel_columns
    return [steps[axis] for axis in tile.axes]


def _box(tile: ir.Region, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the largest box that tiles `shape`, is dense in shared memory, and starts aligned wherever it
    is placed.
    """
    item_bytes, swizzled, steps = tile.buffer.dtype.bytes, _swizzle(tile), _tile_steps(tile)
    if steps[-1] != 1:
        raise _Unfit(f"the copy does not run along the last dimension of `{tile.buffer.name}`")
    box = [swizzled.panel_columns] if swizzled else []
    for extent, step in list(zip(shape, steps))[::-1][len(box) :]:
        longest = min(extent, _LONGEST_BOX) if step == math.prod(box) else 1
        lengths = (
            length
            for length in range(longest, 0, -1)
            if extent % length == 0 and (length == extent or length * step * item_bytes % _alignment_bytes(tile) == 0)
        )
        box.append(next(lengths, 0))
        if not box[-1]:
            raise _Unfit(f"it would take several boxes, not all of which start aligned in `{tile.buffer.name}`")
    if box[0] * item_bytes % CHUNK_BYTES:
        raise _Unfit(f"its rows are not a multiple of {CHUNK_BYTES} bytes long")
    if math.prod(shape) > _MOST_INSTRUCTIONS * math.prod(box):
        raise _Unfit(f"it would take more than {_MOST_INSTRUCTIONS} boxes")
    return tuple(reversed(box))


def _fits_int32(value: Any, facts: Facts) -> bool:
    (low, high), (least, greatest) = facts.bounds(value), ir.finite_range(ir.INT32)
    return least <= low and high <= greatest


def _dimensions(region: ir.Region, facts: Facts, keep_all: bool = False) -> list[_Dimension]:
    """Return the tensor map's dimensions, slowest first.

    Without `keep_all`, one is dropped if the copy provably stays inside it and nothing is lost with it.
    """
    buffer, axes = region.buffer, region.axes
    dimensions = [
        _Dimension(size, step, origin, axes.index(dim) if dim in axes else None)
        for dim, (size, step, origin) in enumerate(zip(buffer.shape, buffer.steps, region.origin))
        if keep_all or not (size == 1 and dim not in axes and ir.as_int(origin) == 0)
    ]
    for position in reversed(range(len(dimensions) - 1)):
        outer, inner = dimensions[position : position + 2]
        if len(dimensions) > _MOST_DIMENSIONS and outer.axis is None and outer.step == inner.size * inner.step:
            extent = 1 if inner.axis is None else region.shape[inner.axis]
            origin = ir.cast(outer.origin, ir.INT64) * inner.size + inner.origin
            if facts.prove((inner.origin >= 0) & (inner.origin + extent <= inner.size)):
                dimensions[position : position + 2] = [inner._replace(size=outer.size * inner.size, origin=origin)]
    if len(dimensions) > _MOST_DIMENSIONS:
        raise _Unfit(f"`{buffer.name}` has more than {_MOST_DIMENSIONS} dimensions")
    return dimensions


def _is_aligned(elements: Any, buffer: ir.Buffer, facts: Facts) -> bool:
    """Whether so many elements are whole chunks. The launch promises that of the root's run-time strides."""
    promised = [step for step in buffer.root.steps[:-1] if ir.as_int(step) is None]
    if any(facts.poly(elements).terms == facts.poly(step).terms for step in promised):
        return True
    return facts.alignment(elements) * buffer.dtype.bytes % CHUNK_BYTES == 0


def _variables(buffer: ir.Buffer) -> set[ir.Var]:
    return {var for each in (*buffer.shape, *buffer.steps) for var in ir.as_expr(each).vars}


def _check_tensor(region: ir.Region, is_store: bool, facts: Facts) -> None:
    buffer, root, name = region.buffer, region.buffer.root, region.buffer.name
    if not root.aligned:
        raise _Unfit(f"`{name}` is not aligned to {CHUNK_BYTES} bytes")
    if root.layout is not None or root.safe_value is not None or buffer.safe_value is not None:
        raise _Unfit(f"`{name}` has a layout or a safe value")
    if buffer.physical or buffer.dtype.bytes != root.dtype.bytes or not _variables(buffer) <= _variables(root):
        raise _Unfit(f"the view `{name}` changes the element size, or has a shape that only the kernel knows")
    *outer, last = dimensions = _dimensions(region, facts)
    promised_unit = buffer is root and last.step is root.steps[-1] and ir.as_int(last.step) is None
    if last.axis is None or not (ir.as_int(last.step) == 1 or promised_unit):
        raise _Unfit(f"the copy's rows are not contiguous in `{name}`")
    for step in (each.step for each in outer):
        known = ir.as_int(step)
        in_range = known is None or 0 < known * buffer.dtype.bytes < TMA_STRIDE_LIMIT_BYTES
        if not in_range or not _is_aligned(step, buffer, facts):
            raise _Unfit(f"a stride of `{name}` is not a positive multiple of {CHUNK_BYTES} bytes")
    if not all(_fits_int32(each, facts) for each in (last.origin, *(each.size for each in dimensions))):
        raise _Unfit(f"an index of `{name}` may not fit in 32 bits")
    if not _is_aligned(last.origin, buffer, facts):
        raise _Unfit(f"its rows may not start at a multiple of {CHUNK_BYTES} bytes in `{name}`")
    if is_store and not all(facts.prove(each.origin >= 0) for each in dimensions):
        raise _Unfit(f"it may start at a negative index of `{name}`, where TMA cannot store")
    if is_store and not (
        _is_aligned(last.size, buffer, facts) or facts.prove(last.origin + region.shape[-1] <= last.size)
    ):
        raise _Unfit(f"the rows of `{name}` may end inside a chunk of {CHUNK_BYTES} bytes")


def _pixel_box(window: ir.Window, image: ir.Buffer) -> ir.PixelBox:
    sizes = [each for each in image.shape[1:-1] if isinstance(each, int)]
    if len(sizes) < len(window.outputs):
        raise _Unfit(f"the height or the width of `{image.name}` is dynamic")
    axes = zip(window.lower, window.outputs, window.strides, sizes)
    upper = [lower + (outputs - 1) * stride - (size - 1) for lower, outputs, stride, size in axes]
    return ir.PixelBox(window.lower[::-1], tuple(upper[::-1]), window.strides[::-1])


def _check_window(window: ir.Window, region: ir.Region, facts: Facts) -> None:
    """The limits of cuTensorMapEncodeIm2col, and of the instruction's offsets."""
    image, box = region.buffer, _pixel_box(window, region.buffer)
    span = 1 << IM2COL_BITS[len(image.shape)]
    if max(box.strides) > IM2COL_MOST_STRIDE:
        raise _Unfit(f"its stride is more than {IM2COL_MOST_STRIDE}")
    corners_fit = all(-span // 2 <= each < span // 2 for each in (*box.lower, *box.upper))
    if not corners_fit or not all(facts.prove((tap >= 0) & (tap < span)) for tap in region.origin[1:-1]):
        raise _Unfit(f"its window or its padding is more than {span // 2} pixels")
    if not all(_is_aligned(step, image, facts) for step in image.steps[:-1]):
        raise _Unfit(f"a stride of `{image.name}` is not a multiple of {CHUNK_BYTES} bytes")


def slot_shape(root: ir.Buffer) -> tuple[int, ...]:
    """Return the shape of one version of a tile in a ring. A vector is padded, so that TMA can write each version."""
    unit = TMA_ALIGNMENT_BYTES // root.dtype.bytes
    return (ir.ceildiv(root.dims[0], unit) * unit,) if len(root.dims) == 1 and root.layout is None else root.dims


def _check_tile(copy: ir.Copy, facts: Facts) -> None:
    tile = _sides(copy)[1]
    buffer = tile.buffer
    if swizzled := _swizzle(tile):
        if not takes_whole_panels(tile, buffer.root.layout, facts):
            raise _Unfit(
                f"it does not cover whole {swizzled.width_bytes}-byte panels of `{buffer.name}` from an 8th row"
            )
    else:
        start = facts.alignment(sum(index * step for index, step in zip(tile.origin, buffer.steps)))
        # Unless it is TMA's already, a pipeline may yet put several versions of the buffer end to end.
        size_bytes = 0 if copy.engine is ir.Engine.TMA else math.prod(slot_shape(buffer.root)) * buffer.root.dtype.bytes
        if math.gcd(start * buffer.dtype.bytes, size_bytes) % TMA_ALIGNMENT_BYTES:
            raise _Unfit(f"it may not start at a multiple of {TMA_ALIGNMENT_BYTES} bytes in `{buffer.name}`")
    _box(tile, tile.shape)


def why_not_tma(copy: ir.Copy, facts: Facts, context: Context) -> str | None:
    """Return the reason why TMA cannot make a copy, or `None` if it can do exactly what the copy means."""
    region, tile = _sides(copy)
    if not context.chip.has("tma"):
        return f"{context.chip} has no TMA"
    if copy.engine is not ir.Engine.TMA and not (context.options.tma and copy.allow_tma):
        chosen = context.chip.has("setmaxnreg")
        return "TMA is turned off" if chosen else f"on {context.chip} only `T.tma_copy` uses TMA"
    if (region.buffer.scope, tile.buffer.scope) != (ir.Scope.GLOBAL, ir.Scope.SHARED):
        return "it is not between global and shared memory"
    if region.buffer.dtype != tile.buffer.dtype:
        return f"it converts {copy.src.buffer.dtype} to {copy.dst.buffer.dtype}"
    if copy.adds and tile.buffer.dtype not in _ADDED_TYPES:
        return f"TMA cannot add {tile.buffer.dtype}"
    if copy.adds and region.buffer.dtype != region.buffer.root.dtype:
        return f"TMA would add in the type of `{region.buffer.root.name}`, not of its view"
    if not tile.shape or not all(isinstance(extent, int) and extent > 0 for extent in tile.shape):
        return "its size is a run-time value, or less than two elements"
    try:
        _check_tensor(region, region is copy.dst, facts)
        _check_tile(copy, facts)
        if copy.window:
            _check_window(copy.window, region, facts)
    except _Unfit as unfit:
        return str(unfit)
    return None


def can_multicast(copy: ir.Copy) -> bool:
    """Whether each of two blocks can load half of the rows of a copy that TMA can do."""
    tile = copy.dst
    if tile.buffer.scope is not ir.Scope.SHARED or len(tile.shape) < 2 or tile.shape[0] % CLUSTER:
        return False
    rows = tile.shape[0] // CLUSTER
    try:
        _box(tile, (rows, *tile.shape[1:]))
    except _Unfit:
        return False
    return rows * _tile_steps(tile)[0] * tile.buffer.dtype.bytes % _alignment_bytes(tile) == 0


class TensorMaps:
    """The tensor maps of one kernel, each once."""

    def __init__(self) -> None:
        self._maps: dict[tuple[Any, ...], ir.TensorMap] = {}

    @property
    def maps(self) -> tuple[ir.TensorMap, ...]:
        return tuple(self._maps.values())

    def over(
        self,
        root: ir.Buffer,
        dimensions: Sequence[_Dimension],
        box: Sequence[int],
        swizzle_bytes: int,
        pixels: ir.PixelBox | None,
    ) -> ir.Var:
        """Return the address of the map with these dimensions, which are given slowest first."""
        extents = tuple(ir.as_expr(each.size) for each in reversed(dimensions))
        strides = tuple(_widened(each.step) * root.dtype.bytes for each in reversed(dimensions[:-1]))
        fields = root, extents, strides, tuple(reversed(box)), swizzle_bytes, pixels
        if fields not in self._maps:
            earlier = sum(each.buffer is root for each in self.maps)
            self._maps[fields] = ir.TensorMap(ir.Var(f"{root.name}_map{earlier or ''}", ir.UINT64), *fields)
        return self._maps[fields].var


def _widened(step: Any) -> ir.Expr:
    """Return astride in 64 bits, with the product of sizes that it may be formed in 64 bits too."""
    if isinstance(step, ir.Op) and step.name == "mul":
        return _widened(step.args[0]) * _widened(step.args[1])
    return ir.cast(ir.as_expr(step), ir.INT64)


def _coordinate(value: ir.Expr, size: Any, facts: Facts) -> ir.Expr:
    """Return a box's coordinate in 32 bits. A box that is far outside the tensor moves to just outside it."""
    if not _fits_int32(value, facts):
        value = ir.minimum(ir.maximum(ir.cast(value, ir.INT64), -_LONGEST_BOX), size)
    return facts.simplify(ir.cast(value, ir.INT32))


def lower_tma(copy: ir.Copy, facts: Facts, maps: TensorMaps, cluster: int = 1, within_block: bool = False) -> ir.Body:
    """Return what one thread executes for a copy that `why_not_tma` accepts.

    The caller announces its bytes to the mbarrier, or commits its group.
    """
    region, tile = _sides(copy)
    multicast = copy.multicast and cluster == CLUSTER
    shape = (tile.shape[0] // CLUSTER, *tile.shape[1:]) if multicast else tile.shape
    try:
        swizzled, box, dimensions = _swizzle(tile), _box(tile, shape), _dimensions(region, facts, bool(copy.window))
        pixels = _pixel_box(copy.window, region.buffer) if copy.window else None
    except _Unfit as unfit:
        raise CompileError("unsupported", f"TMA cannot do this copy: {unfit}", copy.loc, fix="use `T.copy`") from None
    swizzle_bytes = swizzled.width_bytes if swizzled and swizzled.width_bytes > CHUNK_BYTES else 0
    lengths = [1 if each.axis is None else box[each.axis] for each in dimensions]
    lengths = [*lengths[1:-1], *box] if pixels else lengths
    tensor_map = maps.over(region.buffer.root, dimensions, lengths, swizzle_bytes, pixels)
    storage = flat_storage(tile.buffer)
    calls = []
    for corner in itertools.product(*(range(0, extent, length) for extent, length in zip(shape, box))):
        at = (corner[0] + ir.BLOCK[0] % CLUSTER * shape[0], *corner[1:]) if multicast else corner
        indices = checked(tile.buffer, tile.at(at))
        offset = swizzled.plain_offset(indices) if swizzled else tile.buffer.offset(indices)
        address = ir.Address(storage, (facts.simplify(offset),))
        coordinates = [
            _coordinate(each.origin + (0 if each.axis is None else at[each.axis]), each.size, facts)
            for each in reversed(dimensions)
        ]
        if copy.window:
            pixel, *taps, channel = region.at(at)
            offsets = (ir.cast(tap, ir.UINT16) for tap in reversed(taps))
            coordinates = [*offsets, *map(facts.simplify, (channel, *reversed(copy.window.corner(pixel))))]
        if region is copy.dst:
            call = ir.Call(TmaStore(len(dimensions), copy.adds), (tensor_map, address, *coordinates), loc=copy.loc)
        else:
            assert copy.barrier is not None
            load = TmaLoad(len(dimensions), (1 << CLUSTER) - 1 if multicast else 0, within_block, copy.paired)
            load = replace(load, im2col=bool(pixels), evict_first=copy.evict_first)
            call = ir.Call(load, (address, tensor_map, copy.barrier, *coordinates), loc=copy.loc)
        calls.append(call)
    return _by_lowest(calls, TmaLoad(len(dimensions), copy.mask), cluster) if copy.mask else tuple(calls)


def lower_prefetch(load: ir.Copy, facts: Facts, maps: TensorMaps, cluster: int) -> ir.Body:
    """Return the instructions that bring the boxes of a plain or multicast load into L2."""
    boxes = (each.inputs for each in lower_tma(load, facts, maps, cluster) if isinstance(each, ir.Call))
    return tuple(ir.Call(TmaPrefetch(len(at)), (tensor_map, *at), loc=load.loc) for _, tensor_map, _, *at in boxes)


def _by_lowest(loads: Sequence[ir.Call], multicast: TmaLoad, cluster: int) -> ir.Body:
    """The lowest block of the mask loads for all of them, and the blocks outside it load for themselves."""
    mask, rank, loc = multicast.multicast, ir.BLOCK[0] % cluster, loads[0].loc
    for_all = tuple(replace(each, instruction=multicast) for each in loads)
    is_outside = ir.eq(ir.as_expr(mask) >> rank & 1, 0)
    others = (ir.If(is_outside, tuple(loads), loc=loc),) if mask.bit_count() < cluster else ()
    return (ir.If(ir.eq(rank, (mask & -mask).bit_length() - 1), for_all, others, loc=loc),)
