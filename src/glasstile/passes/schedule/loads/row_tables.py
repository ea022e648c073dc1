"""Row or page numbers that a block has copied to a tile are read from their tensor, where they steer a loop's loads.

    copy(Rows[top :+ 128], rows)                    copy(Rows[top :+ 128], rows)
    for k in range(32):                     ->      for k in range(32):
      a[i, j] = A[rows[i], k * 64 + j]                a[i, j] = A[Rows[top + i], k * 64 + j]

A producer can then make those loads, since it no longer depends on what the other threads have written.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import covers, reads, users, writes
from glasstile.analysis.repeatable import Repeatable
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.simplify import only_store
from glasstile.passes.schedule.loads.channels import is_scheduled_by_hand
from glasstile.passes.tile_opts.tiles import copy_loop

Tables = Mapping[ir.Buffer, ir.Store]  # the store that gives each its elements


def _table_store(stmt: ir.Stmt, kernel: ir.Kernel, repeatable: Repeatable) -> ir.Store | None:
    """Return the store by which `stmt` alone fills a tile of integers, from tensors that nothing writes."""
    loop = copy_loop(stmt) if isinstance(stmt, ir.Copy) and stmt.engine is ir.Engine.THREADS else stmt
    if not isinstance(loop, ir.Parallel) or (store := only_store(loop.body)) is None or not covers(loop, store):
        return None
    table, is_own = store.buffer, store.value.vars.isdisjoint(set(loop.vars) - set(store.indices))
    if table.scope not in (ir.Scope.SHARED, ir.Scope.FRAGMENT) or not table.dtype.is_integer or not is_own:
        return None
    is_constant = all(each.scope is ir.Scope.GLOBAL and each not in repeatable.storage for each in reads(loop))
    if not is_constant or not repeatable.vars.isdisjoint(ir.free_vars((loop,))):
        return None
    return store if sum(table in writes(each) for each in users(table, kernel.body)) == 1 else None


def _is_load(stmt: ir.Stmt) -> bool:
    from_tensor = any(each.scope is ir.Scope.GLOBAL for each in ir.roots_read(stmt))
    to_tile = {each.scope for each in ir.roots_written(stmt)} == {ir.Scope.SHARED}
    return isinstance(stmt, ir.Copy | ir.Parallel) and from_tensor and to_tile


def _from_tensors(stmt: ir.Stmt, tables: Tables) -> ir.Stmt:
    def rule(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Load) or (store := tables.get(expr.buffer)) is None:
            return expr
        at = {
            var: ir.cast(index, var.dtype) for var, index in zip(store.indices, expr.indices) if isinstance(var, ir.Var)
        }
        return ir.wrapped(ir.substitute(store.value, at))

    return ir.map_exprs(stmt, rule, lambda each: each.buffers)


def _steering(stmt: ir.Stmt) -> set[ir.Buffer]:
    """Return the buffers from which a load takes its addresses in tensors."""
    boxes = (each.origin or () for each in ir.all_effects(stmt) if each.buffer.scope is ir.Scope.GLOBAL)
    found = {buffer for origin in boxes for index in origin for buffer in index.buffers}
    named = (each.value for each in ir.walk((stmt,)) if isinstance(each, ir.Let) and each.var.dtype.is_integer)
    return found.union(*(each.buffers for each in named))


@kernel_pass(needs={"demote_fragments"}, before={"choose_pipelined_loops"})
def read_tables_from_tensors(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """In loops of products, take the row numbers of a load from their tensor, and not from a copy of it in a tile."""
    wanted = context.chip.has("tma") and context.options.warp_specialize
    if not wanted or is_scheduled_by_hand(kernel) or not any(isinstance(s, ir.Gemm) for s in ir.walk(kernel.body)):
        return kernel
    repeatable = Repeatable(kernel)

    def visit(body: ir.Body, tables: Tables, in_loop: bool) -> Iterator[ir.Stmt]:
        steering = ir.free_vars(filter(_is_load, body)) if in_loop and tables else set()
        for stmt in body:
            is_steered = in_loop and _is_load(stmt) and not _steering(stmt).isdisjoint(tables)
            if is_steered or (isinstance(stmt, ir.Let) and stmt.var in steering):
                stmt = _from_tensors(stmt, tables)
            elif isinstance(stmt, ir.If | ir.For):
                multiplies = isinstance(stmt, ir.For) and any(isinstance(s, ir.Gemm) for s in ir.walk(stmt.body))
                stmt = ir.with_bodies(stmt, [visit(each, tables, in_loop or multiplies) for each in ir.bodies(stmt)])
            elif (store := _table_store(stmt, kernel, repeatable)) is not None:
                tables = {**tables, store.buffer: store}
            yield stmt

    return replace(kernel, body=tuple(visit(kernel.body, {}, False)))
