"""Moving loads and stores out from under their conditions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from glasstile import ir
from glasstile.analysis.dependence import is_guarded
from glasstile.arith import Facts
from glasstile.passes.lower.runs import is_monotone


def with_safe_indices(load: ir.Load, conditions: Sequence[ir.Expr], var: ir.Var, extent: int, facts: Facts) -> ir.Load:
    """Return `load` with indices that read a tile only if each condition holds for some value of `var`.

    A tensor may be read anywhere, but the tile of row numbers in a masked gather may be short or partly written.
    """
    if all(is_guarded(buffer) for index in load.indices for buffer in index.buffers):
        return load

    def ever(condition: ir.Expr) -> ir.Expr:
        steps = (0, extent - 1) if is_monotone(condition, var, facts) else range(extent)
        return reduce(operator.or_, dict.fromkeys(ir.substitute(condition, {var: ir.Const(n)}) for n in steps))

    needed = facts.simplify(ir.all_of([ever(part) for each in conditions for part in ir.conjuncts(each)]))

    def masked(expr: ir.Expr) -> ir.Expr:
        fragile = isinstance(expr, ir.Load) and not is_guarded(expr.buffer)
        return ir.select(needed, expr, ir.Const(0, expr.dtype)) if fragile else expr

    return ir.Load(load.buffer, ir.map_exprs(load.indices, masked))


def is_store_to(stmt: ir.Stmt, element: ir.Element) -> bool:
    """Whether a statement is a store to exactly this element."""
    return isinstance(stmt, ir.Store) and (stmt.buffer, stmt.indices) == (element.buffer, element.indices)


def store_condition(body: ir.Body, element: ir.Element) -> ir.Expr | None:
    """Return the condition under which `body` stores to `element`, or `None` if it does so inside a loop."""
    result: ir.Expr = ir.FALSE
    for stmt in body:
        arms = [store_condition(arm, element) for arm in ir.bodies(stmt)]
        if isinstance(stmt, ir.If) and arms[0] is not None and arms[1] is not None:
            result |= arms[0] if arms[0] is arms[1] else (stmt.condition & arms[0]) | (~stmt.condition & arms[1])
        elif any(arm is not ir.FALSE for arm in arms):
            return None
        elif is_store_to(stmt, element):
            result = ir.TRUE
    return result
