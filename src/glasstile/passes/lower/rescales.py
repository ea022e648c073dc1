"""A running softmax rescales its output in every step, but by exactly 1 unless a row's maximum has grown.

    mix[i, j] *= shrink[i]    ->    mix[i, j] = select(shrink[i] != 1, mix[i, j] * shrink[i], mix[i, j])

That changes no result, and `row_branches` makes a branch of it. In step n of random scores, a maximum grows with a
chance of 1 / n, so the later steps of a long loop are mostly spared a multiplication for each element.

The factor is only 1 if the terms of its exponent are rounded alike. The toolchain would fuse one product of `a*k - b*k`
into the difference, which leaves the other's rounding error. It fuses nothing into `fma(b*k, -1, a*k)`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.groups import Place, rewrite_kernel, walk_places
from glasstile.analysis.settled import Settled
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.lower.row_branches import LEAST_SLOTS
from glasstile.passes.normalize.simplify import without_names

_LEAST_TRIPS = 12  # in fewer, one of the 8 rows that share a branch has a new maximum in most steps


def _guarded(body: ir.Body, when: ir.Expr = ir.TRUE) -> Iterator[tuple[ir.Expr, ir.Stmt]]:
    for stmt in body:
        if isinstance(stmt, ir.If):
            yield from _guarded(stmt.then, when & stmt.condition)
            yield from _guarded(stmt.otherwise, when & ~stmt.condition)
        else:
            yield when, stmt


def _stores(loop: ir.Parallel) -> list[tuple[ir.Expr, ir.Store]]:
    """Return the loop's stores with their conditions, if each could be a loop of its own."""
    parts, written = list(_guarded(without_names(loop))), ir.roots_written(loop)
    stores = [(when, each) for when, each in parts if isinstance(each, ir.Store)]
    moved = (each for stmt in ir.walk(loop.body) if isinstance(stmt, ir.If | ir.Let) for each in ir.expressions(stmt))
    if len(stores) < len(parts) or any(root.scope is not ir.Scope.FRAGMENT for root in written):
        return []
    return [] if len(stores) > 1 and any(b.root in written for each in moved for b in each.buffers) else stores


def _skipping(when: ir.Expr, store: ir.Store, loop: ir.Parallel, settled: list[Settled]) -> ir.Store | None:
    """Return the store with a test of its factor, if that is mostly 1 and many of a thread's elements share it."""
    old = ir.Load(store.buffer, store.indices)
    match store.value:
        case ir.Op("mul" | "div", (scaled, factor)) if scaled is old:
            pass
        case ir.Op("mul", (factor, scaled)) if scaled is old:
            pass
        case _:
            return None
    changes = when & ir.ne(factor, 1)
    shared_by = math.prod(slots for var, slots in zip(loop.vars, loop.layout.slot_shape) if var not in changes.vars)
    if shared_by < LEAST_SLOTS or not changes.buffers or store.buffer in changes.buffers:
        return None
    if not any(each.is_one(factor, loop) for each in settled):
        return None
    message = f"a row of `{store.buffer.name}` is rescaled only in a step in which its maximum has grown"
    remark("rows", "rescales-skipped", message, store.loc)
    return replace(store, value=ir.select(changes, store.value, old))


def _unfused(expr: ir.Expr) -> ir.Expr:
    assert isinstance(expr, ir.Op)
    return ir.op("fma", expr.args[1], ir.Const(1.0 if expr.name == "add" else -1.0, expr.dtype), expr.args[0])


@kernel_pass(needs={"schedule_loops"}, before={"lower_to_threads"})
def skip_rescales(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Rescale a row of a running softmax's output only where the factor is not 1."""
    products = (stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Gemm))
    sums = {stmt.c.buffer for stmt in products if stmt.plan.kind == "wgmma"}
    if not sums:
        return kernel
    loops: dict[ir.Stmt, Settled] = {}
    for stmt, place in walk_places(kernel.body, Place.of(kernel)):
        if isinstance(stmt, ir.For) and not stmt.over_blocks and place.facts.bounds(stmt.extent)[1] >= _LEAST_TRIPS:
            updates = (each for each in ir.walk(stmt.body) if isinstance(each, ir.Store))
            if any(each.buffer in sums for each in updates):
                loops[stmt] = Settled(stmt)
    cancelling = {expr for each in loops.values() for expr in each.cancelling if expr.dtype == ir.FLOAT32}

    def rule(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        settled = [loops[each] for each in place.parents if each in loops]
        if not (settled and isinstance(stmt, ir.Parallel)) or sums.isdisjoint(ir.roots_written(stmt)):
            return None
        stores = _stores(stmt)
        tested = [_skipping(when, store, stmt, settled) if store.buffer in sums else None for when, store in stores]
        if not any(tested):
            return None
        rest = (store if when is ir.TRUE else ir.If(when, (store,), loc=store.loc) for when, store in stores)
        first, *others = (replace(stmt, body=(new or old,)) for new, old in zip(tested, rest))
        return first, *(each for other in others for each in ir.with_fresh_vars((other,)))

    if loops and context.options.skip_rescales and context.options.skip_rows:
        kernel = rewrite_kernel(kernel, rule)
    if not cancelling:
        return kernel
    # With the switch off too, which then changes no bit.
    return replace(kernel, body=ir.map_exprs(kernel.body, lambda e: _unfused(e) if e in cancelling else e))
