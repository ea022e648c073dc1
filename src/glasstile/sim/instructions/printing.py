"""Records and breakpoints. They look at memory unseen by the checkers, and report to the `Listener`, if any."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from glasstile import ir
from glasstile.diagnostics import KernelFault, Location
from glasstile.isa import records
from glasstile.isa.machine import Array
from glasstile.isa.records import Log, Record, Tile
from glasstile.sim.checks.integers import IntegerChecks
from glasstile.sim.engine.code import Builder, compiles
from glasstile.sim.engine.expressions import Expressions
from glasstile.sim.engine.regions import Box, Geometry
from glasstile.sim.engine.strand import Strand, Value
from glasstile.sim.state.storage import BoundBuffer


class Stop(NamedTuple):
    """A breakpoint that was reached. `values` has what each name stands for in `threads`."""

    loc: Location
    kernel: str
    block: tuple[int, int, int]
    threads: Array
    values: dict[str, Any]


class Listener:
    """Keeps what a GPU's log would. Each launch holds `capacity` records of `width` words."""

    def __init__(self, width: int, capacity: int, on_stop: Callable[[Stop], object]) -> None:
        self.width, self.capacity, self.on_stop = width, capacity, on_stop
        self.process = os.getpid()
        self.stops: set[tuple[Any, ...]] = set()
        self._records: list[Array] = []
        self._failures: list[Array] = []
        self._wanted: dict[int, int] = {}
        self._lost = 0

    def add(self, record: Record, rows: Array) -> None:
        rows = np.pad(rows, ((0, 0), (0, self.width - record.count)))
        if record.site.is_assertion:
            self._failures.append(rows)
            return
        launch = record.site.launch
        left = max(self.capacity - self._wanted.get(launch, 0), 0)
        self._wanted[launch] = self._wanted.get(launch, 0) + len(rows)
        self._records.append(rows[:left].copy())
        self._lost += int(np.count_nonzero(rows[left:, records.CHUNK] & records.OPENS))

    def take(self) -> Log:
        """Return what has come since the last time."""
        none = np.zeros((0, self.width), np.uint32)
        overflowed = max(self._wanted.values(), default=0) > self.capacity
        prints, failures = (np.concatenate([none, *each]) for each in (self._records, self._failures))
        log = Log(prints, failures, self._lost, overflowed)
        self._records, self._failures, self._wanted, self._lost = [], [], {}, 0
        return log


_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def _unseen(strand: Strand, buffers: Sequence[ir.Buffer]) -> Iterator[None]:
    block, settings = strand.block, strand.block.settings
    storages = {block.place(each).storage: None for each in buffers}
    watchers = [(each, each.shadow, each.journal, each.guard) for each in storages]
    for each in storages:
        each.shadow = each.journal = each.guard = None
    block.settings = replace(settings, check=False, observer=None, report_edges=False, find_nan=False)
    try:
        yield
    finally:
        block.settings = settings
        for each, shadow, journal, guard in watchers:
            each.shadow, each.journal, each.guard = shadow, journal, guard


def _unchecked(builder: Builder, exprs: Sequence[ir.Expr]) -> list[Value]:
    expressions = Expressions(False, False, None, IntegerChecks())
    expressions.static = builder.expressions.static
    return [expressions.value(each) for each in exprs]


@compiles(ir.Print)
def _not_lowered(builder: Builder, stmt: ir.Print) -> None:
    """Emit nothing. A print is unlowered only between passes, where no one listens."""


@compiles(Record)
def _record(builder: Builder, stmt: ir.Call) -> None:
    record = records.record_of(stmt)
    assert record is not None
    site, inputs, is_final = record.site, stmt.inputs[-record.count :], bool(record.width)
    words, buffers = _unchecked(builder, inputs), [buffer for each in inputs for buffer in each.buffers]

    def write(strand: Strand) -> None:
        listener, lanes = _listener.get(), strand.active
        if listener is None and not site.is_assertion:
            return
        if strand.iterations is not None and strand.iterations.replica is not None:
            lanes = lanes & (strand.iterations.replica == 0)
        rows = np.empty((np.count_nonzero(lanes), record.count), np.uint32)
        with _unseen(strand, buffers):
            for position, word in enumerate(words):
                rows[:, position] = np.broadcast_to(word(strand), lanes.shape)[lanes]
                if (taint := strand.take_taint()) is not None and position >= site.first_value:
                    rows[np.broadcast_to(taint != 0, lanes.shape)[lanes], records.CHUNK] |= (
                        1 << position - site.first_value
                    )
        if listener is not None:
            listener.add(record, rows)
        # The final code says for itself what a thread does next, and all of it runs, as on a GPU.
        if site.is_assertion and len(rows) and not (is_final and listener and listener.process == os.getpid()):
            raise records.failure(site, rows[0], site.message)

    builder.emit(write)


def _per_thread(strand: Strand, place: BoundBuffer) -> Array:
    """Return a copy of a local buffer, as `[thread, element]`."""
    rows = place.storage.bytes.reshape(-1, place.pitch_bytes)[: strand.block.info.kernel.threads]
    return rows[:, : place.end].copy().view(place.buffer.dtype.numpy)


def _from_registers(strand: Strand, tile: Tile, element: ir.Load) -> Array:
    place, layout = strand.block.place(element.buffer.root), tile.layout
    assert layout is not None
    spans = (np.arange(extent) + start for start, extent in zip(tile.origin, tile.extents))
    at = ir.unravel(sum(index * step for index, step in zip(np.ix_(*spans), tile.steps)), layout.shape)
    held = place.pitch_bytes
    found = _per_thread(strand, place)[layout.owner(at), layout.slot_of(at)] if held else place.grid[0][at]
    return np.broadcast_to(found, tuple(map(int, tile.extents))).view(tile.dtype.numpy)


def _box(strand: Strand, buffer: ir.Buffer, origin: list[int], extents: list[int]) -> Array:
    place = strand.block.place(buffer)
    if buffer.scope is ir.Scope.LOCAL:
        spans = (np.arange(start, start + extent) for start, extent in zip(origin, extents))
        return _per_thread(strand, place).take(buffer.offset(np.ix_(*spans)), axis=1, mode="clip")
    geometry = Geometry(place, origin, extents)
    if buffer.scope is ir.Scope.GLOBAL and not (geometry.clipped or geometry.laid_out or geometry.empty):
        inner: Any = (*geometry.inner, ...)
        return place.grid[0][inner]  # it may be too large to copy
    return Box(strand, place, geometry, tuple(extents)).peek()[0]


def _viewer(builder: Builder, value: ir.Expr | ir.Region, tile: Tile | None) -> Callable[[Strand], Any]:
    if isinstance(value, ir.Region):
        rank = len(value.origin)
        numbers = _unchecked(builder, [*value.origin, *map(ir.as_expr, value.extents)])

        def region(strand: Strand) -> Array:
            found = [int(strand.first_lane(each(strand))) for each in numbers]
            array = _box(strand, value.buffer, found[:rank], found[rank:])
            return array[0] if tile and len(tile.extents) < rank else array  # one stage of a ring

        return region
    if tile is not None:
        assert isinstance(value, ir.Load)
        return lambda strand: _from_registers(strand, tile, value)
    (compute,) = _unchecked(builder, [value])

    def scalar(strand: Strand) -> Any:
        found = np.broadcast_to(compute(strand), strand.shape)[strand.active]
        return found[0].item() if found.tobytes() == found[:1].tobytes() * len(found) else found

    return scalar


@compiles(ir.Breakpoint)
def _breakpoint(builder: Builder, stmt: ir.Breakpoint) -> None:
    tiles = getattr(stmt, "tiles", ()) or [None] * len(stmt.values)
    viewers = [_viewer(builder, value, tile) for value, tile in zip(stmt.values, tiles)]
    buffers = ir.buffers_in((stmt,))

    def stop(strand: Strand) -> None:
        listener, block = _listener.get(), strand.block
        if listener is None or (moment := (stmt, block.index, strand.progress)) in listener.stops:
            return
        listener.stops.add(moment)
        values = {}
        with _unseen(strand, buffers):
            for name, view in zip(stmt.names, viewers):
                try:
                    values[name] = view(strand)
                except KernelFault:  # a name for an element that is not there
                    continue
        strand.take_taint()
        threads = strand.threads[strand.active.reshape(-1, len(strand.threads)).any(0)]
        listener.on_stop(Stop(strand.site.loc, block.info.kernel.name, block.index, threads, values))

    builder.gather_group()
    builder.emit(stop)
