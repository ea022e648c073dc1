"""One launch, surveyed: how often each part of it runs, and what each of its accesses and statements costs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.analysis.products import blocks_by_tensor_memory
from glasstile.isa.cards import Card
from glasstile.isa.machine import Array
from glasstile.isa.nvidia.copies import TmaLoad
from glasstile.runtime.toolchains import Usage
from glasstile.tools.predict import accesses, steps
from glasstile.tools.predict.instructions import Counts
from glasstile.tools.predict.survey import ASSUMED_TRIPS, Sampling, Survey
from glasstile.tools.predict.values import Dependences, Evaluator, Values


def _is_folded(loop: ir.For) -> bool:
    return bool(loop.unroll) and not any(map(steps.is_signal, ir.walk(loop.body)))


_MOST_BLOCKS = 2048  # that are surveyed
_OF_THREADS = Sampling(lambda loop: 2 if loop.over_blocks else 64 if loop.unroll else 16, False, 2**16)
_OF_BLOCKS = Sampling(lambda loop: 256 if loop.over_blocks else 1 if _is_folded(loop) else 16, True, 2**17)
_OF_A_WAVE = Sampling(lambda loop: 1 if loop.over_blocks or loop.unroll else 4, False, 2**14)


@dataclass(frozen=True)
class Setting:
    """What a launch is given. `sizes` has each tensor's bytes by name, and `warm` those that are already in L2."""

    card: Card
    values: Mapping[ir.Var, Any]
    evaluator: Evaluator
    sizes: Mapping[str, int]
    warm: Collection[str]
    scratch: Collection[str]


class Launch:
    """`of_blocks` has the runs of the blocks in `sample`, which are all of them unless there are very many.

    `sm_count` leaves out the multiprocessors that are too few for another of its clusters.
    """

    def __init__(self, kernel: ir.Kernel, grid: tuple[int, ...], usage: Usage, setting: Setting) -> None:
        self.kernel, self.grid, self.usage, self.setting = kernel, grid, usage, setting
        self.card, self.blocks = setting.card, math.prod(grid)
        self.shared_bytes = (kernel.shared_bytes or 0) + usage.static_shared_bytes
        resident = self.card.chip.occupancy(kernel.threads, usage.registers, self.shared_bytes)
        self.resident = max(min(resident, blocks_by_tensor_memory(kernel)), 1)
        self.sm_count = self.card.sms_for_clusters(kernel.cluster)
        statements, dependences = list(ir.walk(kernel.body)), Dependences(kernel)
        setting.evaluator.held |= dependences.held
        found = {stmt: accesses.accesses_of(stmt, kernel) for stmt in statements}
        self.accesses = [each for stmt in statements for each in found[stmt]]
        tests = [stmt for stmt in statements if isinstance(stmt, ir.If | ir.For | ir.While)]
        steering = dependences.needed_for(self._steering(statements, dependences))
        places = (expr for each in self.accesses for expr in (*each.element.indices, *each.guards))
        everything = dependences.needed_for((*(expr for stmt in tests for expr in ir.expressions(stmt)), *places))

        def survey(blocks: Any, threads: Any, needed: Any, sampling: Sampling, **more: Any) -> Survey:
            values = self._values(blocks, threads, needed)
            return Survey(kernel, dependences, values, max(np.size(blocks), np.size(threads)), sampling, **more)

        self.sample = np.arange(self.blocks)
        if self.blocks > _MOST_BLOCKS:
            self.sample = np.random.default_rng(0).integers(self.blocks, size=_MOST_BLOCKS)
        self.of_blocks = survey(self.sample, 0, steering, _OF_BLOCKS)
        typical, warp_size = self._typical_block(), self.card.chip.warp_size
        counter = accesses.Counter(found, self.card.chip)
        threads = np.arange(-(-kernel.threads // warp_size) * warp_size)
        of_threads = survey(typical, threads, everything, _OF_THREADS, warp_size=warp_size, visit=counter)
        counter.finish()

        def note_sharing(stmt: ir.Stmt, values: Values, weight: Array) -> None:
            for access in found[stmt]:
                if access.is_global:
                    accesses.note_sharing(access, values, weight)

        wave = min(self.resident * self.sm_count, self.blocks)
        first = min(typical // wave * wave, self.blocks - wave)
        survey(first + np.arange(min(wave, _MOST_BLOCKS)), 0, everything, _OF_A_WAVE, visit=note_sharing)
        self.counts = Counts(kernel, dependences, usage.stack_bytes > 0)
        self.code = steps.Code(kernel, self.card, dependences, steering, of_threads, found, self.counts)
        self.guessed = list(self.of_blocks.guesses | of_threads.guesses)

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
        if self.kernel.paired:  # the first block of a pair stands for both, since it starts their products
            block = block - block % self.kernel.cluster
        indices = dict(zip(ir.BLOCK, reversed(ir.unravel(block, self.grid[::-1]))))
        built_in = {ir.THREAD: thread, ir.GRID_BLOCKS: self.blocks, ir.WARP_SIZE: self.card.chip.warp_size}
        return Values(self.setting.evaluator, {**self.setting.values, **indices, **built_in}, needed)

    def start(self, block: int, thread: int) -> Values:
        """Return what one thread knows as it begins."""
        return self._values(block, thread, self.code.steering)

    def _typical_block(self) -> int:
        """Return one of median work, away from the edges of the grid if that leaves a choice."""
        work = np.round(sum(self.of_blocks.runs.values()) + np.zeros(len(self.sample)), 3)
        ordered = np.sort(work)
        candidates = self.sample[work == ordered[np.searchsorted(ordered.cumsum(), ordered.sum() / 2)]]
        places = zip(ir.unravel(candidates, self.grid[::-1]), self.grid[::-1])
        return int(candidates[np.argmin(sum(abs(index - (side - 1) // 2) / side for index, side in places))])

    @property
    def tiles(self) -> float:
        """The blocks of the grid as it was written, which persistent blocks work through in turn."""
        runs = self.of_blocks.runs
        turns = (runs[arm].mean() for arm in runs if arm and isinstance(arm[0], ir.For) and arm[0].over_blocks)
        return self.blocks * float(max(turns, default=1))

    def _tickets(self) -> set[ir.Buffer]:
        """Return the buffers that tell a block whether it came first to a flag of the compiler's. One always does."""
        statements = list(ir.walk(self.kernel.body))
        atomics = (each for each in statements if isinstance(each, ir.Atomic))
        drawn = {var for each in atomics if each.buffer.root.name in self.setting.scratch for var in each.defines()}
        return {each.buffer.root for each in statements if isinstance(each, ir.Store) and each.value in drawn}

    @property
    def caveats(self) -> list[str]:
        """A guess at a branch is not mentioned unless a loop or a synchronisation hangs on it."""
        said, inputs, tickets = [], self.code.dependences.inputs, self._tickets()
        for stmt in self.guessed:
            if isinstance(stmt, ir.If) and not tickets.isdisjoint(inputs(stmt.condition)):
                continue
            inside = list(ir.walk((stmt,)))
            if isinstance(stmt, ir.For | ir.While):
                taken = 1 if isinstance(stmt, ir.While) else ASSUMED_TRIPS
                said.append(f"the trip count at {stmt.loc} depends on data that is not given, and is taken as {taken}")
            elif any(map(steps.is_signal, inside)) or any(isinstance(x, ir.For) and not x.unroll for x in inside):
                said.append(f"the branch at {stmt.loc} depends on data that is not given, so its longer arm is assumed")
        return list(dict.fromkeys(said))
