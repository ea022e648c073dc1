"""The race checker for one piece of memory.

Each cell remembers its last write as a *stamp*, a number that stands for one lane of one event. The other accesses wait
in logs until a write covers them or every thread knows of them. Most checks end at a test of a whole event against one
row of the clocks; only the rest compare addresses.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum

import numpy as np

from glasstile.isa.machine import Array
from glasstile.sim.checks import reports
from glasstile.sim.checks.history import Clash, Log, Stamps, Table
from glasstile.sim.state.clocks import Clocks
from glasstile.sim.state.events import Event, Footprint, Use

WIDEST_CELL_BYTES = 16
_FRESH_RECORDS = 128  # enough for the reads of a deep ring, which leave the log as their slots are refilled
_ARCHIVE_ENTRIES = 1 << 20  # beyond this, a global tensor keeps one reader for each cell
_READS = (Use.READ, Use.PEEK)
_RIVALS = {Use.READ: (Use.UPDATE,), Use.UPDATE: (Use.READ, Use.WRITE), Use.PEEK: (), Use.WRITE: tuple(Use)}


class _Displaced(Enum):
    """A write to lasting memory that is no longer the last: the next one stored the same bits, or others."""

    REPEATED, REPLACED = range(2)


class Shadow:
    """The accesses so far to a block's shared memory, or to global tensors that overlap.

    The logs hold one cluster's accesses. In `lasting` memory, which other clusters see too, what leaves a log is kept
    in a table with one stamp for each cell, and so is a write that another displaces. The log of writes has those that
    an equal write displaced.
    """

    def __init__(self, size_bytes: int, lasting: bool) -> None:
        self._size_bytes, self._lasting = size_bytes, lasting
        self.forget()

    def forget(self) -> None:
        """Drop the history, as after a barrier that orders everything so far before everything to come."""
        self._granule = WIDEST_CELL_BYTES
        self._stamps = Stamps()
        self._tables: dict[Use | _Displaced, Table] = {}
        self._logs: dict[Use, Log] = {}
        self._cluster = -1

    def _table(self, use: Use | _Displaced) -> Table:
        if use not in self._tables:
            self._tables[use] = Table(self._size_bytes, self._granule)
        return self._tables[use]

    def _keep(self, use: Use | _Displaced, footprint: Footprint, stamps: Array | int) -> None:
        """Record an access in the cells that have none yet. The oldest is the likeliest to be another block's."""
        table, cells = self._table(use), footprint.cells(self._granule)
        old = table[cells]
        table[cells] = np.where(old, old, self._per_cell(footprint, stamps))

    def _per_cell(self, footprint: Footprint, stamps: Array | int) -> Array | int:
        count = footprint.width // self._granule
        return stamps if isinstance(stamps, int) or count == 1 else np.repeat(stamps, count)

    def _retire(self, use: Use, records: list[tuple[Event, Footprint]], archive: dict[int, Array]) -> None:
        if self._lasting and use is not Use.WRITE:
            for width, (starts, _, stamps) in archive.items():
                self._keep(use, Footprint(starts, width), stamps)
            for event, footprint in records:
                self._keep(use, footprint, self._stamps.issue(event, footprint.lanes))

    def _log(self, use: Use, event: Event, footprint: Footprint, clocks: Clocks) -> None:
        log = self._logs.get(use) or self._logs.setdefault(use, Log(self._stamps))
        # Equal stores return to the log once for each store that they meet, and would multiply there.
        log.fresh.append((event, footprint.distinct() if use is Use.WRITE else footprint))
        if len(log.fresh) > _FRESH_RECORDS:
            everyone = clocks.view(clocks.live)
            records, log.fresh = log.fresh, []
            settled: list[tuple[Event, Footprint]] = []
            for record in records:
                (settled if record[0].known(clocks, everyone) else log.fresh).append(record)
            self._retire(use, settled, {})
            if len(log.fresh) > _FRESH_RECORDS * 3 // 4:
                log.archive_fresh()
            if self._lasting and sum(rows.shape[1] for rows in log.archive.values()) > _ARCHIVE_ENTRIES:
                self._retire(use, [], log.archive)
                log.archive = {}

    def access(self, event: Event, new: Footprint, clocks: Clocks, data: Callable[[], Array] | None = None) -> None:
        """Check an access and record it. A write gives its `data`, `[entry, byte]`, before memory changes."""
        if event.cluster != self._cluster:
            for use, log in self._logs.items():
                self._retire(use, log.fresh, log.archive)
            self._cluster, self._logs = event.cluster, {}
        if new.alignment < self._granule:
            for table in self._tables.values():
                table.split_cells(self._granule // new.alignment)
            self._granule = new.alignment
        view, proxy = clocks.view(event.agent.bits), event.agent.proxy

        def settled(old: Event) -> bool:
            queued = old.agent.engine == reports.PRODUCT and old.agent.column == event.agent.column
            return (queued and old.cluster == event.cluster) or old.known(clocks, view, proxy)

        rivals, cells = _RIVALS[event.use], new.cells(self._granule)
        last = self._tables[Use.WRITE][cells] if Use.WRITE in self._tables else None
        clashes = []
        for sort, table in self._tables.items():
            if sort is Use.WRITE or sort in rivals or (isinstance(sort, _Displaced) and Use.WRITE in rivals):
                stamps = last if sort is Use.WRITE and last is not None else table[cells]
                for found in self._stamps.decode(stamps, settled):
                    clashes.append(self._clash_at(new, *found, replaced=sort is _Displaced.REPLACED))
        for use, log in self._logs.items():
            if use in rivals:
                clashes += log.meeting(new, settled, overwrite=data is not None)
        if clashes:
            self._judge(clashes, event, new, clocks, data)
        if data is None:
            return self._log(event.use, event, new, clocks)
        if self._lasting and last is not None and last.any():
            self._displace(last, event, new, data)
        self._write(event, new, clocks, data)

    def _clash_at(self, new: Footprint, event: Event, positions: Array, lanes: Array, replaced: bool = False) -> Clash:
        entries, within = np.divmod(positions, new.width // self._granule)
        return Clash(event, lanes, entries, new.starts[entries] + within * self._granule, replaced)

    def _judge(
        self, clashes: list[Clash], event: Event, new: Footprint, clocks: Clocks, data: Callable[[], Array] | None
    ) -> None:
        """Raise for the first clash that is a race. Equal stores are none, nor is a read that follows one of them."""
        twins: list[Clash] = []
        for clash in sorted(clashes, key=lambda each: each.event.use is not Use.WRITE):
            old = clash.event
            ordered = old.precedes(clocks, clash.lanes, event, new.lanes_at(clash.entries), event.agent.proxy)
            if ordered.all():
                continue
            clash = clash.only(~ordered)
            harmless = np.zeros(len(clash.lanes), np.bool_)
            if data and old.use is Use.WRITE and not clash.replaced:
                harmless = self._same_bits(clash, event, new, data)
                twins.append(clash)
            elif data and old.use in _READS:
                earlier = [twin.addresses for twin in twins if twin.event.serial < old.serial]
                if earlier:
                    harmless = np.isin(clash.addresses, np.concatenate(earlier))
            elif old.use is Use.WRITE and event.use in _READS:
                harmless = self._wrote_too(clash, event, new, clocks)
            if not harmless.all():
                clash = clash.only(~harmless)
                lanes, later_lanes = clash.lanes[:1], new.lanes_at(clash.entries[:1])
                unfenced = bool(old.precedes(clocks, lanes, event, later_lanes, proxy=False)[0])
                raise reports.race(old, int(lanes[0]), event, int(later_lanes[0]), int(clash.addresses[0]), unfenced)
        for twin in twins:
            if twin.event.cluster == event.cluster:
                self._log(Use.WRITE, twin.event, Footprint(twin.addresses, self._granule, twin.lanes), clocks)

    def _displace(self, last: Array, event: Event, new: Footprint, data: Callable[[], Array]) -> None:
        """Keep the first repeated and the first replaced of the `last` writes, for later blocks to race with."""
        replaced = self._tables.get(_Displaced.REPLACED)
        if replaced is not None and replaced[new.cells(self._granule)].all():
            return
        positions = np.flatnonzero(last)
        written = self._clash_at(new, event, positions, positions)
        same = self._same_bits(written, event, new, data)
        for sort, chosen in ((_Displaced.REPEATED, same), (_Displaced.REPLACED, ~same)):
            if chosen.any():
                self._keep(sort, Footprint(written.addresses[chosen], self._granule), last[positions[chosen]])

    def _same_bits(self, clash: Clash, event: Event, new: Footprint, data: Callable[[], Array]) -> Array:
        storage = event.place.storage
        addresses = clash.addresses[:, None] + np.arange(self._granule)
        written = data()[clash.entries[:, None], addresses - new.starts[clash.entries, None]]
        return (written == storage.bytes[addresses - storage.shadow_offset]).all(1)

    def _wrote_too(self, clash: Clash, event: Event, new: Footprint, clocks: Clocks) -> Array:
        """Return the entries whose reader is ordered after another write of the same bits."""
        excused = np.zeros(len(new.starts), np.bool_)
        if Use.WRITE in self._logs:
            for twin in self._logs[Use.WRITE].meeting(new, lambda _: False, overwrite=False):
                ordered = twin.event.precedes(clocks, twin.lanes, event, new.lanes_at(twin.entries), event.agent.proxy)
                excused[twin.entries[ordered]] = True
        return excused[clash.entries]

    def _write(self, event: Event, new: Footprint, clocks: Clocks, data: Callable[[], Array]) -> None:
        cells, table = new.cells(self._granule), self._table(Use.WRITE)
        stamps = self._per_cell(new, self._stamps.issue(event, new.lanes))
        table[cells] = stamps
        if new.lanes is None or (table[cells] == stamps).all():
            return
        order = new.starts.argsort(kind="stable")
        twins = np.flatnonzero(np.diff(new.starts[order]) == 0)
        first, second, written = order[twins], order[twins + 1], data()
        differ = (written[first] != written[second]).any(1) & (new.lanes[first] != new.lanes[second])
        if differ.any():
            a, b = first[differ][0], second[differ][0]
            raise reports.race(event, int(new.lanes[a]), event, int(new.lanes[b]), int(new.starts[a]), False)
        self._log(Use.WRITE, event, new.only(first), clocks)
