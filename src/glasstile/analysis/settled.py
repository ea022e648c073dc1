"""What a loop computes once its running maxima have stopped growing.

A few trips are run on made-up numbers, with one number for all the elements of a buffer. A maximum or a choice keeps
its oldest operand. So however a softmax is written, the factor that rescales its sums comes out as 1, and a decay does
not. It is a guess, on which only speed may depend.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from glasstile import ir
from glasstile.isa import scalar

_TRIPS = 3  # one for the maxima to settle, and one for a result that is used a trip late
_STEP = (math.sqrt(5) - 1) / 2  # its multiples never repeat a fraction


class _Value(NamedTuple):
    """`since` is the earliest trip that it draws on: 0 for the state before the loop, infinite for an invariant."""

    number: float
    since: float


class Settled:
    """The last of those trips of `loop`. `cancelling` has the sums and differences whose settled terms then give 0."""

    def __init__(self, loop: ir.For) -> None:
        self.cancelling: set[ir.Expr] = set()
        self._written, self._made = ir.roots_written(loop), 0
        self._held: dict[ir.Buffer | ir.Expr, _Value] = {}
        self._before: dict[ir.Parallel, dict[ir.Buffer | ir.Expr, _Value]] = {}
        for trip in range(1, _TRIPS + 1):
            self.cancelling.clear()
            for stmt in ir.walk(loop.body):
                self._run(stmt, trip)

    def is_one(self, expr: ir.Expr, at: ir.Parallel) -> bool:
        """Whether settled values make `expr` 1 at the start of that statement."""
        self._held = self._before[at]
        return self._value(expr, {}) == (1, 0)

    def _made_up(self, since: float) -> _Value:
        self._made += 1
        return _Value(1 + self._made * _STEP % 1, since)

    def _read(self, source: ir.Buffer | ir.Expr) -> _Value:
        if source not in self._held:
            self._held[source] = self._made_up(0 if source in self._written else math.inf)
        return self._held[source]

    def _run(self, stmt: ir.Stmt, trip: int) -> None:
        if isinstance(stmt, ir.Store | ir.Let):
            self._held[stmt.var if isinstance(stmt, ir.Let) else stmt.buffer.root] = self._value(stmt.value, {})
        elif isinstance(stmt, ir.Copy) and stmt.src.buffer.root in self._written:
            self._held[stmt.dst.buffer.root] = self._read(stmt.src.buffer.root)
        elif isinstance(stmt, ir.Parallel):
            self._before[stmt] = dict(self._held)
        elif not ir.bodies(stmt):
            results: list[ir.Buffer | ir.Expr] = [*stmt.defines(), *ir.roots_written(stmt)]
            self._held.update(dict.fromkeys(results, self._made_up(trip)))

    def _value(self, expr: ir.Expr, known: dict[ir.Expr, _Value]) -> _Value:
        if expr not in known:
            known[expr] = self._computed(expr, known)
        return known[expr]

    def _computed(self, expr: ir.Expr, known: dict[ir.Expr, _Value]) -> _Value:
        if expr.dtype == ir.BOOL:  # a mask, which lets most rows through
            return _Value(1, math.inf)
        if isinstance(expr, ir.Const):
            return _Value(expr.value, math.inf)
        if not isinstance(expr, ir.Op) or not expr.dtype.is_float or expr.name == "bitcast":
            return self._read(expr.buffer.root if isinstance(expr, ir.Load) else expr)
        if expr.name in ("cast", "select", "max", "min"):  # a constant among these is a guard or a limit
            choices = sorted(expr.args[expr.name == "select" :], key=lambda each: isinstance(each, ir.Const))
            return min((self._value(each, known) for each in choices), key=lambda each: each.since)
        numbers, since = zip(*(self._value(each, known) for each in expr.args))
        with np.errstate(all="ignore"):
            value = _Value(scalar.apply(expr.name, *np.array(numbers, np.float64)[:, None]).item(), min(since))
        if expr.name in ("add", "sub") and value == (0, 0):
            self.cancelling.add(expr)
        return value
