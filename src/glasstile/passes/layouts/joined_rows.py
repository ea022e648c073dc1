"""Rows that are no whole number of vectors are joined end to end, so that one access can span several.

The three colours of pixels, `X[p, 0]`, `X[p, 1]` and `X[p, 2]`, become elements `3 * p` to `3 * p + 2` of one long row.
A loop over all the columns of adjacent rows becomes a loop over one stretch of it.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.arith import Facts, rewrite_with_facts
from glasstile.passes.layouts.alignment import vector_elements

_MAX_FIELDS = 8  # columns that a loop names one by one


class RowJoiner:
    """Makes one view for each tensor, so that accesses through it can be compared."""

    def __init__(self) -> None:
        self.views: dict[ir.Buffer, ir.Buffer] = {}

    def joined(self, element: ir.Load, facts: Facts) -> ir.Load | None:
        """Return an element's place in the view with joined rows, or `None` if its rows are best left apart."""
        buffer = element.buffer
        is_plain = buffer.scope is ir.Scope.GLOBAL and not (buffer.strides or buffer.layout or buffer.base)
        if not is_plain or len(buffer.shape) < 2 or any(each.dtype.kind != "int" for each in element.indices[-2:]):
            return None
        (*outer, row, column), (*sizes, rows, columns) = element.indices, buffer.shape
        if not isinstance(columns, int) or columns % vector_elements(buffer) == 0:
            return None
        if not facts.prove((column >= 0) & (column < columns)):  # past a row's end lies nothing, not the next row
            return None
        if max(map(abs, (*facts.bounds(row), *facts.bounds(rows)))) * columns >= 1 << 30:
            row = ir.cast(row, ir.INT64)
        if buffer not in self.views:
            length = rows * columns if isinstance(rows, int) else ir.cast(rows, ir.INT64) * columns
            self.views[buffer] = replace(buffer, shape=(*sizes, length), base=buffer)
        return ir.Load(self.views[buffer], (*outer, facts.simplify(row * columns + column)))


def has_few_columns(buffer: ir.Buffer) -> bool:
    """Whether a buffer's rows are like the fields of a record."""
    columns = buffer.shape[-1] if buffer.shape else None
    return isinstance(columns, int) and columns <= _MAX_FIELDS


def _collapsed(loop: ir.Parallel, row: ir.Var, column: ir.Var) -> ir.Parallel:
    """Return the loop with one variable in place of two."""
    extents, both = dict(zip(loop.vars, loop.dims)), ir.Var(column.name)
    body = ir.substitute(loop.body, {row: both // extents[column], column: both % extents[column]})
    size = extents.pop(row) * extents.pop(column)
    return replace(loop, vars=(*extents, both), extents=(*extents.values(), size), body=body)


def with_joined_rows(loop: ir.Parallel, facts: Facts) -> ir.Parallel:
    """Return a static loop on joined rows, where it goes through adjacent rows whole. Otherwise return it as it is."""
    extents, joiner = dict(zip(loop.vars, loop.dims)), RowJoiner()
    chosen: set[ir.Buffer] = set()
    pairs: set[tuple[ir.Var, ir.Var]] = set()
    for effect in ir.all_effects(loop):
        buffer, origin = effect.buffer, effect.origin or ()
        if len(origin) < 2 or effect.mode is ir.Mode.ATOMIC:
            continue
        terms = facts.inside(loop).poly(origin[-2]).terms
        rows = [var for var in loop.vars if terms.get((var,)) == 1 and var.dtype == ir.INT32]
        if len(rows) != 1 or joiner.joined(ir.Load(buffer, origin), facts.inside(loop)) is None:
            continue
        if (
            isinstance(column := origin[-1], ir.Var)
            and column is not rows[0]
            and extents.get(column) == buffer.shape[-1]
        ):
            pairs.add((rows[0], column))
            chosen.add(buffer)
        elif (
            column.vars.isdisjoint(loop.vars)
            and has_few_columns(buffer)
            and origin[-2].vars >= {var for var, extent in extents.items() if extent > 1}
        ):
            chosen.add(buffer)
    if not chosen or len(pairs) > 1 or any(column.dtype != ir.INT32 for _, column in pairs):
        return loop

    def rule(stmt: ir.Stmt, known: Facts) -> ir.Stmt:
        def load(expr: ir.Expr) -> ir.Expr:
            found = joiner.joined(expr, known) if isinstance(expr, ir.Load) and expr.buffer in chosen else None
            return expr if found is None else found

        stmt = ir.map_operands(stmt, lambda expr: ir.rewrite_expr(expr, load, lambda each: each.buffers))
        if isinstance(stmt, ir.Store) and isinstance(place := load(ir.Load(stmt.buffer, stmt.indices)), ir.Load):
            return replace(stmt, buffer=place.buffer, indices=place.indices)
        return stmt

    loop = _collapsed(loop, *pairs.pop()) if pairs else loop
    return replace(loop, body=rewrite_with_facts(loop.body, facts.inside(loop), rule))
