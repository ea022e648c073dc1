"""Where the race checker keeps past accesses: in tables by cell, and in logs by event."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from glasstile.isa.machine import Array
from glasstile.sim.state.arrays import greatest, least
from glasstile.sim.state.events import Event, Footprint

_PAGE_BYTES = 1024
_DENSE_BYTES = 256 * 1024  # up to this size a table is not paged


class Clash(NamedTuple):
    """Bytes at which `lanes` of an earlier event meet `entries` of a new footprint."""

    event: Event
    lanes: Array
    entries: Array
    addresses: Array
    replaced: bool = False  # it is a write whose bits are gone

    def only(self, chosen: Array) -> Clash:
        return Clash(self.event, self.lanes[chosen], self.entries[chosen], self.addresses[chosen], self.replaced)


class Table:
    """A stamp for each cell, zero at first. Only the pages that have been set take memory."""

    def __init__(self, size_bytes: int, granule: int) -> None:
        pages = -(-size_bytes // _PAGE_BYTES)
        dense = size_bytes <= _DENSE_BYTES
        self._slots = None if dense else np.zeros(pages, np.int32)  # slot 0 is a page that stays empty
        self._used, self._page_cells = 1, _PAGE_BYTES // granule
        self._pool = np.zeros((pages if dense else 16) * self._page_cells, np.uint32)

    def split_cells(self, factor: int) -> None:
        self._pool, self._page_cells = np.repeat(self._pool, factor), self._page_cells * factor

    def _locate(self, cells: slice | Array, allocate: bool) -> slice | Array:
        if self._slots is None:
            return cells
        cells = np.arange(cells.start, cells.stop) if isinstance(cells, slice) else cells
        pages = cells >> self._page_cells.bit_length() - 1
        slots = self._slots[pages]
        if allocate and not slots.all():
            new = np.unique(pages[slots == 0])
            self._slots[new] = self._used + np.arange(len(new))
            self._used += len(new)
            if self._used * self._page_cells > len(self._pool):
                self._pool.resize((self._used + self._used // 8) * self._page_cells, refcheck=False)
            slots = self._slots[pages]
        return (slots - pages) * self._page_cells + cells

    def __getitem__(self, cells: slice | Array) -> Array:
        return self._pool[self._locate(cells, allocate=False)]

    def __setitem__(self, cells: slice | Array, stamps: Array | int) -> None:
        at = self._locate(cells, allocate=True)
        self._pool[at] = stamps


class Stamps:
    """Gives each event a run of stamps, one for each of its lanes."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._firsts: list[int] = []
        self._next = 1

    def issue(self, event: Event, lanes: Array | None) -> Array | int:
        first = self._next
        self._events.append(event)
        self._firsts.append(first)
        self._next += event.agent.lanes
        return first if lanes is None else (lanes + first).astype(np.uint32)

    def decode(self, stamps: Array, settled: Callable[[Event], bool]) -> Iterator[tuple[Event, Array, Array]]:
        """Yield each event among `stamps` that is not `settled`, with its positions and its lanes there."""
        high = greatest(stamps) if len(stamps) else 0
        if not high:
            return
        last = bisect_right(self._firsts, high) - 1
        low = least(stamps)
        if low >= self._firsts[last]:
            numbers = [last]
        elif low and last - (first := bisect_right(self._firsts, low) - 1) < 8:
            numbers = list(range(first, last + 1))
        else:
            numbers = self._distinct(stamps)
        for number in numbers:
            event, start = self._events[number], self._firsts[number]
            if not settled(event):
                positions = np.flatnonzero((stamps >= start) & (stamps < start + event.agent.lanes))
                if len(positions):
                    yield event, positions, stamps[positions].astype(np.int64) - start

    def _distinct(self, stamps: Array) -> list[int]:
        ordered, numbers, end = np.sort(stamps), [], 1
        while (at := ordered.searchsorted(np.uint32(end))) < len(ordered):
            numbers.append(bisect_right(self._firsts, int(ordered[at])) - 1)
            end = self._firsts[numbers[-1]] + self._events[numbers[-1]].agent.lanes
        return numbers


def _overlaps(ordered: Array, width: int, starts: Array, other_width: int) -> tuple[Array, Array]:
    """Return every pair of an interval from the sorted `ordered` and one from `starts` that share a byte."""
    left = ordered.searchsorted(starts - width, "right")
    counts = ordered.searchsorted(starts + other_width) - left
    theirs = np.repeat(np.arange(len(starts)), counts)
    return np.arange(len(theirs)) + np.repeat(left - counts.cumsum() + counts, counts), theirs


class Log:
    """Accesses of one use. Recent ones are kept whole; older ones are archived by width and sorted by address."""

    def __init__(self, stamps: Stamps) -> None:
        self._stamps = stamps
        self.fresh: list[tuple[Event, Footprint]] = []
        self.archive: dict[int, Array] = {}  # rows: the address, who it was, the stamp

    def archive_fresh(self) -> None:
        """Move the recent accesses to the archive, keeping only an agent's latest access to each address."""
        by_width: dict[int, list[Array]] = {}
        for event, footprint in self.fresh:
            lanes = footprint.lanes_at(np.arange(len(footprint.starts)))
            who = event.agent.column + (lanes + 1 << 20 if event.agent.iterations else lanes)
            rows = np.stack([footprint.starts, who, self._stamps.issue(event, lanes)])
            by_width.setdefault(footprint.width, []).append(rows)
        for width, parts in by_width.items():
            rows = np.concatenate([self.archive[width], *parts] if width in self.archive else parts, axis=1)
            rows = rows[:, np.lexsort(rows[1::-1])]
            self.archive[width] = rows[:, np.append((rows[:2, 1:] != rows[:2, :-1]).any(0), True)]
        self.fresh = []

    def meeting(self, new: Footprint, settled: Callable[[Event], bool], overwrite: bool) -> list[Clash]:
        """Return the unsettled accesses that overlap `new`. With `overwrite`, those that it covers leave the log."""
        found, kept = [], []
        order = None
        for record in self.fresh:
            event, old = record
            if old.low >= new.high or new.low >= old.high:
                kept.append(record)
            elif settled(event):
                covered = len(new.starts) == 1 and new.low <= old.low and old.high <= new.high
                if not (overwrite and covered):
                    kept.append(record)
            else:
                order = new.starts.argsort(kind="stable") if order is None else order
                ranks, mine = _overlaps(new.starts[order], new.width, old.starts, old.width)
                entries = order[ranks]
                here, there = old.starts[mine], new.starts[entries]
                if len(mine):
                    found.append(Clash(event, old.lanes_at(mine), entries, np.maximum(here, there)))
                rest = np.ones(len(old.starts), np.bool_)
                rest[mine[(there <= here) & (here + old.width <= there + new.width) & overwrite]] = False
                if rest.any():
                    kept.append(record if rest.all() else (event, old.only(rest)))
        self.fresh = kept
        for width, (starts, _, stamps) in self.archive.items():
            if starts[0] < new.high and new.low < starts[-1] + width:
                mine, entries = _overlaps(starts, width, new.starts, new.width)
                for event, at, lanes in self._stamps.decode(stamps[mine], settled):
                    found.append(
                        Clash(event, lanes, entries[at], np.maximum(starts[mine[at]], new.starts[entries[at]]))
                    )
        return found
