"""Under the fast-math option, float32 functions become the hardware's approximations."""

from __future__ import annotations

import math
from dataclasses import replace

from glasstile import ir
from glasstile.passes.context import Context, kernel_pass


def _approximated(name: str, args: list[ir.Expr]) -> ir.Expr | None:
    x = args[0]
    match name:
        case "exp2" | "log2" | "sqrt" | "rsqrt" | "sin" | "cos" | "tanh":
            return ir.op(f"fast_{name}", x)
        case "exp" | "exp10":
            return ir.op("fast_exp2", x * math.log2(math.e if name == "exp" else 10))
        case "log" | "log10":
            return ir.op("fast_log2", x) * (math.log(2) if name == "log" else math.log10(2))
        case "div" if isinstance(args[1], ir.Const):
            return x * (1 / args[1].value) if math.isfinite(args[1].value) and abs(args[1].value) > 1e-30 else None
        case "div":
            return x * ir.op("fast_rcp", args[1])
    return None


def _rule(expr: ir.Expr) -> ir.Expr:
    if not isinstance(expr, ir.Op) or expr.dtype not in (ir.FLOAT32, ir.FLOAT16, ir.BFLOAT16) or expr.name == "select":
        return expr
    approximated = _approximated(expr.name, [ir.cast(arg, ir.FLOAT32) for arg in expr.args])
    return expr if approximated is None else ir.cast(approximated, expr.dtype)


@kernel_pass(needs={"lower_to_threads"})
def fast_math(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Under fast math, replace functions and divisions by the hardware's approximations."""
    return replace(kernel, body=ir.map_exprs(kernel.body, _rule)) if context.options.fast_math else kernel
