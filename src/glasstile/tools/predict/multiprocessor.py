"""One multiprocessor, on which the warpgroups of the resident blocks compete for the pipes and wait for each other.

It is a discrete-event simulation in cycles. Each warpgroup is a generator that yields when time has passed, and the one
that is furthest behind goes next. The multiprocessor has a fixed share of L2's and the memory's bandwidth.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from glasstile import ir
from glasstile.diagnostics import NOWHERE, Location
from glasstile.isa.cards import Card
from glasstile.isa.nvidia import copies, sync, tcgen05, wgmma
from glasstile.tools.predict.caches import Flow
from glasstile.tools.predict.steps import Control, Signal, Step, Transfer, Work
from glasstile.tools.predict.survey import ASSUMED_TRIPS, EXITS, assumed_arm
from glasstile.tools.predict.values import Values

_MOST_STEPS = 24_000  # that are run. The rest of the work is taken to go at the pace of their second half
_MOST_EVENTS = 6000
_BURST_CYCLES = 2000  # of memory bandwidth that an idle multiprocessor saves up, since the others are out of step
_STORE_BACKLOG = 400  # cycles of stores that may be queued before a warp must wait

_Run: TypeAlias = Generator[bool, None, Any]  # it yields whether it can go on


class Event(NamedTuple):
    """A predicted span of cycles. `kind` is "load", "store", "product", "math" or "wait"."""

    block: int
    role: str
    location: Location
    kind: str
    start: float
    end: float
    waits_for: Location | None = None


class Group(NamedTuple):
    """The steps of the warps that start at `thread`."""

    role: str
    thread: int
    threads: int
    steps: list[Step]


_Due: TypeAlias = tuple[float, Location]  # when something is complete, and its line


@dataclass
class _Barrier:
    """A hardware barrier or an mbarrier. A phase is known to be complete as soon as all that it needs has started."""

    phase: int = 0
    arrived: int = 0
    bytes_due: float = 0
    latest: _Due = (0, NOWHERE)
    done: _Due = (0, NOWHERE)
    waiting: list[_Actor] = field(default_factory=list)


@dataclass
class _Block:
    index: int
    live: int  # threads
    end: float = 0
    barriers: dict[Any, _Barrier] = field(default_factory=dict)


class _Groups:
    """Asynchronous work that is committed in groups, which complete in order."""

    def __init__(self) -> None:
        self.open: _Due = (0, NOWHERE)
        self.committed: deque[_Due] = deque()

    def wait(self, pending: int) -> _Due:
        return max((self.committed.popleft() for _ in range(len(self.committed) - pending)), default=(0, NOWHERE))


class _Actor:
    def __init__(self, block: _Block, group: Group, values: Values, now: float) -> None:
        self.block, self.group, self.values, self.now = block, group, values, now
        self.loading: dict[Any, _Due] = {}
        self.products, self.copies, self.stores = _Groups(), _Groups(), _Groups()
        self.is_released = False  # from a wait that would never end


@dataclass
class Outcome:
    """`work` was done in `cycles`, which `is_cut` if it is not all. Any more goes at `pace` cycles for each unit.

    `waits` has the cycles for which warpgroups waited for each line's loads. `is_stuck` says that a wait was cut short.
    """

    cycles: float = 0
    work: float = 0
    pace: float = 0
    is_cut: bool = False
    is_stuck: bool = False
    events: list[Event] = field(default_factory=list)
    waits: Counter[Location] = field(default_factory=Counter)


class Multiprocessor:
    """`flows` prices the transfers, `work` measures the progress that each step makes, and `start` opens a block."""

    def __init__(
        self,
        card: Card,
        groups: Sequence[Group],
        flows: dict[Transfer, Flow],
        work: dict[Step, float],
        start: Callable[[int, int], Values],
        guessed: Sequence[ir.Stmt],
        cluster: int = 1,
    ) -> None:
        self._card, self._groups, self._flows, self._work = card, groups, flows, work
        self._start, self._guessed, self._cluster = start, guessed, cluster
        self._free = defaultdict[str, float](float)  # when each pipe and each path has done its queue
        self._ready: list[tuple[float, int, _Actor]] = []
        self._runs: dict[_Actor, _Run] = {}
        self._serials, self._steps, self._last_start = itertools.count(), 0, -card.block_interval
        self._multiplied = 0.0  # the cycles of asynchronous products so far
        self._outcome = Outcome()

    def run(self, blocks: Iterator[int], resident: int) -> Outcome:
        outcome, half_way = self._outcome, None
        for index in itertools.islice(blocks, resident):
            self._open(index, 0)
        while self._runs:
            if not self._ready:
                self._release()
            now, _, actor = heapq.heappop(self._ready)
            if half_way is None and self._steps > _MOST_STEPS // 3:
                half_way = now, outcome.work
            if half_way and self._steps > _MOST_STEPS:
                outcome.cycles, outcome.pace = now, (now - half_way[0]) / max(outcome.work - half_way[1], 1e-9)
                outcome.is_cut = True
                return outcome
            goes_on = next(self._runs[actor], None)
            if goes_on:
                self._wake(actor)
            elif goes_on is None and self._close(actor) and (following := next(blocks, None)) is not None:
                self._open(following, actor.block.end + self._card.turnaround)
        outcome.cycles = max(outcome.cycles, self._free["out"])
        outcome.pace = outcome.cycles / max(outcome.work, 1e-9)
        return outcome

    def _open(self, index: int, now: float) -> None:
        now = self._last_start = max(now, self._last_start + self._card.block_interval)
        block = _Block(index, sum(group.threads for group in self._groups))
        for group in self._groups:
            actor = _Actor(block, group, self._start(index, group.thread), now)
            self._runs[actor] = self._body(actor, group.steps)
            self._wake(actor)

    def _close(self, actor: _Actor) -> bool:
        """Return whether that ends its block."""
        del self._runs[actor]
        block = actor.block
        block.live -= actor.group.threads
        block.end = max(block.end, actor.now)
        self._outcome.cycles = max(self._outcome.cycles, actor.now)
        if (whole := block.barriers.get(None)) and whole.arrived:
            self._arrive(whole, 0, block.live, (actor.now, NOWHERE))
        return not block.live

    def _wake(self, actor: _Actor) -> None:
        heapq.heappush(self._ready, (actor.now, next(self._serials), actor))

    def _release(self) -> None:
        """All wait for something that the model cannot follow. Let the one that has waited longest go on."""
        actor = min(self._runs, key=lambda each: each.now)
        for barrier in actor.block.barriers.values():
            barrier.waiting = [each for each in barrier.waiting if each is not actor]
        actor.is_released = self._outcome.is_stuck = True
        self._wake(actor)

    def _record(self, actor: _Actor, loc: Location, kind: str, start: float, end: float, cause: Any = None) -> None:
        if len(events := self._outcome.events) < _MOST_EVENTS and end > start:
            events.append(Event(actor.block.index, actor.group.role, loc, kind, start, end, cause))

    def _wait(self, actor: _Actor, due: _Due, loc: Location) -> bool:
        if due[0] <= actor.now:
            return False
        self._record(actor, loc, "wait", actor.now, due[0], due[1])
        self._outcome.waits[due[1]] += due[0] - actor.now  # type: ignore[assignment]
        actor.now = due[0]
        return True

    def _body(self, actor: _Actor, steps: list[Step]) -> _Run:
        """Return the statement that left it early, if one did."""
        for step in steps:
            if isinstance(step, Control):
                if left := (yield from self._control(actor, step)):
                    return left
                continue
            if isinstance(step, Signal):
                if not step.lanes:
                    actor.values.assign(step.stmt)
                elif isinstance(step.stmt, EXITS):
                    return step.stmt
                else:
                    self._steps += 1
                    self._outcome.work += self._work[step]
                    yield from self._signal(actor, step)
                continue
            loads = actor.loading and [actor.loading.pop(name) for name in step.needs & actor.loading.keys()]
            if loads and self._wait(actor, max(loads), step.loc):
                yield True
            self._steps += 1
            self._outcome.work += self._work[step]
            if isinstance(step, Work):
                self._compute(actor, step)
            else:
                self._transfer(actor, step)
            if (self._ready and self._ready[0][0] < actor.now) or self._steps % 64 == 0:
                yield True
        return None

    def _control(self, actor: _Actor, step: Control) -> _Run:
        stmt, values = step.stmt, actor.values
        if isinstance(stmt, ir.If):
            taken, is_guess = values(stmt.condition)
            return (yield from self._body(actor, step.arms[assumed_arm(stmt) if is_guess else not taken]))
        trips: Any = itertools.count()
        if isinstance(stmt, ir.For):
            extent, is_guess = values(stmt.extent)
            trips = range(ASSUMED_TRIPS if is_guess else extent)
        for trip in trips:
            if isinstance(stmt, ir.For):
                values.set(stmt.var, trip)
            elif isinstance(stmt, ir.While) and (trip > 0 if stmt in self._guessed else not values(stmt.condition)[0]):
                break
            left = yield from self._body(actor, step.arms[0])
            if isinstance(left, ir.Break | ir.Return):
                return left if isinstance(left, ir.Return) else None
            self._steps += 1
            if self._steps % 16 == 0:
                yield True
        return None

    def _take(self, pipe: str, now: float, cycles: float) -> float:
        """Queue for a pipe, and return when it has done the work."""
        end = self._free[pipe] = max(self._free[pipe], now) + cycles
        return end

    def _compute(self, actor: _Actor, work: Work) -> None:
        """Warps take turns at the pipes instruction by instruction, so short work does not wait behind long work."""
        start, rivals = actor.now, len(self._runs)
        end = start + work.alone * (1 + (self._card.beside_products - 1) * min(self._multiplied / max(start, 1), 1))
        for pipe, cycles in (("issue", work.issue), ("special", work.special), ("passes", work.passes)):
            if cycles and not (work.is_async and pipe == "passes"):
                end = max(end, min(self._take(pipe, start, cycles), start + cycles * rivals))
        if work.is_async:
            self._multiplied += work.tensor
            begin = max(start, self._free["tensor"])
            done = self._free["tensor"] = max(begin + work.tensor, self._take("passes", begin, work.passes))
            actor.products.open = (done + self._card.product_latency, work.loc)
            end = max(end, done - work.ahead, begin if work.ahead < math.inf else 0)
            self._record(actor, work.loc, "wait", start, end, work.loc)  # until the tensor cores take its instructions
            self._record(actor, work.loc, "product", begin, done)
        else:
            end = max(end, self._take("tensor", start, work.tensor)) if work.tensor else end
            self._record(actor, work.loc, "product" if work.tensor else "math", start, end)
        actor.now = end

    def _queue(self, path: str, transfer: Transfer, now: float, cycles: float) -> float:
        """The threads' own loads and stores share a path with the copies that were started ahead, but overtake them."""
        end = self._take(path, now, cycles)
        return end if transfer.is_async else self._take(f"direct {path}", now, cycles)

    def _flow(self, actor: _Actor, transfer: Transfer) -> _Due:
        flow, now, is_load = self._flows[transfer], actor.now, transfer.mode is ir.Mode.READ
        end = self._queue("in" if is_load else "out", transfer, now, flow.port)
        if flow.memory:
            fetched = self._queue("memory", transfer, max(now - _BURST_CYCLES, 0), flow.memory)
            end = max(end, fetched - _BURST_CYCLES * (not is_load))
        self._record(actor, transfer.loc, "load" if is_load else "store", now, end + flow.latency)
        return end + flow.latency, transfer.loc

    def _transfer(self, actor: _Actor, transfer: Transfer) -> None:
        due = self._flow(actor, transfer)
        if transfer.mode is not ir.Mode.READ:
            self._wait(actor, (due[0] - _STORE_BACKLOG, due[1]), transfer.loc)
        elif transfer.is_async:
            actor.copies.open = max(actor.copies.open, due)
        else:
            actor.loading |= dict.fromkeys(transfer.into, due)

    def _arrive(self, barrier: _Barrier, count: int, wanted: int, due: _Due) -> None:
        barrier.arrived += count
        barrier.latest = max(barrier.latest, due)
        if barrier.arrived >= wanted and not barrier.bytes_due:
            barrier.phase, barrier.arrived = barrier.phase + 1, 0
            barrier.done = (barrier.latest[0] + self._card.barrier_latency, barrier.latest[1])
            for actor in barrier.waiting:
                self._wake(actor)
            barrier.waiting.clear()

    def _await(self, actor: _Actor, barrier: _Barrier, parity: int, loc: Location) -> _Run:
        if barrier.phase % 2 == parity:
            barrier.waiting.append(actor)
            yield False
        if not actor.is_released and self._wait(actor, barrier.done, loc):
            yield True
        actor.is_released = False

    def _mbarrier(self, actor: _Actor, operand: ir.Expr) -> tuple[_Barrier, int]:
        """Return it with the arrivals of each phase."""
        address = operand if isinstance(operand, ir.Address) else None
        root, index = (address.buffer.root, actor.values.offset(address)[0]) if address is not None else (None, 0)
        counts = (root.arrivals if root else None) or (1,)
        barriers, key = actor.block.barriers, (root, index)
        return barriers.get(key) or barriers.setdefault(key, _Barrier()), counts[index % len(counts)]

    def _meet(self, actor: _Actor, stmt: ir.Stmt) -> _Run:
        """A barrier of the hardware. One of a cluster or a grid is that of the block, and a trip to L2 and back."""
        key, wanted = None, actor.block.live
        if isinstance(stmt, ir.Barrier) and stmt.count is not None:
            key, wanted = actor.values(stmt.id)[0], actor.values(stmt.count)[0]
        barrier = actor.block.barriers.get(key) or actor.block.barriers.setdefault(key, _Barrier())
        parity = barrier.phase % 2
        self._arrive(barrier, actor.group.threads, wanted, (actor.now, stmt.loc))
        if not isinstance(stmt, ir.Barrier) or stmt.wait:
            yield from self._await(actor, barrier, parity, stmt.loc)
        if not isinstance(stmt, ir.Barrier):
            actor.now += 4 * self._card.l2_latency if isinstance(stmt, ir.GridBarrier) else self._card.cluster_latency

    def _signal(self, actor: _Actor, step: Signal) -> _Run:
        stmt = step.stmt
        if not isinstance(stmt, ir.Call) or isinstance(stmt.instruction, sync.ClusterBarrier | sync.ClusterWait):
            yield from self._meet(actor, stmt)
            return
        instruction, here = stmt.instruction, (actor.now, stmt.loc)
        if groups := _GROUPS.get(type(instruction)):
            queue: _Groups = getattr(actor, groups)
            if not hasattr(instruction, "pending"):
                queue.committed.append(queue.open)
            elif self._wait(actor, queue.wait(instruction.pending), stmt.loc):
                yield True
        elif isinstance(instruction, sync.MbarrierWait):
            barrier, _ = self._mbarrier(actor, stmt.inputs[0])
            yield from self._await(actor, barrier, actor.values(stmt.inputs[1])[0] % 2, stmt.loc)
            actor.now += self._card.mbarrier_latency
        elif isinstance(instruction, copies.TmaStore) and step.transfer:
            actor.stores.open = max(actor.stores.open, self._flow(actor, step.transfer))
        elif isinstance(instruction, copies.TmaLoad) and step.transfer:
            barrier, wanted = self._mbarrier(actor, stmt.inputs[2])
            (box,) = step.transfer.requests
            barrier.bytes_due -= box.width_bytes * box.fanout * (tcgen05.PAIR if instruction.paired else 1)
            self._arrive(barrier, 0, wanted, self._flow(actor, step.transfer))
        else:  # what arrives in another block of the cluster is matched by what that block does here
            barrier, wanted = self._mbarrier(actor, stmt.inputs[0])
            if isinstance(instruction, sync.MbarrierExpect | sync.MbarrierArriveExpect):
                barrier.bytes_due += actor.values(stmt.inputs[1])[0] * step.lanes
            follows = {copies.CpAsyncArrive: actor.copies.open, tcgen05.Commit: actor.products.open}
            due = max(here, follows.get(type(instruction), here))  # type: ignore[arg-type]
            lanes = step.lanes
            if isinstance(instruction, sync.MbarrierArriveRemote) and ir.as_int(stmt.inputs[1]) == 0:
                lanes *= self._cluster  # every block signals the first
            self._arrive(barrier, lanes * (not isinstance(instruction, sync.MbarrierExpect)), wanted, due)


_GROUPS: dict[type, str] = {
    **dict.fromkeys((wgmma.WgmmaCommit, wgmma.WgmmaWait), "products"),
    **dict.fromkeys((copies.CpAsyncCommit, copies.CpAsyncWait), "copies"),
    **dict.fromkeys((copies.BulkCommit, copies.BulkWait), "stores"),
}
