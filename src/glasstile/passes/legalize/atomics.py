"""Turns each atomic operation that the chip has no instruction for into a loop of compare-and-swap.

    atomic_max(A[i], x)   ->   seen = atomic_load(A.bits[i])
                               while True:
                                 wanted = bits(max(float(seen), x))
                                 if wanted == seen: break
                                 found = atomic_cas(A.bits[i], wanted, expected=seen)
                                 if found == seen: break
                                 seen = found

Bits are compared, and not values, so that a NaN equals itself.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from glasstile import ir
from glasstile.isa.atomics import has_atomic
from glasstile.passes.context import Context, kernel_pass


def _as(value: ir.Expr, dtype: ir.DType) -> ir.Expr:
    return ir.cast(value, dtype) if ir.BOOL in (value.dtype, dtype) else ir.bitcast(value, dtype)


def _loop(stmt: ir.Atomic, cells: ir.Buffer) -> ir.Body:
    """`cells` is the atomic's buffer as unsigned integers."""
    assert stmt.value is not None
    dtype, bits, loc = stmt.buffer.dtype, cells.dtype, stmt.loc
    at, operand = ir.Var("at", stmt.indices[0].dtype), ir.Var("operand", dtype)
    first, wanted, found = (ir.Var(name, bits) for name in ("first", "wanted", "found"))
    seen = ir.Load(ir.Buffer("seen", bits, (), ir.Scope.LOCAL, loc=loc))
    new = operand if stmt.op == "exchange" else ir.op(stmt.op, _as(seen, dtype), operand)

    def leave_if_seen(value: ir.Expr) -> ir.If:
        return ir.If(ir.eq(value, seen), (ir.Break(loc=loc),), loc=loc)

    attempt = (
        ir.Let(wanted, _as(new, bits), loc=loc),
        *[leave_if_seen(wanted)] * (stmt.order == "relaxed"),  # any other order needs the write itself
        ir.Atomic("cas", cells, (at,), wanted, found, stmt.order, expected=seen, loc=loc),
        leave_if_seen(found),
        ir.Store(seen.buffer, (), found, loc=loc),
    )
    return (
        ir.Let(at, stmt.indices[0], loc=loc),
        ir.Let(operand, stmt.value, loc=loc),
        ir.Atomic("load", cells, (at,), None, first, loc=loc),
        ir.Store(seen.buffer, (), first, loc=loc),
        ir.While(ir.TRUE, attempt, loc=loc),
        *(ir.Let(result, _as(seen, dtype), loc=loc) for result in stmt.defines()),
    )


@kernel_pass(needs={"flatten"})
def expand_atomics(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give the minimum and maximum of floats, and most atomics on fewer than 32 bits, a loop of compare-and-swap."""

    def is_missing(stmt: ir.Stmt) -> bool:
        return isinstance(stmt, ir.Atomic) and not has_atomic(context.chip, stmt.op, stmt.buffer.dtype)

    if not any(map(is_missing, ir.walk(kernel.body))):
        return kernel
    read = (expr for stmt in ir.walk(kernel.body) for expr in ir.expressions(stmt) if expr not in stmt.defines())
    used = {var for expr in read for var in expr.vars}

    @cache
    def as_bits(buffer: ir.Buffer) -> ir.Buffer:
        return replace(buffer, dtype=ir.unsigned(buffer.dtype.bits), base=buffer.root, physical=True)

    def expand(stmt: ir.Stmt) -> ir.Stmt | ir.Body:
        if not isinstance(stmt, ir.Atomic) or not is_missing(stmt):
            return stmt
        if stmt.op == "exchange" and stmt.result not in used and stmt.order in ("relaxed", "release"):
            return replace(stmt, op="store", result=None)
        return _loop(stmt, as_bits(stmt.buffer))

    return replace(kernel, body=ir.rewrite(kernel.body, expand))
