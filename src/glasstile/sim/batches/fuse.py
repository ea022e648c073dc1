"""Rewrite a kernel so that one block does the work of several. Each buffer and each statement gets an axis for them.

    x: fragment[576]                    x: fragment[64, 576]
    for j in parallel(576):             for b, j in parallel(64, 576):
        x[j] = X[block_x, j]      ->        x[b, j] = X[first + b, j]
    reduce(x, total, dim=0)             reduce(x, total, dim=1)

A statement of each thread becomes a parallel loop over the blocks and the threads. The new kernel computes the same
bits, and has a fault wherever one of the blocks has, but for races between them. It may have one where they have none.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

from glasstile import ir
from glasstile.analysis.dependence import jumps
from glasstile.sim.checks.lifetimes import allocated_in_loops

_PER_THREAD = (ir.Let, ir.Store, ir.If, ir.For, ir.Break, ir.Continue, ir.Assume)
_FUSED_THREADS = 32  # they only start the parallel loops


class _CannotFuse(Exception):
    """The kernel has something that has no fused form."""


def _require(condition: object) -> None:
    if not condition:
        raise _CannotFuse


def _is_collective(stmt: ir.Stmt) -> bool:
    return any(isinstance(each, ir.TileOp | ir.Barrier) for each in ir.walk((stmt,)))


def _runs_in_step(stmt: ir.Stmt) -> TypeGuard[ir.For]:
    """Whether it is a loop whose every iteration runs whole, after the one before."""
    return isinstance(stmt, ir.For) and stmt.kind in (ir.LoopKind.SERIAL, ir.LoopKind.UNROLLED) and not jumps(stmt.body)


class _Fuser:
    """`_by_block` and `_by_thread` are the names that may differ between blocks, and between threads.

    Each of those has a `Let` in `_names`, which every new parallel loop that needs it repeats.
    """

    def __init__(self, kernel: ir.Kernel, grid: Sequence[int], first: int, count: int) -> None:
        self._count, self._threads = count, kernel.threads
        self._block, self._thread = ir.Var("block"), ir.Var("thread")
        self._indices = {var: ir.Var(var.name) for var in ir.BLOCK} | {ir.THREAD: self._thread}
        number = ir.BLOCK[0] * count + first + self._block
        self._names = {
            self._indices[var]: ir.Let(self._indices[var], number // math.prod(grid[:axis]) % grid[axis])
            for axis, var in enumerate(ir.BLOCK)
        }
        self._by_block, self._by_thread = {*ir.BLOCK, ir.THREAD}, {ir.THREAD}
        self._buffers: dict[ir.Buffer, ir.Buffer] = {}
        for buffer in (each for each in kernel.buffers if each.scope is not ir.Scope.GLOBAL):
            _require(buffer.covers_root and not buffer.arrivals and not buffer.physical)
            _require(buffer.layout is None or buffer.scope is ir.Scope.FRAGMENT)
            is_local = buffer.scope is ir.Scope.LOCAL
            self._buffers[buffer] = replace(
                buffer,
                shape=(count, *[kernel.threads] * is_local, *buffer.shape),
                scope=ir.Scope.FRAGMENT if is_local else buffer.scope,
                base=buffer.base and self._buffers[buffer.base],
                layout=None,
            )

    def _is_same_for_blocks(self, *values: ir.Expr | int) -> bool:
        return all(not each.buffers and each.vars.isdisjoint(self._by_block) for each in map(ir.as_expr, values))

    def _is_same_for_threads(self, stmt: ir.Stmt) -> bool:
        """Whether the statement's own operands are the same in every thread."""
        has_locals = any(each.buffer.scope is ir.Scope.LOCAL for each in ir.own_effects(stmt))
        return not has_locals and all(each.vars.isdisjoint(self._by_thread) for each in ir.expressions(stmt))

    def _element(self, buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> tuple[ir.Buffer, tuple[ir.Expr, ...]]:
        if buffer not in self._buffers:
            return buffer, tuple(indices)
        return self._buffers[buffer], (self._block, *[self._thread] * (buffer.scope is ir.Scope.LOCAL), *indices)

    def _lifted(self, body: ir.Body) -> ir.Body:
        def on_expr(expr: ir.Expr) -> ir.Expr:
            _require(isinstance(expr, ir.Const | ir.Var | ir.Op | ir.Load))
            if isinstance(expr, ir.Load):
                return ir.Load(*self._element(expr.buffer, expr.indices))
            return self._indices.get(expr, expr) if isinstance(expr, ir.Var) else expr

        def on_stmt(stmt: ir.Stmt) -> ir.Stmt:
            _require(isinstance(stmt, _PER_THREAD))
            if isinstance(stmt, ir.Store):
                return ir.Store(*self._element(stmt.buffer, stmt.indices), stmt.value, loc=stmt.loc)
            return stmt

        return ir.rewrite(ir.map_exprs(body, on_expr), on_stmt)

    def _loop(self, axes: dict[ir.Var, Any], body: ir.Body, active: ir.Expr | None) -> ir.Stmt:
        """Return a parallel loop that runs `body` for each `active` block, and over `axes`."""
        body = self._lifted(body)
        body = body if active is None else (ir.If(active, body),)
        needed = ir.free_vars(body)
        for var, name in reversed(self._names.items()):
            if var in needed:
                body, needed = (name, *body), needed | name.value.vars
        return ir.Parallel((self._block, *axes), (self._count, *axes.values()), body)

    def _temporary(self, dtype: ir.DType, shape: Sequence[Any]) -> ir.Buffer:
        return ir.Buffer("temporary", dtype, (self._count, *shape), ir.Scope.FRAGMENT)

    def _let(self, stmt: ir.Let, active: ir.Expr | None) -> Iterator[ir.Stmt]:
        """Define a name for the later loops.

        A name for a load is kept in a fragment, since memory may change before it is used.
        """
        if self._is_same_for_blocks(stmt.value):
            yield stmt
            return
        axes = {} if self._is_same_for_threads(stmt) else {self._thread: self._threads}
        if stmt.value.buffers:
            kept = ir.Load(self._temporary(stmt.var.dtype, list(axes.values())), (self._block, *axes))
            yield self._loop(axes, (ir.Store(kept.buffer, kept.indices, stmt.value),), active)
            stmt = replace(stmt, value=kept)
        (name,) = self._lifted((stmt,))
        assert isinstance(name, ir.Let)
        self._names[stmt.var] = name
        self._by_block.add(stmt.var)
        self._by_thread.update([stmt.var] * bool(axes))

    def _branch(self, stmt: ir.If, active: ir.Expr | None) -> Iterator[ir.Stmt]:
        """Run each side of a branch for the blocks that take it."""
        flags = [ir.Load(self._temporary(ir.BOOL, ()), (self._block,)) for _ in range(2)]
        for condition, side in zip((stmt.condition, ~stmt.condition), flags):
            yield ir.Fill(ir.Region.whole(side.buffer), ir.FALSE)
            # The `Assume` keeps this a branch, which faults on a never-written condition where a choice would not.
            taken = ir.Store(side.buffer, side.indices, ir.TRUE), ir.Assume(ir.TRUE)
            yield self._loop({}, (ir.If(condition, taken),), active)
        for flag, body in zip(flags, (stmt.then, stmt.otherwise)):
            yield from self.body(body, flag)

    def _region(self, region: ir.Region) -> ir.Region:
        _require(region.buffer in self._buffers and self._is_same_for_blocks(*region.origin, *region.extents))
        return ir.Region(self._buffers[region.buffer], (ir.ZERO, *region.origin), (self._count, *region.extents))

    def _by_element(self, dst: ir.Region, src: ir.Region | ir.Expr, active: ir.Expr | None) -> ir.Stmt:
        _require(
            all(isinstance(each, int) for each in (*dst.shape, *(src.shape if isinstance(src, ir.Region) else ())))
        )
        axes = {ir.Var(f"index_{axis}"): extent for axis, extent in enumerate(dst.shape)}
        value = ir.Load(src.buffer, src.at(list(axes))) if isinstance(src, ir.Region) else src
        return self._loop(axes, (ir.Store(dst.buffer, dst.at(list(axes)), ir.cast(value, dst.buffer.dtype)),), active)

    def _along_axis(self, stmt: ir.Reduce | ir.Scan, active: ir.Expr | None) -> Iterator[ir.Stmt]:
        """Reduce or scan in all the blocks. Where only some are active, work on a copy of the result."""
        result = stmt.dst
        if active is not None:
            copy = ir.Buffer("result", result.buffer.dtype, result.extents, ir.Scope.FRAGMENT)
            self._buffers[copy], result = self._temporary(copy.dtype, copy.shape), ir.Region.whole(copy)
            _require(stmt.src.buffer.root is not stmt.dst.buffer.root and stmt.dst.buffer in self._buffers)
            if stmt.dst.buffer.root in ir.roots_read(stmt):
                yield self._by_element(result, stmt.dst, active)
        yield replace(stmt, src=self._region(stmt.src), dst=self._region(result), dim=stmt.dim + 1)
        if active is not None:
            yield self._by_element(stmt.dst, result, active)

    def _collective(self, stmt: ir.Stmt, active: ir.Expr | None) -> Iterator[ir.Stmt]:
        _require(self._is_same_for_threads(stmt))
        match stmt:
            case ir.If():
                yield from self._branch(stmt, active)
            case ir.Parallel(variables, extents, body):
                _require(self._is_same_for_blocks(*extents) and all(map(self._is_same_for_threads, ir.walk(body))))
                yield self._loop(dict(zip(variables, extents)), body, active)
            case ir.Copy(src, dst, ir.Engine.THREADS, adds=False, window=None) if (
                src.buffer.root is not dst.buffer.root
            ):
                yield self._by_element(dst, src, active)
            case ir.Fill(dst, value) if not value.buffers:
                yield self._by_element(dst, value, active)
            case ir.Reduce() | ir.Scan():
                yield from self._along_axis(stmt, active)
            case ir.Barrier(0, None, True):
                pass  # implicit barriers already order the statements
            case _:
                raise _CannotFuse

    def body(self, body: ir.Body, active: ir.Expr | None) -> Iterator[ir.Stmt]:
        for stmt in body:
            if isinstance(stmt, ir.Let):
                yield from self._let(stmt, active)
            elif _runs_in_step(stmt) and self._is_same_for_blocks(stmt.extent):
                yield replace(stmt, body=tuple(self.body(stmt.body, active)))
            elif _is_collective(stmt):
                yield from self._collective(stmt, active)
            else:
                yield self._loop({self._thread: self._threads}, (stmt,), active)


def fused(kernel: ir.Kernel, grid: Sequence[int], first: int, count: int, batches: int) -> ir.Kernel | None:
    """Return a kernel whose `batches` blocks each run `count` of the grid's from the `first` on, if there is one."""
    if not kernel.implicit_barriers or kernel.cluster > 1 or allocated_in_loops(kernel):
        return None
    try:
        body = tuple(_Fuser(kernel, grid, first, count).body(kernel.body, None))
    except _CannotFuse:
        return None
    return ir.Kernel(kernel.name, (ir.Const(batches), ir.ONE, ir.ONE), _FUSED_THREADS, body, loc=kernel.loc)


def elements_per_block(kernel: ir.Kernel) -> float:
    """Return the size of the largest array that one block works on, or infinity if it is known only at run time."""
    sizes: list[float] = [kernel.threads]
    for buffer in (each for each in kernel.buffers if each.scope is not ir.Scope.GLOBAL):
        sizes.append(math.prod(buffer.dims) * (kernel.threads if buffer.scope is ir.Scope.LOCAL else 1))
    for stmt in ir.walk(kernel.body):
        extents = (
            stmt.extents
            if isinstance(stmt, ir.Parallel)
            else stmt.dst.extents
            if isinstance(stmt, ir.Copy | ir.Fill)
            else ()
        )
        sizes.append(math.prod(each if isinstance(each, int) else math.inf for each in extents))
    return max(sizes)
