"""A mask is a select on indices, also where the user keeps positions in fragments, or multiplies by a truth value.

    for j in parallel(64): key[j] = step * 64 + j            for i, j in parallel(64, 64):
    for i, j in parallel(64, 64):                      ->      s[i, j] += select(step * 64 + j > row + i, -1e9, -0.0)
      s[i, j] += float32(key[j] > row + i) * -1e9

`elide_masks` can then tell in which tiles it hides nothing, and the positions take no registers.
"""

from __future__ import annotations

import operator
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import overwritten, users
from glasstile.analysis.uniformity import Uniformity
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.products.steps import (
    each_step,
    fixed_roots,
    has_free_steps,
    is_elementwise,
    steps,
    sums_of,
)
from glasstile.passes.normalize.simplify import INLINE_SIZE, only_store

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def _choice(expr: ir.Expr) -> tuple[ir.Expr, float, float] | None:
    """Return a condition and two numbers, if an expression only turns that condition into one of them."""
    found: tuple[ir.Expr, float, float]
    match expr:
        case ir.Op("select", (condition, ir.Const(then), ir.Const(otherwise))):
            return condition, then, otherwise
        case ir.Op("cast", (value,)) if value.dtype == ir.BOOL:
            found = value, 1, 0
        case ir.Op("cast", (value,)) if expr.dtype.is_float and (inner := _choice(value)):
            found = inner
        case ir.Op(name, (a, ir.Const(b))) if name in _ARITHMETIC and (inner := _choice(a)):
            found = inner[0], _ARITHMETIC[name](inner[1], b), _ARITHMETIC[name](inner[2], b)
        case ir.Op(name, (ir.Const(a), b)) if name in _ARITHMETIC and (inner := _choice(b)):
            found = inner[0], _ARITHMETIC[name](a, inner[1]), _ARITHMETIC[name](a, inner[2])
        case _:
            return None
    if expr.dtype == ir.FLOAT32:
        return found[0], ir.Const(found[1], expr.dtype).value, ir.Const(found[2], expr.dtype).value
    return found if {*found[1:]} <= {0, 1} and not expr.dtype.is_float else None


def _as_select(expr: ir.Expr) -> ir.Expr:
    if expr.dtype != ir.FLOAT32 or (choice := _choice(expr)) is None or choice[0].buffers:
        return expr
    return ir.select(choice[0], ir.Const(choice[1], expr.dtype), ir.Const(choice[2], expr.dtype))


def _with_selects(step: ir.For) -> ir.For:
    def rule(stmt: ir.Stmt) -> ir.Stmt:
        updates = isinstance(stmt, ir.Parallel) and not sums_of(step).isdisjoint(ir.roots_written(stmt))
        return ir.map_exprs(stmt, _as_select) if updates else stmt

    body = tuple(map(rule, step.body))
    return step if body == step.body else replace(step, body=body)


def _index_store(loop: ir.Stmt) -> ir.Store | None:
    """Return the one store of a loop that fills a fragment with positions or a mask, from indices alone."""
    if not isinstance(loop, ir.Parallel) or ir.roots_read(loop) or not is_elementwise(loop):
        return None
    if (store := only_store(loop.body)) is None or store.value.size > INLINE_SIZE:
        return None
    is_index = not store.value.dtype.is_float or _choice(store.value) is not None
    return store if is_index and store.buffer in overwritten(loop) else None


def _is_only_read(tile: ir.Buffer, later: ir.Body, kernel: ir.Kernel) -> bool:
    """Whether one store fills a fragment, and all other uses are loads in the parallel loops that come `later`."""
    readers = set(users(tile, tuple(each for each in ir.walk(later) if isinstance(each, ir.Parallel))))
    if tile in ir.roots_written(*later) | fixed_roots(kernel) or len(users(tile, kernel.body)) != len(readers) + 1:
        return False
    by_address = (tile in ir.addressed_buffers(expr) for each in readers for expr in ir.expressions(each))
    return all(isinstance(each, ir.Let | ir.Store | ir.If) for each in readers) and not any(by_address)


def _without_one_tile(kernel: ir.Kernel) -> ir.Kernel | None:
    """Compute one fragment of indices that a step reads wherever it is read."""
    read = ir.roots_read(*steps(kernel))
    for body in (kernel.body, *(inner for stmt in ir.walk(kernel.body) for inner in ir.bodies(stmt))):
        for position, loop in enumerate(body):
            if not isinstance(loop, ir.Parallel) or (store := _index_store(loop)) is None or store.buffer not in read:
                continue
            if not _is_only_read(store.buffer, body[position + 1 :], kernel):
                continue
            if (store.value.vars - set(loop.vars)).isdisjoint({ir.THREAD, *Uniformity(kernel.body).vars}):
                return replace(kernel, body=_computed_at_uses(kernel.body, loop, store))
    return None


def _computed_at_uses(body: ir.Body, loop: ir.Parallel, store: ir.Store) -> ir.Body:
    def rule(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Load) or expr.buffer is not store.buffer:
            return expr
        at = {var: ir.cast(index, var.dtype) for var, index in zip(loop.vars, expr.indices)}
        return ir.substitute(ir.wrapped(store.value), at)

    return ir.map_exprs(ir.rewrite(body, lambda stmt: () if stmt is loop else stmt), rule)


@kernel_pass(needs={"simplify"}, before={"merge_stores"})
def expose_masks(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """In a loop of products, write masks as selects on indices."""
    if not has_free_steps(kernel):
        return kernel
    while (simpler := _without_one_tile(kernel)) is not None:
        kernel = simpler
    return each_step(kernel, _with_selects)
