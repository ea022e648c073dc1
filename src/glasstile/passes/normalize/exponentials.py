"""Under fast math, the argument of a softmax's exponential takes one fused multiply-add for each element.

    exp2((x[i, j] - m[i]) * k)    becomes    exp2(fma(x[i, j], k, -(m[i] * k)))

The error is that of rounding `m[i] * k`, which is no more than the error of `x` itself. But where a whole row is masked
with a large finite number, `x - m` is exactly 0, and that rounding error would overflow the exponential. So a row in
which the error could reach 1 uses 1 in place of `k`. Its differences are then exact, and they are either 0 or so large
that one unit in the last place of `x` decides the result.

Powers with a constant exponent are here too: `pow` takes some 80 instructions, where one or two will do.
"""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from functools import reduce

from glasstile import ir
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.scales import times

_EXACT_BELOW = 2.0**24  # a float32 of smaller magnitude has a rounding error of at most a half
_LARGEST_POWER = 8
_MIN_REUSE = 8  # elements of a thread that share one offset, which itself costs about four instructions


def _reuse(expr: ir.Expr, loop: ir.Parallel) -> int:
    """How many of a thread's iterations have the same value of `expr`."""
    if not expr.vars.isdisjoint(var for stmt in ir.walk(loop.body) for var in (*stmt.defines(), *ir.loop_vars(stmt))):
        return 1
    return math.prod(slots for var, slots in zip(loop.vars, loop.layout.slot_shape) if var not in expr.vars)


def _fused(expr: ir.Expr, loop: ir.Parallel) -> ir.Expr:
    match expr:
        case ir.Op("exp2", (ir.Op("mul", (ir.Op("add" | "sub" as name, (a, b)), factor)),)):
            terms = [(a, False), (b, name == "sub")]
        case _:
            return expr
    (value, negative), (offset, subtracted) = sorted(terms, key=lambda term: _reuse(term[0], loop))
    if expr.dtype != ir.FLOAT32 or not _reuse(value, loop) < _MIN_REUSE <= _reuse(offset * factor, loop):
        return expr
    if isinstance(factor, ir.Const) and factor.value > 0:
        small = ir.op("abs", offset) < _EXACT_BELOW / factor.value
    elif factor.vars.isdisjoint(loop.vars):
        small = ir.op("abs", offset * factor) < _EXACT_BELOW
    else:
        return expr
    sign: ir.Expr = ir.Const(1.0, ir.FLOAT32)
    if not (isinstance(factor, ir.Const) and factor.value > 0):
        sign = ir.op("copysign", sign, factor)
    slope = ir.select(small, factor, sign)
    shift = offset * slope
    if isinstance(value, ir.Op) and value.name == "mul" and _reuse(value.args[1] * offset, loop) >= _MIN_REUSE:
        value, slope = value.args[0], ir.select(small, times(value.args[1], factor), times(value.args[1], sign))
    return ir.op("exp2", ir.op("fma", -value if negative else value, slope, -shift if subtracted else shift))


@kernel_pass(needs={"move_scales", "infer_layouts"})
def fuse_exponentials(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Under fast math, distribute an exponential's factor over a difference whose one side a whole row shares.

    A kernel without products is bound by memory, and keeps the exact difference.
    """

    def rule(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.Parallel) or stmt.layout is None:
            return stmt
        return replace(stmt, body=ir.map_exprs(stmt.body, lambda e: _fused(e, stmt), lambda e: e.dtype.is_float))

    if not context.options.fast_math or not any(isinstance(stmt, ir.Gemm) for stmt in ir.walk(kernel.body)):
        return kernel
    return replace(kernel, body=ir.rewrite(kernel.body, rule))


def _power(base: ir.Expr, exponent: float) -> ir.Expr | None:
    if exponent in (0.5, -0.5):
        return ir.op("sqrt" if exponent > 0 else "rsqrt", base)
    if not 1 <= abs(exponent) <= _LARGEST_POWER or exponent % 1:
        return None
    product = reduce(operator.mul, [base] * int(abs(exponent)))
    return product if exponent > 0 else ir.op("div", 1.0, product)


@kernel_pass(needs={"simplify"}, before={"move_scales"})
def expand_powers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Replace `pow` by products, a quotient or a root: always if that rounds only once, and else under fast math."""

    def rule(expr: ir.Expr) -> ir.Expr:
        match expr:
            case ir.Op("pow", (base, ir.Const(exponent))) if context.options.fast_math or exponent in (-1, 1, 2):
                power = _power(ir.cast(base, ir.FLOAT32) if expr.dtype.bits < 32 else base, exponent)
                return expr if power is None else ir.cast(power, expr.dtype)
        return expr

    return replace(kernel, body=ir.map_exprs(kernel.body, rule))
