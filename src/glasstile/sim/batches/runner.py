"""Run a launch in batches of fused blocks. If anything is amiss, undo it, so that single blocks can say what."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from glasstile import ir
from glasstile.diagnostics import KernelFault
from glasstile.sim.batches.fuse import elements_per_block, fused
from glasstile.sim.batches.owners import BlocksMeet, Owners
from glasstile.sim.engine.code import Builder
from glasstile.sim.engine.kernel_info import KernelInfo
from glasstile.sim.engine.launch import Launch
from glasstile.sim.state.storage import Storage, shadow_bytes

_BATCH_ELEMENTS = 1 << 18  # enough to hide the interpreter's own time, and few enough to stay in the cache
_FEWEST_BLOCKS = 8  # in a batch
_KEPT_GRIDS = 8


class _Part(NamedTuple):
    """A fused kernel, whose blocks each run `count` blocks from the `first` on."""

    code: Builder
    first: int
    count: int  # type: ignore[assignment]  # hides `tuple.count`


def _owners_of(storages: list[Storage], launch: Launch) -> Owners:
    granule = min(each.buffer.dtype.bytes for each in launch.places.values() if each.storage in storages)
    return Owners(shadow_bytes(storages), granule, launch.info.settings.check)


class Batches:
    """The fused forms of one kernel, by grid. A grid that had to be undone has none, and is not tried again."""

    def __init__(self, info: KernelInfo, compile_kernel: Callable[[ir.Kernel], Builder]) -> None:
        self._kernel, self._compile, settings = info.kernel, compile_kernel, info.settings
        follows_blocks = settings.observer or settings.report_edges or settings.find_nan or info.jitter
        orders_blocks = settings.seed is not None or settings.blocks is not None or settings.workers > 1
        self._most = 0 if follows_blocks or orders_blocks else int(_BATCH_ELEMENTS // elements_per_block(info.kernel))
        self._parts: dict[tuple[int, int, int], list[_Part]] = {}

    def _split(self, grid: tuple[int, int, int]) -> list[_Part]:
        """Return batches of one size, and a last one that also takes the remaining blocks."""
        total = math.prod(grid)
        if min(total, self._most) < _FEWEST_BLOCKS or total >= 1 << 31:
            return []
        batches = ir.ceildiv(total, self._most)
        count = total // batches
        batches, rest = divmod(total, count)
        last = count * (batches - 1)
        shapes = [(0, count, batches - 1), (last, count + rest, 1)] if rest else [(0, count, batches)]
        parts = []
        for first, count, batches in shapes:
            if (kernel := fused(self._kernel, grid, first, count, batches)) is None:
                return []
            parts.append(_Part(self._compile(kernel), first, count))
        return parts

    def run(self, launch: Launch, on_end: Callable[[int], object]) -> bool:
        """Run the whole launch and return true, or leave the tensors as they were. `on_end` counts blocks."""
        if (parts := self._parts.get(launch.grid)) is None:
            if len(self._parts) >= _KEPT_GRIDS:
                self._parts.clear()
            parts = self._parts[launch.grid] = self._split(launch.grid)
        if not parts:
            return False
        checkers = [_owners_of(storages, launch) for storages in launch.written]
        shadows = {storage: storage.shadow for storages in launch.written for storage in storages}
        for storages, owners in zip(launch.written, checkers):
            for storage in storages:
                storage.shadow = owners
        try:
            for part in parts:
                for owners in checkers:
                    owners.first, owners.count = part.first, part.count
                batches = launch.with_code(part.code)
                batches.run(batches.clusters(), partial(on_end, part.count))
        except (KernelFault, BlocksMeet):
            for owners in checkers:
                owners.undo()
            self._parts[launch.grid] = []
            return False
        finally:
            for storage, shadow in shadows.items():
                storage.shadow = shadow
        return True
