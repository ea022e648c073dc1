"""The plan's expressions as C over `int64_t`, with the meaning that `ir.evaluate` gives them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from glasstile import ir
from glasstile.codegen.operators import CHOICE, COMPARISON, LOGICAL, PREFIX, Code, call, constant, infix
from glasstile.diagnostics import CompileError

_INFIX = {"add", "sub", "truncdiv", "truncmod", "and", "or", "xor", "shr", *ir.COMPARISONS}
_HELPERS = {"mul", "floordiv", "floormod", "min", "max"}


def wide(value: ir.Expr | int) -> ir.Expr:
    return ir.cast(ir.as_expr(value), ir.INT64)


def divisors(exprs: Iterable[ir.Expr]) -> list[ir.Expr]:
    """Return the divisors that may be zero. Each comes after any divisor inside it, so they can be tested in order."""
    divisions = (node for node in ir.subexpressions(*exprs) if isinstance(node, ir.Op) and node.name in ir.DIVISIONS)
    return list(dict.fromkeys(node.args[1] for node in divisions if not ir.as_int(node.args[1])))


def host_code(expr: ir.Expr, names: Mapping[ir.Var, Code]) -> Code:
    if isinstance(expr, ir.Var):
        return names[expr]
    args = [host_code(arg, names) for arg in expr.args]
    match expr:
        case ir.Const(value) if not expr.dtype.is_float:
            return constant(int(value), ir.INT32 if abs(value) < 2**31 else ir.INT64)
        case ir.Bounded():
            return args[0]
        case ir.Op("cast") if expr.dtype == ir.BOOL:
            return infix("ne", args[0], Code("0"))
        case ir.Op("cast", (source,)) if expr.dtype.is_integer and expr.dtype.bits >= min(source.dtype.bits, 32):
            if not source.dtype.is_float:
                return args[0]
        case ir.Op("and" | "or" as name) if expr.dtype == ir.BOOL:
            symbol = "&&" if name == "and" else "||"
            chained = isinstance(expr.args[0], ir.Op) and expr.args[0].name == name
            return Code(
                f"{args[0].within(LOGICAL if chained else COMPARISON)} {symbol} {args[1].within(COMPARISON)}", LOGICAL
            )
        case ir.Op(name) if name in _INFIX:
            return infix(name, *args)
        case ir.Op(name) if name in _HELPERS:
            return call(f"gt_{name}", *args)
        case ir.Op("ceildiv"):
            return infix("sub", Code("0"), call("gt_floordiv", infix("sub", Code("0"), args[0]), args[1]))
        case ir.Op("shl"):
            return call("gt_mul", args[0], infix("shl", Code("INT64_C(1)"), args[1]))
        case ir.Op("neg"):
            return infix("sub", Code("0"), args[0])
        case ir.Op("abs"):
            return call("gt_max", args[0], infix("sub", Code("0"), args[0]))
        case ir.Op("not"):
            return Code(f"{'!' if expr.dtype == ir.BOOL else '~'}{args[0].within(PREFIX)}", PREFIX)
        case ir.Op("select"):
            return Code("{} ? {} : {}".format(*(each.within(COMPARISON) for each in args)), CHOICE)
    fix = "compute grids and shapes with integer arithmetic"
    raise CompileError("export", f"`{expr!r}` cannot be computed before the launch", fix=fix)
