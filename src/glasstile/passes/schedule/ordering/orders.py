"""The stage and order of a loop's steps: a modulo schedule of two stages, for the threads and the tensor cores.

Each candidate moves some steps, with all that depends on them, into the next trip, and list-schedules the trip: a
product is issued as soon as it can be without a wait, and other work fills the time until the next wait. A model of the
two engines and of the producer's loads ranks the candidates. For attention, the best is FlashAttention-3's:

    score = q @ k[t];  mix += weight @ v[t - 1];  softmax(score);  rescale(mix);  weight = score
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from glasstile import ir
from glasstile.analysis.cost import cycles, load_cycles
from glasstile.analysis.graph import Graph
from glasstile.analysis.products import is_async_mma
from glasstile.isa.chips import Chip
from glasstile.passes.schedule.expansion.waits import must_wait
from glasstile.passes.schedule.model.steps import Acquire, Channel, Release

_TRIPS = 8  # that the model runs; the second half of them is timed
_DRAIN_CYCLES = 64  # from a product's last cycle on the tensor cores until the threads have its result


class Order(NamedTuple):
    """Positions in the graph: all of them in the order of one trip, and those of stage 1."""

    sequence: tuple[int, ...]
    late: frozenset[int] = frozenset()


class Orders:
    """The valid orders of one graph. `versioned` holds the rings that `cp.async` fills."""

    def __init__(self, graph: Graph, versioned: Collection[ir.Buffer], chip: Chip) -> None:
        self.graph, self.steps, self.chip = graph, graph.steps, chip
        self.positions = range(len(self.steps))
        self.products = [at for at in self.positions if is_async_mma(self.steps[at])]
        self.costs = [cycles(stmt, chip) for stmt in self.steps]
        self.waits_for = [
            {at for at, each in enumerate(self.steps) if is_async_mma(each) and must_wait(stmt, each, versioned)}
            for stmt in self.steps
        ]
        self.as_written = Order(tuple(self.positions))

    def with_acquires(self, late: frozenset[int]) -> frozenset[int]:
        """A slot is not taken a stage before any step uses it."""
        users = {at: {j for j in self.positions if at in self.graph.within[j]} for at in self.positions}
        return late | {at for at in self.positions if isinstance(self.steps[at], Acquire) and users[at] <= late}

    def predecessors(self, late: frozenset[int]) -> list[set[int]]:
        """Within one trip. Stage 1 is of the earlier iteration, so it precedes the steps of stage 0 that it meets."""
        within, across = self.graph.within, self.graph.across
        return [within[at] & late if at in late else within[at] | (across[at] & late) for at in self.positions]

    def _path_cycles(self) -> list[float]:
        """The longest path from each step to the end of its iteration."""
        lengths = [0.0] * len(self.steps)
        for at in reversed(self.positions):
            lengths[at] += self.costs[at].tensor + self.costs[at].threads
            for before in self.graph.within[at]:
                lengths[before] = max(lengths[before], lengths[at])
        return lengths

    def completed(self, late: frozenset[int], next_step: Callable[[list[int], list[set[int]]], int]) -> Order:
        """Ask `next_step` until all are placed. It gets the sequence so far and each step's unplaced ancestors.

        What a step needs goes just before it, and a slot is released as soon as it can be.
        """
        before = self.predecessors(late)
        ranked = sorted(self.positions, key=lambda at: (at not in late, at))  # a topological order
        ancestors: list[set[int]] = [set() for _ in self.positions]
        for at in ranked:
            ancestors[at] = before[at].union(*(ancestors[each] for each in before[at]))
        sequence: list[int] = []

        def place(at: int) -> None:
            if at not in sequence:
                sequence.append(at)
                for each in ancestors:
                    each.discard(at)
                for other in ranked:
                    if isinstance(self.steps[other], Release) and not ancestors[other]:
                        place(other)

        while len(sequence) < len(self.steps):
            chosen = next_step(sequence, ancestors)
            for at in [each for each in ranked if each in ancestors[chosen]] + [chosen]:
                place(at)
        return Order(tuple(sequence), late)

    def _only_reads_sums(self, at: int) -> bool:
        """Such a step goes before a trip's first product if it can. Behind that product, ptxas would make it wait."""
        sums = ir.roots_written(*(self.steps[each] for each in self.products))
        return at not in self.products and bool(sums & ir.roots_read(self.steps[at]) - ir.roots_written(self.steps[at]))

    def _list_schedule(self, late: frozenset[int], cheapest_first: bool) -> Order:
        """Of the products that can be issued, take that on the longest path, or that which needs the least work."""
        lengths, retired = self._path_cycles(), 0

        def next_step(sequence: list[int], ancestors: list[set[int]]) -> int:
            nonlocal retired
            left = sorted(set(self.positions).difference(sequence), key=lambda at: (at not in late, at))
            issued = [at for at in sequence if at in self.products]
            for at in left:
                if self._only_reads_sums(at) and ancestors[at].isdisjoint(self.products) and not issued:
                    return at
            while True:
                flying = set(issued[retired:])
                free = [at for at in left if all(flying.isdisjoint(self.waits_for[x]) for x in (at, *ancestors[at]))]
                if ready := [at for at in free if at in self.products and ancestors[at].isdisjoint(self.products)]:
                    work = {at: sum(self.costs[each].threads for each in ancestors[at]) for at in ready}
                    return min(ready, key=lambda at: (work[at] * cheapest_first, -lengths[at]))
                for at in free:
                    lazy = (isinstance(self.steps[each], Acquire) for each in ancestors[at])
                    if not isinstance(self.steps[at], Acquire) and all(lazy):
                        return at
                retired += 1

        return self.completed(late, next_step)

    def candidates(self) -> Iterator[Order]:
        """Stage 1 starts at a product that waits for arithmetic, or at arithmetic that waits for a product."""
        working = [at for at in self.positions if self.costs[at].threads]
        seeds = [at for at in self.products if any(at in self.graph.with_successors([each]) for each in working)]
        seeds += [min(users) for at in self.products if (users := [j for j in working if at in self.waits_for[j]])]
        splits = dict.fromkeys([frozenset[int](), *(self.graph.with_successors([seed]) for seed in reversed(seeds))])
        for late in splits:
            if not late.issuperset(self.products):
                late = self.with_acquires(late) if late else late
                yield from dict.fromkeys(self._list_schedule(late, cheapest) for cheapest in (False, True))

    def trip_cycles(self, order: Order, extra_slots: int = 0) -> float:
        """The time of one trip in the steady state, with all warpgroups in step. It is infinite if slots run out."""
        now = tensor_free = half_way = 0.0
        freed: dict[Channel, list[float]] = {}  # when each slot was released, in turn
        taken: dict[Channel, int] = {}
        for trip in range(_TRIPS):
            half_way = now if trip == _TRIPS // 2 else half_way
            done: dict[int, float] = {}
            for at in order.sequence:
                stmt = self.steps[at]
                if trip == 0 and at in order.late:
                    continue
                now = max([now, *(done[each] for each in self.waits_for[at] if each in done)])
                if isinstance(stmt, Acquire):
                    channel = stmt.channel
                    taken[channel] = taken.get(channel, 0) + 1
                    if (reused := taken[channel] - channel.depth - extra_slots) > len(freed.setdefault(channel, [])):
                        return math.inf
                    if reused > 0:
                        size_bytes = sum(ring.root.size_bytes for ring in channel.rings)
                        now = max(now, freed[channel][reused - 1] + load_cycles(size_bytes, self.chip))
                elif isinstance(stmt, Release):
                    readers = (
                        done[each]
                        for each in self.graph.within[at]
                        if each in done and self._same_stage(order, each, at)
                    )
                    freed[stmt.channel].append(max([now, *readers]))
                elif at in self.products:
                    tensor_free = max(now, tensor_free) + self.costs[at].tensor
                    done[at] = tensor_free + _DRAIN_CYCLES
                else:
                    now += self.costs[at].threads + self.costs[at].tensor
            now = max([now, *done.values()])
        return (now - half_way) / (_TRIPS - _TRIPS // 2)

    @staticmethod
    def _same_stage(order: Order, one: int, other: int) -> bool:
        return (one in order.late) == (other in order.late)

    def first_burst(self, order: Order) -> Sequence[int]:
        """The products that a trip issues before it first waits for one."""
        burst: list[int] = []
        for at in order.sequence:
            if not self.waits_for[at].isdisjoint(burst):
                break
            burst += [at] if at in self.products else []
        return burst

    def is_one_burst(self, order: Order) -> bool:
        return len(self.first_burst(order)) == len(self.products)
