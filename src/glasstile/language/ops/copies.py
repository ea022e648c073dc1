"""Copies and fills, and who does them: the threads together, each thread for itself, or a copy engine."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from glasstile import ir
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.isa.nvidia.copies import CpAsyncCommit
from glasstile.language.ops.hints import fragment_layout
from glasstile.language.ops.loops import Loop, Parallel, grid
from glasstile.language.ops.maths import cast
from glasstile.language.ops.pointers import Pointed, PointedElement
from glasstile.language.ops.sync import to_barrier
from glasstile.language.tracer import limits
from glasstile.language.tracer.boxes import Boxes, resolve_boxes
from glasstile.language.tracer.buffers import Element, Handle, static_region, to_region, to_slice
from glasstile.language.tracer.extents import Extent, distance, expanded
from glasstile.language.tracer.narrow import NarrowElement, NarrowTile, encoded, widened
from glasstile.language.tracer.sharing import check_iterations, counters, serial_loops
from glasstile.language.tracer.tracing import current, emit, error, here, let, settled
from glasstile.language.tracer.values import Value, public, to_expr, to_index, to_int
from glasstile.language.tracer.vector_buffers import check_no_lanes

_MOST_HELD = 1 << 14  # elements of a fragment that a copy goes through


def is_per_thread(*regions: ir.Region) -> bool:
    return current().in_parallel or any(region.buffer.scope is ir.Scope.LOCAL for region in regions)


def for_each(shape: Sequence[Extent], per_thread: bool, body: Callable[[Sequence[ir.Expr]], ir.Body]) -> None:
    """Emit `body` for every coordinate of a shape: in each thread, or shared out among them."""
    if 0 in shape:
        return
    at = counters(shape)
    if per_thread:
        for stmt in serial_loops(at, shape, body(at), ir.LoopKind.VECTORIZED):
            emit(stmt)
    else:
        emit(ir.Parallel(at or counters((1,)), tuple(shape) or (1,), body(at)))


def steady(region: ir.Region, written: ir.Buffer) -> ir.Region:
    """Return the region with the loads of `written` in its bounds made now, so that the writes cannot move it."""

    def read(bound: Any) -> Any:
        reads = isinstance(bound, ir.Expr) and any(each.root is written.root for each in bound.buffers)
        return settled("bound", bound) if reads else bound

    return ir.Region(region.buffer, tuple(map(read, region.origin)), tuple(map(read, region.extents)))


def _moved(source: ir.Region, target: ir.Region, order: Callable[[Any], Any] = tuple) -> Callable[[Any], ir.Body]:
    def body(at: Sequence[ir.Expr]) -> ir.Body:
        value = ir.cast(ir.Load(source.buffer, source.at(order(at))), target.buffer.dtype)
        return (ir.Store(target.buffer, target.at(at), value),)

    return body


def _held(source: ir.Region, per_thread: bool) -> ir.Region:
    """A copy of a box in registers, so that what overlaps it can be written. Too large a box is left where
    it is, and the simulator then reports an overlap as a race.
    """
    extents = zip(source.shape, (source.buffer.shape[axis] for axis in source.axes))
    dims = tuple(extent if isinstance(extent, int) else size for extent, size in extents)
    most = limits.LOCAL_ELEMENTS if per_thread else _MOST_HELD
    if not dims or not all(isinstance(each, int) for each in dims) or math.prod(dims) > most:  # type: ignore[arg-type]
        return source
    scope = ir.Scope.LOCAL if per_thread else ir.Scope.FRAGMENT
    buffer = ir.Buffer(f"{source.buffer.name}_moved", source.buffer.dtype, dims, scope, loc=here())
    held = ir.Region(buffer, (ir.ZERO,) * len(dims), source.shape)
    for_each(held.shape, per_thread, _moved(source, held))
    return held


def _away_from_target(source: ir.Region, target: ir.Region, at: Sequence[ir.Expr]) -> list[ir.Expr]:
    """As `memmove` does, run backwards along each axis on which the target lies ahead of the source."""
    ahead = (ir.as_expr(distance(source.origin[axis], target.origin[axis])) > 0 for axis in source.axes)
    return [ir.select(when, extent - 1 - var, var) for when, extent, var in zip(ahead, source.shape, at)]


def _safe_value(source: ir.Buffer) -> ir.Expr:
    given = current().amendments.get(source, {}).get("safe_value")
    return ir.Const(0, source.dtype) if given is None else given


def _copy_elements(boxes: Boxes, per_thread: bool, asynchronous: bool = False) -> None:
    """Copy by a loop. Where the two sides overlap, the old values are moved."""
    written = boxes.target.buffer
    source, target = steady(boxes.source, written), steady(boxes.target, written)
    lengths = tuple((*axes, settled("length", ir.as_expr(length))) for *axes, length in boxes.lengths)
    boxes = boxes._replace(lengths=lengths)  # type: ignore[arg-type]
    in_order = per_thread and source.buffer is written and source.axes == target.axes
    if source.buffer.root is written.root and not in_order:
        source = _held(source, per_thread)

    def body(at: Sequence[ir.Expr]) -> ir.Body:
        at = _away_from_target(source, target, at) if in_order else at
        value: ir.Expr = ir.Load(source.buffer, source.at(at))
        if boxes.source_is_short:
            value = ir.select(boxes.within_slices(at), value, _safe_value(source.buffer))
        store = ir.Store(written, target.at(at), ir.cast(value, written.dtype))
        return (ir.If(boxes.within_slices(at), (store,)) if lengths and not boxes.source_is_short else store,)

    if asynchronous and target.shape and 0 not in target.shape:
        at = counters(target.shape)
        emit(ir.Parallel(at, target.shape, body(at), asynchronous=True))
    else:
        for_each(target.shape, per_thread, body)


def _clipped(dst: Any, boxes: Boxes) -> tuple[ir.Region, ir.Region]:
    """The parts that are in both slices. What lies past the end of the source's is cleared here."""
    if boxes.source_is_short:
        clear(dst)
    return boxes.clipped()


def copy(
    src: Any,
    dst: Any,
    *,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    prefer_instruction: str | None = None,
    loop_layout: Any = None,
    annotations: Any = None,
) -> None:
    """Copy a box, casting to the destination's type. Past a tensor's edge, loads give zero and stores are dropped."""
    if isinstance(src, Pointed) or isinstance(dst, Pointed):
        return _copy_pointed(src, dst)
    if getattr(src, "is_packed", False) or getattr(dst, "narrow", None):
        return _copy_narrow(src, dst)
    src = widened(src)
    source, target, *_ = boxes = resolve_boxes(src, dst)
    per_thread = is_per_thread(source, target) or (isinstance(src, Element) and isinstance(dst, Element))
    may_overlap = source.buffer.root is target.buffer.root and not all(isinstance(each, int) for each in source.shape)
    if per_thread or boxes.lengths or may_overlap:
        if boxes.lengths and {source.buffer.scope, target.buffer.scope} == {ir.Scope.GLOBAL, ir.Scope.SHARED}:
            message = "a slice's run-time length may cut this copy short, so each element is tested and TMA is not used"
            fix = "slice a whole tile, where what follows the slice may be copied too"
            remark("copy", "bounded-copy", f"{message}; {fix}", here(), slow=True)
        _copy_elements(boxes, per_thread)
    elif 0 not in target.shape:
        allow_tma = not disable_tma and prefer_instruction in (None, "tma")
        emit(_laid_out(ir.Copy(source, target, allow_tma=allow_tma), loop_layout))


def _laid_out(stmt: ir.Copy, loop_layout: Any) -> ir.Stmt:
    """With implicit barriers off, a thread may count on reading only what it has copied itself."""
    shape = stmt.dst.shape
    if loop_layout is None or ir.Scope.FRAGMENT in (stmt.src.buffer.scope, stmt.dst.buffer.scope):
        return stmt
    given = getattr(loop_layout, "shape", shape)  # which may have dimensions of extent 1
    if tuple(extent for extent in given if extent != 1) != shape:
        raise error("layout", f"this layout has shape {given}, but the copy has {shape}")
    every, layout = counters(given), fragment_layout(loop_layout, given)
    body = _moved(stmt.src, stmt.dst)([var for var, extent in zip(every, given) if extent != 1])
    return ir.Parallel(every, tuple(given), body, layout, asynchronous=stmt.engine is ir.Engine.ASYNC)


def _open_loop(shape: Sequence[Extent], per_thread: bool) -> tuple[Loop, list[ir.Expr]]:
    loop = (grid if per_thread else Parallel)(*map(public, shape))
    opened = loop.open(["i"])
    return loop, [each.expr for each in (opened if isinstance(opened, tuple) else (opened,))]


def _copy_pointed(src: Any, dst: Any) -> None:
    regions = _clipped(dst, resolve_boxes(*(each.box if isinstance(each, Pointed) else each for each in (src, dst))))
    shape = regions[1].shape
    loop, at = _open_loop(shape or (1,), is_per_thread(*regions) or (isinstance(src, Value) and isinstance(dst, Value)))
    boxes = (Element(region.buffer, region.at(at[: len(shape)])) for region in regions)
    value, place = (
        PointedElement(x.start, box) if isinstance(x, Pointed) else box for x, box in zip((src, dst), boxes)
    )
    place.store(value)
    loop.close()


def _is_even(number: Extent) -> bool:
    return ir.as_int(Facts().simplify(expanded(ir.as_expr(number)) % 2)) == 0


def _copy_narrow(src: Any, dst: Any) -> None:
    """Into or out of 4-bit elements. A global tensor is written in whole bytes, so that no two threads share one."""
    source, target = _clipped(dst, resolve_boxes(widened(src), widened(dst)))
    shape, step = list(target.shape) or [1], 2 if getattr(dst, "is_packed", False) else 1
    if step == 2 and not (_is_even(target.origin[-1]) and _is_even(target.extents[-1])):
        message = f"two elements of `{dst.buffer.name}` share a byte, but this may write only one of them"
        raise error("shape", message, "make the box's start and its length multiples of 2 in the last dimension")
    shape[-1] //= step
    loop, (*leading, last) = _open_loop(shape, is_per_thread(source, target))
    places = [(*leading, last * step + part)[: len(target.shape)] for part in range(step)]
    values: list[Any] = [Element(source.buffer, source.at(at)) for at in places]
    if getattr(src, "narrow", None):
        values = [NarrowElement(src, each) for each in values]
    if step == 2:
        *row, column = target.at(places[0])
        low, high = (encoded(dst.narrow, Value(let("element", each.expr))) for each in values)
        Element(dst.buffer, (*row, column // 2)).store(low | high << 4)
    else:
        kind = getattr(dst, "narrow", None) or target.buffer.dtype
        is_exact = getattr(src, "narrow", None) is kind
        Element(target.buffer, target.at(places[0])).store(cast(values[0], target.buffer.dtype if is_exact else kind))
    loop.close()


def _is_float4_load(src: Any, dst: Any) -> bool:
    is_packed = getattr(src, "is_packed", False) and src.narrow.is_float
    return is_packed and getattr(dst, "narrow", None) == src.narrow


def _from_bytes(copy: ir.Copy, tensor: ir.Buffer) -> ir.Copy:
    """Return an engine's copy of float4 elements as one of the bytes of their tensor."""
    (*rows, column), (*extents, length) = copy.src.origin, copy.src.extents
    if not (_is_even(column) and isinstance(length, int) and length > 2 and length % 2 == 0):
        message = f"two elements of `{tensor.name}` share a byte, and an engine loads rows of whole bytes"
        raise error("shape", message, "make the box's start and its length multiples of 32 in the last dimension")
    return replace(copy, src=ir.Region(tensor, (*rows, column // 2), (*extents, length // 2)), unpacks=True)


def _engine_boxes(src: Any, dst: Any, name: str, *routes: tuple[ir.Scope, ir.Scope]) -> Boxes:
    source, target, *_ = boxes = resolve_boxes(src, dst)
    if (source.buffer.scope, target.buffer.scope) not in routes:
        ways = " or ".join(f"from {a.value} to {b.value} memory" for a, b in routes)
        raise error("type", f"`T.{name}` copies {ways}", "use `T.copy`")
    if source.buffer.dtype != target.buffer.dtype:
        raise error("dtype", f"`T.{name}` cannot cast {source.buffer.dtype} to {target.buffer.dtype}", "use `T.copy`")
    return boxes


def async_copy(
    src: Any, dst: Any, *, coalesced_width: int | None = None, loop_layout: Any = None, annotations: Any = None
) -> None:
    """Start a copy from global to shared memory, as one group. `T.ptx_wait_group` waits for it."""
    if isinstance(src, Pointed):
        _copy_pointed(src, dst)
    elif _is_float4_load(src, dst):
        boxes = _engine_boxes(src.wide, dst.wide, "async_copy", (ir.Scope.GLOBAL, ir.Scope.SHARED))
        if boxes.lengths:
            _copy_narrow(src, dst)
        else:
            emit(_from_bytes(ir.Copy(boxes.source, boxes.target, ir.Engine.ASYNC), src.buffer))
    elif (boxes := _engine_boxes(src, dst, "async_copy", (ir.Scope.GLOBAL, ir.Scope.SHARED))).lengths:
        _copy_elements(boxes, per_thread=False, asynchronous=True)
    else:
        emit(_laid_out(ir.Copy(boxes.source, boxes.target, ir.Engine.ASYNC), loop_layout))
    emit(ir.Call(CpAsyncCommit()))


def by_tma(src: Any, dst: Any, barrier: Any) -> ir.Copy:
    if _is_float4_load(src, dst):
        return _from_bytes(by_tma(src.wide, dst.wide, barrier), src.buffer)
    routes = (ir.Scope.GLOBAL, ir.Scope.SHARED), (ir.Scope.SHARED, ir.Scope.GLOBAL)
    source, target, lengths, _ = _engine_boxes(src, dst, "tma_copy", *routes)
    if lengths:
        message = f"TMA moves the whole tile, but the slice's length is {lengths[0][-1]}, known only at run time"
        raise error("shape", message, "use `T.copy`, or slice a whole tile")
    is_load = target.buffer.scope is ir.Scope.SHARED
    if is_load and barrier is None:
        raise error("type", "a TMA load needs a barrier to complete on", "pass `barrier=`, from `T.alloc_barrier`")
    return ir.Copy(source, target, ir.Engine.TMA, to_barrier(barrier) if is_load else None)


def fill(buffer: Any, value: Any, annotations: Any = None) -> None:
    """Set every element of a buffer or a slice."""
    if isinstance(buffer, NarrowTile) and not buffer.is_packed:
        buffer, value = buffer.wide, cast(value, buffer.narrow)
    region = to_region(buffer, "what is filled")
    check_iterations(region.extents)
    region, expr = steady(region, region.buffer), settled("value", to_expr(value, region.buffer.dtype))
    if is_per_thread(region):
        for_each(region.shape, True, lambda at: (ir.Store(region.buffer, region.at(at), expr),))
    elif 0 not in region.shape:
        emit(ir.Fill(region, expr))


def clear(buffer: Any, annotations: Any = None) -> None:
    fill(buffer, 0)


def transpose(src: Any, dst: Any, annotations: Any = None) -> None:
    """`dst[..., j, i] = src[..., i, j]`."""
    check_no_lanes(src)
    source, target = static_region(src, "the source"), static_region(dst, "the destination")

    def swapped(items: Sequence[Any]) -> tuple[Any, ...]:
        return (*items[:-2], *items[-2:][::-1])

    if isinstance(src, Handle) and 1 in source.extents[-2:] and swapped(source.extents) == target.extents:
        return copy(src, dst)  # no element changes its place in the order
    if swapped(source.shape) != target.shape:
        raise error("shape", f"the transpose of {source.shape} is {swapped(source.shape)}, not {target.shape}")
    if source.buffer.root is target.buffer.root and source.origin == target.origin:
        raise error("race", "a tile cannot be transposed in place", "transpose it into another buffer")
    per_thread = is_per_thread(source, target)
    if source.buffer.root is target.buffer.root:
        source = _held(source, per_thread)
    for_each(target.shape, per_thread, _moved(source, target, swapped))


def im2col(
    img: Any,
    col: Any,
    nhw_step: Any,
    c_step: Any,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """One tile of an NHWC image's patch matrix: a row for each (n, oh, ow), and a column for each (kh, kw, c)."""
    image, tile = to_slice(img, "the image").buffer, static_region(col, "the tile")
    if len(image.shape) != 4 or not isinstance(img, Handle) or len(tile.shape) != 2:
        raise error("rank", "`T.im2col` takes a whole NHWC tensor and a two-dimensional tile")
    size, step, gap = (to_int(each, "the kernel's size, stride or dilation", 1) for each in (kernel, stride, dilation))
    margin = to_int(pad, "`pad`", least=0)
    batch, height, width, channels = image.shape
    outputs = [(extent + 2 * margin - gap * (size - 1) - 1) // step + 1 for extent in (height, width)]
    if any(isinstance(extent, int) and extent < 1 for extent in outputs):
        raise error("shape", f"a window of {size} does not fit in an image of {height} by {width}")
    starts = [settled("start", to_index(at) * extent) for at, extent in zip((nhw_step, c_step), tile.shape)]

    def body(at: Sequence[ir.Expr]) -> ir.Body:
        item, out_y, out_x = ir.unravel(starts[0] + at[0], (batch, *outputs))
        tap_y, tap_x, channel = ir.unravel(starts[1] + at[1], (size, size, channels))
        values = item, out_y * step + tap_y * gap - margin, out_x * step + tap_x * gap - margin, channel
        n, y, x, c = indices = [ir.Var(name, value.dtype) for name, value in zip("nyxc", values)]
        inside = ir.all_of([n < batch, tap_y < size, y >= 0, y < height, x >= 0, x < width])
        pixel = ir.select(inside, ir.cast(ir.Load(image, (n, y, x, c)), tile.buffer.dtype), 0)
        return (*map(ir.Let, indices, values), ir.Store(tile.buffer, tile.at(at), pixel))

    for_each(tile.shape, is_per_thread(tile), body)
