"""Copies and fills: how two operands make one box, and who moves it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
from glasstile.language.tracer.buffers import Element, Handle, Slice, check_inside, static_region, to_region, to_slice
from glasstile.language.tracer.extents import Extent, distance, expanded
from glasstile.language.tracer.narrow import NarrowElement, NarrowTile, encoded, widened
from glasstile.language.tracer.sharing import check_iterations, counters, serial_loops
from glasstile.language.tracer.tracing import current, emit, error, here, let, settled
from glasstile.language.tracer.values import Value, public, to_expr, to_index, to_int

_NEARNESS = {ir.Scope.GLOBAL: 0, ir.Scope.SHARED: 1, ir.Scope.FRAGMENT: 2, ir.Scope.LOCAL: 2}


def _box_at(point: Element, other: Slice) -> ir.Region:
    """A point is the origin of a box with the other side's extents, along its trailing dimensions."""
    rank, extents = len(point.origin), other.region.extents
    if any(extent != 1 for extent in extents[: max(len(extents) - rank, 0)]):
        extents = other.region.shape
    if len(other.region.shape) > rank:
        raise error(
            "shape",
            f"`{other!r}` has shape {extents}, but `{point.buffer.name}` has only {rank} dimensions",
        )
    return ir.Region(point.buffer, point.origin, ((1,) * rank + extents)[len(extents) :])


def _paired_axes(source: Slice, target: Slice) -> tuple[Sequence[int], Sequence[int]]:
    for ours, theirs in ((source.region.axes, target.region.axes), (source.sliced, target.sliced)):
        if len(ours) == len(theirs):
            return ours, theirs
    message = f"`{source!r}` has shape {source.region.shape}, but `{target!r}` has {target.region.shape}"
    raise error("shape", message, "give both sides the same extents; dimensions of extent 1 do not count")


def _check_length(side: Slice, axis: int, needed: Extent, is_source: bool) -> None:
    """The length of a slice does not bound a copy, so it must not look as if it did."""
    region = side.region
    spare = distance(needed, region.extents[axis])
    at_edge = region.buffer.scope is ir.Scope.GLOBAL and spare != 0
    at_edge = at_edge and distance(region.origin[axis] + region.extents[axis], region.buffer.shape[axis]) == 0
    length = region.extents[axis]
    told = f"this moves {needed} elements along dimension {axis} of `{side!r}`, whose length there is {length}"
    if not isinstance(spare, int):
        if not at_edge:
            remark("copy", "unbounded-copy", f"{told}: a run-time length does not bound a copy", here())
    elif (spare < 0 and not at_edge) or (spare > 0 and is_source):
        raise error("shape", told, "slice both sides to the same extents")


def resolve(src: Any, dst: Any) -> tuple[ir.Region, ir.Region]:
    """The two boxes, of one shape."""
    if isinstance(src, Element) and not isinstance(dst, Element):
        target = to_slice(dst, "the destination")
        regions = _box_at(src, target), target.region
    elif isinstance(dst, Element) and not isinstance(src, Element):
        source = to_slice(src, "the source")
        regions = source.region, _box_at(dst, source)
    else:
        if isinstance(src, Handle) and isinstance(dst, Handle):
            _check_whole(src.buffer, dst.buffer)
        regions = _resolve_slices(to_slice(src, "the source"), to_slice(dst, "the destination"))
    check_iterations(regions[0].extents)
    return check_inside(regions[0]), check_inside(regions[1])


def _check_whole(source: ir.Buffer, target: ir.Buffer) -> None:
    pairs = zip(ir.Region.whole(source).shape, ir.Region.whole(target).shape)
    if any(isinstance(ours, int) and isinstance(theirs, int) and ours != theirs for ours, theirs in pairs):
        message = f"`{source.name}` has shape {source.shape}, but `{target.name}` has {target.shape}"
        raise error("shape", message, "slice the larger, or give the origin of the box in it, as in `A[0, 0]`")


def _resolve_slices(source: Slice, target: Slice) -> tuple[ir.Region, ir.Region]:
    """The side that is nearer to the registers gives the extents."""
    source_axes, target_axes = _paired_axes(source, target)
    source_leads = _NEARNESS[source.buffer.scope] >= _NEARNESS[target.buffer.scope]
    leader, follower = (source, target) if source_leads else (target, source)
    extents = list(follower.region.extents)
    for pair in zip(source_axes, target_axes):
        leading, following = pair if source_leads else pair[::-1]
        extents[following] = leader.region.extents[leading]
        _check_length(follower, following, extents[following], is_source=not source_leads)
    fitted = ir.Region(follower.buffer, follower.region.origin, tuple(extents))
    return (leader.region, fitted) if source_leads else (fitted, leader.region)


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
    """The region, with what its bounds read from `written` read beforehand."""

    def read(bound: Any) -> Any:
        reads = isinstance(bound, ir.Expr) and any(each.root is written.root for each in bound.buffers)
        return settled("bound", bound) if reads else bound

    return ir.Region(region.buffer, tuple(map(read, region.origin)), tuple(map(read, region.extents)))


def _moved(source: ir.Region, target: ir.Region, order: Callable[[Any], Any] = tuple) -> Callable[[Any], ir.Body]:
    def body(at: Sequence[ir.Expr]) -> ir.Body:
        value = ir.cast(ir.Load(source.buffer, source.at(order(at))), target.buffer.dtype)
        return (ir.Store(target.buffer, target.at(at), value),)

    return body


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
    source, target = resolve(src, dst)
    if is_per_thread(source, target) or (isinstance(src, Element) and isinstance(dst, Element)):
        source, target = steady(source, target.buffer), steady(target, target.buffer)
        for_each(target.shape, True, _moved(source, target))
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
    regions = resolve(*(each.box if isinstance(each, Pointed) else each for each in (src, dst)))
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
    source, target = resolve(widened(src), widened(dst))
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
        Element(target.buffer, target.at(places[0])).store(cast(values[0], kind))
    loop.close()


def _engine_regions(src: Any, dst: Any, name: str, *routes: tuple[ir.Scope, ir.Scope]) -> tuple[ir.Region, ir.Region]:
    source, target = resolve(src, dst)
    if (source.buffer.scope, target.buffer.scope) not in routes:
        ways = " or ".join(f"from {a.value} to {b.value} memory" for a, b in routes)
        raise error("type", f"`T.{name}` copies {ways}", "use `T.copy`")
    if source.buffer.dtype != target.buffer.dtype:
        raise error("dtype", f"`T.{name}` cannot cast {source.buffer.dtype} to {target.buffer.dtype}", "use `T.copy`")
    return source, target


def async_copy(
    src: Any, dst: Any, *, coalesced_width: int | None = None, loop_layout: Any = None, annotations: Any = None
) -> None:
    """Start a copy from global to shared memory, as one group. `T.ptx_wait_group` waits for it."""
    if isinstance(src, Pointed):
        _copy_pointed(src, dst)
    else:
        regions = _engine_regions(src, dst, "async_copy", (ir.Scope.GLOBAL, ir.Scope.SHARED))
        emit(_laid_out(ir.Copy(*regions, ir.Engine.ASYNC), loop_layout))
    emit(ir.Call(CpAsyncCommit()))


def tma_copy(
    src: Any,
    dst: Any,
    *,
    barrier: Any = None,
    leader_scope_threads: int | None = None,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """Start a copy by the tensor memory accelerator. A load completes on `barrier`, a store at `T.tma_store_wait`."""
    routes = (ir.Scope.GLOBAL, ir.Scope.SHARED), (ir.Scope.SHARED, ir.Scope.GLOBAL)
    source, target = _engine_regions(src, dst, "tma_copy", *routes)
    is_load = target.buffer.scope is ir.Scope.SHARED
    if is_load and barrier is None:
        raise error("type", "a TMA load needs a barrier to complete on", "pass `barrier=`, from `T.alloc_barrier`")
    emit(ir.Copy(source, target, ir.Engine.TMA, to_barrier(barrier) if is_load else None))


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
    source, target = static_region(src, "the source"), static_region(dst, "the destination")

    def swapped(items: Sequence[Any]) -> tuple[Any, ...]:
        return (*items[:-2], *items[-2:][::-1])

    if isinstance(src, Handle) and 1 in source.extents[-2:] and swapped(source.extents) == target.extents:
        return copy(src, dst)  # no element changes its place in the order
    if swapped(source.shape) != target.shape:
        raise error("shape", f"the transpose of {source.shape} is {swapped(source.shape)}, not {target.shape}")
    if source.buffer.root is target.buffer.root and source.origin == target.origin:
        raise error("race", "a tile cannot be transposed in place", "transpose it into another buffer")
    for_each(target.shape, is_per_thread(source, target), _moved(source, target, swapped))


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
