"""Happens-before, as vector clocks.

A cluster has one counter, which ticks at each access. A thread's *knowledge* holds, for each column, the latest tick
up to which that column's accesses are ordered before whatever the thread does next. The columns are, in order: one for
each thread and `Kind`; two for each group, which are the least of its threads' `THREAD` and `COPY` columns; and one for
each channel, which is a queue of TMA loads or of products. Threads that know the same share one row.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from enum import IntEnum

import numpy as np

from glasstile.isa.machine import Array
from glasstile.sim.state import threadsets
from glasstile.sim.state.arrays import least

_ALWAYS = np.iinfo(np.int32).max
_serials = itertools.count()


class Kind(IntEnum):
    THREAD = 0  # ordinary accesses
    COPY = 1  # cp.async
    FENCED = 2  # `THREAD` and `COPY` again, as far as a proxy fence has shown them to TMA and wgmma
    COPY_FENCED = 3
    FENCED_GLOBAL = 4  # `THREAD`, as far as a proxy fence has covered global memory too
    BULK_READ = 5  # the two halves of a TMA store
    BULK_WRITE = 6
    RELEASED = 7  # `THREAD`, as far as a memory fence has covered it, so that a relaxed atomic may publish it


class Knowledge:
    """One immutable row. `foreign` has the rows of other clusters, learnt through atomics.

    Under `~cluster` it has those that a relaxed atomic has seen, and that count only after a memory fence.
    """

    __slots__ = ("foreign", "serial", "times")

    def __init__(self, times: Array, foreign: dict[int, Array]) -> None:
        self.times, self.foreign, self.serial = times, foreign, next(_serials)


def _joined(a: dict[int, Array], b: dict[int, Array]) -> dict[int, Array]:
    if a is b or not a or not b:
        return a or b
    return {**a, **b, **{key: np.maximum(a[key], b[key]) for key in a.keys() & b.keys() if a[key] is not b[key]}}


class Clocks:
    """What each thread of one cluster knows. `groups` are thread sets, and `live` those that have not ended."""

    def __init__(self, cluster: int, threads: int, live: int, groups: Sequence[int], channels: int) -> None:
        self.cluster, self.threads, self.live = cluster, threads, live
        self.now = 0
        self._groups = {bits: len(Kind) * threads + 2 * number for number, bits in enumerate(groups)}
        self._first_channel, self._capacity = len(Kind) * threads + 2 * len(groups), channels
        self._channels: dict[Hashable, int] = {}
        self.nothing = Knowledge(np.zeros(self._first_channel + channels, np.int32), {})
        self.parts: list[tuple[int, Knowledge]] = [(threadsets.span(0, threads), self.nothing)]
        # What each thread knows of its own columns, which its row need not show.
        self.own = np.zeros((len(Kind), threads), np.int32)
        self.own[Kind.THREAD] = _ALWAYS
        self._own_kinds: set[Kind] = set()
        self._views: dict[int, Knowledge] = {}
        self._last_meeting = (0, 0)
        self._unannounced: dict[int, tuple[int, int]] = {}  # by warpgroup: a channel, and the tick that it waited for

    def tick(self) -> int:
        self.now += 1
        return self.now

    def group_column(self, bits: int, kind: Kind = Kind.THREAD) -> int:
        return self._groups[bits] + kind

    def channel(self, key: Hashable) -> int:
        return self._channels.setdefault(key, self._first_channel + len(self._channels) % self._capacity)

    def _sealed(self, times: Array, foreign: dict[int, Array]) -> Knowledge:
        for bits, column in self._groups.items():
            members = threadsets.members(bits)
            times[column] = least(times[members])
            if Kind.COPY in self._own_kinds:
                times[column + Kind.COPY] = least(times[self.threads :][members])
        return Knowledge(times, foreign)

    def _rows(self, bits: int) -> list[Knowledge]:
        return [row for part, row in self.parts if part & bits]

    def _add_own(self, times: Array, bits: int, now: int) -> None:
        members = threadsets.members(bits)
        times[members] = now
        for kind in self._own_kinds:
            columns = times[kind * self.threads :]
            columns[members] = np.maximum(columns[members], self.own[kind, members])

    def _assign(self, bits: int, parts: list[tuple[int, Knowledge]]) -> None:
        self.parts = [(part & ~bits, row) for part, row in self.parts if part & ~bits] + parts
        self._views.clear()

    def view(self, bits: int) -> Knowledge:
        """Return what every one of these threads knows."""
        found = self._views.get(bits)
        if found is None:
            found, *others = self._rows(bits)
            if others:
                times = np.minimum.reduce([row.times for row in (found, *others)])
                found = Knowledge(times, found.foreign if all(row.foreign is found.foreign for row in others) else {})
            elif bits.bit_count() == 1:
                times = found.times.copy()
                self._add_own(times, bits, _ALWAYS)
                found = self._sealed(times, found.foreign)
            self._views[bits] = found
        return found

    def release(self, bits: int, into: Knowledge | None = None, announces: bool = True) -> Knowledge:
        """Return all that these threads have done or know, added to `into`."""
        first, *others = self._rows(bits) + ([into] if into else [])
        times, foreign = first.times.copy(), first.foreign
        for row in others:
            np.maximum(times, row.times, out=times)
            foreign = _joined(foreign, row.foreign)
        self._add_own(times, bits, self.now)
        for team, (column, time) in self._unannounced.items():
            if announces and team & bits and times[column] < time:
                times[column] = time
        return self._sealed(times, foreign)

    def acquire(self, bits: int, news: Knowledge) -> None:
        parts = []
        for part, row in self.parts:
            if part & bits:
                joined = self._sealed(np.maximum(row.times, news.times), _joined(row.foreign, news.foreign))
                parts.append((part & bits, joined))
        self._assign(bits, parts)
        self._last_meeting = (0, 0)

    def retire_products(self, team: int, column: int, time: int) -> None:
        """Note a wait for products. One warp's wait says nothing of what the others of its warpgroup still read.

        So the products count as complete only from the next barrier, arrival or TMA load of one of its threads.
        """
        self._unannounced[team] = column, time
        self._last_meeting = (0, 0)

    def announce(self, bits: int) -> None:
        for team, (column, time) in self._unannounced.items():
            if team & bits and self.view(team & bits).times[column] < time:
                self.acquire(team & bits, self.completed(column, time))

    def meet(self, bits: int, within_warp: bool = False) -> None:
        """Order these threads with each other, as a barrier does."""
        if self._last_meeting != (bits, self.now):
            row = self.release(bits, announces=not within_warp)
            self._assign(bits, [(bits, row)])
            if bits & bits - 1:
                self._views[bits] = row
            self._last_meeting = (0, 0) if within_warp else (bits, self.now)

    def completed(self, column: int | Array, time: int, into: Knowledge | None = None) -> Knowledge:
        """Return `into`, with the knowledge that these columns' accesses are complete up to `time`."""
        into = into or self.nothing
        times = into.times.copy()
        times[column] = np.maximum(times[column], time)
        return self._sealed(times, into.foreign)

    def finish(self, bits: int, kind: Kind, time: int | Array) -> None:
        """Note that each of these threads has waited for its own asynchronous accesses up to `time`."""
        members = threadsets.members(bits)
        self.own[kind, members] = np.maximum(self.own[kind, members], time)
        self._own_kinds.add(kind)
        self._views.clear()
        self.tick()

    def expect(self, kind: Kind) -> None:
        """Note that columns of this kind are in use."""
        self._own_kinds.add(kind)

    def fence_proxy(self, bits: int, block: int, everywhere: bool) -> None:
        """Show TMA and wgmma the known shared accesses of the threads' `block`, and if `everywhere` all global ones."""
        count, mates = self.threads, threadsets.members(block)
        parts = []
        for part, row in self.parts:
            if part & bits:
                times = row.times.copy()
                for kind, fenced in ((Kind.THREAD, Kind.FENCED), (Kind.COPY, Kind.COPY_FENCED)):
                    times[fenced * count :][mates] = times[kind * count :][mates]
                if everywhere:
                    times[Kind.FENCED_GLOBAL * count : Kind.BULK_READ * count] = times[:count]
                parts.append((part & bits, Knowledge(times, row.foreign)))
        self._assign(bits, parts)
        self.finish(bits, Kind.COPY_FENCED, self.own[Kind.COPY, threadsets.members(bits)])
        for kind in (Kind.FENCED, Kind.FENCED_GLOBAL)[: 1 + everywhere]:
            self.finish(bits, kind, self.now)

    def fence_memory(self, bits: int) -> None:
        """Acquire what relaxed atomics have seen before this fence, and let those after it release what is known."""
        count, parts = self.threads, []
        for part, row in self.parts:
            if part & bits:
                seen = {~key: times for key, times in row.foreign.items() if key < 0}
                times = np.maximum(row.times, seen.pop(self.cluster, row.times))
                times[Kind.RELEASED * count :][:count] = times[:count]
                parts.append((part & bits, self._sealed(times, _joined(row.foreign, seen))))
        self._assign(bits, parts)
        self.finish(bits, Kind.RELEASED, self.now)

    def publish(self, bits: int, mailbox: dict[int, Array], relaxed: bool = False) -> None:
        """Release into the rows, by cluster, that an atomic variable carries. A `relaxed` one needs a fence first."""
        row, count = self.release(bits), self.threads
        if relaxed:
            if not (released := row.times[Kind.RELEASED * count :][:count]).any():
                return
            row = self._sealed(np.concatenate((released, row.times[count:])), row.foreign)
        for cluster, times in (*row.foreign.items(), (self.cluster, row.times)):
            if cluster >= 0:
                old = mailbox.get(cluster, times)
                mailbox[cluster] = times if old is times else np.maximum(old, times)

    def collect(self, bits: int, mailbox: dict[int, Array], relaxed: bool = False) -> None:
        """Acquire the rows that an atomic variable carries. For a `relaxed` one, that waits for the next fence."""
        foreign = {~cluster if relaxed else cluster: times for cluster, times in mailbox.items()}
        self.acquire(bits, Knowledge(foreign.pop(self.cluster, self.nothing.times), foreign))

    def times_of(self, row: Knowledge, cluster: int) -> Array:
        """Return what a row knows of a cluster's columns."""
        return row.times if cluster == self.cluster else row.foreign.get(cluster, self.nothing.times)

    def known_to(self, threads: Array, cluster: int, columns: Array) -> Array:
        """Return what each thread knows of the column beside it."""
        known = np.zeros(len(threads), np.int32)
        for part, row in self.parts:
            chosen = threadsets.to_mask(part, self.threads)[threads]
            known[chosen] = self.times_of(row, cluster)[columns[chosen]]
        if cluster == self.cluster:
            own = (columns < self.own.size) & (columns % self.threads == threads)
            known[own] = np.maximum(known[own], self.own.take(columns[own]))
        return known
