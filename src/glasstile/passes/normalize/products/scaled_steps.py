"""A step that scales its product and adds it to a total has one form, wherever the user keeps the values in between.

    block = Blocks[x, k]                                    for i in parallel(128):
    for i in parallel(128):                                   scale[i] = Rows[k, i] * Blocks[x, k]    # a fragment
      scale[i] = Rows[k, i] * block    # shared    ->       gemm(a, b, part, clear=True)
    gemm(a, b, part, clear=True)                            for i, j in parallel(128, 128):
    for i, j in parallel(128, 128): part[i, j] *= scale[i]    total[i, j] += part[i, j] * scale[i]
    for i, j in parallel(128, 128): total[i, j] += part[i, j]

Later passes load the scales of that form ahead, and halve its product where registers are short. Loops that decode and
scale quantised weights one after the other are joined in the same way, so that the operand can be computed in slices.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from glasstile import ir
from glasstile.analysis.dependence import overwritten, storage, users, writes, writes_fragment
from glasstile.analysis.uniformity import is_static
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.products.steps import (
    decodes,
    each_step,
    fixed_roots,
    has_free_steps,
    is_elementwise,
    own_loads,
    steps,
    sums_of,
)
from glasstile.passes.normalize.simplify import drop_unused_lets, only_store
from glasstile.passes.normalize.target import replace_kernel_buffers
from glasstile.passes.normalize.webs import Webs

_LARGEST_MOVED = 64  # nodes of a value that is repeated at each of its uses


class _Updates:
    """Joins the loops that take a product to its total, or weights to an operand, if only they read their stores."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel, self.fixed = kernel, fixed_roots(kernel)

    @cached_property
    def webs(self) -> Webs:
        return Webs(self.kernel.body, [each for each in self.kernel.buffers if each.scope is ir.Scope.FRAGMENT])

    def _is_passing(self, store: ir.Store, later: ir.Body) -> bool:
        """Whether only the `later` statements read what a store leaves."""
        fragment = store.buffer
        web = self.webs.written(store, fragment)
        readers = (each for each in users(fragment, self.kernel.body) if self.webs.read(each, fragment) == web)
        return fragment not in self.fixed and all(each in later for each in readers)

    def joined(self, loops: list[ir.Parallel]) -> ir.Parallel | None:
        """Return adjacent loops as one that makes only their last store."""
        last, stmts = loops[-1], tuple(stmt for loop in loops for stmt in loop.body)
        if any(loop.extents != last.extents for loop in loops):
            return None
        renamed = [ir.substitute(stmt, dict(zip(loop.vars, last.vars))) for loop in loops for stmt in loop.body]
        stores = [(at, each) for at, each in enumerate(stmts[:-1]) if isinstance(each, ir.Store)]
        if not stores or not is_elementwise(replace(last, body=tuple(renamed))):
            return None
        if not all(self._is_passing(store, stmts[at + 1 :]) for at, store in stores):
            return None
        names: dict[ir.Expr, ir.Expr] = {}
        body: list[ir.Stmt] = []
        for stmt in renamed:
            new = ir.map_exprs(stmt, lambda expr: names.get(expr, expr))
            if isinstance(new, ir.Store) and len(body) < len(renamed) - 1:
                names[ir.Load(new.buffer, new.indices)] = name = ir.Var(new.buffer.name, new.buffer.dtype)
                new = ir.Let(name, ir.wrapped(new.value), loc=new.loc)
            body.append(new)
        store = only_store(tuple(body))
        return replace(last, body=tuple(body) if store is None else (store,))

    def _starts(self, run: list[ir.Parallel], following: ir.Stmt | None, step: ir.For) -> Iterator[int]:
        """Yield the positions from which a run of loops is worth joining: it ends in a total, or in an operand."""
        sums, store = sums_of(step), run[-1].body[-1]
        if not isinstance(store, ir.Store) or store.buffer in sums:
            return
        goes_on = (
            isinstance(following, ir.Parallel) and is_elementwise(following) and store.buffer in own_loads(following)
        )
        adds = ir.Load(store.buffer, store.indices) in ir.loads(store.value)
        for first, start in enumerate(run):
            if sums.isdisjoint(ir.roots_read(*run[first:])):
                if decodes(start) and not goes_on:
                    yield first
            elif adds and not sums.isdisjoint(own_loads(start)):
                yield first

    def rule(self, step: ir.For) -> ir.For:
        result: list[ir.Stmt] = []
        run: list[ir.Parallel] = []  # the elementwise loops that `result` ends with, as they were written
        for stmt, following in zip(step.body, (*step.body[1:], None)):
            result.append(stmt)
            run = [*run, stmt] if isinstance(stmt, ir.Parallel) and is_elementwise(stmt) else []
            for first in self._starts(run, following, step) if run else ():
                if joined := self.joined(run[first:]):
                    result[first - len(run) :], run = [joined], []
                    break
        return step if tuple(result) == step.body else replace(step, body=tuple(result))


def _row_scales(loop: ir.For, kernel: ir.Kernel) -> Iterator[ir.Buffer]:
    """Yield the shared tiles that a step computes from tensors, and reads only by the rows of one product."""
    for position, stmt in enumerate(loop.body):
        if not isinstance(stmt, ir.Parallel) or stmt.layout is not None or (store := only_store(stmt.body)) is None:
            continue
        tile = store.buffer
        if tile.scope is not ir.Scope.SHARED or len(tile.shape) != 1 or store.indices != stmt.vars:
            continue
        if tile in fixed_roots(kernel) or tile not in overwritten(stmt) or ir.THREAD in ir.free_vars((stmt,)):
            continue
        if {each.scope for each in ir.roots_read(stmt)} != {ir.Scope.GLOBAL}:
            continue
        later = (each for each in loop.body[position + 1 :] if isinstance(each, ir.Parallel) and is_elementwise(each))
        readers = [each for each in later if tile in ir.roots_read(each) and each.extents[:1] == tile.shape]
        if not readers or len(users(tile, (stmt, *readers))) != len(users(tile, kernel.body)):
            continue
        by_row = all(e.origin == each.vars[:1] for each in readers for e in ir.all_effects(each) if e.buffer is tile)
        if by_row and sums_of(loop).intersection(*map(own_loads, readers)):
            message = f"`{tile.name}` stays in registers, since each thread reads only the scales of its own rows"
            remark("gemm", "relay-in-registers", message, stmt.loc)
            yield tile


def _with_loads_at_uses(loop: ir.For, changing: set[ir.Buffer]) -> ir.For:
    """Move the floats that a step reads from tensors into the parallel loops that use them, if nothing else does."""
    values: dict[ir.Var, ir.Expr] = {}
    body: list[ir.Stmt] = []
    for stmt in loop.body:
        if isinstance(stmt, ir.Let) and stmt.var.dtype.is_float:
            value = ir.substitute(stmt.value, values)
            is_constant = all(each.scope is ir.Scope.GLOBAL and storage(each) not in changing for each in value.buffers)
            is_direct = not any(index.buffers for load in ir.loads(value) for index in load.indices)
            is_small = value.size <= _LARGEST_MOVED
            if value.buffers and is_constant and is_direct and ir.THREAD not in value.vars and is_small:
                values[stmt.var] = value
        takes = isinstance(stmt, ir.Parallel) and is_static(stmt) and writes_fragment(stmt)
        body.append(ir.substitute(stmt, values) if takes and values else stmt)
    if not values:
        return loop
    moved = drop_unused_lets(tuple(body))
    return loop if any(var in values for stmt in moved for var in stmt.defines()) else replace(loop, body=moved)


@kernel_pass(needs={"merge_stores", "unroll_inner_loops"}, before={"add_threads", "plan_products"})
def join_scaled_steps(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """In a loop of products, keep no scale and no scaled product in a place that only hands it to the next line."""
    if not has_free_steps(kernel):
        return kernel
    kernel = each_step(kernel, _Updates(kernel).rule)
    if tiles := [tile for loop in steps(kernel) for tile in _row_scales(loop, kernel)]:
        kernel = replace_kernel_buffers(kernel, {tile: replace(tile, scope=ir.Scope.FRAGMENT) for tile in tiles})
    changing = writes(*kernel.body)
    return each_step(kernel, lambda loop: _with_loads_at_uses(loop, changing))
