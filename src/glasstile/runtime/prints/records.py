"""Reads a log: puts its records in the program's own order, and finds those of each print."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from glasstile.diagnostics import KernelFault
from glasstile.isa import records
from glasstile.isa.machine import Array
from glasstile.isa.records import CHUNK, KEYS, WHO, Log, Site
from glasstile.runtime.prints.printed import Printed, printed, scalars_in


def _precede(keys: Array, limit: Array) -> Array:
    """Which columns of `keys` sort before `limit`."""
    first = (keys != limit[:, None]).argmax(0)
    return keys[first, np.arange(keys.shape[1])] < limit[first]


class Reading:
    """The prints of a log that come before its first failed assertion, if any. That is `fault`."""

    def __init__(self, sites: Sequence[Site], log: Log) -> None:
        self._sites = {site.number: site for site in sites}
        self._depth = max(len(site.loops) for site in sites)
        self._length = 2 * self._depth + 6 + max(site.first_value - KEYS - len(site.loops) for site in sites)
        self.fault: KernelFault | None = None
        rows, keys = log.records, self._keys(log.records)
        if len(log.failures):
            failure = log.failures[np.lexsort(self._keys(log.failures)[::-1])[:1]]
            site = self._site(failure[0])
            self.fault = records.failure(site, failure[0], scalars_in(site, failure)[0] if site.parts else site.message)
            # The iterations of a parallel loop run side by side, so none is known to have got past the assertion.
            kept = _precede(keys, self._keys(failure)[:, 0])
            kept &= _precede(self._keys(rows, side_by_side=True), self._keys(failure, side_by_side=True)[:, 0])
            rows, keys = rows[kept], keys[:, kept]
        keys = keys[(keys != keys[:, :1]).any(1)]
        order = np.lexsort(keys[::-1]) if len(keys) else np.arange(len(rows))
        keys, self._rows = keys[:, order], rows[order]
        self._starts = np.flatnonzero(np.append(True, (keys[:, 1:] != keys[:, :-1]).any(0)))[: len(rows)]
        self._ends = np.append(self._starts[1:], len(rows))[: len(rows)]
        self.cut_short = 0
        if log.overflowed and len(rows):
            self._drop_incomplete()
        self._drop_repeated_layouts()

    def _site(self, row: Array) -> Site:
        return self._sites[int(row[WHO]) >> records.THREAD_BITS]

    def _keys(self, rows: Array, side_by_side: bool = False) -> Array:
        """`[key, record]`: the launch, the block, each loop with its count, the site, the thread, a slice's bounds."""
        keys, numbers = np.zeros((self._length, len(rows)), np.uint32), rows[:, WHO] >> records.THREAD_BITS
        order = numbers.argsort(kind="stable")
        for chosen in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(rows) else ():
            site, own = self._site(rows[chosen[0]]), rows[chosen].T
            columns = [site.launch, *own[records.BLOCK][::-1]]
            for (position, name), counts in zip(site.loops, own[KEYS:]):
                columns += [position, 0 if name and side_by_side else counts]
            columns += [site.position, *[0] * (2 * (self._depth - len(site.loops)))]
            columns.append(own[WHO] & records.NO_THREAD if site.per_thread else 0)
            for key, column in zip(keys, (*columns, *own[KEYS + len(site.loops) : site.first_value])):
                key[chosen] = column
        return keys

    def _keep(self, kept: Array) -> None:
        self._starts, self._ends = self._starts[kept], self._ends[kept]

    def _drop_incomplete(self) -> None:
        """Drop the prints that lack records. One without its opening record is counted in the log's `lost` already."""
        needed = np.zeros(max(self._sites) + 1, np.int64)
        needed[list(self._sites)] = [site.least_records for site in self._sites.values()]
        complete = self._ends - self._starts >= needed[self._rows[self._starts, WHO] >> records.THREAD_BITS]
        opened = np.maximum.reduceat(self._rows[:, CHUNK] & records.OPENS, self._starts) != 0
        self.cut_short = int(np.count_nonzero(opened & ~complete))
        self._keep(complete)

    def _drop_repeated_layouts(self) -> None:
        numbers = self._rows[self._starts, WHO] >> records.THREAD_BITS
        for site in self._sites.values():
            if site.only_layout and (same := numbers == site.number).any():
                same[same.argmax()] = False
                self._keep(~same)
                numbers = numbers[~same]

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Printed]:
        for start, end in zip(self._starts, self._ends):
            yield printed(self._site(self._rows[start]), self._rows[start:end])
