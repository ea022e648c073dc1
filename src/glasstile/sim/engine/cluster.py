"""The scheduler of one cluster: blocks that run together and share their clocks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from glasstile import ir
from glasstile.diagnostics import KernelFault
from glasstile.sim.engine.block import Block
from glasstile.sim.engine.code import behind
from glasstile.sim.engine.strand import Strand, Stuck
from glasstile.sim.state import threadsets
from glasstile.sim.state.clocks import Clocks, Knowledge
from glasstile.sim.state.events import ProgramPoint, describe_loops

if TYPE_CHECKING:
    from glasstile.sim.engine.launch import Launch

_LISTED_WAITERS = 8


def _next_in(window: list[Strand]) -> Strand | None:
    """Return the strand furthest back that can go on, with all that have come to the same point."""
    if len(window) == 1:
        return window[0] if window[0].waiting is None else None
    ready = sorted(((each.progress, number, each) for number, each in enumerate(window) if each.waiting is None))
    for position, (progress, _, strand) in enumerate(ready):
        if position and progress == ready[position - 1][0]:
            continue
        for later, _, other in ready[position + 1 :]:
            if later == progress:
                strand.absorb(other)
        waits_for = strand.gathers
        if waits_for is None or strand.waived or not any(waits_for(strand, other) for other in behind(strand)):
            return strand
    return None


class Cluster:
    """`at_barrier` and `at_grid` hold the strands that wait for the whole cluster and for the whole grid.

    Of the cluster's barrier in two halves, `arrived` has the threads that have arrived in the open round, and
    `unwaited` those that have yet to wait for the round before.
    """

    def __init__(self, launch: Launch, number: int) -> None:
        info, self.launch = launch.info, launch
        firsts = [rank * info.lanes for rank in range(info.kernel.cluster)]
        live = sum(threadsets.span(first, info.kernel.threads) for first in firsts)
        groups = [] if info.kernel.per_thread else [group << first for first in firsts for group in info.groups]
        self.clocks = Clocks(number, info.lanes * len(firsts), live, groups, info.channels * len(firsts))
        self.at_barrier: list[Strand] = []
        self.arrived = self.unwaited = 0
        self._released: Knowledge | None = None  # by the arrivals of the open round
        self._completed = self.clocks.nothing  # by those of the round before
        self.at_grid: list[Strand] = []
        self.blocks = [Block(self, launch.block_index(number, rank), rank) for rank in range(len(firsts))]
        self._windows = [window for block in self.blocks for window in block.windows]

    @property
    def strands(self) -> list[Strand]:
        return [strand for window in self._windows for strand in window]

    def all_in(self, strands: list[Strand]) -> bool:
        return sum(strand.bits for strand in strands) == self.clocks.live

    def let_through(self, strands: list[Strand]) -> None:
        """Complete a barrier over all its threads."""
        self.clocks.meet(threadsets.span(0, self.clocks.threads))
        for strand in strands:
            strand.waiting = None
        strands.clear()

    def peer(self, strand: Strand, rank: int) -> Block:
        if not 0 <= rank < len(self.blocks):
            raise strand.fault("out_of_bounds", f"there is no block of rank {rank} in a cluster of {len(self.blocks)}")
        return self.blocks[rank]

    def dismantle(self) -> None:
        """Break the cycles of references, so that the blocks' memory is freed at once."""
        for block in self.blocks:
            block.dismantle()
        self.blocks = []

    def arrive(self, bits: int) -> None:
        self.arrived |= bits
        self._released = self.clocks.release(bits, self._released)
        self.recount()

    def pass_completed_round(self, bits: int) -> None:
        self.unwaited &= ~bits
        self.clocks.acquire(bits, self._completed)

    def recount(self) -> None:
        if not self.arrived:
            if self.at_barrier and self.all_in(self.at_barrier):
                self.let_through(self.at_barrier)
            return
        waiting = sum(strand.bits for strand in self.at_barrier)
        if self.clocks.live & ~self.arrived & ~waiting:
            return
        assert self._released is not None
        others = threadsets.span(0, self.clocks.threads) & ~self.arrived  # at a whole barrier, or ended
        self._completed = self.clocks.release(others, self._released) if others else self._released
        self.unwaited, self.arrived, self._released = self.arrived, 0, None
        if waiting:
            self.pass_completed_round(waiting)
        for strand in self.at_barrier:
            strand.waiting = None
        self.at_barrier.clear()

    def _run_ready(self) -> bool:
        """Run until every strand waits. Says whether any ran."""
        steps, random = self.launch.code.steps, self.launch.random
        ran, windows = False, self._windows
        while True:
            idle = True
            for window in windows if random is None else [windows[at] for at in random.permutation(len(windows))]:
                while (strand := _next_in(window)) is not None:
                    idle = False
                    try:
                        while True:
                            strand.pc += 1
                            if steps[strand.pc - 1](strand):
                                break
                    except KernelFault as fault:
                        raise self._root_cause(fault, strand) from None
                    if random is not None and random.random() < 0.5:
                        break
            if idle:
                return ran
            ran = True

    def _root_cause(self, fault: KernelFault, strand: Strand) -> KernelFault:
        """Return the fault to report. A read of never-written bytes is a race if other threads go on to write them."""
        if fault.kind == "uninitialized" and strand in strand.window:
            strand.window.remove(strand)
            try:
                self._run_ready()
            except KernelFault as later:
                return later if later.kind == "race" else fault
        return fault

    def _wake_pollers(self, also_yielded: bool) -> bool:
        woke = False
        for strand in self.strands:
            since = strand.waiting and strand.waiting.spins_since
            if since is not None and since != self.launch.changes and (also_yielded or since >= 0):
                strand.waiting, woke = None, True
        return woke

    def stop_gathering(self) -> bool:
        """Let the hindmost strand that waits for others go on alone: hardware would not have held it."""
        gathering = [strand for strand in self.strands if strand.gathers and strand.waiting is None]
        if gathering:
            min(gathering, key=lambda strand: strand.progress).waived = True
        return bool(gathering)

    def run(self) -> bool:
        """Run until it ends or needs other clusters to act. Says whether anything ran."""
        self._wake_pollers(also_yielded=True)
        ran = False
        while True:
            ran |= self._run_ready()
            if self._wake_pollers(also_yielded=False):
                continue
            if any(strand.waiting and strand.waiting.spins_since is not None for strand in self.strands):
                return ran
            if not self.stop_gathering():
                if self.clocks.live and not self.all_in(self.at_grid):
                    raise deadlock([self])
                return ran


def deadlock(clusters: list[Cluster]) -> KernelFault:
    """Say who waits for what."""
    waiters: dict[tuple[tuple[int, ...], ProgramPoint, tuple[int, ...], Stuck], int] = {}
    for strand in (strand for cluster in clusters for strand in cluster.strands):
        if strand.waiting is not None:
            key = strand.block.index, strand.waiting.site, strand.path, strand.waiting.explain()
            waiters[key] = waiters.get(key, 0) | strand.bits >> strand.block.first_thread
    listed = sorted(  # the likeliest cause first
        waiters.items(), key=lambda item: (item[0][3].kind == "deadlock", not isinstance(item[0][1].stmt, ir.Barrier))
    )[:_LISTED_WAITERS]
    locations, labels, notes = [], [], []
    for (block, site, path, stuck), bits in listed:
        who = threadsets.describe(bits)
        locations.append(site.loc)
        labels.append(", ".join(["waits", *describe_loops(site, path), who]))
        notes.append(f"{who} of block {block}: {stuck.reason}")
        for loc, label in stuck.related:
            if loc not in locations:
                locations.append(loc)
                labels.append(label)
    if len(waiters) > len(listed):
        notes.append(f"and {len(waiters) - len(listed)} more")
    first = listed[0][0][3]
    message = "no thread can go on" if first.kind == "deadlock" else "only some threads reach a barrier"
    return KernelFault(first.kind, message, *locations, labels=labels, notes=notes, fix=first.fix)
