"""An iteration keeps what it has stored to memory, and does not load it back.

    for i in parallel(1024):                          for i in parallel(1024):
      M[i] = 0.9 * M[i] + G[i]        becomes           stored = 0.9 * M[i] + G[i]
      P[i] = P[i] - M[i]                                M[i] = stored
                                                        P[i] = P[i] - stored

All loads can then be made before the body and all stores after it, which is what lets them be wide.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from glasstile import ir
from glasstile.analysis.dependence import (
    in_bounds,
    in_memory,
    is_guarded,
    is_pinned,
    reads,
    storage,
    storage_of,
    writes,
)
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.arith import Facts
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.simplify import drop_unused_lets

Known = Mapping[ir.Expr, ir.Expr]  # loads, and the values that they would give


def _element(stmt: ir.Stmt) -> ir.Load | None:
    return ir.Load(stmt.buffer, stmt.indices) if isinstance(stmt, ir.Store) and in_memory(stmt.buffer) else None


def _surviving(known: Known, stmt: ir.Stmt) -> dict[ir.Expr, ir.Expr]:
    """Return the entries whose element and indices `stmt` leaves as they are."""
    return {load: value for load, value in known.items() if writes(stmt).isdisjoint(storage_of([load]))}


def _with_values(known: Known, expr: ir.Expr) -> ir.Expr:
    return ir.rewrite_expr(expr, lambda each: known.get(each, each), lambda each: each.buffers)


def _read_back(element: ir.Load, value: ir.Var, facts: Facts) -> ir.Expr:
    """Past a tensor's edge nothing is stored, and a load gives the safe value."""
    buffer = element.buffer
    if not is_guarded(buffer):
        return value
    safe = ir.Const(0, buffer.dtype) if buffer.safe_value is None else buffer.safe_value
    return ir.select(facts.simplify(ir.all_of(in_bounds(buffer, element.indices))), value, safe)


def _forwarded(body: ir.Body, known: Known, facts: Facts) -> Iterator[ir.Stmt]:
    for position, stmt in enumerate(body):
        if isinstance(stmt, ir.For | ir.While):
            known = _surviving(known, stmt)
        stmt = ir.map_operands(stmt, partial(_with_values, known))
        arms = [tuple(_forwarded(arm, known, facts.inside(stmt, at))) for at, arm in enumerate(ir.bodies(stmt))]
        stmt, element = ir.with_bodies(stmt, map(_without_dead_stores, arms)), _element(stmt)
        known = _surviving(known, stmt)
        later = ir.loads(*(expr for each in ir.walk(body[position + 1 :]) for expr in ir.expressions(each)))
        is_read_back = element in later and storage(element.buffer) not in storage_of(element.indices)
        if isinstance(stmt, ir.Store) and element is not None and is_read_back:
            stored = ir.Var("stored", stmt.value.dtype)
            yield ir.Let(stored, ir.wrapped(stmt.value), loc=stmt.loc)
            stmt, known = replace(stmt, value=stored), {**known, element: _read_back(element, stored, facts)}
        yield stmt


def _without_dead_stores(body: ir.Body) -> ir.Body:
    """Drop each store to memory that a later one replaces before anything may have read it."""

    def is_dead(element: ir.Load | None, later: ir.Body) -> bool:
        if element is None:
            return False
        for stmt in later:
            if storage(element.buffer) in reads(stmt) or not writes(stmt).isdisjoint(storage_of(element.indices)):
                return False
            if _element(stmt) is element:
                return True
        return False

    return tuple(stmt for at, stmt in enumerate(body) if not is_dead(_element(stmt), body[at + 1 :]))


@kernel_pass(needs={"merge_stores"})
def forward_stores(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """In parallel loops, replace the load of an element that the iteration has just stored by the stored value."""

    def rule(stmt: ir.Stmt, place: Place) -> ir.Stmt | None:
        if not isinstance(stmt, ir.Parallel):
            return None
        if is_pinned(stmt) or not any(map(in_memory, reads(stmt) & writes(stmt))):
            return stmt
        body = _without_dead_stores(tuple(_forwarded(stmt.body, {}, place.facts.inside(stmt))))
        return replace(stmt, body=drop_unused_lets(body))

    return rewrite_kernel(kernel, rule)
