"""The time of one launch: that of the multiprocessor which gets the most work."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.diagnostics import Location
from glasstile.isa.cards import Card
from glasstile.isa.chips import KIB
from glasstile.isa.machine import Array
from glasstile.isa.nvidia.copies import TmaLoad
from glasstile.runtime.toolchains import Usage
from glasstile.tools.inspect.banks import SECTOR_BYTES
from glasstile.tools.predict import accesses, caches, steps
from glasstile.tools.predict.accesses import Access
from glasstile.tools.predict.instructions import Count, Counts
from glasstile.tools.predict.multiprocessor import Event, Flow, Group, Multiprocessor
from glasstile.tools.predict.steps import Signal, Step, Transfer, Work
from glasstile.tools.predict.survey import ASSUMED_TRIPS, Sampling, Survey
from glasstile.tools.predict.values import Dependences, Evaluator, Values


def _is_over_blocks(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.For) and stmt.over_blocks


def _is_folded(loop: ir.For) -> bool:
    return bool(loop.unroll) and not any(map(steps.is_signal, ir.walk(loop.body)))


_MOST_BLOCKS = 2048  # that are surveyed
_OF_THREADS = Sampling(lambda loop: 2 if loop.over_blocks else 64 if loop.unroll else 16, False, 2**16)
_OF_BLOCKS = Sampling(lambda loop: 256 if loop.over_blocks else 1 if _is_folded(loop) else 16, True, 2**17)
_OF_A_WAVE = Sampling(lambda loop: 1 if loop.over_blocks or loop.unroll else 4, False, 2**14)
_BINDS = 0.6  # the share of the time for which a resource must be busy to be called the bound
_L1_AND_SHARED_BYTES = 256 * KIB
_BULK_BYTES = 8 * KIB
_BRIEF_US, _LONG_US = 170, 700  # the kernels whose clocks are `loaded_gigahertz` and `sustained_gigahertz`
_PIPES = ("issue", "special", "passes", "tensor")


@dataclass(frozen=True)
class Relief:
    """What to take away, to see what it costs.

    ideal     Accesses that have no bank conflicts, waste no sectors, and contend with no other atomics.
    cheap     Statements whose operations take one instruction each.
    local     Local memory is free.
    hidden    Lines whose loads take half as long to come.
    shared    Loads of which half as many bytes are needed, as with tiles of twice the size.
    balanced  The work is spread evenly over all the multiprocessors.
    """

    ideal: Collection[Access] = ()
    cheap: Collection[ir.Stmt] = ()
    local: bool = False
    hidden: Collection[Location] = ()
    shared: Collection[Access] = ()
    balanced: bool = False


@dataclass(frozen=True)
class LaunchPrediction:
    """`shares` has the share of the card's peak that each of its resources reaches, and `rates` what that amounts to.

    tiles   The blocks of the grid as it was written, which persistent `blocks` work through in turn.
    waves   Those over the blocks that the card holds at once.
    busy    The multiprocessors that have work, on average.
    events  What the first blocks of one multiprocessor do, in cycles.
    lines   The share of the time for which each line keeps its busiest pipe, and `waits` that spent waiting for it.
    """

    name: str
    microseconds: float
    bound: str
    share_of_peak: float
    gigahertz: float
    blocks: int
    blocks_per_sm: int
    tiles: float
    waves: float
    busy: float
    memory_bytes: float
    l2_bytes: float
    unique_bytes: float
    tensor_flops: float
    shares: dict[str, float]
    caveats: tuple[str, ...] = ()
    events: list[Event] = field(default_factory=list, repr=False)
    lines: dict[Location, float] = field(default_factory=dict, repr=False)
    waits: dict[Location, float] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Setting:
    """What a launch is given. `sizes` has each tensor's bytes by name, and `warm` those that are already in L2."""

    card: Card
    values: Mapping[ir.Var, Any]
    evaluator: Evaluator
    sizes: Mapping[str, int]
    warm: Collection[str]


class Launch:
    """Surveys a kernel once. `predict` may then be asked with any relief."""

    def __init__(self, kernel: ir.Kernel, grid: tuple[int, ...], usage: Usage, setting: Setting) -> None:
        self.kernel, self.grid, self.usage, self._setting = kernel, grid, usage, setting
        self.card, self.blocks = setting.card, math.prod(grid)
        self.shared_bytes = (kernel.shared_bytes or 0) + usage.static_shared_bytes
        self.resident = max(self.card.chip.occupancy(kernel.threads, usage.registers, self.shared_bytes), 1)
        statements, dependences = list(ir.walk(kernel.body)), Dependences(kernel)
        found = {stmt: accesses.accesses_of(stmt, kernel) for stmt in statements}
        self.accesses = [each for stmt in statements for each in found[stmt]]
        tests = [stmt for stmt in statements if isinstance(stmt, ir.If | ir.For | ir.While)]
        steering = dependences.needed_for(self._steering(statements, dependences))
        places = (expr for each in self.accesses for expr in (*each.element.indices, *each.guards))
        everything = dependences.needed_for((*(expr for stmt in tests for expr in ir.expressions(stmt)), *places))

        def survey(blocks: Any, threads: Any, needed: Any, sampling: Sampling, **more: Any) -> Survey:
            values = self._values(blocks, threads, needed)
            return Survey(kernel, dependences, values, max(np.size(blocks), np.size(threads)), sampling, **more)

        self._sample = np.arange(self.blocks)
        if self.blocks > _MOST_BLOCKS:
            self._sample = np.random.default_rng(0).integers(self.blocks, size=_MOST_BLOCKS)
        self._of_blocks = survey(self._sample, 0, steering, _OF_BLOCKS)
        typical, warp_size = self._typical_block(), self.card.chip.warp_size
        counter = accesses.Counter(found, self.card.chip)
        threads = np.arange(-(-kernel.threads // warp_size) * warp_size)
        of_threads = survey(typical, threads, everything, _OF_THREADS, warp_size=warp_size, visit=counter)
        counter.finish()

        def note_sharing(stmt: ir.Stmt, values: Values, weight: Array) -> None:
            for access in found[stmt]:
                if access.is_global:
                    accesses.note_sharing(access, values, weight)

        wave = min(self.resident * self.card.sm_count, self.blocks)
        first = min(typical // wave * wave, self.blocks - wave)
        survey(first + np.arange(min(wave, _MOST_BLOCKS)), 0, everything, _OF_A_WAVE, visit=note_sharing)
        self.counts = Counts(kernel, dependences, usage.stack_bytes > 0)
        self._code = steps.Code(kernel, self.card, dependences, steering, of_threads, found, self.counts)
        self._guessed = list(self._of_blocks.guesses | of_threads.guesses)

    @staticmethod
    def _steering(statements: list[ir.Stmt], dependences: Dependences) -> Iterator[ir.Expr]:
        for stmt in statements:
            if isinstance(stmt, ir.If):
                if not dependences.varies(stmt.condition) or any(map(steps.is_signal, ir.walk((stmt,)))):
                    yield stmt.condition
            elif isinstance(stmt, ir.Call) and isinstance(stmt.instruction, TmaLoad):
                yield stmt.inputs[2]
            elif isinstance(stmt, ir.For | ir.While) or (steps.is_signal(stmt) and not ir.roots_written(stmt)):
                yield from (expr for expr in ir.expressions(stmt) if expr not in ir.loop_vars(stmt))

    def _values(self, block: Any, thread: Any, needed: Any) -> Values:
        indices = dict(zip(ir.BLOCK, reversed(ir.unravel(block, self.grid[::-1]))))
        built_in = {ir.THREAD: thread, ir.GRID_BLOCKS: self.blocks, ir.WARP_SIZE: self.card.chip.warp_size}
        return Values(self._setting.evaluator, {**self._setting.values, **indices, **built_in}, needed)

    def _typical_block(self) -> int:
        """Return one of median work, away from the edges of the grid if that leaves a choice."""
        work = np.round(sum(self._of_blocks.runs.values()) + np.zeros(len(self._sample)), 3)
        ordered = np.sort(work)
        candidates = self._sample[work == ordered[np.searchsorted(ordered.cumsum(), ordered.sum() / 2)]]
        places = zip(ir.unravel(candidates, self.grid[::-1]), self.grid[::-1])
        return int(candidates[np.argmin(sum(abs(index - (side - 1) // 2) / side for index, side in places))])

    def _relieved(self, relief: Relief) -> steps.Code:
        def copy(access: Access) -> Access:
            if access in relief.shared:
                return replace(access, l2_bytes=access.l2_bytes / 2, wave_share=min(2 * access.wave_share, 1))
            if access not in relief.ideal:
                return replace(access)
            least_bytes = min(access.l2_bytes, access.ideal_sectors * SECTOR_BYTES)
            return replace(access, passes=access.ideal_passes, l2_bytes=least_bytes, contends=False)

        def count(stmt: ir.Stmt, each: Count) -> Count:
            spared = each.excess * (stmt in relief.cheap) + each.local * relief.local
            return replace(each, issued=each.issued - spared, local=each.local * (not relief.local))

        copies = {stmt: [*map(copy, each)] for stmt, each in self._code.accesses.items()}
        return replace(
            self._code, accesses=copies, counts={stmt: count(stmt, each) for stmt, each in self.counts.items()}
        )

    def _groups(self, code: steps.Code, relief: Relief) -> list[Group]:
        size, groups = self.card.chip.warp_size, []
        for warps in steps.warp_groups(code):
            built = steps.Builder(code, warps).steps
            inside = [step for step, _ in steps.walk(built)]
            only_loads = any(
                (isinstance(s, Signal) and s.transfer) or (isinstance(s, Transfer) and s.is_async) for s in inside
            )
            only_loads &= bool(self.kernel.schedule) and not any(isinstance(s, Work) and s.tensor for s in inside)
            is_producer = only_loads and any(s.role == "producer" for loop in self.kernel.schedule for s in loop.steps)
            role = "producer" if is_producer else f"warps {warps[0]}-{warps[-1]}"
            groups.append(Group(role, int(warps[0]) * size, len(warps) * size, built))
            if not relief.local:
                self._add_local_memory([step for step in inside if isinstance(step, Work)], len(warps))
        return groups

    def _add_local_memory(self, works: list[Work], warps: int) -> None:
        """Spills are taken to lie evenly over the code. What L1 has no room for goes to L2 and back."""
        usage, chip = self.usage, self.card.chip
        room = max(_L1_AND_SHARED_BYTES - self.resident * self.shared_bytes, 1)
        missing = max(1 - room / max(usage.stack_bytes * self.kernel.threads * self.resident, 1), 0)
        code_size = sum(work.code_size for work in works)
        for work in works if usage.stack_bytes and code_size else ():
            spills = warps * usage.spill_bytes / 2 * work.executed / code_size  # a store and a load for each word
            beyond = (spills + work.local) * missing * 4 * chip.warp_size / chip.rates.load_bytes
            work.issue += spills * chip.warp_size / chip.rates.operations
            work.passes += spills + beyond
            work.alone += spills + beyond

    def _busiest(self, work: Array, is_balanced: bool) -> tuple[Iterator[int], float]:
        """Return the blocks of the multiprocessor that gets the most work, and that work."""
        count = -(-self.blocks // self.card.sm_count)
        if self.blocks > _MOST_BLOCKS or is_balanced:
            most = work.mean() * (self.blocks / self.card.sm_count if is_balanced else count)
            return itertools.islice(itertools.cycle(self._sample.tolist()), count), float(most)
        loads: list[tuple[float, int, list[int]]] = [(0, each, []) for each in range(self.card.sm_count)]
        for block, amount in enumerate(work.tolist()):
            load, which, blocks = loads[0]
            heapq.heapreplace(loads, (load + amount, which, [*blocks, block]))
        load, _, blocks = max(loads)
        return iter(blocks), load

    def _flow(self, transfer: Transfer, busy: float, bandwidth: float, gigahertz: float, relief: Relief) -> Flow:
        card, requests, is_load = self.card, transfer.requests, transfer.mode is ir.Mode.READ
        l2_bytes = sum(count * each.l2_bytes for each, count in requests.items())
        memory_bytes = sum(count * each.l2_bytes * each.memory_share for each, count in requests.items())
        per_cycle = 1000 / gigahertz / busy  # bytes for this multiprocessor, for each terabyte a second
        first = next(iter(requests))
        fanout = max(getattr(getattr(first.stmt, "instruction", None), "multicast", 0).bit_count(), 1)
        own = fanout / card.chip.rates.load_bytes
        port = l2_bytes * max(own, 1 / (caches.l2_terabytes(transfer.mode, card) * per_cycle))
        memory = memory_bytes / min(bandwidth * per_cycle, card.memory_port_bytes)
        if not is_load:
            return Flow(port, memory, 0)
        touched = sum(count * each.sectors * SECTOR_BYTES for each, count in requests.items()) or l2_bytes or 1
        beyond_l1 = min(l2_bytes / touched * max(sum(requests.values()) / steps.SCHEDULERS, 1), 1)
        beyond_l2 = max(x.memory_share / x.fresh / x.wave_share for x in requests if x.l2_bytes or not l2_bytes)
        far = card.memory_latency + min(l2_bytes / _BULK_BYTES, 1) * (card.bulk_latency - card.memory_latency)
        latency = card.l2_latency + beyond_l2 * (far - card.l2_latency)
        latency = card.shared_latency + beyond_l1 * (latency - card.shared_latency)
        latency = (
            latency + card.tma_latency * (first.tensor_map is not None)
        ) * transfer.rounds + card.queueing * memory
        return Flow(port, memory, latency / (2 if transfer.loc in relief.hidden else 1))

    def _effort(self, step: Step) -> float:
        """Return a step's share of the work, in cycles of whatever it uses."""
        if isinstance(step, Work):
            return max(getattr(step, pipe) for pipe in _PIPES) + 1
        transfer = step if isinstance(step, Transfer) else getattr(step, "transfer", None)
        requests = transfer.requests.items() if transfer else ()
        is_timed = isinstance(step, Transfer) or getattr(step, "lanes", 0) > 0
        return is_timed + sum(count * each.l2_bytes for each, count in requests) / self.card.chip.rates.load_bytes

    def predict(self, relief: Relief = Relief()) -> LaunchPrediction:
        card, code = self.card, self._relieved(relief)
        groups = self._groups(code, relief)
        runs = {step: self._of_blocks.runs[arm] for group in groups for step, arm in steps.walk(group.steps)}
        totals = {step: float(each.mean()) * self.blocks for step, each in runs.items()}
        transfers = {t: totals[s] for s in runs if isinstance(t := getattr(s, "transfer", s), Transfer)}
        requests: dict[Access, float] = Counter()  # type: ignore[assignment]
        for transfer, times in transfers.items():
            for access, count in transfer.requests.items():
                requests[access] += times * count
        sizes = {each.root: self._setting.sizes[each.root.name] for each in requests}
        turns = (each.mean() for arm, each in self._of_blocks.runs.items() if arm and _is_over_blocks(arm[0]))
        tiles = self.blocks * float(max(turns, default=1))
        waves = tiles / (self.resident * card.sm_count)
        caches.keep_small_tensors_in_l1(requests, sizes, card.sm_count)
        caches.set_memory_shares(requests, sizes, max(waves, 1), self._setting.warm, card)
        efforts = {step: self._effort(step) for step in runs}
        work = sum((efforts[step] * each for step, each in runs.items()), np.full(len(self._sample), 1e-9))
        blocks, most = self._busiest(work, relief.balanced)
        busy = min(float(work.mean()) * self.blocks / most, card.sm_count)

        cycles = {pipe: sum(n * getattr(s, pipe) for s, n in totals.items() if isinstance(s, Work)) for pipe in _PIPES}
        traffic = caches.Traffic.of(requests, sizes, card)
        floor_us = max(traffic.memory_us, traffic.l2_us, self._contention_us(requests, sizes))
        at_first = self._clock(cycles["tensor"], max(floor_us * 1000 * card.gigahertz, max(cycles.values()) / busy))
        bandwidth = traffic.memory_bytes / max(traffic.memory_us, 1e-9) / 1e6 or card.terabytes
        flows = {each: self._flow(each, busy, bandwidth, at_first, relief) for each in transfers}

        def start(block: int, thread: int) -> Values:
            return self._values(block, thread, code.steering)

        outcome = Multiprocessor(card, groups, flows, efforts, start, self._guessed).run(blocks, self.resident)
        spent = outcome.cycles
        if outcome.is_cut or relief.balanced or self.blocks > _MOST_BLOCKS:
            spent += (most - outcome.work) * outcome.pace
        gigahertz = self._clock(cycles["tensor"], spent)
        running_us = float(max(spent / gigahertz / 1000, floor_us))
        microseconds = running_us + card.launch_microseconds

        all_cycles = microseconds * 1000 * card.gigahertz * card.sm_count
        async_tensor = sum(n * s.tensor for s, n in totals.items() if isinstance(s, Work) and s.is_async)
        products = async_tensor + (cycles["tensor"] - async_tensor) * card.warp_product_share
        shares = {
            "memory": traffic.memory_bytes / card.peak_terabytes / 1e6 / microseconds,
            "L2": traffic.l2_us / microseconds,
            "tensor": products / all_cycles,
            "math": max(cycles["issue"], cycles["special"]) / all_cycles,
            "shared": cycles["passes"] / all_cycles,
        }
        slowed = card.gigahertz / gigahertz
        loads = {name: share * (1 if name in ("memory", "L2") else slowed) for name, share in shares.items()}
        loads["tensor"] = cycles["tensor"] / all_cycles * slowed
        fullest = max(loads, key=loads.__getitem__)
        bound = "latency" if loads[fullest] < _BINDS else fullest.replace("L2", "memory")
        lines: dict[Location, float] = Counter()  # type: ignore[assignment]
        for step, times in totals.items():
            for loc, amount in step.lines.items() if isinstance(step, Work) else ():
                lines[loc] += times * amount / busy / max(running_us * 1000 * gigahertz, 1)
        actors = len(groups) * min(self.resident, -(-self.blocks // card.sm_count))
        return LaunchPrediction(
            *(
                self.kernel.name,
                microseconds,
                bound,
                shares[fullest],
                gigahertz,
                self.blocks,
                self.resident,
                tiles,
                waves,
                busy,
            ),
            *(
                traffic.memory_bytes,
                traffic.l2_bytes,
                traffic.unique_bytes,
                2 * products * card.chip.rates.multiplies,
                shares,
            ),
            self._caveats(outcome.is_stuck),
            outcome.events,
            dict(lines),
            {loc: waited / max(outcome.cycles * actors, 1) for loc, waited in outcome.waits.items()},
        )

    def _clock(self, tensor_cycles: float, cycles: float) -> float:
        """Return the clock of a launch of `cycles`, given those of the tensor cores of all the multiprocessors."""
        card, share = self.card, min(tensor_cycles / self.card.sm_count / max(cycles, 1), 1)
        ends = card.loaded_gigahertz, card.sustained_gigahertz
        loaded = float(np.interp(cycles / card.loaded_gigahertz / 1000, (_BRIEF_US, _LONG_US), ends))
        return card.gigahertz - share * (card.gigahertz - loaded)

    def _contention_us(self, requests: Mapping[Access, float], sizes: Mapping[ir.Buffer, int]) -> float:
        """Return the time that L2 takes over the atomics on the most contended word."""
        most = 0.0
        for access, count in requests.items():
            if access.mode is ir.Mode.ATOMIC and access.contends:
                updates = count * access.lanes
                words = min(sizes[access.root] / access.width_bytes, updates * access.distinct * access.wave_share)
                most = max(most, updates / max(words, 1))
        return most * self.card.atomic_interval / self.card.gigahertz / 1000

    def _caveats(self, is_stuck: bool) -> tuple[str, ...]:
        said = []
        for stmt in self._guessed:
            if isinstance(stmt, ir.For | ir.While):
                taken = 1 if isinstance(stmt, ir.While) else ASSUMED_TRIPS
                said.append(f"the trip count at {stmt.loc} depends on data that is not given, and is taken as {taken}")
            elif any(
                (isinstance(each, ir.For) and not each.unroll) or steps.is_signal(each) for each in ir.walk((stmt,))
            ):
                said.append(f"the branch at {stmt.loc} depends on data that is not given, so its longer arm is assumed")
        said += ["the kernel synchronises in a way that the model cannot follow, so some waits are left out"] * is_stuck
        return tuple(dict.fromkeys(said))
