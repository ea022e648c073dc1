"""A mutable integer whose value follows from the loop variables is replaced by that value.

    offset[()] = 0
    for k in range(n):               becomes      for k in range(n):
      copy(A[offset[()] :+ 64], a)                  copy(A[k * 64 :+ 64], a)
      offset[()] = offset[()] + 64

A `while` loop that such a counter ends becomes a `for` loop.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import bound_within, jumps, storage_of, users, writes
from glasstile.analysis.uniformity import has_tile_ops
from glasstile.arith import Facts, Poly
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.simplify import INLINE_SIZE, drop_unused_lets, inline_lets, simplify_body

_Known = dict[ir.Buffer, ir.Expr]  # the values of scalars, in terms of variables alone, and marked where they may wrap


def _scalars(kernel: ir.Kernel) -> set[ir.Buffer]:
    """The mutable integers that only plain stores change, outside parallel loops."""
    found = {each for each in kernel.buffers if each.scope is ir.Scope.LOCAL and each.shape in ((), (1,))}
    found = {each for each in found if each.dtype in (ir.INT32, ir.INT64)}
    found -= {buffer for each in kernel.buffers if each.base for buffer in (each, each.root)}
    for stmt in ir.walk(kernel.body) if found else ():
        if isinstance(stmt, ir.Parallel):
            found -= writes(stmt)
        elif not isinstance(stmt, ir.Store):
            found -= {effect.buffer for effect in stmt.effects()}
        found -= {buffer for expr in ir.expressions(stmt) for buffer in ir.addressed_buffers(expr)}
        found -= {each.buffer for each in ir.own_effects(stmt) if each.origin not in ((), (ir.ZERO,))}
    return found


def _value(scalar: ir.Buffer) -> ir.Load:
    return ir.Load(scalar, (0,) * len(scalar.shape))


def _with_values(expr: ir.Expr, known: _Known) -> ir.Expr:
    def rule(each: ir.Expr) -> ir.Expr:
        return known.get(each.buffer, each) if isinstance(each, ir.Load) else each

    return ir.rewrite_expr(expr, rule, lambda each: not known.keys().isdisjoint(each.buffers))


def _step(scalar: ir.Buffer, loop: ir.For | ir.While, steady: _Known) -> ir.Expr | None:
    """What each iteration adds to a scalar, if that is always the same."""
    total: ir.Expr = ir.Const(0, scalar.dtype)
    body = inline_lets(loop.body)
    for stmt in (each for each in body if scalar in writes(each)):
        if not isinstance(stmt, ir.Store):
            return None
        value = stmt.value.args[0] if isinstance(stmt.value, ir.Op) and stmt.value.name == "wrapped" else stmt.value
        step = Facts().simplify(_with_values(value, steady) - _value(scalar))
        if step.buffers or not step.vars.isdisjoint(bound_within((loop,))):
            return None
        total += step
    return total


def _trips(loop: ir.While, starts: _Known, steps: _Known, steady: _Known) -> ir.Expr | None:
    """The number of iterations of a loop that runs until a counter passes a fixed limit."""
    condition = Facts().simplify(_with_values(loop.condition, steady))
    if not isinstance(condition, ir.Op) or condition.name not in ("lt", "le") or condition.args[0].dtype != ir.INT32:
        return None
    if not storage_of([condition]) <= steps.keys():
        return None
    count = ir.Var("count")
    at_count = {each: starts[each] + count * step for each, step in steps.items()}
    left, right = (Facts().poly(_with_values(each, at_count)) for each in condition.args)
    slack = right - left - (condition.name == "lt")
    fall = -slack.terms.get((count,), 0)
    first = slack + Poly({(count,): fall})
    if fall <= 0 or count in first.vars:
        return None
    # In 64 bits, since the two sides may be further apart than either is from zero.
    return ir.cast(ir.maximum(first.to_expr(ir.INT64) // fall + 1, 0), ir.INT32)


class _Propagation:
    def __init__(self, scalars: set[ir.Buffer]) -> None:
        self.scalars = scalars

    def body(self, body: ir.Body, known: _Known) -> ir.Body:
        """Updates `known` to what holds after the body."""
        result: list[ir.Stmt] = []
        for stmt in body:
            if isinstance(stmt, ir.For | ir.While):
                result += self._loop(stmt, known)
                continue
            stmt = ir.map_operands(stmt, lambda expr: _with_values(expr, known))
            stmt = ir.map_bodies(stmt, lambda inner: self.body(inner, dict(known)))
            for scalar in writes(stmt) & known.keys():
                del known[scalar]
            if isinstance(stmt, ir.Store) and stmt.buffer in self.scalars:
                if stmt.value.buffers or stmt.value.size > INLINE_SIZE:
                    name = ir.Var(stmt.buffer.name, stmt.buffer.dtype)
                    result.append(ir.Let(name, ir.wrapped(stmt.value), loc=stmt.loc))
                    stmt = replace(stmt, value=name)
                known[stmt.buffer] = ir.wrapped(stmt.value)
            result.append(stmt)
        return tuple(result)

    def _loop(self, loop: ir.For | ir.While, known: _Known) -> ir.Body:
        changed, starts = writes(loop), dict(known)
        steady = {each: value for each, value in known.items() if each not in changed}
        candidates = [] if jumps(loop.body) else [each for each in known if each in changed]
        steps = {each: step for each in candidates if (step := _step(each, loop, steady)) is not None}
        if isinstance(loop, ir.While) and steps and (trips := _trips(loop, starts, steps, steady)) is not None:
            loop = ir.For(ir.Var("step"), trips, loop.body, loc=loop.loc)
        known.clear()
        known.update(steady)
        if isinstance(loop, ir.While):
            condition = _with_values(loop.condition, steady)
            return (replace(loop, condition=condition, body=self.body(loop.body, steady)),)
        extent = _with_values(loop.extent, starts)

        def after(count: ir.Expr) -> _Known:
            return {each: ir.wrapped(starts[each] + ir.cast(count, each.dtype) * step) for each, step in steps.items()}

        body = self.body(loop.body, steady | after(loop.var))
        if not extent.buffers:
            known.update({each: v for each, v in after(ir.maximum(extent, 0)).items() if v.size <= INLINE_SIZE})
        return (replace(loop, extent=extent, body=body),)


def _without_dead_stores(body: ir.Body, scalars: set[ir.Buffer]) -> ir.Body:
    dead = {each for each in scalars if all(isinstance(s, ir.Store) and s.buffer is each for s in users(each, body))}
    return ir.rewrite(body, lambda stmt: () if isinstance(stmt, ir.Store) and stmt.buffer in dead else stmt)


@kernel_pass(needs={"simplify"})
def replace_counters(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Replace mutable integers by closed forms in the loop variables, so that later iterations' loads can start."""
    has_loop = any(isinstance(stmt, ir.For | ir.While) and has_tile_ops(stmt) for stmt in ir.walk(kernel.body))
    if not has_loop or not (scalars := _scalars(kernel)):
        return kernel
    body = inline_lets(_Propagation(scalars).body(kernel.body, {}))
    return replace(kernel, body=simplify_body(drop_unused_lets(_without_dead_stores(body, scalars)), Facts.of(kernel)))
