"""The few values that a pipelined loop reads straight from a tensor, such as scales, are read one iteration early.

Otherwise each iteration would wait for global memory between two products. A value that never changes is read once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import bound_within, leaves_loop, storage, writes, writes_fragment
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.layout import Layout
from glasstile.layout.fragment import Digit, slot
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.simplify import inline_lets
from glasstile.passes.tile_opts.tiles import temporary

_MOST_VALUES = 8  # in each thread, for one loop


def _coarsenings(digits: tuple[Digit, ...]) -> Iterator[tuple[Digit, ...]]:
    """The ways to keep only the slowest part of an index, coarsest first."""
    yield ()
    for position, digit in enumerate(digits):
        parts = (each for each in range(2, digit.extent) if digit.step is None and digit.extent % each == 0)
        yield from ((*digits[:position], slot(each)) for each in parts)
        yield digits[: position + 1]


def _distinct(load: ir.Load, loop: ir.Parallel, facts: Facts) -> tuple[Layout, list[int]]:
    """A layout with one element for each run of iterations that load the same one, and the runs' lengths."""
    layout: Layout = loop.layout
    dims, runs = [], []
    for var, digits, extent in zip(loop.vars, layout.dims, layout.padded_shape):
        for kept in _coarsenings(digits):
            run, coarse, fine = extent // math.prod(each.extent for each in kept), ir.Var("coarse"), ir.Var("fine")
            known = facts.ranging((coarse, extent // run), (fine, run))
            indices = ir.substitute(load.indices, {var: ir.cast(coarse * run + fine, var.dtype)})
            if run == 1 or all(fine not in known.simplify(index).vars for index in indices):
                dims.append(kept)
                runs.append(run)
                break
    shape = [ir.ceildiv(extent, run) for extent, run in zip(layout.shape, runs)]
    return Layout(shape, dims, layout.threads, layout.first), runs


class _Reader:
    """`first` holds the reads before the loop, and `again` those for the next iteration that are yet to be placed."""

    def __init__(self, loop: ir.For, place: Place, written: set[ir.Buffer]) -> None:
        self.loop, self.facts, self.written = loop, place.inside(loop).facts, written
        self.free_slots = _MOST_VALUES
        self.values: dict[ir.Var, ir.Expr] = {}
        self.unknown = bound_within(loop.body)
        self.first: list[ir.Stmt] = []
        self.again: list[ir.Stmt] = []

    def body(self) -> Iterator[ir.Stmt]:
        """The next reads start before the next tile operation: a fence on the way there would wait for them."""
        for stmt in self.loop.body:
            if isinstance(stmt, ir.TileOp):
                yield from self.again
                self.again.clear()
            yield self.statement(stmt)
        yield from self.again

    def can_read(self, load: ir.Load, stmt: ir.Parallel) -> bool:
        buffer, unknown = load.buffer, self.unknown.difference(stmt.vars) | {ir.THREAD}
        if buffer.scope is not ir.Scope.GLOBAL or buffer.physical or storage(buffer) in self.written:
            return False
        return not any(index.buffers for index in load.indices) and unknown.isdisjoint(ir.free_vars((ir.Assume(load),)))

    def statement(self, stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Let) and not stmt.value.buffers:
            self.values[stmt.var] = ir.substitute(stmt.value, self.values)
        if not isinstance(stmt, ir.Parallel) or stmt.layout is None or not writes_fragment(stmt):
            return stmt
        body, loop = inline_lets(stmt.body, frozenset(ir.roots_read(stmt) - ir.roots_written(stmt))), self.loop
        held: dict[ir.Expr, ir.Expr] = {}
        for original in ir.loads(*(expr for each in body for expr in ir.expressions(each))):
            if not self.can_read(load := ir.substitute(original, self.values), stmt):
                continue
            layout, runs = _distinct(load, stmt, self.facts.inside(stmt))
            if layout.slots > self.free_slots:
                continue
            self.free_slots -= layout.slots
            ahead = temporary(load.buffer, "ahead", ir.Scope.FRAGMENT, layout.shape, layout)
            value = ir.substitute(load, {var: var * run for var, run in zip(stmt.vars, runs)})
            store = ir.Store(ahead, stmt.vars, value, loc=stmt.loc)
            fetch = ir.Parallel(stmt.vars, layout.shape, (store,), layout, loc=stmt.loc)
            held[original] = ir.Load(ahead, tuple(var // run for var, run in zip(stmt.vars, runs)))
            self.first += ir.iteration(loop, (fetch,), ir.Const(0, loop.var.dtype))
            if loop.var in load.vars:
                self.again += ir.iteration(loop, (fetch,), ir.minimum(loop.var + 1, loop.extent - 1))
            when = "one iteration early" if loop.var in load.vars else "once, before the loop"
            remark("pipeline", "read-ahead", f"`{load.buffer.name}` is read {when}", stmt.loc)
        if not held:
            return stmt
        return replace(stmt, body=ir.map_exprs(body, lambda expr: held.get(expr, expr)))


@kernel_pass(needs={"prefetch_tiles"}, before={"expand_copies"})
def read_ahead(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    written = writes(*kernel.body)

    def rule(loop: ir.Stmt, place: Place) -> ir.Body | None:
        if not isinstance(loop, ir.For) or loop.stages < 2 or place.parallel or leaves_loop(loop.body):
            return None
        reader = _Reader(loop, place, written)
        body = tuple(reader.body())
        if not reader.first:
            return None
        return ir.If(place.facts.simplify(loop.extent > 0), tuple(reader.first), loc=loop.loc), replace(loop, body=body)

    return rewrite_kernel(kernel, rule) if context.options.read_ahead else kernel
