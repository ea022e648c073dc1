"""How often each branch and loop body runs, from one pass over the IR with arrays for values.

An array's last axis has the lanes: the threads of one block, or many blocks. Each loop adds an axis in front, with a
sample of its iterations, and a weight says how many executions each sample stands for. So the time does not depend on
the sizes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from glasstile import ir
from glasstile.diagnostics import Location
from glasstile.isa.machine import Array
from glasstile.tools.predict.values import Dependences, Name, Values

Arm: TypeAlias = "tuple[ir.Stmt, int] | None"  # one of a statement's bodies, or the kernel's own

ASSUMED_TRIPS = 16  # of a `for` loop whose count depends on data that was not given; a `while` loop makes one trip
UNREACHED = 1e-30  # the weight of code that a whole block skips, which is surveyed all the same
_REACHED = 1e-9
_GOLDEN = 0.618034
_MOST_IN_TURN = 1500  # statements that are executed in loops whose iterations cannot be sampled
_MOST_TRIP_BITS = 31
EXITS = (ir.Break, ir.Continue, ir.Return)


@dataclass(frozen=True)
class Sampling:
    """`most` gives the iterations to take of a loop: the first ones, or if `spread` from all over it."""

    most: Callable[[ir.For], int]
    spread: bool
    size: int  # of the largest array


def assumed_arm(branch: ir.If) -> int:
    """Return the arm that is taken to run when the data is not known: the longer one, unless it leaves."""
    sizes = [-1 if any(isinstance(s, EXITS) for s in arm) else len(list(ir.walk(arm))) for arm in ir.bodies(branch)]
    return int(sizes[1] > sizes[0])


def _leaves(body: ir.Body) -> bool:
    """Whether an iteration with this body may be the last for a reason of its own."""
    return any(isinstance(stmt, ir.Break | ir.Return) for stmt in ir.walk(body))


class Survey:
    """`runs` has the executions of each body by lane, and `together` the most lanes of each warp that were in it.

    With a `warp_size` the lanes are threads, and `runs` is by warp. Otherwise they are blocks, each of which runs both
    arms of a branch that depends on the thread. `visit` sees each statement that has no body, with its weight.
    """

    def __init__(
        self,
        kernel: ir.Kernel,
        dependences: Dependences,
        values: Values,
        lanes: int,
        sampling: Sampling,
        warp_size: int = 0,
        visit: Callable[[ir.Stmt, Values, Array], None] = lambda *_: None,
    ) -> None:
        self._dependences, self._values, self._sampling = dependences, values, sampling
        self._warp_size, self._visit, self._left = warp_size, visit, _MOST_IN_TURN
        self._continued: Any = 0
        self.runs: dict[Arm, Array] = {}
        self.together: dict[Arm, Array] = {}
        self.guesses: dict[ir.Stmt, Location] = {}
        threads = values.known[ir.THREAD]
        self._body(None, kernel.body, np.ones(lanes) * (threads < kernel.threads))

    def _body(self, arm: Arm, body: ir.Body, weight: Array) -> Array:
        """Return the weight of what reaches the end."""
        by_lane = weight.reshape(-1, weight.shape[-1])
        if self._warp_size:
            by_warp = by_lane.reshape(len(by_lane), -1, self._warp_size)
            self.together[arm] = np.maximum(self.together.get(arm, 0), (by_warp > 0).sum(-1).max(0))
            by_lane = by_warp.max(-1)
        self.runs[arm] = self.runs.get(arm, 0) + by_lane.sum(0)
        for stmt in body:
            if isinstance(stmt, ir.If):
                weight = self._branch(stmt, weight)
            elif isinstance(stmt, ir.For | ir.While):
                weight = self._loop(stmt, weight)
            elif isinstance(stmt, EXITS):
                self._continued = self._continued + weight * isinstance(stmt, ir.Continue)
                weight = weight * UNREACHED
            else:
                self._visit(stmt, self._values, weight)
                if self._values.assigns(stmt):
                    self._values.assign(stmt, weight > _REACHED)
        return weight

    def _branch(self, stmt: ir.If, weight: Array) -> Array:
        varies = self._dependences.varies(stmt.condition)
        if varies and not self._warp_size:
            for at, body in enumerate(ir.bodies(stmt)):
                self._body((stmt, at), body, weight)
            return weight
        taken, is_guess = self._values(stmt.condition)
        if is_guess:
            taken = assumed_arm(stmt) == 0
            self.guesses[stmt] = stmt.loc
        skipped = 0 if varies and not is_guess else UNREACHED
        shares = np.where(taken, 1.0, skipped), np.where(taken, skipped, 1.0)
        then, otherwise = (self._body((stmt, at), body, weight * shares[at]) for at, body in enumerate(ir.bodies(stmt)))
        return then + otherwise

    def _loop(self, loop: ir.For | ir.While, weight: Array) -> Array:
        outer, trips = self._continued, math.inf
        if isinstance(loop, ir.For):
            trips, is_guess = self._values(loop.extent)
            if is_guess:
                trips, self.guesses[loop] = ASSUMED_TRIPS, loop.loc
        if isinstance(loop, ir.While) or _leaves(loop.body) or self._carries_state(loop):
            self._in_turn(loop, trips, weight)
        else:
            self._sampled(loop, trips, weight)
        self._continued = outer
        return weight

    def _carries_state(self, loop: ir.For) -> bool:
        """The slots and phases of a pipelined loop do not count: they change no count and no cost."""
        inside = list(ir.walk(loop.body))
        writes = any(isinstance(stmt, ir.Store) and self._values.assigns(stmt) for stmt in inside)
        return writes and not any(isinstance(stmt, ir.Call) and stmt.instruction.synchronizes for stmt in inside)

    def _room_inside(self, body: ir.Body) -> int:
        """Return the factor by which the loops in `body` would like to enlarge the arrays."""
        sizes = [1]
        for stmt in body:
            inner = max((self._room_inside(each) for each in ir.bodies(stmt)), default=1)
            own = min(ir.as_int(stmt.extent) or 16, self._sampling.most(stmt), 16) if isinstance(stmt, ir.For) else 1
            sizes.append(own * inner)
        return max(sizes)

    def _sampled(self, loop: ir.For, trips: Any, weight: Array) -> None:
        trips = np.maximum(trips, 0)
        room = self._sampling.size // (weight.size * self._room_inside(loop.body))
        count = max(min(int(np.max(trips * (weight > 0))), self._sampling.most(loop), room), 1)
        index = np.arange(count).reshape(-1, *[1] * weight.ndim)
        share = np.where(index < trips, np.maximum(trips / count, 1), UNREACHED * (index == 0))
        if self._sampling.spread:
            within = (0.5 + index * _GOLDEN) % 1  # so that no period of the loop falls in step with the samples
            index = np.where(trips > count, ((index + within) * trips / count).astype(np.int64), index)
        self._values.set(loop.var, index)
        self._continued = 0
        self._body((loop, 0), loop.body, weight * share)
        for name, value in self._values.known.items():
            if isinstance(name, ir.Buffer) and np.ndim(value) > weight.ndim:
                self._values.known[name] = value[-1]

    def _in_turn(self, loop: ir.For | ir.While, trips: Any, weight: Array) -> None:
        """Run a loop whose iterations depend on each other. When time is up, the last one stands for the rest."""
        size, trip, is_last = len(list(ir.walk(loop.body))), 0, False
        before = self._values.known
        while not is_last:
            self._left -= size
            is_last = self._left < 0 and trip > 0
            if isinstance(loop, ir.For):
                self._values.set(loop.var, trip)
                share = np.maximum(trips - trip, 0) if is_last else trip < trips
            else:
                share, is_guess = self._values(loop.condition)
                share = share * self._trips_left(loop, before) if is_last else share
                before = dict(self._values.known)
                if is_guess or not self.guesses.keys().isdisjoint(self._exit_tests(loop)):
                    share, self.guesses[loop] = trip == 0, loop.loc
            weight = weight * np.where(share, share, UNREACHED * (trip == 0))
            if trip and weight.max() < _REACHED:
                return
            self._continued = 0
            weight = self._body((loop, 0), loop.body, weight) + self._continued
            trip += 1

    def _trips_left(self, loop: ir.While, before: dict[Name, Any]) -> Any:
        """Bisect for the end of a loop, taking each of its counters to go on changing as it did since `before`."""
        known = self._values.known
        now: dict[Name, Any] = {name: known[name] for name in before if isinstance(name, ir.Buffer)}
        strides = {name: np.subtract(each, before[name], dtype=np.int64) for name, each in now.items()}

        def goes_on(trips: Any) -> Array:
            known.update({name: each + trips * strides[name] for name, each in now.items()})
            holds = np.asarray(self._values(loop.condition)[0])
            known.update(now)
            return holds

        bits = next((bit for bit in range(_MOST_TRIP_BITS) if not goes_on(2**bit).any()), None)
        if bits is None:
            self.guesses[loop] = loop.loc
        trips: Any = 0
        for bit in reversed(range(bits or 0)):
            trips = trips + 2**bit * goes_on(trips + 2**bit)
        return trips + 1

    @staticmethod
    def _exit_tests(loop: ir.While) -> list[ir.Stmt]:
        """Return the branches that alone can end a `while True`."""
        is_endless = isinstance(loop.condition, ir.Const)
        return [stmt for stmt in ir.walk(loop.body) if is_endless and isinstance(stmt, ir.If) and _leaves((stmt,))]
