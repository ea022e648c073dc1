"""A region of a buffer, read and written whole. Values have the region's `shape`, without its extents of 1."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.isa.machine import Array
from glasstile.sim.engine import memory, taints, watch
from glasstile.sim.engine.block import Block
from glasstile.sim.engine.code import Builder
from glasstile.sim.engine.expressions import USED_AS_ADDRESS
from glasstile.sim.engine.strand import Strand, Value
from glasstile.sim.state.arrays import either
from glasstile.sim.state.events import Agent, Footprint, Use
from glasstile.sim.state.storage import WRITTEN, WRITTEN_BY_ANY, BoundBuffer, bytes_of, subscript

_KEPT_BOXES, _KEPT_GLOBAL_BOXES = 64, 2048  # for each region


def uniform(strand: Strand, values: Sequence[Value]) -> list[int]:
    """Return the operands of a tile operation, on which its threads must agree."""
    differing, numbers = strand.agreeing([value(strand) for value in values])
    if differing is not None:
        raise strand.fault(
            "divergent_barrier",
            "the threads of a tile operation give it different operands",
            strand.active & ~differing,
            fix="compute its indices from values that all its threads share, or use per-thread loads and stores",
        )
    return numbers


class Geometry:
    """Where a box lies in a place's storage. Its `inner` part is what is within the buffer."""

    def __init__(self, place: BoundBuffer, origin: Sequence[int], extents: Sequence[int]) -> None:
        self._buffer, self._start, self._shadow_offset = place.buffer, place.start, place.storage.shadow_offset
        inner, lengths = [], []
        for start, extent, size in zip(origin, extents, place.buffer.shape):
            first, end = start, start + extent
            if first < 0 or end > size or extent < 0:  # type: ignore[operator]
                first = max(first, 0)
                end = max(min(end, size), first)  # type: ignore[type-var, assignment]
            inner.append(slice(first, end))
            lengths.append(end - first)
        self.origin, self.extents = (
            origin,
            tuple(extents if min(extents, default=0) >= 0 else np.maximum(extents, 0).tolist()),
        )
        self.inner, self.inner_shape = tuple(inner), tuple(lengths)
        self.clipped, self.empty = self.inner_shape != self.extents, 0 in self.inner_shape
        self.laid_out = self._buffer.root.layout is not None and self._buffer.scope is not ir.Scope.FRAGMENT
        self.index = (*inner, ...)

    @property
    def within(self) -> tuple[slice, ...]:
        """The inner part, as an index into the box."""
        return tuple(slice(each.start - start, each.stop - start) for each, start in zip(self.inner, self.origin))

    @cached_property
    def is_whole_root(self) -> bool:
        buffer = self._buffer
        return buffer.base is None and buffer.strides is None and not self.laid_out and self.inner_shape == buffer.shape

    @cached_property
    def indices(self) -> Array:
        """The index in the storage of each inner element."""
        offsets = self._buffer.offset(np.ix_(*(np.arange(each.start, each.stop) for each in self.inner)))
        return np.broadcast_to(offsets + self._start // self._buffer.dtype.bytes, self.inner_shape)

    @cached_property
    def footprint(self) -> Footprint:
        """Its entries are in the order of the elements, unless the buffer has a layout."""
        item = self._buffer.dtype.bytes
        base = self._start + self._shadow_offset
        if self.laid_out:
            return Footprint.covering(self.indices * item + (base - self._start // item * item), item)
        axes = [(extent, step) for extent, step in zip(self.inner_shape, self._buffer.steps) if extent > 1]
        run = 1
        while axes and axes[-1][1] == run:
            run *= axes.pop()[0]
        starts = np.array([base + item * self._buffer.offset([each.start for each in self.inner])], np.int64)
        for extent, step in axes:
            starts = (starts[:, None] + np.arange(extent) * (step * item)).ravel()
        return Footprint(starts, run * item)

    def first_outside(self) -> list[int]:
        for axis, (inner, start, extent) in reversed(list(enumerate(zip(self.inner, self.origin, self.extents)))):
            if inner.stop - inner.start != extent:
                return [*self.origin[:axis], start if start < 0 else inner.stop, *self.origin[axis + 1 :]]
        return list(self.origin)


class Box:
    """A region at one execution. Unless it `may_race`, the race checker need not see it."""

    __slots__ = ("_may_race", "_strand", "geometry", "place", "shape")

    def __init__(
        self, strand: Strand, place: BoundBuffer, geometry: Geometry, shape: tuple[int, ...], may_race: bool = True
    ) -> None:
        self._strand, self.place, self.geometry, self.shape, self._may_race = strand, place, geometry, shape, may_race

    def in_block(self, block: Block) -> Box:
        """Return the same elements of another block's shared memory, or this box in its own block."""
        if block is self._strand.block:
            return self
        return Box(self._strand, block.place(self.place.buffer), self.geometry, self.shape, self._may_race)

    def _arrays(self) -> tuple[Array, Any, Any]:
        """Return the data, the marks, and the index of the inner part into both."""
        if self.geometry.laid_out:
            return (*self.place.storage.typed(self.place.buffer.dtype.numpy), self.geometry.indices)
        return (*self.place.grid, self.geometry.index)

    def _padded(self, inner: Array, filler: Any) -> Array:
        if self.geometry.clipped:
            whole = np.full(self.geometry.extents, filler, inner.dtype)
            if not self.geometry.empty:
                whole[self.geometry.within] = inner
            inner = whole
        return inner.reshape(self.shape)

    def check_bounds(self) -> None:
        strand, geometry, buffer = self._strand, self.geometry, self.place.buffer
        if not geometry.clipped or 0 in geometry.extents:
            return
        first = geometry.first_outside()
        if buffer.scope is not ir.Scope.GLOBAL:
            dim = next(axis for axis, (index, size) in enumerate(zip(first, buffer.dims)) if not 0 <= index < size)
            start = geometry.origin[dim]
            raise strand.fault(
                "out_of_bounds",
                f"the range {start}:{start + geometry.extents[dim]} is outside dimension {dim} of `{buffer.name}`,"
                f" which has the shape {buffer.shape}",
                notes=[f"element: {subscript(buffer, first)}"],
                fix=f"move or shorten the region, or enlarge `{buffer.name}`; only global tensors have guarded edges",
            )
        if strand.block.settings.report_edges:
            watch.note_edge(strand, buffer, math.prod(geometry.extents) - math.prod(geometry.inner_shape), first)

    def _watch(self, use: Use, agent: Agent | None, data: Callable[[], Array] | None = None) -> None:
        strand, place = self._strand, self.place
        if place.storage.guard is not None and agent is not None:
            item = place.buffer.dtype.bytes
            place.storage.guard.touch(strand, place, use, self.geometry.indices.ravel() * item)
        if agent is not None and self._may_race and memory.is_watched(strand, place):
            memory.record_bulk(strand, place, use, agent, self.geometry.footprint, data)

    def _note_clean(self) -> None:
        """Remember that the whole root is written, unless other roots share its bytes and could overwrite it unseen."""
        if self.place.mark == WRITTEN_BY_ANY and self.place.buffer.scope is not ir.Scope.GLOBAL:
            self.place.storage.clean.add(self.place.start)

    def _is_clean(self, marks: Array, at: Any) -> bool:
        if self.place.start in self.place.storage.clean:
            return True
        is_clean = memory.is_clean(marks[at], self.place)
        if is_clean and self.geometry.is_whole_root:
            self._note_clean()
        return is_clean

    def read(self, agent: Agent | None) -> tuple[Array, Array | None]:
        """Return the values, which may be a view of the buffer, and their taint.

        Without an `agent` nothing is checked.
        """
        place, geometry = self.place, self.geometry
        if geometry.empty:
            return np.full(self.shape, place.safe_value, place.buffer.dtype.numpy), None
        self._watch(Use.READ, agent)
        data, marks, at = self._arrays()
        taint = None
        if marks is not None and not self._is_clean(marks, at):
            taint = memory.taint_of(self._strand, place, marks[at], lambda: geometry.indices * data.itemsize)
        return self._padded(data[at], place.safe_value), None if taint is None else self._padded(taint.max(-1), 0)

    def peek(self) -> tuple[Array, Array]:
        """Return a copy of the values, and where they are never-written or came from such.

        It checks and records nothing.
        """
        data, marks, at = self._arrays()
        unknown: Any = np.zeros(self.geometry.inner_shape, np.bool_)
        if marks is not None:
            found = bytes_of(marks[at])
            unknown = (memory.never_written(found, self.place) | (found < WRITTEN)).any(-1)
        return self._padded(data[at], self.place.safe_value).copy(), self._padded(unknown, False)

    def clean_view(self) -> Array | None:
        """Return the elements of a fragment themselves, to be updated in place, if all have been written."""
        data, marks, at = self._arrays()
        return data[at] if self.place.buffer.scope is ir.Scope.FRAGMENT and self._is_clean(marks, at) else None

    def add(self, agent: Agent, values: Array, taint: Array | None) -> None:
        """Add `values` to a global tensor, atomically."""
        if not self.geometry.empty:
            self._watch(Use.UPDATE, agent)
            old, old_taint = self.read(None)
            self.write(None, (old + values).astype(old.dtype), either(taint, old_taint))

    def write(self, agent: Agent | None, values: Array, taint: Array | None) -> None:
        strand, place, geometry = self._strand, self.place, self.geometry
        if geometry.empty:
            return

        def inner(whole: Array) -> Array:
            if not whole.ndim:
                return whole
            whole = whole.reshape(geometry.extents)
            return whole[geometry.within] if geometry.clipped else whole

        def as_entries() -> Array:
            elements = np.broadcast_to(values, geometry.inner_shape).ravel()
            if geometry.laid_out:
                elements = elements[np.unique(geometry.indices, return_index=True)[1]]
            return bytes_of(elements).reshape(-1, geometry.footprint.width)

        values, taint = inner(values), None if taint is None else inner(taint)
        if taint is not None and place.buffer.scope is ir.Scope.GLOBAL and strand.block.settings.check and taint.any():
            raise taints.uninitialized(strand, taint, memory.STORED_TO_GLOBAL, per_lane=False)
        self._watch(Use.WRITE, agent, as_entries)
        strand.block.launch.changes += 1
        data, marks, at = self._arrays()
        data[at] = values
        if marks is not None and (taint is not None or place.start not in place.storage.clean):
            marks[at] = memory.marks_for(place, None if taint is None else taint[..., None], data.itemsize)


def box(builder: Builder, region: ir.Region, checked: bool = True) -> Callable[[Strand], Box]:
    """Compile a region. Unless it is `checked`, it may reach past any buffer's edge, and `Box.peek` still works."""
    buffer, rank, axes = region.buffer, len(region.origin), region.axes
    operands = [builder.clean(each, USED_AS_ADDRESS) for each in (*region.origin, *region.extents)]
    constants = [ir.as_int(each) for each in (*region.origin, *region.extents)]
    variable = [position for position, constant in enumerate(constants) if constant is None]
    operands = [operands[position] for position in variable]
    is_global = buffer.scope is ir.Scope.GLOBAL
    may_race = buffer.scope is not ir.Scope.FRAGMENT and not builder.info.cannot_race(builder.stmt, buffer)
    known: dict[tuple[int, ...], tuple[Geometry, tuple[int, ...]]] = {}

    def evaluate(strand: Strand) -> Box:
        place, key = strand.block.place(buffer), tuple(uniform(strand, operands)) if operands else ()
        boxes = strand.block.launch.boxes.setdefault(evaluate, {}) if is_global else known
        found = boxes.get(key)
        if found is None:
            numbers: list[Any] = constants.copy()
            for position, number in zip(variable, key):
                numbers[position] = number
            geometry = Geometry(place, numbers[:rank], numbers[rank:])
            found = geometry, tuple([geometry.extents[axis] for axis in axes])
            # One that must list its elements is large, and in a tensor it is seldom met again.
            is_large = geometry.laid_out or place.storage.marks is not None or memory.is_watched(strand, place)
            if len(boxes) < (_KEPT_GLOBAL_BOXES * (not is_large) if is_global else _KEPT_BOXES):
                boxes[key] = found
        result = Box(strand, place, found[0], found[1], may_race)
        if checked and result.geometry.clipped:
            result.check_bounds()
        if is_global and place.overhangs and not result.geometry.empty:
            offsets = result.geometry.indices * buffer.dtype.bytes
            for offset in (offsets.min(), offsets.max()):
                if not 0 <= offset <= place.end - buffer.dtype.bytes:
                    raise memory.bad_address(strand, "out_of_bounds", place, int(offset), buffer.dtype.bytes, None)
        return result

    return evaluate
