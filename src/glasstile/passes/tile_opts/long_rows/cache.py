"""A row that several sweeps read from a tensor is kept in shared memory, in the tensor's own type."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import bound_within
from glasstile.arith import Facts
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.nvidia.copies import CpAsyncCommit, CpAsyncWait
from glasstile.passes.context import VECTOR_BYTES, Context
from glasstile.passes.layouts.coalesce import misaligned_streams
from glasstile.passes.layouts.peel import find_peeling, with_axis


@frozen
class RowCache:
    """Holds `load` of `loop` for `length` values of `var` from `start` on, and for all values of its other variables.

    Each row lies as far from a 16-byte boundary as it does in the tensor, so that both sides take wide accesses.
    """

    loop: ir.Parallel
    var: ir.Var
    load: ir.Load
    start: ir.Expr
    length: int
    buffer: ir.Buffer
    element: ir.Load

    @staticmethod
    def bytes_per_position(loop: ir.Parallel, var: ir.Var, load: ir.Load) -> int:
        rows = (extent for each, extent in zip(loop.vars, loop.dims) if each in load.vars and each is not var)
        return math.prod(rows) * load.dtype.bytes

    @staticmethod
    def can_hold(loop: ir.Parallel, var: ir.Var, load: ir.Load) -> bool:
        """Whether a load moves along the cut, and its address can be computed before the loop."""
        is_fixed = bound_within(loop.body).isdisjoint(load.vars) and not any(each.buffers for each in load.indices)
        return load.buffer.scope is ir.Scope.GLOBAL and not load.buffer.physical and var in load.vars and is_fixed

    @staticmethod
    def of(loop: ir.Parallel, var: ir.Var, load: ir.Load, start: ir.Expr, length: int, facts: Facts) -> RowCache:
        width = VECTOR_BYTES // load.dtype.bytes
        rows = [(each, extent) for each, extent in zip(loop.vars, loop.dims) if each in load.vars and each is not var]
        reading = replace(loop, body=(ir.Let(ir.Var("value", load.dtype), load),))
        peeling = find_peeling(reading, loop.vars.index(var), facts)
        shift = ir.ZERO if peeling is None else peeling.lead * (width - 1) % width
        pitch = ir.ceildiv(length + (width - 1) * (peeling is not None), width) * width
        extents = [extent for _, extent in rows]
        size = math.prod(extents) * pitch
        buffer = ir.Buffer(f"{load.buffer.name}_row", load.dtype, (size,), ir.Scope.SHARED, loc=loop.loc)
        row = sum(each * step for (each, _), step in zip(rows, ir.row_major(extents)))
        return RowCache(loop, var, load, start, length, buffer, ir.Load(buffer, (row * pitch + var - start + shift,)))

    def fill(self, facts: Facts, context: Context) -> ir.Body:
        """Return the statements that load the cache. With `cp.async`, all of it is in flight at once."""
        loop, loc = self.loop, self.loop.loc
        used = [(each, extent) for each, extent in zip(loop.vars, loop.dims) if each in self.load.vars]
        variables, extents = zip(*((each, self.length if each is self.var else extent) for each, extent in used))
        store = ir.Store(self.buffer, self.element.indices, self.load, loc=loc)
        copy = ir.Parallel(variables, extents, (ir.substitute(store, {self.var: self.start + self.var}),), loc=loc)
        axis = variables.index(self.var)
        if (peeling := find_peeling(copy, axis, facts)) is None:
            main, edges = with_axis(copy, axis, self.length, self.var), []
        else:
            main = with_axis(copy, axis, peeling.length, self.var + peeling.lead)
            edges = [with_axis(copy, axis, self.length - peeling.length, peeling.edge(self.var))]
        is_wide = self.var in self.load.indices[-1].vars and not misaligned_streams(main, axis, facts.inside(main))
        is_whole = main.dims[axis] * self.load.dtype.bytes % VECTOR_BYTES == 0 and self.load.buffer.safe_value is None
        if not (context.chip.has("cp.async") and context.options.async_copy and is_wide and is_whole):
            return main, *edges
        waits = ir.Call(CpAsyncCommit(), loc=loc), ir.Call(CpAsyncWait(0), loc=loc)
        return replace(main, asynchronous=True), *edges, *waits


def from_caches(stmt: ir.Stmt, caches: Sequence[RowCache], limit: int) -> ir.Stmt:
    """Return `stmt` with its loads taken from those of its caches that hold `limit` positions or more."""
    held: dict[ir.Expr, ir.Expr] = {
        each.load: each.element for each in caches if each.loop is stmt and limit <= each.length
    }
    return ir.map_exprs(stmt, lambda expr: held.get(expr, expr))
