"""Settles which integer arithmetic may overflow, before any pass reasons about it.

`glasstile.arith` takes signed arithmetic to be exact. That holds for positions, as `analysis.positions` defines them.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.positions import Positions, own_positions, position_operands
from glasstile.arith import Facts, rewrite_with_facts
from glasstile.arith.normal import SIGNED
from glasstile.isa.records import Precondition
from glasstile.passes.context import Context, kernel_pass, program_pass


class _Marker:
    """A name that is used both as a position and as data may need two values. `_twins` has the one for data."""

    def __init__(self, body: ir.Body) -> None:
        self._positions = Positions(body)
        self._twins: dict[ir.Expr, ir.Var] = {}
        self._done: dict[tuple[ir.Expr, bool], ir.Expr] = {}

    def _expr(self, expr: ir.Expr, exact: bool) -> ir.Expr:
        if not expr.args:
            return expr if exact else self._twins.get(expr, expr)
        if (expr, exact) not in self._done:
            if not isinstance(expr, ir.Op):
                positions = expr.args
            else:
                positions = (exact and position_operands(expr)) or self._positions.in_mask(expr)
            modular = isinstance(expr, ir.Op) and expr.name in ir.POLYNOMIAL
            args = tuple(
                self._expr(arg, True) if arg in positions else self._expr(arg, False) if modular else self._data(arg)
                for arg in expr.args
            )
            marked = expr if args == expr.args else expr.with_args(args)
            self._done[expr, exact] = ir.wrapped(marked) if exact and not positions else marked
        return self._done[expr, exact]

    def _data(self, expr: ir.Expr) -> ir.Expr:
        return ir.wrapped(self._expr(expr, False))

    def _statement(self, stmt: ir.Stmt) -> ir.Body:
        if isinstance(stmt, ir.Let) and stmt.var.dtype in SIGNED:
            as_position, as_data = self._expr(stmt.value, True), self._data(stmt.value)
            own = stmt if as_position is stmt.value else replace(stmt, value=as_position)
            if as_position is as_data:
                return (own,)
            twin = self._twins[stmt.var] = ir.Var(stmt.var.name, stmt.var.dtype)
            return own, replace(stmt, var=twin, value=as_data)
        if ir.is_call(stmt, Precondition):  # the host evaluates it, exactly
            return (stmt,)
        positions = own_positions(stmt)
        marked = ir.map_operands(stmt, lambda expr: self._expr(expr, expr in positions))
        return (stmt, marked) if isinstance(stmt, ir.Assume) and marked is not stmt else (marked,)

    def _body(self, body: ir.Body) -> ir.Body:
        return tuple(ir.map_bodies(new, self._body) for stmt in body for new in self._statement(stmt))

    def marked(self, body: ir.Body) -> ir.Body:
        """Mark the arithmetic that may wrap. Where a name then has two definitions, drop one that nothing uses."""
        body = self._body(body)
        used: set[ir.Var] = set()
        unused: set[ir.Var] = set()
        twins = set(self._twins.values())
        for stmt in reversed(list(ir.walk(body))):
            var = stmt.var if isinstance(stmt, ir.Let) else None
            if var is not None and var not in used and (var in twins or self._twins.get(var) in used):
                unused.add(var)
            else:
                used.update(*(expr.vars for expr in ir.expressions(stmt)))
        if unused:
            body = ir.rewrite(body, lambda stmt: () if isinstance(stmt, ir.Let) and stmt.var in unused else stmt)
        renamed = {twin: var for var, twin in self._twins.items() if var in unused}
        return ir.substitute(body, renamed) if renamed else body


@kernel_pass(needs={"exact_loop_counts"}, before={"simplify"})
def mark_wrapping(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Put `ir.wrapped` around signed arithmetic on data, wherever more than its low bits matter.

    h = x * 31 + y                 h = wrapped(x * 31 + y)
    B[(s + i) // 2] = h // 31  ->  B[(s + i) // 2] = h // 31
    """
    return replace(kernel, body=_Marker(kernel.body).marked(kernel.body))


def _exact_count(count: ir.Expr, facts: Facts) -> ir.Expr:
    """`ceildiv(stop - start, step)` of int32 values, or 0 where that is negative, with no overflow on the way."""

    def widened(expr: ir.Expr) -> ir.Expr:
        is_unsigned = isinstance(expr, ir.Op) and expr.name == "cast" and expr.args[0].dtype == ir.UINT32
        return ir.cast(expr.args[0] if is_unsigned else expr, ir.INT64)

    span, step = count.args if isinstance(count, ir.Op) and count.name == "ceildiv" else (count, ir.ONE)
    stop, start = span.args if isinstance(span, ir.Op) and span.name == "sub" else (span, ir.ZERO)
    if isinstance(span, ir.Op) and span.name == "sub" and step is ir.ONE:
        fits = facts.interval(facts.poly(span))[0] >= ir.finite_range(ir.INT32)[0]
        return count if fits else ir.maximum(stop, start) - start
    wide = widened(stop) - widened(start)
    if wide is ir.cast(span, ir.INT64) or facts.fits(facts.poly(wide), ir.INT32):
        return count
    trips = ir.op("ceildiv", wide, step)
    return ir.cast(ir.maximum(ir.minimum(trips, ir.finite_range(ir.INT32)[1]), 0), ir.INT32)


@program_pass(before={"simplify"})
def exact_loop_counts(program: ir.Program, context: Context) -> ir.Program:
    """Count the trips of a loop as Python's `range` does, also where its bounds are over 2**31 apart.

    Bounds that cannot be so far apart, such as a size and a block's offset, are left as they are.
    """
    sizes = [var >= 0 for tensor in program.tensors for var in tensor.shape if isinstance(var, ir.Var)]

    def may_overflow(stmt: ir.Stmt) -> bool:
        if not isinstance(stmt, ir.For) or stmt.extent.dtype != ir.INT32 or not isinstance(stmt.extent, ir.Op):
            return False
        span = stmt.extent.args[0] if stmt.extent.name == "ceildiv" else stmt.extent
        return isinstance(span, ir.Op) and span.name in ("sub", "cast")

    def rule(stmt: ir.Stmt, facts: Facts) -> ir.Stmt:
        if isinstance(stmt, ir.For) and may_overflow(stmt):
            return replace(stmt, extent=_exact_count(stmt.extent, facts))
        return stmt

    def counted(kernel: ir.Kernel) -> ir.Kernel:
        if not any(map(may_overflow, ir.walk(kernel.body))):
            return kernel
        return replace(kernel, body=rewrite_with_facts(kernel.body, Facts.of(kernel).given(*sizes), rule))

    return replace(program, kernels=tuple(map(counted, program.kernels)))
