"""What can be known about indices and sizes while tracing, by seeing through the names that stand for them."""

from __future__ import annotations

from typing import Any

from glasstile import ir
from glasstile.arith import Facts
from glasstile.language.tracer import limits
from glasstile.language.tracer.tracing import active, check_limit, error
from glasstile.language.tracer.values import to_index

Extent = int | ir.Expr


def expanded(expr: ir.Expr) -> ir.Expr:
    """Return `expr` with names replaced by their definitions, while those read no memory and it stays small."""
    tracer = active()
    known = tracer.definitions if tracer else {}
    for _ in range(limits.NESTING):
        values = {var: known[var] for var in expr.vars if var in known and not known[var].buffers}
        if not values or (wider := ir.substitute(expr, values)).size > limits.HOST_NODES:
            break
        expr = wider
    return expr


def sources(expr: ir.Expr, definitions: dict[ir.Var, ir.Expr]) -> tuple[set[ir.Var], set[ir.Buffer]]:
    """Return every variable and root buffer that a value is computed from, directly or through names."""
    variables: set[ir.Var] = set()
    roots: set[ir.Buffer] = set()
    pending = [expr]
    while pending:
        each = pending.pop()
        roots.update(buffer.root for buffer in each.buffers)
        pending += [definitions[var] for var in each.vars - variables if var in definitions]
        variables |= each.vars
    return variables, roots


def _signed(expr: ir.Expr) -> ir.Expr:
    """Return `expr` with its sums and products in int64, ignoring casts: the ends of a slice do not overflow."""
    if isinstance(expr, ir.Op) and expr.name in ("add", "sub", "mul"):
        return ir.op(expr.name, *map(_signed, expr.args))
    if isinstance(expr, ir.Op) and expr.name == "cast" and expr.dtype.bits >= 32 and expr.args[0].dtype.is_integer:
        return _signed(expr.args[0])
    return ir.cast(expr, ir.INT64)


def distance(start: Extent, stop: Extent) -> Extent:
    """`stop - start`, as an int wherever it is constant."""
    if (low := ir.as_int(start)) is not None and (high := ir.as_int(stop)) is not None:
        return high - low
    first, last = ir.as_expr(start), ir.as_expr(stop)
    found = ir.as_int(last - first)
    if found is None and not isinstance(first, ir.Const):
        found = ir.as_int(Facts().simplify(last - first))
    if found is None:
        found = ir.as_int(Facts().simplify(_signed(expanded(last)) - _signed(expanded(first))))
    return last - first if found is None else found


def is_negative(index: ir.Expr) -> bool:
    """Whether an index is below zero in every thread and iteration."""
    if isinstance(index, ir.Const):
        return bool(index.value < 0)
    tracer = active()
    if tracer is None or index in tracer.ranges:
        return False
    index = expanded(index)
    parts = ir.subexpressions(index)
    if not any((ir.as_int(each) or 0) < 0 or getattr(each, "name", "") in ("sub", "neg", "not") for each in parts):
        return False
    return Facts(tracer.ranges).bounds(index)[1] < 0


def is_never_negative(number: Extent) -> bool:
    """Whether the ranges of loops and indices show that a number is at least zero."""
    tracer = active()
    return Facts(tracer.ranges if tracer else {}).bounds(expanded(ir.as_expr(number)))[0] >= 0


def to_extent(value: Any, what: str) -> Extent:
    return distance(0, to_index(value, what))


def to_shape(shape: Any, what: str = "a dimension") -> tuple[Extent, ...]:
    """A bare size, or a sequence of sizes."""
    extents = tuple(to_extent(each, what) for each in (shape if isinstance(shape, list | tuple) else (shape,)))
    check_limit(len(extents), limits.RANK, "dimensions")
    if any(isinstance(extent, int) and extent < 0 for extent in extents):
        raise error("shape", f"{what} cannot be negative: {extents}")
    return extents
