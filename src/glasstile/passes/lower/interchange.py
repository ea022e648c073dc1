"""A serial loop inside a parallel one moves outside the thread's slots.

Each of its trips is then a nest of its own, whose accesses can be wide, and shared among the slots.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import in_memory, is_pinned, storage_of, writes
from glasstile.arith import Facts
from glasstile.passes.context import Context
from glasstile.passes.lower.nest import Nest
from glasstile.passes.lower.vectors import lower_nest
from glasstile.passes.lower.windows import with_windows

_MOST_CARRIED = 64  # values that one thread keeps from one part of the body to another


def scalars_of_one_iteration(loop: ir.Parallel, kernel: ir.Kernel) -> set[ir.Buffer] | None:
    """Return the local buffers that the loop writes, if each is a scalar that an iteration sets first and only it
    reads.
    """

    def reads(*body: ir.Stmt) -> Counter[ir.Buffer]:
        return Counter(e.buffer.root for stmt in body for e in ir.all_effects(stmt) if e.mode is ir.Mode.READ)

    written = {root for root in ir.roots_written(loop) if root.scope is ir.Scope.LOCAL}
    moving = {var for var, extent in zip(loop.vars, loop.extents) if extent != 1}
    for effect in ir.all_effects(loop):
        is_own = effect.buffer.root in written or moving <= {var for each in effect.origin or () for var in each.vars}
        if effect.origin is None or (effect.mode is ir.Mode.WRITE and not is_own):
            return None
    body = loop.body
    while written and isinstance(guard := body[-1], ir.If) and not guard.otherwise:
        if not written.isdisjoint((*ir.buffers_in(body[:-1]), *guard.condition.buffers)):
            break
        body = guard.then
    for root in written:
        first = next(stmt for stmt in body if root in ir.buffers_in((stmt,)))
        is_set = isinstance(first, ir.Store) and root not in ir.roots_read(first)
        has_views = any(each.base is root for each in kernel.buffers)
        if math.prod(root.dims) > 1 or has_views or not is_set or reads(loop)[root] != reads(*kernel.body)[root]:
            return None
    return written


def _split_guard(nest: Nest) -> tuple[ir.Expr, ir.Body]:
    match nest.body:
        case (ir.If(condition, then, ()),) if storage_of([condition]).isdisjoint(writes(*then)):
            inner, body = _split_guard(replace(nest, body=then))
            return condition & inner, body
    return ir.TRUE, nest.body


def _can_leave(stmt: ir.Stmt, nest: Nest) -> bool:
    """Whether it is a loop over memory with the same trips in every slot and every thread."""
    if not isinstance(stmt, ir.For) or stmt.kind is not ir.LoopKind.SERIAL or stmt.extent.buffers:
        return False
    own = {ir.THREAD, *(var for var, _ in nest.loops)}.union(*(each.defines() for each in ir.walk(nest.body)))
    return own.isdisjoint(stmt.extent.vars) and any(map(in_memory, ir.roots_read(stmt)))


def _for_each_slot(nest: Nest, scalars: set[ir.Buffer]) -> Nest | None:
    """Give each slot its own copy of the scalars, and of the named values that the parts may share."""
    guard, body = _split_guard(nest)
    shape = [extent for _, extent in nest.loops]
    slot = (ir.as_expr(sum(var * step for (var, _), step in zip(nest.loops, ir.row_major(shape)))),)
    shared = [var for at, stmt in enumerate(body) for var in stmt.defines() if _outlives(var, body[at + 1 :], nest)]
    if (len(shared) + len(scalars)) * math.prod(shape) > _MOST_CARRIED:
        return None
    arrays = {
        each: ir.Buffer(each.name, each.dtype, (math.prod(shape),), ir.Scope.LOCAL, loc=nest.loc)  # type: ignore[attr-defined]
        for each in (*scalars, *shared)
    }

    def load(expr: ir.Expr) -> ir.Expr:
        key = expr.buffer if isinstance(expr, ir.Load) else expr
        return ir.Load(arrays[key], slot) if key in arrays else expr

    def store(stmt: ir.Stmt) -> ir.Stmt:
        key = stmt.buffer if isinstance(stmt, ir.Store) else stmt.var if isinstance(stmt, ir.Let) else None
        return ir.Store(arrays[key], slot, stmt.value, loc=stmt.loc) if key in arrays else stmt  # type: ignore[attr-defined]

    if any(not isinstance(stmt, ir.Let) and not arrays.keys().isdisjoint(stmt.defines()) for stmt in body):
        return None
    body = ir.map_exprs(ir.rewrite(body, store), load)
    return replace(nest, body=body if guard is ir.TRUE else (ir.If(guard, body, loc=nest.loc),))


def _outlives(var: ir.Var, later: ir.Body, nest: Nest) -> bool:
    """Whether it is used in or after the next loop that leaves."""
    cut = next((at for at, stmt in enumerate(later) if _can_leave(stmt, nest)), len(later))
    return var in ir.free_vars(later[cut:])


def lower_slots(nest: Nest, scalars: set[ir.Buffer] | None, facts: Facts, context: Context) -> ir.Body:
    """Lower one thread's iterations: load what they share, move serial loops outside them, and widen the accesses.

    `scalars` are the only local buffers that they write, or `None` if serial loops must stay where they are.
    """
    if not context.options.vectorize:
        return lower_nest(nest, facts, context)
    batches, facts, loads, nest = with_windows(nest, facts)
    rest = lower_nest(nest, facts, context) if scalars is None else _interchanged(nest, scalars, facts, context)
    body = (*loads, *rest)
    for var, count in reversed(batches):
        body = (ir.For(var, ir.Const(count), body, ir.LoopKind.UNROLLED, loc=nest.loc),)
    return body


def _interchanged(nest: Nest, scalars: set[ir.Buffer], facts: Facts, context: Context) -> ir.Body:
    worthwhile = nest.loops and any(_can_leave(stmt, nest) for stmt in _split_guard(nest)[1])
    if not worthwhile or any(map(is_pinned, nest.body)) or (apart := _for_each_slot(nest, scalars)) is None:
        return lower_nest(nest, facts, context)
    guard, body = _split_guard(apart)
    result: list[ir.Stmt] = []

    def part(stmts: ir.Body) -> Nest:
        return replace(nest, body=stmts if guard is ir.TRUE else (ir.If(guard, stmts, loc=nest.loc),))

    while body:
        cut = next((at for at, stmt in enumerate(body) if _can_leave(stmt, apart)), len(body))
        if cut:
            result += lower_nest(part(body[:cut]), facts, context)
        elif isinstance(loop := body[0], ir.For):
            result.append(replace(loop, body=lower_slots(part(loop.body), set(), facts.inside(loop), context)))
        body = body[max(cut, 1) :]
    return tuple(result)
