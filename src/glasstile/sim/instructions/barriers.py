"""Hardware barriers, over a warp, some warps, a block, a cluster or the grid (PTX ISA, "bar")."""

from __future__ import annotations

from dataclasses import dataclass, field

from glasstile import ir
from glasstile.diagnostics import KernelFault
from glasstile.isa.nvidia.sync import ClusterArrive, ClusterBarrier, ClusterWait
from glasstile.sim.engine.block import Block, Unit
from glasstile.sim.engine.code import Builder, compiles
from glasstile.sim.engine.strand import Strand, Stuck, Wait
from glasstile.sim.state import threadsets
from glasstile.sim.state.clocks import Knowledge
from glasstile.sim.state.events import ProgramPoint

_MOVE_IT = "move the barrier out of the branch or loop that only some threads take"


@dataclass
class _Round:
    """The arrivals since a barrier last completed. A warp counts once all its threads have arrived."""

    count: int | None
    warps: int = 0
    stragglers: int = 0  # the threads of warps that do not count yet
    arrivals: list[tuple[ProgramPoint, int]] = field(default_factory=list)
    waiters: list[Strand] = field(default_factory=list)
    knowledge: Knowledge | None = None

    @property
    def bits(self) -> int:
        total = 0
        for _, bits in self.arrivals:
            total |= bits
        return total


class Barriers(Unit):
    """A block's numbered barriers."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._warp = block.info.chip.warp_size
        self._rounds: dict[int, _Round] = {}
        self._mixed: list[
            tuple[ProgramPoint, int]
        ] = []  # the first round of the whole block that met on different lines

    def _who(self, bits: int) -> str:
        return threadsets.describe(bits >> self._block.first_thread)

    def arrive(self, strand: Strand, number: int, count: int | None, wait: bool) -> None:
        block = self._block
        if not 0 <= number < block.info.chip.barriers or not (count is None or 0 < count <= block.info.lanes):
            raise strand.fault(
                "divergent_barrier",
                f"barrier {number} for {count or 'all'} threads does not exist in this block",
                fix=f"use a number below {block.info.chip.barriers}, and count only the block's threads",
            )
        if wait and count is None and number not in self._rounds and strand.bits == block.bits & ~block.returned:
            return block.clocks.meet(block.bits)
        current = self._rounds.setdefault(number, _Round(count))
        if self._needed(current) != self._needed(_Round(count)):
            raise self._mismatch(
                f"barrier {number} is given two different thread counts", current, strand, "use one count"
            )
        for team in threadsets.teams(strand.bits, self._warp):
            if any(
                site.stmt is not strand.site.stmt and bits & team & current.stragglers
                for site, bits in current.arrivals
            ):
                raise self._mismatch("the threads of one warp wait at different barriers", current, strand, _MOVE_IT)
        current.arrivals.append((strand.site, strand.bits))
        current.stragglers |= strand.bits
        current.knowledge = block.clocks.release(strand.bits, current.knowledge)
        if wait:
            current.waiters.append(strand)
            strand.waiting = Wait(strand.site, lambda: self._explain(number, current))
        self._count(number, current)

    def _mismatch(self, message: str, current: _Round, strand: Strand, fix: str) -> KernelFault:
        arrivals = [(strand.site, strand.bits), *current.arrivals]
        return KernelFault(
            "divergent_barrier",
            message,
            *(site.loc for site, _ in arrivals),
            labels=[self._who(bits) for _, bits in arrivals],
            notes=[f"in block {self._block.index}"],
            fix=fix,
        )

    def _needed(self, current: _Round) -> int:
        """Return how many warps must arrive."""
        if current.count is not None:
            return ir.ceildiv(current.count, self._warp)
        return len(threadsets.teams(self._block.bits & ~self._block.returned, self._warp))

    def _count(self, number: int, current: _Round) -> None:
        block = self._block
        for team in threadsets.teams(current.stragglers, self._warp):
            if not team & ~current.stragglers & ~block.returned:
                current.warps += 1
                current.stragglers &= ~team
        needed = self._needed(current)
        if current.warps < needed:
            return
        site, bits = current.arrivals[-1]
        if current.warps > needed and current.count is not None:
            raise KernelFault(
                "divergent_barrier",
                f"{current.warps * self._warp} threads arrive at barrier {number}, which counts {current.count}",
                site.loc,
                labels=[self._who(bits)],
                notes=[f"in block {block.index}"],
                fix="give each set of threads a barrier of its own, or count them all",
            )
        del self._rounds[number]
        if current.count is None and not self._mixed and any(each.loc != site.loc for each, _ in current.arrivals):
            self._mixed = current.arrivals
        knowledge = block.clocks.release(block.returned, current.knowledge) if block.returned else current.knowledge
        if current.waiters and knowledge is not None:
            block.clocks.acquire(sum(strand.bits for strand in current.waiters), knowledge)
        for strand in current.waiters:
            strand.waiting = None

    def recount(self) -> None:
        """Complete the barriers that were waiting only for threads which have now returned."""
        for number, current in list(self._rounds.items()):
            self._count(number, current)

    def _explain(self, number: int, current: _Round) -> Stuck:
        block = self._block
        missing = block.bits & ~block.returned & ~current.bits
        if current.count is not None:
            missing &= sum(threadsets.teams(current.stragglers, self._warp))
            if not missing:
                reason = f"barrier {number} has {current.warps * self._warp} of its {current.count} arrivals"
                return Stuck("deadlock", reason, "make the count equal to the number of threads that arrive")
        if ended := missing & ~block.clocks.live:
            related = tuple(
                (site.loc, f"met the other barrier earlier, {self._who(bits)}") for site, bits in self._mixed
            )
            return Stuck("divergent_barrier", f"{self._who(ended)} ended without reaching it", _MOVE_IT, related)
        reason = f"barrier {number} still needs {self._who(missing)}"
        return Stuck("deadlock", reason, "a barrier for the whole block must not stand where other threads wait for it")


@compiles(ir.Barrier)
def _barrier(builder: Builder, stmt: ir.Barrier) -> None:
    operands = [builder.clean(each, "names a barrier") for each in (stmt.id, stmt.count) if each is not None]

    def barrier(strand: Strand) -> bool:
        for part, (number, *count) in strand.split(*(operand(strand) for operand in operands)):
            Barriers.of(part.block).arrive(part, number, count[0] if count else None, stmt.wait)
        return strand.waiting is not None or len(strand.window) > 1

    builder.emit(barrier)


@compiles(ClusterBarrier, ClusterArrive, ClusterWait)
def _cluster_barrier(builder: Builder, stmt: ir.Call) -> None:
    stuck = Stuck("deadlock", "the other threads of the cluster do not reach this barrier", _MOVE_IT)
    arrives, waits = (not isinstance(stmt.instruction, each) for each in (ClusterWait, ClusterArrive))

    def barrier(strand: Strand) -> bool:
        cluster = strand.block.cluster
        between = cluster.arrived | cluster.unwaited
        if strand.bits & (between if arrives else ~between):
            what = (
                "arrives at the cluster's barrier twice" if arrives else "waits for the cluster without having arrived"
            )
            fix = "let each thread run `T.cluster_arrive()` and `T.cluster_wait()` in turn"
            raise strand.fault("divergent_barrier", f"a thread {what}", fix=fix)
        if not waits:
            cluster.arrive(strand.bits)
        elif not arrives and not strand.bits & cluster.arrived:
            cluster.pass_completed_round(strand.bits)
        else:
            strand.waiting = Wait(strand.site, lambda: stuck)
            cluster.at_barrier.append(strand)
            cluster.recount()
        return True

    builder.emit(barrier)


@compiles(ir.GridBarrier)
def _grid_barrier(builder: Builder, stmt: ir.GridBarrier) -> None:
    """Its atomics take time that grows with the square of the blocks, so they run only under a `seed`."""
    settings = builder.info.settings
    if isinstance(stmt, ir.ExpandedGridBarrier) and settings.seed is not None and settings.blocks is None:
        return builder.body(stmt.body)

    def explain(block: Block) -> Stuck:
        if ended := block.bits & ~block.returned & ~block.clocks.live:
            who = threadsets.describe(ended >> block.first_thread)
            return Stuck("divergent_barrier", f"{who} ended without reaching it", _MOVE_IT)
        return Stuck("deadlock", "not every thread of every block reaches this grid barrier", _MOVE_IT)

    def barrier(strand: Strand) -> bool:
        strand.waiting = Wait(strand.site, lambda: explain(strand.block))
        strand.block.cluster.at_grid.append(strand)
        return True

    builder.emit(barrier)
