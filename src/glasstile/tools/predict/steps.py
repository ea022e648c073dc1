"""The code of one warpgroup as a short list of timed steps.

Code between two synchronisations is one stretch, which the device compiler schedules as a whole: its loads first, then
its arithmetic, then its stores. Unrolled loops and branches on the thread are folded into it by their counts. Only the
loops and branches that hold a synchronisation, or that differ from block to block, stay.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from glasstile import ir
from glasstile.analysis.cost import product_cycles, thread_cycles
from glasstile.diagnostics import NOWHERE, Location
from glasstile.isa.cards import Card
from glasstile.isa.machine import Array
from glasstile.isa.nvidia import copies, sync, tcgen05, wgmma
from glasstile.isa.nvidia.ptx import Ptx
from glasstile.tools.predict.accesses import Access
from glasstile.tools.predict.instructions import Count
from glasstile.tools.predict.survey import EXITS, Arm, Survey
from glasstile.tools.predict.values import Dependences, Name, assigns, names_in

SIGNALS = (
    *(sync.MbarrierArrive, sync.MbarrierArriveRemote, sync.MbarrierExpect, sync.MbarrierArriveExpect),
    *(sync.MbarrierWait, sync.ClusterBarrier, sync.ClusterWait, wgmma.WgmmaCommit, wgmma.WgmmaWait, tcgen05.Commit),
    *(copies.CpAsyncCommit, copies.CpAsyncWait, copies.CpAsyncArrive),
    *(copies.TmaLoad, copies.TmaStore, copies.BulkCommit, copies.BulkWait),
)
_FENCE = re.compile(r"(fence|membar)\S*\.(gpu|gl|sys)\b")
SCHEDULERS = 4  # of a multiprocessor. The warps of a warpgroup have one each
_UNROLLED_BY_DEFAULT = 4  # iterations whose loads the device compiler issues together, if it is left to choose
_LOADS_IN_FLIGHT = 64  # the most that a thread issues before it must use some


@dataclass(eq=False)
class Work:
    """Cycles of each pipe. `alone` is the time if nothing else runs, and `lines` shares the work out.

    `needs` has the names that it reads, and so the loads that it waits for.
    """

    issue: float = 0
    special: float = 0
    passes: float = 0
    tensor: float = 0
    alone: float = 0
    needs: set[Name | Access] = field(default_factory=set)
    lines: Counter[Location] = field(default_factory=Counter)
    loc: Location = NOWHERE
    is_async: bool = False  # its products run on until they are waited for
    ahead: float = math.inf  # the cycles of those that may be left when the warps go on
    code_size: float = 0  # its instructions, each counted once
    executed: float = 0  # those that one warp executes
    local: float = 0  # its warps' accesses to local arrays


@dataclass(eq=False)
class Transfer:
    """The requests of some global accesses. A load takes `rounds` latencies, and fills `into`."""

    mode: ir.Mode
    loc: Location
    requests: dict[Access, float] = field(default_factory=dict)
    needs: set[Name | Access] = field(default_factory=set)
    into: set[Name | Access] = field(default_factory=set)
    rounds: float = 1
    is_async: bool = False


@dataclass(eq=False)
class Signal:
    """A statement that `lanes` threads execute, and that the multiprocessor has a rule for."""

    stmt: ir.Stmt
    lanes: int = 0
    transfer: Transfer | None = None


@dataclass(eq=False)
class Control:
    """A loop or a branch, with the steps of each of its bodies."""

    stmt: ir.Stmt
    arms: list[list[Step]]


Step: TypeAlias = Work | Transfer | Signal | Control


@dataclass(frozen=True)
class Code:
    """All that is known of a kernel before its steps are built. `steering` has the names that its control needs."""

    kernel: ir.Kernel
    card: Card
    dependences: Dependences
    steering: frozenset[Name]
    threads: Survey
    accesses: dict[ir.Stmt, list[Access]]
    counts: dict[ir.Stmt, Count]


def is_signal(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, (ir.Barrier, ir.GridBarrier, *EXITS)) or ir.is_call(stmt, *SIGNALS)


def walk(steps: list[Step], arm: Arm = None) -> Iterator[tuple[Step, Arm]]:
    """Yield every step, with the body whose executions are its own."""
    for step in steps:
        yield step, arm
        if isinstance(step, Control):
            for at, nested in enumerate(step.arms):
                yield from walk(nested, (step.stmt, at))


def warp_groups(code: Code) -> list[Array]:
    """Return the warps of each warpgroup. Warps that wait in different places are set apart."""
    waiting = [
        runs > 0
        for arm, runs in code.threads.runs.items()
        if arm and any(isinstance(s, ir.Barrier) or ir.is_call(s, sync.MbarrierWait) for s in ir.bodies(arm[0])[arm[1]])
    ]
    groups: dict[tuple[int, ...], list[int]] = {}
    for warp in range(len(code.threads.runs[None])):
        groups.setdefault((warp // SCHEDULERS, *(each[warp] for each in waiting)), []).append(warp)
    return [np.array(each) for each in groups.values()]


class _Stretch:
    """Straight-line code. `depths` counts the loads, one after another, that each name has waited for."""

    def __init__(self) -> None:
        self.loads: dict[tuple[int, bool], Transfer] = {}
        self.stores: dict[ir.Mode, Transfer] = {}
        self.work, self.alone = Work(), 0.0
        self.depths: dict[Name | Access, int] = {}


class Builder:
    """Builds the steps of the group of `warps`."""

    def __init__(self, code: Code, warps: Array) -> None:
        self._code, self._warps, self._chip = code, warps, code.card.chip
        self._steps: list[Step] = []
        self._stretch, self._rounds = _Stretch(), 1.0
        self.steps = self._nested(None, code.kernel.body)

    def _runs(self, arm: Arm) -> Array:
        return self._code.threads.runs[arm][self._warps]

    def _nested(self, arm: Arm, body: ir.Body) -> list[Step]:
        outer, self._steps = self._steps, []
        self._body(arm, body, max(float(self._runs(arm).max()), 1e-300), 1)
        self._flush()
        steps, self._steps = self._steps, outer
        return steps

    def _steers(self, stmt: ir.Stmt) -> bool:
        """Whether something in a loop or a branch must be executed, and not only counted."""
        return any(
            is_signal(each)
            or (isinstance(each, ir.Store) and assigns(each, self._code.steering))
            or self._is_long(each)
            for each in ir.walk((stmt,))
        )

    def _is_long(self, stmt: ir.Stmt) -> bool:
        """Whether it is a rolled loop that waits for memory in each trip, or whose trips are not a constant."""
        if not isinstance(stmt, ir.For) or stmt.unroll:
            return isinstance(stmt, ir.While)
        accesses = (each for inner in ir.walk(stmt.body) for each in self._code.accesses[inner])
        is_constant = isinstance(stmt.extent, ir.Const) or self._code.dependences.varies(stmt.extent)
        return not is_constant or any(each.is_global for each in accesses)

    def _body(self, arm: Arm, body: ir.Body, unit: float, in_turn: float, is_folded: bool = False) -> None:
        """`unit` is the executions of the enclosing step's body, and `in_turn` the trips of the rolled loops in it."""
        times, dependences = self._runs(arm) / unit, self._code.dependences
        if not times.any():
            return
        for stmt in body:
            self._add(stmt, times, in_turn)
            if is_signal(stmt):
                self._signal(stmt, int(self._code.threads.together[arm][self._warps].sum()))
            elif isinstance(stmt, ir.If) and dependences.is_of_threads(stmt.condition):
                for at, nested in enumerate(ir.bodies(stmt)):
                    self._body((stmt, at), nested, unit, in_turn, is_folded)
            elif isinstance(stmt, ir.If | ir.For | ir.While):
                is_uniform = isinstance(stmt, ir.If) and not is_folded and not dependences.varies(stmt.condition)
                if is_uniform or self._steers(stmt):
                    self._control(stmt)
                    continue
                for at, nested in enumerate(ir.bodies(stmt)):
                    trips = 1.0
                    if isinstance(stmt, ir.For) and not stmt.unroll:
                        trips = self._runs((stmt, at)).max() / self._runs(arm).max()
                        trips /= _UNROLLED_BY_DEFAULT if stmt.unroll is None else 1
                    self._body((stmt, at), nested, unit, in_turn * max(trips, 1), True)
            elif not is_folded and assigns(stmt, self._code.steering):
                self._steps.append(Signal(stmt))

    def _control(self, stmt: ir.If | ir.For | ir.While) -> None:
        self._flush()
        outer = self._rounds
        if isinstance(stmt, ir.For):
            stores = any(root.scope is ir.Scope.GLOBAL for root in ir.roots_written(stmt))
            hoists = not stores or all(
                r in self._code.kernel.read_only for r in ir.roots_read(stmt) if r.scope is ir.Scope.GLOBAL
            )
            is_inner = not any(map(self._is_long, ir.walk(stmt.body)))
            together = ir.as_int(stmt.extent) or 1 if stmt.unroll else _UNROLLED_BY_DEFAULT
            is_batched = (
                stmt.unroll is not False and hoists and is_inner and not any(map(is_signal, ir.walk(stmt.body)))
            )
            self._rounds = 1 / together if is_batched else 1
        self._steps.append(Control(stmt, [self._nested((stmt, at), each) for at, each in enumerate(ir.bodies(stmt))]))
        self._rounds = outer

    def _signal(self, stmt: ir.Stmt, lanes: int) -> None:
        self._flush()
        boxes = [each for each in self._code.accesses[stmt] if each.tensor_map]
        transfer = Transfer(boxes[0].mode, stmt.loc, {boxes[0]: 1}, is_async=True) if boxes else None
        self._steps.append(Signal(stmt, max(lanes, 1), transfer))

    def _add(self, stmt: ir.Stmt, times: Array, in_turn: float) -> None:
        count, card, chip = self._code.counts[stmt], self._code.card, self._chip
        accesses = [each for each in self._code.accesses[stmt] if each.tensor_map is None]
        is_async = ir.is_call(stmt, wgmma.Wgmma, tcgen05.Mma)
        if isinstance(stmt, ir.Assume) or ir.is_call(stmt, wgmma.PinRegisters):
            return
        written: set[Name | Access] = {*stmt.defines()}
        written |= {
            e.buffer.root for e in stmt.effects() if e.mode is ir.Mode.WRITE and e.buffer.scope is ir.Scope.LOCAL
        }
        read: set[Name | Access] = {name for expr in ir.expressions(stmt) for name in names_in(expr)}
        if isinstance(stmt, ir.Move):
            read -= written
        loads = [each for each in accesses if each.is_global and each.mode is ir.Mode.READ]
        only_loads = bool(loads) and bool(written) and not any(each.dtype.is_float for each in _arithmetic(stmt))
        work = self._stretch.work
        if (work.is_async and not is_async and (accesses or count.issued > 4)) or (only_loads and written & work.needs):
            self._flush()
        if is_async and not work.is_async:
            self._flush()
        stretch, warps = self._stretch, float(times.sum())
        work = stretch.work
        depth = max((stretch.depths.get(name, 0) for name in read - written), default=0)
        for access in accesses:
            if access.is_global:
                self._transfer(access, warps, depth, read, written if only_loads else {access})
        if not only_loads and not ir.is_call(stmt, copies.CpAsync):
            work.needs |= read | set(loads)
        stretch.depths |= dict.fromkeys(written, depth + bool(loads))

        issued = count.issued + len(accesses) + 3 * (isinstance(stmt, ir.For) and not stmt.unroll)
        _, issue, special = thread_cycles(warps * chip.warp_size * issued, warps * chip.warp_size * count.special, chip)
        passes = warps * (sum(each.passes for each in accesses) + count.local + _is_shuffle(stmt))
        tensor = product_cycles(warps * count.multiplies, 2, chip)
        if isinstance(stmt, ir.Call) and isinstance(product := stmt.instruction, wgmma.Wgmma):
            rows = product.columns + wgmma.ROWS * (not product.a_in_registers)
            passes += warps / SCHEDULERS * rows * wgmma.DEPTH_BYTES / chip.rates.shared_bytes
            work.ahead = card.queued_products * tensor / float(times.max())
        elif not is_async:
            tensor /= card.warp_product_share
        work.issue, work.special = work.issue + issue, work.special + special
        work.passes, work.tensor = work.passes + passes, work.tensor + tensor
        work.is_async |= is_async
        work.local += warps * count.local
        work.executed += issued * float(times.max())
        work.code_size += issued * float(times.max()) / in_turn
        work.lines[stmt.loc] += max(issue, special, passes, tensor)  # type: ignore[assignment]
        from_l1 = count.local or any(not each.is_global and each.mode is not ir.Mode.WRITE for each in accesses)
        latency = card.shuffle_latency if _is_shuffle(stmt) else card.shared_latency if from_l1 else 0
        half_rate = 2 * thread_cycles(warps * chip.warp_size * count.half_rate, 0, chip).threads
        remote = warps * chip.warp_size * count.remote_bytes / card.cluster_bytes
        work.passes += remote
        latency += card.fence_latency * _is_fence(stmt) + card.atomic_latency * _awaits_atomic(stmt)
        own_pipes = max(issue * card.lone_issue, half_rate, special, tensor * (not is_async))
        own_pipes *= SCHEDULERS / len(self._warps)
        stretch.alone += own_pipes + min(float(times.max()), in_turn) * (
            latency + card.arithmetic_latency * (issued >= 1)
        )

    def _transfer(
        self, access: Access, warps: float, depth: int, read: set[Name | Access], into: set[Name | Access]
    ) -> None:
        stretch, loc = self._stretch, access.stmt.loc
        if access.mode is ir.Mode.READ:
            is_async = ir.is_call(access.stmt, copies.CpAsync)
            fresh = Transfer(access.mode, loc, rounds=1 if is_async else self._rounds, is_async=is_async)
            transfer = stretch.loads.setdefault((depth, is_async), fresh)
            transfer.needs |= {name for index in access.element.indices for name in names_in(index)}
            transfer.into |= into
        else:
            transfer = stretch.stores.setdefault(access.mode, Transfer(access.mode, loc))
        transfer.requests[access] = warps

    def _flush(self) -> None:
        stretch, self._stretch = self._stretch, _Stretch()
        work = stretch.work
        for _, load in sorted(stretch.loads.items()):
            if not load.is_async:
                load.rounds *= max(sum(load.requests.values()) / len(self._warps) / _LOADS_IN_FLIGHT, 1)
            self._steps.append(load)
        if work.lines:
            work.loc = work.lines.most_common(1)[0][0]
            work.alone = max(stretch.alone, work.passes * (not work.is_async))
            self._steps.append(work)
        self._steps += stretch.stores.values()


def _arithmetic(stmt: ir.Stmt) -> Iterator[ir.Op]:
    """Yield the operations of a statement, but for choices: a guarded load is still only a load."""
    for node in ir.subexpressions(*ir.expressions(stmt), within=lambda node: node.buffers):
        if isinstance(node, ir.Op) and node.name not in ("select", "bitcast"):
            yield node


def _is_shuffle(stmt: ir.Stmt) -> bool:
    if not isinstance(stmt, ir.Call) or not stmt.instruction.lane_exchange:
        return False
    return "mma" not in str(stmt.instruction)


def _is_fence(stmt: ir.Stmt) -> bool:
    """Whether it waits until the whole card can see its thread's stores."""
    return isinstance(stmt, ir.Call) and isinstance(stmt.instruction, Ptx) and bool(_FENCE.match(stmt.instruction.text))


def _awaits_atomic(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Atomic) and stmt.buffer.scope is ir.Scope.GLOBAL and bool(stmt.defines())
