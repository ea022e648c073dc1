"""The time of one launch: that of the multiprocessor which gets the most work."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from glasstile import ir
from glasstile.diagnostics import Location
from glasstile.isa.cards import LOADED_MICROSECONDS, Card
from glasstile.isa.chips import KIB
from glasstile.isa.machine import Array
from glasstile.isa.nvidia import tcgen05
from glasstile.isa.nvidia.dependent_launch import is_dependent
from glasstile.tools.inspect.banks import SECTOR_BYTES
from glasstile.tools.predict import caches, steps
from glasstile.tools.predict.accesses import Access
from glasstile.tools.predict.instructions import TCGEN05_SPEEDUP, Count
from glasstile.tools.predict.launch import Launch
from glasstile.tools.predict.multiprocessor import Event, Group, Multiprocessor, Outcome
from glasstile.tools.predict.steps import Signal, Step, Transfer, Work

_L2_GIVES_WAY = 0.8  # a full L2 is the bound only if nothing else is nearly as busy
_BINDS = 0.5  # the share of the time for which a resource must be busy to be called the bound
_L1_AND_SHARED_BYTES = 256 * KIB
_PIPES = ("issue", "special", "passes", "tensor")
_STUCK = "the kernel synchronises in a way that the model cannot follow, so some waits are left out"


@dataclass(frozen=True)
class Relief:
    """What to take away, to see what it costs.

    ideal     Accesses that have no bank conflicts, waste no sectors, and contend with no other atomics.
    cheap     Statements whose operations take one instruction each.
    local     Local memory is free.
    hidden    Lines whose loads take half as long to come.
    early     Lines whose loads start a whole trip of their loop sooner, as with one more stage.
    shared    Loads of which half as many bytes are needed, as with tiles of twice the size.
    balanced  The work is spread evenly over all the multiprocessors.
    """

    ideal: Collection[Access] = ()
    cheap: Collection[ir.Stmt] = ()
    local: bool = False
    hidden: Collection[Location] = ()
    early: Collection[Location] = ()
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
    is_dependent: bool = False
    caveats: tuple[str, ...] = ()
    events: list[Event] = field(default_factory=list, repr=False)
    lines: dict[Location, float] = field(default_factory=dict, repr=False)
    waits: dict[Location, float] = field(default_factory=dict, repr=False)


def _relieved(code: steps.Code, relief: Relief) -> steps.Code:
    """Return a copy, whose accesses may be changed."""

    def copy(access: Access) -> Access:
        if access in relief.shared:
            halved = {name: getattr(access, name) / 2 for name in ("l2_bytes", "sectors", "passes")}
            return replace(access, **halved, wave_share=min(2 * access.wave_share, 1))
        if access not in relief.ideal:
            return replace(access)
        least_bytes = min(access.l2_bytes, access.ideal_sectors * SECTOR_BYTES) or access.l2_bytes
        fresh = min(access.fresh * access.l2_bytes / least_bytes, 1) if least_bytes else 1
        return replace(access, passes=access.ideal_passes, l2_bytes=least_bytes, fresh=fresh, contends=False)

    def count(stmt: ir.Stmt, each: Count) -> Count:
        issued = each.issued - each.excess * (stmt in relief.cheap)
        return replace(each, issued=issued, local=each.local * (not relief.local))

    counts = {stmt: count(stmt, each) for stmt, each in code.counts.items()}
    return replace(code, accesses={stmt: [*map(copy, each)] for stmt, each in code.accesses.items()}, counts=counts)


def _transfer_of(step: Step) -> Transfer | None:
    return step if isinstance(step, Transfer) else step.transfer if isinstance(step, Signal) else None


def _add_local_memory(launch: Launch, works: list[Work], warps: int) -> None:
    """Spills are taken to lie evenly over the code. What L1 has no room for goes to L2 and back."""
    usage, chip = launch.usage, launch.card.chip
    room = max(_L1_AND_SHARED_BYTES - launch.resident * launch.shared_bytes, 1)
    missing = max(1 - room / max(usage.stack_bytes * launch.kernel.threads * launch.resident, 1), 0)
    code_size = sum(work.code_size for work in works)
    for work in works if usage.stack_bytes and code_size else ():
        spills = warps * usage.spill_bytes / 2 * work.executed / code_size  # a store and a load for each word
        beyond = (spills + work.local) * missing * 4 * chip.warp_size / launch.card.memory_port_bytes
        work.issue += spills * chip.warp_size / chip.rates.operations
        work.passes += spills + beyond
        work.alone += spills + beyond


def _groups(launch: Launch, relief: Relief) -> Iterator[Group]:
    code, size = _relieved(launch.code, relief), launch.card.chip.warp_size
    has_producer = any(step.role == "producer" for loop in launch.kernel.schedule for step in loop.steps)
    for warps in steps.warp_groups(code):
        built = steps.Builder(code, warps).steps
        inside = [step for step, _ in steps.walk(built)]
        works = [step for step in inside if isinstance(step, Work)]
        if not relief.local:
            _add_local_memory(launch, works, len(warps))
        modes = {transfer.mode for step in inside if (transfer := _transfer_of(step))}
        is_producer = has_producer and modes == {ir.Mode.READ} and not any(work.tensor for work in works)
        role = "producer" if is_producer else f"warps {warps[0]}-{warps[-1]}"
        yield Group(role, int(warps[0]) * size, len(warps) * size, built)


def _effort(step: Step, card: Card) -> float:
    """Return a step's share of the work, in cycles of whatever it uses."""
    if isinstance(step, Work):
        return max(getattr(step, pipe) for pipe in _PIPES) + 1
    requests = transfer.requests.items() if (transfer := _transfer_of(step)) else ()
    is_timed = isinstance(step, Transfer) or (isinstance(step, Signal) and step.lanes > 0)
    return is_timed + sum(count * each.l2_bytes for each, count in requests) / card.chip.rates.load_bytes


def _busiest(launch: Launch, work: Array, is_balanced: bool) -> tuple[Iterator[int], float]:
    """Return the blocks of the multiprocessor that gets the most work, and that work."""
    sms = launch.card.sm_count if is_balanced else launch.sm_count
    count = -(-launch.blocks // sms)
    if launch.blocks > len(work) or is_balanced:
        most = work.mean() * (launch.blocks / sms if is_balanced else count)
        return itertools.islice(itertools.cycle(launch.sample.tolist()), count), float(most)
    loads: list[tuple[float, int, list[int]]] = [(0, each, []) for each in range(sms)]
    for block, amount in enumerate(work.tolist()):
        load, which, blocks = loads[0]
        heapq.heapreplace(loads, (load + amount, which, [*blocks, block]))
    load, _, blocks = max(loads)
    return iter(blocks), load


def _clock(card: Card, tensor_cycles: float, cycles: float) -> float:
    """Return the clock of a launch of `cycles`, given those of the tensor cores of all the multiprocessors."""
    share = min(tensor_cycles / card.sm_count / max(cycles, 1), 1)
    loaded = np.interp(cycles, 1000 * np.multiply(LOADED_MICROSECONDS, card.loaded_gigahertz), card.loaded_gigahertz)
    return float(card.gigahertz - share**card.clock_exponent * (card.gigahertz - loaded))


class _Estimate:
    """`totals` has each step's executions in the whole launch, and `cycles` what they take of each pipe."""

    def __init__(self, launch: Launch, relief: Relief) -> None:
        self.launch, self.relief, self.card = launch, relief, launch.card
        self.groups = list(_groups(launch, relief))
        runs = {step: launch.of_blocks.runs[arm] for group in self.groups for step, arm in steps.walk(group.steps)}
        self.totals = {step: float(each.mean()) * launch.blocks for step, each in runs.items()}
        self.works = {step: times for step, times in self.totals.items() if isinstance(step, Work)}
        self.cycles = {pipe: sum(n * getattr(work, pipe) for work, n in self.works.items()) for pipe in _PIPES}
        if launch.kernel.cluster > 1:
            self.card = replace(self.card, l2_shared_terabytes=self.card.l2_cluster_terabytes)
        self.transfers = {each: times for step, times in self.totals.items() if (each := _transfer_of(step))}
        self.waves = launch.tiles / (launch.resident * launch.sm_count)
        self.traffic = caches.settle(self.transfers, launch.setting.sizes, launch.setting.warm, self.waves, self.card)
        self.efforts = {step: _effort(step, self.card) for step in runs}
        work = sum((self.efforts[step] * each for step, each in runs.items()), np.full(len(launch.sample), 1e-9))
        self.blocks, self.most = _busiest(launch, work, relief.balanced)
        self.busy = min(float(work.mean()) * launch.blocks / self.most, self.card.sm_count)

    def run(self) -> tuple[Outcome, float, float]:
        """Return what the busiest multiprocessor does, the microseconds until it ends, and its clock."""
        launch, card, traffic = self.launch, self.card, self.traffic
        floor_us = max(traffic.memory_us, traffic.l2_us, traffic.contention_us)
        at_least = max(floor_us * 1000 * card.gigahertz, max(self.cycles.values()) / self.busy)
        share = 1000 / _clock(card, self.cycles["tensor"], at_least) / self.busy
        flows = {each: caches.flow(each, traffic, share, card) for each in self.transfers}
        flows |= {x: flows[x]._replace(latency=flows[x].latency / 2) for x in flows if x.loc in self.relief.hidden}
        early = [each for each in flows if each.loc in self.relief.early]
        flows |= {each: flows[each]._replace(latency=-sum(flows[other].port for other in early)) for each in early}
        outcome = Multiprocessor(
            card, self.groups, flows, self.efforts, launch.start, launch.guessed, launch.kernel.cluster
        ).run(self.blocks, launch.resident)
        spent = outcome.cycles
        if outcome.is_cut or self.relief.balanced or launch.blocks > len(launch.sample):
            spent += (self.most - outcome.work) * outcome.pace
        gigahertz = _clock(card, self.cycles["tensor"], spent)
        return outcome, float(max(spent / gigahertz / 1000, floor_us)), gigahertz

    def lines(self, cycles: float) -> Mapping[Location, float]:
        shares: dict[Location, float] = defaultdict(float)
        for work, times in self.works.items():
            for loc, amount in work.lines.items():
                shares[loc] += times * amount / self.busy / max(cycles, 1)
        return shares


def estimate(launch: Launch, relief: Relief = Relief()) -> LaunchPrediction:
    model, card = _Estimate(launch, relief), launch.card
    outcome, running_us, gigahertz = model.run()
    microseconds, traffic, cycles = running_us + card.launch_microseconds, model.traffic, model.cycles
    peak_cycles = microseconds * 1000 * card.gigahertz * card.sm_count
    products = sum(
        n * work.tensor * (1 if work.is_async else card.warp_product_share) for work, n in model.works.items()
    )
    of_memory = {"memory": traffic.memory_bytes / card.peak_terabytes / 1e6, "L2": traffic.l2_us}
    of_pipes = {"tensor": cycles["tensor"], "math": max(cycles["issue"], cycles["special"]), "shared": cycles["passes"]}
    shares = {name: each / microseconds for name, each in of_memory.items()}
    loads = shares | {name: each / peak_cycles * card.gigahertz / gigahertz for name, each in of_pipes.items()}
    shares |= {name: each / peak_cycles for name, each in (of_pipes | {"tensor": products}).items()}
    fullest = max(loads, key=lambda name: loads[name] * (_L2_GIVES_WAY if name == "L2" else 1))
    actors = len(model.groups) * min(launch.resident, -(-launch.blocks // launch.sm_count))
    speedup = TCGEN05_SPEEDUP if any(ir.is_call(each, tcgen05.Mma) for each in ir.walk(launch.kernel.body)) else 1
    return LaunchPrediction(
        name=launch.kernel.name,
        microseconds=microseconds,
        bound="latency" if loads[fullest] < _BINDS else fullest.replace("L2", "memory"),
        share_of_peak=float(shares[fullest]),
        gigahertz=gigahertz,
        blocks=launch.blocks,
        blocks_per_sm=launch.resident,
        tiles=launch.tiles,
        waves=model.waves,
        busy=model.busy,
        memory_bytes=float(traffic.memory_bytes),
        l2_bytes=float(traffic.l2_bytes),
        unique_bytes=float(traffic.unique_bytes),
        tensor_flops=float(2 * products * card.chip.rates.multiplies * speedup),
        shares={name: float(each) for name, each in shares.items()},
        is_dependent=is_dependent(launch.kernel),
        caveats=(*launch.caveats, *[_STUCK] * outcome.is_stuck),
        events=outcome.events,
        lines=dict(model.lines(running_us * 1000 * gigahertz)),
        waits={loc: waited / max(outcome.cycles * actors, 1) for loc, waited in outcome.waits.items()},
    )
