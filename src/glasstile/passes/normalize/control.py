"""Control flow around tile operations becomes plain branches and counted loops, which the scheduler can move.

if block_x >= n:                          if block_x < n:
  return                                    for k in range(min(8, block_x + 1)):
for k in range(8):             becomes        copy(...)
  if k > block_x:                             gemm(...)
    continue
  copy(...)
  barrier()
  gemm(...)
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.blocks import spins
from glasstile.analysis.dependence import bound_within, is_pinned, jumps, leaves_loop, storage_of, writes
from glasstile.analysis.repeatable import Repeatable
from glasstile.analysis.uniformity import has_tile_ops
from glasstile.arith import Facts, Poly, rewrite_with_facts
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.simplify import simplify_body


def _branch(condition: ir.Expr, then: ir.Body, otherwise: ir.Body, like: ir.Stmt) -> ir.Body:
    if not then:
        condition, then, otherwise = ~condition, otherwise, ()
    return (ir.If(condition, then, otherwise, loc=like.loc),) if then else ()


def _as_one_test(branch: ir.If) -> ir.If:
    """`if a: if b: continue` as `if a and b: continue`."""
    match branch:
        case ir.If(outer, (ir.If(otherwise=()) as inner,), ()) if jumps((inner,)):
            return _as_one_test(replace(inner, condition=outer & inner.condition))
    return branch


def _without_jumps(body: ir.Body, jump: type[ir.Stmt], repeatable: Repeatable | None = None) -> ir.Body:
    """`body` is followed by the target of `jump`. What comes after a branch that jumps moves into its other arm.

    With `repeatable`, only branches that all threads take alike are changed.
    """
    for position, stmt in enumerate(body):
        if isinstance(stmt, jump):
            return body[:position]
        if not isinstance(stmt, ir.If) or (repeatable and not repeatable.holds(stmt.condition)):
            continue
        stmt = stmt if repeatable else _as_one_test(stmt)
        rest, arms = body[position + 1 :], ir.bodies(stmt)
        ends = [any(isinstance(each, jump) for each in arm) for arm in arms]
        if any(ends) or (not rest and leaves_loop((stmt,))):
            then, otherwise = (_without_jumps(a if end else a + rest, jump, repeatable) for a, end in zip(arms, ends))
            return body[:position] + _branch(stmt.condition, then, otherwise, stmt)
    return body


def _without_continues(stmt: ir.Stmt) -> ir.Body:
    """A loop within a parallel one. The tracer wraps a body that has a `continue` in a loop of one trip."""
    if not isinstance(stmt, ir.For) or not jumps(stmt.body):
        return (stmt,)
    body = _without_jumps(stmt.body, ir.Continue)
    is_wrapper = ir.as_int(stmt.extent) == 1 and not jumps(body)
    return ir.iteration(stmt, body, ir.Const(0, stmt.var.dtype)) if is_wrapper else (replace(stmt, body=body),)


def _with_branches_merged(body: ir.Body, facts: Facts, changing: set[ir.Buffer]) -> ir.Body:
    """Neighbouring branches on one condition, or on opposite ones, as one. `changing` may change at any time."""
    result: list[ir.Stmt] = []
    for stmt in body:
        first = result[-1] if result else None
        if isinstance(first, ir.If) and isinstance(stmt, ir.If) and has_tile_ops(first) and has_tile_ops(stmt):
            steady = storage_of([first.condition]).isdisjoint(changing | writes(first))
            test = facts.simplify(stmt.condition)
            same, opposite = (test is facts.simplify(each) for each in (first.condition, ~first.condition))
            if steady and (same or opposite):
                then, otherwise = ir.bodies(stmt)[:: 1 if same else -1]
                result[-1] = replace(first, then=first.then + then, otherwise=first.otherwise + otherwise)
                continue
        result.append(stmt)
    return tuple(result)


def _bound(condition: ir.Expr, loop: ir.For, facts: Facts) -> tuple[bool, ir.Expr] | None:
    """`(True, n)` if a condition means `var < n`, and `(False, n)` if it means `var >= n`, for a fixed `n`."""
    if not isinstance(condition, ir.Op) or condition.name not in ("lt", "le") or condition.buffers:
        return None
    left, right = condition.args
    if left.dtype != loop.var.dtype or left.dtype.kind != "int":
        return None
    slack = facts.poly(right) - facts.poly(left) - (condition.name == "lt")
    factor = slack.terms.get((loop.var,), 0)
    rest = slack - Poly({(loop.var,): factor})
    if not factor or not rest.vars.isdisjoint(bound_within((loop,))):
        return None
    # rest + factor * var >= 0. The bound is computed in the loop's type, so it must fit there.
    low, high = ir.finite_range(left.dtype)
    bound = (
        facts.floordiv(rest, -factor, left.dtype) + 1 if factor < 0 else facts.floordiv(rest, factor, left.dtype) * -1
    )
    least, greatest = facts.interval(bound)
    return (factor < 0, bound.to_expr(left.dtype)) if low <= least and greatest <= high else None


def _over_its_range(loop: ir.For, facts: Facts) -> ir.For:
    """A loop whose whole body is guarded by bounds on its variable runs only over the values within them."""
    match loop.body:
        case (ir.If(condition, (ir.Break(),), ()), *rest) if (
            stop := _bound(facts.simplify(~condition), loop, facts)
        ) and stop[0]:
            return _over_its_range(replace(loop, extent=ir.minimum(loop.extent, stop[1]), body=tuple(rest)), facts)
        case (ir.If(condition, body, ()) as guard,):
            bounds = {each: _bound(each, loop, facts) for each in ir.conjuncts(facts.simplify(condition))}
        case _:
            return loop
    if not any(bounds.values()):
        return loop
    start: ir.Expr = ir.Const(0, loop.var.dtype)
    end = loop.extent
    for is_upper, bound in filter(None, bounds.values()):
        start, end = (start, ir.minimum(end, bound)) if is_upper else (ir.maximum(start, bound), end)
    start = facts.simplify(start)
    if others := [each for each, bound in bounds.items() if not bound]:
        body = (replace(guard, condition=ir.all_of(others)),)
    extent = end if ir.as_int(start) == 0 else ir.maximum(end, start) - start
    return _over_its_range(replace(loop, extent=extent, body=ir.substitute(body, {loop.var: loop.var + start})), facts)


def _is_block_barrier(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Barrier) and stmt.count is None and stmt.wait and ir.as_int(stmt.id) == 0


def _escapes_implicit_barriers(stmt: ir.Stmt) -> bool:
    """Whether a barrier may order something for this statement that the compiler's own barriers would not."""
    if isinstance(stmt, ir.Copy):
        return stmt.engine is not ir.Engine.THREADS
    if isinstance(stmt, ir.Gemm | ir.Parallel):
        return stmt.asynchronous if isinstance(stmt, ir.Parallel) else not stmt.wait
    if isinstance(stmt, ir.Barrier):
        return not _is_block_barrier(stmt)
    if spins(stmt) or (isinstance(stmt, ir.Call | ir.Atomic) and is_pinned(stmt)):
        return True
    return isinstance(stmt, ir.Role | ir.Return | ir.GridBarrier) or any(
        map(ir.addressed_buffers, ir.expressions(stmt))
    )


def _without_barriers(kernel: ir.Kernel) -> ir.Kernel:
    """Drop the user's barriers between the tile operations of loops. The compiler places those that are needed."""

    def beside_tile_ops(body: ir.Body, in_loop: bool) -> list[ir.Stmt]:
        found = [stmt for stmt in body if in_loop and _is_block_barrier(stmt)]
        for stmt in body:
            if isinstance(stmt, ir.If | ir.For | ir.While) and has_tile_ops(stmt):
                for inner in ir.bodies(stmt):
                    found += beside_tile_ops(inner, in_loop or not isinstance(stmt, ir.If))
        return found

    barriers = beside_tile_ops(kernel.body, False)
    if not barriers or not kernel.implicit_barriers:
        return kernel
    if obstacle := next(filter(_escapes_implicit_barriers, ir.walk(kernel.body)), None):
        message = "this barrier stays, and nothing moves across it: the second line synchronises or addresses by hand"
        remark("barrier", "barrier-kept", message, barriers[0].loc, obstacle.loc)
        return kernel
    for barrier in barriers:
        remark("barrier", "barrier-dropped", "the compiler's own barriers order all that this one does", barrier.loc)
    return replace(kernel, body=ir.rewrite(kernel.body, lambda stmt: () if stmt in barriers else stmt))


@kernel_pass(needs={"simplify"})
def structure_control(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Turn uniform `return`, `continue` and `break` into branches and loop bounds, and drop needless barriers."""
    if not has_tile_ops(*kernel.body):
        return kernel
    body, facts = kernel.body, Facts.of(kernel)
    if any(isinstance(stmt, ir.Return) for stmt in ir.walk(body)) and not kernel.cooperative:
        body = _without_jumps(body, ir.Return, Repeatable(kernel))
        for stmt in ir.walk(body):
            if isinstance(stmt, ir.Return) and any(isinstance(each, ir.Gemm) for each in ir.walk(body)):
                message = "this return stays: only one under a condition that the whole block shares becomes a branch"
                remark("control", "return-kept", message, stmt.loc)
    body = _without_barriers(replace(kernel, body=body)).body
    in_memory = {each for each in writes(*body) if each.scope is not ir.Scope.LOCAL}

    def rule(stmt: ir.Stmt, facts: Facts) -> ir.Stmt:
        is_pinned_loop = isinstance(stmt, ir.For) and bool(stmt.pins)  # whose schedule counts the user's statements
        if not ir.bodies(stmt) or is_pinned_loop or not has_tile_ops(stmt):
            return stmt
        if isinstance(stmt, ir.Parallel):
            stmt = replace(stmt, body=ir.rewrite(stmt.body, _without_continues))
        if isinstance(stmt, ir.For | ir.While | ir.Parallel) and jumps(stmt.body):
            stmt = replace(stmt, body=_without_jumps(stmt.body, ir.Continue))
        stmt = ir.map_bodies(stmt, lambda inner: _with_branches_merged(inner, facts, in_memory))
        return _over_its_range(stmt, facts) if isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.SERIAL else stmt

    body = _with_branches_merged(rewrite_with_facts(body, facts, rule), facts, in_memory)
    return kernel if body == kernel.body else replace(kernel, body=simplify_body(body, facts))
