"""Which threads reach a print, and how they read values without a fault."""

from __future__ import annotations

from typing import Any

import numpy as np

from glasstile import ir
from glasstile.analysis.dependence import in_bounds, leaves_loop
from glasstile.analysis.groups import Group, Place
from glasstile.analysis.uniformity import Uniformity

_MOST_EVEN_TRIPS = 1 << 10


class Readers:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.uniformity = Uniformity(kernel.body)
        statements = list(ir.walk(kernel.body))
        self.has_roles = any(isinstance(stmt, ir.Role) for stmt in statements)
        self._returns = any(isinstance(stmt, ir.Return) for stmt in statements)
        self._values: dict[ir.Var, Any] = {ir.THREAD: np.arange(kernel.threads)}
        for stmt in statements:
            if isinstance(stmt, ir.Let) and (value := self._by_thread(stmt.value)) is not None:
                self._values[stmt.var] = value

    def _by_thread(self, expr: ir.Expr) -> Any:
        """Each thread's value, if it depends on nothing else."""
        try:
            return ir.evaluate(expr, self._values) if expr.vars <= self._values.keys() else None
        except (ir.NotAnIndex, ZeroDivisionError):
            return None

    def together(self, stmt: ir.Print, place: Place) -> tuple[Group, bool] | None:
        """Threads that all get to a print whenever any does, and whether they are its whole group.

        `None` if only a run can tell who gets there, or if each thread names another slice.
        """
        threads = self._values[ir.THREAD]
        mask = (threads >= place.group.first) & (threads < sum(place.group))
        bounds = (*stmt.region.origin, *stmt.region.extents) if stmt.region else ()
        if self._returns or any(self.uniformity.varies(ir.as_expr(each)) for each in bounds):
            return None
        conditions = [] if stmt.thread is None else [ir.eq(ir.THREAD, stmt.thread)]
        for parent, child in zip(place.parents, (*place.parents[1:], stmt)):
            if self.uniformity.diverges(parent):
                if not isinstance(parent, ir.If):
                    return None
                conditions += ir.conjuncts(parent.condition) if child in parent.then else [~parent.condition]
        for condition in filter(self.uniformity.varies, conditions):
            if (value := self._by_thread(condition)) is None:
                return None
            mask &= np.asarray(value, bool)
        first = int(mask.argmax())
        count = int(np.append(mask[first:], False).argmin())
        return (Group(first, count), count == place.group.count) if count else None

    def cannot_be_ordered(self, root: ir.Buffer, place: Place) -> bool:
        """Whether `root` is written in a loop around `place` into which no barrier can be put."""
        diverged = False
        for parent in place.parents:
            diverged |= self.uniformity.diverges(parent)
            if diverged and isinstance(parent, ir.For | ir.While) and root in ir.roots_written(parent):
                is_short = isinstance(parent, ir.For) and place.facts.bounds(parent.extent)[1] <= _MOST_EVEN_TRIPS
                if not is_short or leaves_loop(parent.body):
                    return True
        return False


def exists(expr: ir.Expr) -> ir.Expr:
    """The condition under which all that `expr` reads lies within its buffers. Global tensors guard themselves."""
    if not any(buffer.scope is not ir.Scope.GLOBAL for buffer in expr.buffers):
        return ir.TRUE
    parts = list(map(exists, expr.args))
    if isinstance(expr, ir.Op) and expr.name == "select":
        return parts[0] & ir.select(expr.args[0], parts[1], parts[2])
    if isinstance(expr, ir.Op) and expr.name in ("and", "or") and expr.dtype == ir.BOOL:
        return parts[0] & ((~expr.args[0] if expr.name == "and" else expr.args[0]) | parts[1])
    if isinstance(expr, ir.Load) and expr.buffer.scope is not ir.Scope.GLOBAL:
        parts += in_bounds(expr.buffer, expr.indices)
    return ir.all_of(parts)


def as_words(value: ir.Expr) -> list[ir.Expr]:
    """Its bits as 32-bit words, the low one first."""
    if value.dtype.is_float:
        value = ir.bitcast(value, ir.unsigned(value.dtype.bits))
    return [ir.cast(value, ir.UINT32), *[ir.cast(value >> 32, ir.UINT32) for _ in range(value.dtype.bits > 32)]]
