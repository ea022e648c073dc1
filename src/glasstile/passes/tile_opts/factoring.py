"""Under fast math, a constant factor of a sum joins the sum's own constants, as in an activation function.

0.5 * x * (1 + t)           ->    x * fma(t, 0.5, 0.5)
c * (x + k * x * x * x)     ->    x * fma(x * x, c * k, c)
"""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import reduce

import numpy as np

from glasstile import ir
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass

_MODERATE = 2.0**20  # constants from its inverse up to it keep a product far from overflow and underflow
_MOST_FACTORS = 8


def _factors(expr: ir.Expr) -> tuple[float, list[ir.Expr]]:
    """Return a product's constant, and its other factors."""
    constant, others, pending = 1.0, list[ir.Expr](), [expr]
    while pending:
        match each := pending.pop():
            case ir.Const(value):
                constant *= value
            case ir.Op("mul", (a, b)) if len(others) + len(pending) < _MOST_FACTORS:
                pending += b, a
            case _:
                others.append(each)
    return constant, others


def _scaled_sum(scale: float, a: ir.Expr, b: ir.Expr) -> ir.Expr | None:
    """Return `scale * (a + b)` without a multiplication for the scale, if `a` divides `b`."""
    (low, common), (high, rest) = _factors(a), _factors(b)
    for each in common:
        if each not in rest:
            return None
        rest.remove(each)
    constants = scale * low, scale * high
    if not rest or not all(1 / _MODERATE <= abs(each) <= _MODERATE for each in constants):
        return None
    # Where the terms may cancel, a rounded constant would leave a remainder. An even power cannot change its sign.
    same_signs = low * high > 0 and all(rest.count(each) % 2 == 0 for each in rest)
    if not same_signs and (common or high != 1 or any(float(np.float32(each)) != each for each in constants)):
        return None
    offset, slope = (ir.Const(each, ir.FLOAT32) for each in constants)
    return reduce(operator.mul, (*common, ir.op("fma", reduce(operator.mul, rest), slope, offset)))


def _rule(expr: ir.Expr) -> ir.Expr:
    if not isinstance(expr, ir.Op) or expr.name != "mul" or expr.dtype != ir.FLOAT32:
        return expr
    scale, others = _factors(expr)
    for at, each in enumerate(others if scale != 1 else ()):
        if isinstance(each, ir.Op) and each.name == "add":
            a, b = each.args
            if (folded := _scaled_sum(scale, a, b)) is not None or (folded := _scaled_sum(scale, b, a)) is not None:
                return reduce(operator.mul, (*others[:at], folded, *others[at + 1 :]))
    return expr


@kernel_pass(needs={"fuse_exponentials"}, before={"schedule_loops"})
def fold_factors(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Under fast math, fold a constant factor into the constants of a sum, which saves a multiplication."""

    def fold(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.Let | ir.Store) or not stmt.value.dtype.is_float:
            return stmt
        if (value := ir.rewrite_expr(stmt.value, _rule, lambda each: each.dtype.is_float)) is stmt.value:
            return stmt
        remark("fast_math", "folded-factor", "a constant factor joins the constants of a sum", stmt.loc)
        return replace(stmt, value=value)

    wanted = context.options.fast_math and context.options.fold_factors
    return replace(kernel, body=ir.rewrite(kernel.body, fold)) if wanted else kernel
