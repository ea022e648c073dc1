"""The state of one running block: its memory, its barriers and its strands."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from glasstile import ir
from glasstile.diagnostics import KernelFault
from glasstile.sim.checks.races import WIDEST_CELL_BYTES, Shadow
from glasstile.sim.engine import threadsets
from glasstile.sim.engine.storage import Place, Storage
from glasstile.sim.engine.strand import Site, Strand
from glasstile.sim.instructions.barriers import Barriers
from glasstile.sim.instructions.copies import Copies
from glasstile.sim.instructions.mbarriers import Mbarriers
from glasstile.sim.instructions.products import Operands, Products

if TYPE_CHECKING:
    from glasstile.sim.engine.clocks import Clocks
    from glasstile.sim.engine.cluster import Cluster
    from glasstile.sim.engine.launch import Launch
    from glasstile.sim.engine.plan import Plan


class Block:
    """Its threads are those from `first_thread` on of its cluster.

    returned    The threads that have executed `Return`, and the lanes that only fill up the last warp.
    incomplete  The tile operations that some threads have yet to reach, with those threads.
    steps       Towards the step limit.
    """

    plan: Plan
    launch: Launch
    clocks: Clocks
    index: tuple[int, int, int]
    first_thread: int

    def __init__(self, cluster: Cluster, index: tuple[int, int, int], rank: int) -> None:
        launch = cluster.launch
        plan = self.plan = launch.plan
        self.cluster, self.launch, self.clocks, self.settings = cluster, launch, cluster.clocks, plan.settings
        self.index, self.first_thread, self.sites = index, rank * plan.lanes, launch.code.sites
        self.bits = threadsets.span(self.first_thread, plan.kernel.threads)
        self.returned = threadsets.span(self.first_thread, plan.lanes) & ~self.bits
        self.incomplete: dict[tuple[int, ...], tuple[Site, int]] = {}
        self.steps = 0
        self.lane_numbers = np.arange(plan.lanes)
        self._shared = Storage.fresh(plan.shared_bytes)
        if plan.settings.check:
            self._shared.shadow = Shadow(plan.shared_bytes, lasting=False)
        self._places = launch.places.copy()
        self.barriers, self.mbarriers = Barriers(self), Mbarriers(self)
        self.copies, self.products = Copies(self), Products(self)
        self.windows = [self._window(first) for first in range(0, plan.lanes, plan.window)]

    def _window(self, first: int) -> list[Strand]:
        plan = self.plan
        window: list[Strand] = []
        threads = np.arange(first, min(first + plan.window, plan.lanes), dtype=np.int32)
        env = {**self.launch.env, **dict(zip(ir.BLOCK, map(np.int32, self.index))), ir.THREAD: threads}
        window.append(Strand(self, window, threads, env))
        if threads[-1] >= plan.kernel.threads:
            window[0].restrict(threads < plan.kernel.threads)
        return window

    def place(self, buffer: ir.Buffer) -> Place:
        found = self._places.get(buffer)
        if found is None:
            found = self._places[buffer] = self._allocate(buffer)
        return found

    def _allocate(self, buffer: ir.Buffer) -> Place:
        if buffer.scope is ir.Scope.SHARED:
            return Place(buffer, self._shared, *self.plan.shared[buffer.root])
        if buffer.base is not None:
            root = self.place(buffer.base)
            return Place(buffer, root.storage, 0, root.end, pitch_bytes=root.pitch_bytes)
        size_bytes = ir.ceildiv(buffer.size_bytes, WIDEST_CELL_BYTES) * WIDEST_CELL_BYTES
        is_local = buffer.scope is ir.Scope.LOCAL
        storage = Storage.fresh(size_bytes * (self.plan.lanes if is_local else 1))
        if self.settings.check and buffer in self.plan.product_roots:
            storage.operands = Operands(len(storage.bytes), needs_fence=is_local)
        return Place(buffer, storage, 0, buffer.size_bytes, pitch_bytes=size_bytes * is_local)

    def shared_place(self, root: ir.Buffer | None) -> Place:
        """That of a root, or else of all shared memory."""
        if root is not None:
            return self.place(root)
        key: Any = ir.Scope.SHARED
        if key not in self._places:
            size_bytes, tenants = self.plan.shared_bytes, tuple(map(self.place, self.plan.shared))
            everything = ir.Buffer("shared memory", ir.UINT8, (size_bytes,), ir.Scope.SHARED)
            self._places[key] = Place(everything, self._shared, 0, size_bytes, tenants=tenants)
        return self._places[key]

    @property
    def has_ended(self) -> bool:
        return not self.clocks.live & self.bits

    def end(self, strand: Strand, returned: bool) -> bool:
        """The last step of a strand."""
        strand.window.remove(strand)
        self.clocks.live &= ~strand.bits
        if returned:
            self.returned |= strand.bits
            self.barriers.recount()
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
        self.copies.check_end()
        self.mbarriers.check_end()
