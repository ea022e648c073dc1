"""Every thread of a group must reach a barrier, so control flow that only some threads take is cut around it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from glasstile import ir
from glasstile.analysis.dependence import jumps, leaves_loop
from glasstile.analysis.groups import Group, Place
from glasstile.analysis.uniformity import MAX_EVEN_TRIPS, Uniformity
from glasstile.diagnostics import CompileError


def _kept_in_registers(body: ir.Body, for_all: set[ir.Stmt]) -> ir.Body:
    """Return the same statements, with what they name stored in local scalars, which outlive a branch.

    The statements `for_all` will stand outside the branch.
    """
    result: list[ir.Stmt] = []
    values: dict[ir.Var, ir.Expr] = {}
    for stmt in body:
        if stmt in for_all:
            result.append(stmt)
            continue
        stmt = ir.substitute(stmt, values)
        result.append(stmt)
        for var in stmt.defines():
            kept = ir.Buffer(var.name, var.dtype, (), ir.Scope.LOCAL, loc=stmt.loc)
            result.append(ir.Store(kept, (), var, loc=stmt.loc))
            values[var] = ir.Load(kept)
    return tuple(result)


def _trip_counts(body: ir.Body, loops: Iterable[ir.Stmt]) -> set[ir.Stmt]:
    """Return the statements that name the extents of `loops`, as far as any thread may run them: they read only
    tensors.
    """
    wanted = {var for each in loops if isinstance(each, ir.For) for var in each.extent.vars}
    needed: list[ir.Stmt] = []
    for stmt in reversed(body):
        if not wanted.isdisjoint(stmt.defines()):
            if not isinstance(stmt, ir.Let) or any(each.scope is not ir.Scope.GLOBAL for each in stmt.value.buffers):
                return set()
            wanted |= stmt.value.vars
            needed.append(stmt)
    return set(needed)


def _under(condition: ir.Expr, body: ir.Body, barriers: set[ir.Stmt], at: ir.Stmt) -> list[ir.Stmt]:
    """Return `body` for the threads where `condition` holds, with its barriers for all."""

    def holds_barrier(stmt: ir.Stmt) -> bool:
        return not barriers.isdisjoint(ir.walk((stmt,)))

    result: list[ir.Stmt] = []
    cut = list(filter(holds_barrier, ir.walk(body)))
    for_all = _trip_counts(body, cut)
    body = _kept_in_registers(body, for_all) if cut else body
    for shared, run in itertools.groupby(body, lambda stmt: stmt in for_all or holds_barrier(stmt)):
        if not shared:
            result.append(ir.If(condition, tuple(run), loc=at.loc))
            continue
        for stmt in run:
            if stmt in barriers or stmt in for_all:
                result.append(stmt)
            elif isinstance(stmt, ir.If):
                taken = ir.Var("taken", ir.BOOL)
                result.append(ir.Let(taken, condition & stmt.condition, loc=stmt.loc))
                result += _under(taken, stmt.then, barriers, at) + _under(
                    condition & ~taken, stmt.otherwise, barriers, at
                )
            elif isinstance(stmt, ir.For) and not stmt.extent.buffers and not jumps(stmt.body):
                result.append(replace(stmt, body=tuple(_under(condition, stmt.body, barriers, at))))
            else:
                message = "this loop needs a barrier, and only some threads reach it"
                raise CompileError(
                    "divergent_barrier", message, stmt.loc, at.loc, fix="move the loop out of the branch"
                )
    return result


def split_branch(stmt: ir.If, between: ir.Body, barriers: set[ir.Stmt]) -> ir.Body:
    """Return a branch that threads take differently, cut around `barriers`, with `between` after its first arm."""
    if not between and barriers.isdisjoint(ir.walk((stmt,))):
        return (stmt,)
    taken = ir.Var("taken", ir.BOOL) if stmt.condition.buffers else stmt.condition
    bind = (
        (ir.Let(taken, stmt.condition, loc=stmt.loc),)
        if isinstance(taken, ir.Var) and taken is not stmt.condition
        else ()
    )
    return (*bind, *_under(taken, stmt.then, barriers, stmt), *between, *_under(~taken, stmt.otherwise, barriers, stmt))


def _is_monotone(expr: ir.Expr) -> bool:
    """Whether it only rises, or only falls, with the thread's index."""
    if ir.THREAD not in expr.vars or expr is ir.THREAD:
        return True
    moving = [arg for arg in expr.args if ir.THREAD in arg.vars]
    if not isinstance(expr, ir.Op) or len(moving) > 1 or expr.dtype not in (ir.INT32, ir.INT64):
        return False
    keeps_order = expr.name in ("add", "sub", "mul", "neg", "min", "max", "cast")
    return (keeps_order or (expr.name == "floordiv" and moving[0] is expr.args[0])) and _is_monotone(moving[0])


def _most_trips(extent: ir.Expr, place: Place, uniformity: Uniformity) -> ir.Expr | None:
    if (most := place.facts.bounds(extent)[1]) <= MAX_EVEN_TRIPS:
        return ir.Const(most, extent.dtype)
    first, count = place.group
    ends = ir.maximum(*(ir.substitute(extent, {ir.THREAD: ir.Const(each)}) for each in (first, first + count - 1)))
    return ends if _is_monotone(extent) and not uniformity.varies(ends) else None


def _with_flags(body: ir.Body, looping: ir.Buffer, running: ir.Buffer) -> ir.Body:
    """`body`, in which a `continue` clears `running` in place of jumping, and a `break` clears both."""
    for position, stmt in enumerate(body):
        if isinstance(stmt, ir.Break | ir.Continue):
            flags = (running, looping) if isinstance(stmt, ir.Break) else (running,)
            return (*body[:position], *(ir.Store(flag, (), ir.FALSE, loc=stmt.loc) for flag in flags))
        if jumps((stmt,)):
            rest = ir.If(ir.Load(running), _with_flags(body[position + 1 :], looping, running), loc=stmt.loc)
            return (*body[:position], ir.map_bodies(stmt, lambda arm: _with_flags(arm, looping, running)), rest)
    return body


def with_even_trips(loop: ir.For | ir.While, place: Place, uniformity: Uniformity) -> ir.Body | None:
    """Return the loop with as many trips in each thread as the most that any makes, if that is known.

    `uniformity` learns of the new values that differ between threads.
    """
    if not isinstance(loop, ir.For) or (most := _most_trips(loop.extent, place, uniformity)) is None:
        return None
    trips, loc = ir.Var("trips", loop.extent.dtype), loop.loc
    uniformity.vars.add(trips)
    before: ir.Body = (ir.Let(trips, loop.extent, loc=loc),)
    taken, body = loop.var < trips, loop.body
    if jumps(body):
        looping, running = (ir.Buffer(name, ir.BOOL, (), ir.Scope.LOCAL, loc=loc) for name in ("looping", "running"))
        uniformity.locals.update((looping, running))
        before += (ir.Store(looping, (), ir.TRUE, loc=loc),)
        taken &= ir.Load(looping)
        body = (ir.Store(running, (), ir.TRUE, loc=loc), *_with_flags(body, looping, running))
    return (*before, replace(loop, extent=most, body=(ir.If(taken, body, loc=loc),)))


def with_roles(kernel: ir.Kernel) -> ir.Kernel | None:
    """Return the kernel with roles in place of the branches that choose a range of threads for a loop, since roles have
    barriers of their own.

    Nothing orders two roles unless one lies within the other, so that must hold for all.
    """
    threads = np.arange(kernel.threads)

    def role(stmt: ir.Stmt) -> ir.Stmt:
        if (
            not isinstance(stmt, ir.If)
            or stmt.otherwise
            or stmt.condition.vars != {ir.THREAD}
            or leaves_loop(stmt.then)
        ):
            return stmt
        if not any(isinstance(each, ir.For | ir.While) for each in ir.walk(stmt.then)):
            return stmt
        try:
            chosen = threads[ir.evaluate(stmt.condition, {ir.THREAD: threads})].tolist()
        except ir.NotAnIndex:
            return stmt
        is_range = len(chosen) > 1 and chosen[-1] - chosen[0] < len(chosen)
        return ir.Role(chosen[0], len(chosen), stmt.then, loc=stmt.loc) if is_range else stmt

    def outermost(body: ir.Body) -> Iterator[ir.Stmt]:
        for stmt in body:
            uniform = isinstance(stmt, ir.If | ir.For | ir.While) and not uniformity.diverges(stmt)
            yield ir.map_bodies(stmt, outermost) if uniform else role(stmt)

    uniformity = Uniformity(kernel.body)
    body = tuple(outermost(kernel.body))
    groups = [Group(stmt.first, stmt.count) for stmt in ir.walk(body) if isinstance(stmt, ir.Role)]
    nested = all(a.contains(b) or b.contains(a) for a, b in itertools.combinations(groups, 2))
    return replace(kernel, body=body) if nested and body != kernel.body else None
