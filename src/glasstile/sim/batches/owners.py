"""The race checker for the tensors of a fused kernel, in which the blocks are iterations of parallel loops."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from glasstile.isa.machine import Array
from glasstile.sim.checks.history import Table
from glasstile.sim.checks.races import Shadow
from glasstile.sim.state.clocks import Clocks
from glasstile.sim.state.events import Event, Footprint
from glasstile.sim.state.storage import Storage

_SEVERAL = np.iinfo(np.uint32).max
_PAGE_BITS = 16


class BlocksMeet(Exception):
    """One block touches an element that another writes. Whether that is a race is for a run of single blocks to say."""


class Owners:
    """Keeps, for each cell of `granule` bytes, the block that wrote it and the block that read it, counted from 1.

    The cluster `n` that is running stands for `count` blocks from `first + n * count` on. Within a block, a `Shadow`
    finds the races. Each page is saved before it is first written, so that `undo` can restore the tensors.
    """

    def __init__(self, size_bytes: int, granule: int, check: bool) -> None:
        self.first, self.count = 0, 1
        self._granule, self._writers, self._readers = granule, Table(size_bytes, granule), Table(size_bytes, granule)
        self._within_blocks = Shadow(size_bytes, lasting=False) if check else None
        self._batch = -1
        self._saved: dict[tuple[Storage, int], list[tuple[Array, Array]]] = {}

    def forget(self) -> None:
        if self._within_blocks is not None:
            self._within_blocks.forget()

    def access(self, event: Event, new: Footprint, clocks: Clocks, data: Callable[[], Array] | None = None) -> None:
        if (batch := self.first + event.cluster * self.count) != self._batch:
            self._batch = batch
            self.forget()
        assert new.lanes is not None, "a fused kernel accesses tensors in parallel loops only"
        if new.alignment < self._granule:
            raise BlocksMeet
        cells = new.cells(self._granule)
        blocks = (new.lanes // (event.agent.lanes // self.count) + (batch + 1)).astype(np.uint32)
        blocks = np.repeat(blocks, new.width // self._granule)
        writers, readers = self._writers[cells], self._readers[cells]
        if ((writers != 0) & (writers != blocks)).any():
            raise BlocksMeet
        is_read_by_other = (readers != 0) & (readers != blocks)
        if data is None:
            self._readers[cells] = blocks
            if (shared := is_read_by_other | (self._readers[cells] != blocks)).any():
                self._readers[np.r_[cells][shared]] = _SEVERAL
        else:
            self._writers[cells] = blocks
            if (is_read_by_other | (self._writers[cells] != blocks)).any():
                raise BlocksMeet
            self._save(event.place.storage, new)
        if self._within_blocks is not None:
            self._within_blocks.access(event, new, clocks, data)

    def _save(self, storage: Storage, written: Footprint) -> None:
        starts = written.starts - storage.shadow_offset
        pages = np.append(starts >> _PAGE_BITS, starts + (written.width - 1) >> _PAGE_BITS)
        for page in set(pages[np.append(True, pages[1:] != pages[:-1])].tolist()):
            if (storage, page) not in self._saved:
                span = slice(page << _PAGE_BITS, page + 1 << _PAGE_BITS)
                arrays = (each[span] for each in (storage.bytes, storage.marks) if each is not None)
                self._saved[storage, page] = [(each, each.copy()) for each in arrays]

    def undo(self) -> None:
        """Restore the saved pages, the latest first, since tensors may overlap."""
        for pairs in reversed(self._saved.values()):
            for array, old in pairs:
                array[...] = old
