"""How the two operands of a copy or of an atomic on a tile make boxes of one shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from glasstile import ir
from glasstile.arith import Facts, Poly
from glasstile.language.tracer.buffers import Element, Handle, Slice, check_inside, cut_to, to_slice
from glasstile.language.tracer.extents import Extent, distance, expanded
from glasstile.language.tracer.sharing import check_iterations
from glasstile.language.tracer.tracing import error
from glasstile.language.tracer.vector_buffers import VectorSlice

_NEARNESS = {ir.Scope.GLOBAL: 0, ir.Scope.SHARED: 1, ir.Scope.FRAGMENT: 2, ir.Scope.LOCAL: 2}


class Boxes(NamedTuple):
    """Two boxes of one shape. One side may be a slice that is shorter than its box, by what is known only at run time.

    `lengths` has that slice's length for each such pair of axes, as `(axis of source, axis of target, length)`.
    """

    source: ir.Region
    target: ir.Region
    lengths: tuple[tuple[int, int, Extent], ...] = ()
    source_is_short: bool = False

    def within_slices(self, at: Sequence[ir.Expr]) -> ir.Expr:
        """Whether the element at a coordinate of the boxes lies in both slices."""
        along = dict(zip(self.target.axes, at))
        return ir.all_of([along.get(axis, ir.ZERO) < length for _, axis, length in self.lengths])

    def clipped(self) -> tuple[ir.Region, ir.Region]:
        """Return the part of each box that lies in both slices."""
        source, target = list(self.source.extents), list(self.target.extents)
        for ours, theirs, length in self.lengths:
            source[ours] = target[theirs] = ir.minimum(ir.as_expr(length), target[theirs])
        return replace(self.source, extents=tuple(source)), replace(self.target, extents=tuple(target))


def _box_at(point: Element, other: Slice) -> ir.Region:
    """A point is the origin of a box with the other side's extents, along its trailing dimensions."""
    rank, extents = len(point.origin), other.bounds.extents
    if any(extent != 1 for extent in extents[: max(len(extents) - rank, 0)]):
        extents = other.bounds.shape
    if len(other.bounds.shape) > rank:
        raise error(
            "shape",
            f"`{other!r}` has shape {extents}, but `{point.buffer.name}` has only {rank} dimensions",
        )
    return ir.Region(point.buffer, point.origin, ((1,) * rank + extents)[len(extents) :])


def _as_slice(point: Any, other: Any) -> Any:
    """A point of a slice stands for its box, if that may pass the slice's end and so has to be cut."""
    if not isinstance(point, Element) or point.within is None or isinstance(other, Element):
        return point
    box = _box_at(point, to_slice(other, "the other side"))
    return point if (cut := cut_to(box, point.within)) == box else Slice(cut, box.axes)


def _paired_axes(source: Slice, target: Slice) -> tuple[Sequence[int], Sequence[int]]:
    for ours, theirs in ((source.bounds.axes, target.bounds.axes), (source.sliced, target.sliced)):
        if len(ours) == len(theirs):
            return ours, theirs
    message = f"`{source!r}` has shape {source.bounds.shape}, but `{target!r}` has {target.bounds.shape}"
    raise error("shape", message, "give both sides the same extents; dimensions of extent 1 do not count")


def _ends_only_at_edge(region: ir.Region, axis: int, needed: Extent) -> bool:
    """Whether a slice is shorter than `needed` only where it ends with its buffer, as `A[i : min(i + 64, n)]` is."""
    facts = Facts()
    start, length, size, wanted = (
        facts.poly(expanded(ir.as_expr(each)))
        for each in (region.origin[axis], region.extents[axis], region.buffer.shape[axis], needed)
    )
    candidates = [length]
    for monomial, factor in length.terms.items():
        match monomial, factor:
            case (ir.Op("min", args),), 1:
                candidates = [length - Poly({monomial: 1}) + facts.poly(arg) for arg in args]
    spares = ((each - wanted, each - size + start) for each in candidates)
    return all(any(spare.is_constant and spare.constant >= 0 for spare in pair) for pair in spares)


def _may_end_early(side: Slice, axis: int, needed: Extent, is_source: bool) -> bool:
    """Whether a slice's run-time length may cut the copy short. A constant one that differs is a mistake."""
    region = side.bounds
    spare = distance(needed, region.extents[axis])
    if not isinstance(spare, int):
        return not _ends_only_at_edge(region, axis, needed)
    at_edge = spare < 0 and region.buffer.scope is ir.Scope.GLOBAL and _ends_only_at_edge(region, axis, needed)
    if (spare < 0 and not at_edge) or (spare > 0 and is_source):
        length = region.extents[axis]
        message = f"this moves {needed} elements along dimension {axis} of `{side!r}`, whose length there is {length}"
        raise error("shape", message, "slice both sides to the same extents")
    return False


def resolve_boxes(src: Any, dst: Any) -> Boxes:
    src, dst = (a.as_origin(b) if isinstance(a, VectorSlice) else a for a, b in ((src, dst), (dst, src)))
    src, dst = _as_slice(src, dst), _as_slice(dst, src)
    if isinstance(src, Element) and not isinstance(dst, Element):
        target = to_slice(dst, "the destination")
        boxes = Boxes(_box_at(src, target), target.bounds)
    elif isinstance(dst, Element) and not isinstance(src, Element):
        source = to_slice(src, "the source")
        boxes = Boxes(source.bounds, _box_at(dst, source))
    else:
        if isinstance(src, Handle) and isinstance(dst, Handle):
            _check_whole(src.buffer, dst.buffer)
        boxes = _resolve_slices(to_slice(src, "the source"), to_slice(dst, "the destination"))
    check_iterations(boxes.source.extents)
    for region in boxes.clipped():
        check_inside(region)
    return boxes


def resolve(src: Any, dst: Any) -> tuple[ir.Region, ir.Region]:
    """Return a copy's source and target as boxes of one shape, cut to the slices that were written."""
    return resolve_boxes(src, dst).clipped()


def _check_whole(source: ir.Buffer, target: ir.Buffer) -> None:
    pairs = zip(ir.Region.whole(source).shape, ir.Region.whole(target).shape)
    if any(isinstance(ours, int) and isinstance(theirs, int) and ours != theirs for ours, theirs in pairs):
        message = f"`{source.name}` has shape {source.shape}, but `{target.name}` has {target.shape}"
        raise error("shape", message, "slice the larger, or give the origin of the box in it, as in `A[0, 0]`")


def _resolve_slices(source: Slice, target: Slice) -> Boxes:
    """The side that is nearer to the registers gives the extents."""
    source_axes, target_axes = _paired_axes(source, target)
    source_leads = _NEARNESS[source.buffer.scope] >= _NEARNESS[target.buffer.scope]
    leader, follower = (source, target) if source_leads else (target, source)
    extents, lengths = list(follower.bounds.extents), []
    for pair in zip(source_axes, target_axes):
        leading, following = pair if source_leads else pair[::-1]
        extents[following] = leader.bounds.extents[leading]
        if _may_end_early(follower, following, extents[following], is_source=not source_leads):
            lengths.append((*pair, follower.bounds.extents[following]))
    fitted = ir.Region(follower.buffer, follower.bounds.origin, tuple(extents))
    regions = (leader.bounds, fitted) if source_leads else (fitted, leader.bounds)
    return Boxes(*regions, tuple(lengths), source_is_short=bool(lengths) and not source_leads)
