"""The state of one running block: its memory, its barriers and its strands."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from glasstile import ir
from glasstile.diagnostics import KernelFault
from glasstile.sim.checks.races import WIDEST_CELL_BYTES, Shadow
from glasstile.sim.engine.strand import Strand
from glasstile.sim.state import threadsets
from glasstile.sim.state.events import ProgramPoint
from glasstile.sim.state.storage import BoundBuffer, Storage

if TYPE_CHECKING:
    from glasstile.sim.engine.cluster import Cluster
    from glasstile.sim.engine.kernel_info import KernelInfo
    from glasstile.sim.engine.launch import Launch
    from glasstile.sim.state.clocks import Clocks


_U = TypeVar("_U", bound="Unit")


class Unit:
    """The state of some hardware in one block, such as its barriers. `of` makes it when it is first used."""

    def __init__(self, block: Block) -> None:
        self._block, self._clocks = block, block.clocks

    @classmethod
    def of(cls: type[_U], block: Block) -> _U:
        found = block.units.get(cls)
        if found is None:
            found = block.units[cls] = cls(block)
        return found

    def recount(self) -> None:
        """Called when some threads have returned."""

    def check_end(self) -> None:
        """Raise a fault if the block must not end in this state."""


class Block:
    """Its threads are those from `first_thread` on of its cluster.

    returned    The threads that have executed `Return`, and the lanes that only fill up the last warp.
    incomplete  The tile operations that some threads have yet to reach, with those threads.
    steps       Towards the step limit.
    """

    info: KernelInfo
    launch: Launch
    clocks: Clocks
    index: tuple[int, int, int]
    first_thread: int

    def __init__(self, cluster: Cluster, index: tuple[int, int, int], rank: int) -> None:
        launch = cluster.launch
        info = self.info = launch.info
        self.cluster, self.launch, self.clocks, self.settings = cluster, launch, cluster.clocks, info.settings
        self.index, self.first_thread, self.sites = index, rank * info.lanes, launch.code.sites
        self.bits = threadsets.span(self.first_thread, info.kernel.threads)
        self.returned = threadsets.span(self.first_thread, info.lanes) & ~self.bits
        self.incomplete: dict[tuple[int, ...], tuple[ProgramPoint, int]] = {}
        self.steps = 0
        self.lane_numbers = np.arange(info.lanes)
        self._shared = Storage.fresh(info.shared_bytes)
        if info.settings.check:
            self._shared.shadow = Shadow(info.shared_bytes, lasting=False)
        self._places = launch.places.copy()
        self.units: dict[type[Unit], Any] = {}
        self.windows = [self._window(first) for first in range(0, info.lanes, info.window)]

    def _window(self, first: int) -> list[Strand]:
        info = self.info
        window: list[Strand] = []
        threads = np.arange(first, min(first + info.window, info.lanes), dtype=np.int32)
        env = {**self.launch.env, **dict(zip(ir.BLOCK, map(np.int32, self.index))), ir.THREAD: threads}
        window.append(Strand(self, window, threads, env))
        if threads[-1] >= info.kernel.threads:
            window[0].restrict(threads < info.kernel.threads)
        return window

    def place(self, buffer: ir.Buffer) -> BoundBuffer:
        found = self._places.get(buffer)
        if found is None:
            found = self._places[buffer] = self._allocate(buffer)
        return found

    def _allocate(self, buffer: ir.Buffer) -> BoundBuffer:
        if buffer.scope is ir.Scope.SHARED:
            return BoundBuffer(buffer, self._shared, *self.info.shared[buffer.root])
        if buffer.base is not None:
            root = self.place(buffer.base)
            return BoundBuffer(buffer, root.storage, 0, root.end, pitch_bytes=root.pitch_bytes)
        size_bytes = ir.ceildiv(buffer.size_bytes, WIDEST_CELL_BYTES) * WIDEST_CELL_BYTES
        is_local = buffer.scope is ir.Scope.LOCAL
        storage = Storage.fresh(size_bytes * (self.info.lanes if is_local else 1))
        if self.settings.check and (make_guard := self.launch.code.guards.get(buffer)):
            storage.guard = make_guard(len(storage.bytes))
        return BoundBuffer(buffer, storage, 0, buffer.size_bytes, pitch_bytes=size_bytes * is_local)

    def shared_place(self, root: ir.Buffer | None) -> BoundBuffer:
        """Return the bound buffer of a shared root, or without one a buffer over all shared memory."""
        if root is not None:
            return self.place(root)
        key: Any = ir.Scope.SHARED
        if key not in self._places:
            size_bytes, tenants = self.info.shared_bytes, tuple(map(self.place, self.info.shared))
            everything = ir.Buffer("shared memory", ir.UINT8, (size_bytes,), ir.Scope.SHARED)
            self._places[key] = BoundBuffer(everything, self._shared, 0, size_bytes, tenants=tenants)
        return self._places[key]

    @property
    def has_ended(self) -> bool:
        return not self.clocks.live & self.bits

    def end(self, strand: Strand, returned: bool) -> bool:
        """End a strand, and check the block if that was its last."""
        strand.window.remove(strand)
        self.clocks.live &= ~strand.bits
        if returned:
            self.returned |= strand.bits
            for unit in self.units.values():
                unit.recount()
        self.cluster.recount()
        if self.has_ended and self.settings.check:
            self._check_end()
        return True

    def dismantle(self) -> None:
        self._shared.shadow = None
        self.__dict__.clear()

    def _check_end(self) -> None:
        for site, missing in self.incomplete.values():
            if missing:  # threads that returned early count too: on a GPU their share is left undone
                who = threadsets.describe(missing >> self.first_thread)
                raise KernelFault(
                    "divergent_barrier",
                    "only some threads of the group reach a tile operation",
                    site.loc,
                    labels=[f"never reached by {who}"],
                    notes=[f"in block {self.index}"],
                    fix="move it out of the branch, or branch on a value that all the threads share",
                )
        for unit in self.units.values():
            unit.check_end()
