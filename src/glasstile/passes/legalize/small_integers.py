"""Exact rewrites that bring arithmetic on small integers to the form that `pack_pairs` converts by bit operations.

    float16((float32(uint8 >> 4) - 8.0) * float32(scale))     becomes     float16(int32(uint8) // 16 - 8) * scale

float32 has more than twice the digits of either 16-bit float. So a sum or a product of two 16-bit values that is
rounded first to float32 and then to 16 bits has the value that one rounding gives.
"""

from __future__ import annotations

from collections.abc import Callable

from glasstile import ir
from glasstile.arith import Facts
from glasstile.passes.legalize.fields import field_of

MANTISSA_BITS = {ir.FLOAT16: 10, ir.BFLOAT16: 7}
Bounds = Callable[[ir.Expr], tuple[int, int]]


def _fits(value: ir.Expr, dtype: ir.DType, bounds: Bounds) -> bool:
    """Whether a type holds every value of an integer expression exactly."""
    low, high = bounds(value)
    if dtype.is_float:
        return max(-low, high) <= 2 << MANTISSA_BITS.get(dtype, MANTISSA_BITS[ir.FLOAT16])
    least, greatest = ir.finite_range(dtype)
    return least <= low and high <= greatest


def as_int32(expr: ir.Expr, bounds: Bounds) -> ir.Expr:
    """An integer that fits int32, with its narrow and unsigned steps made in int32 wherever that is the same."""
    match expr:
        case ir.Op("cast", (inner,)) if inner.dtype.is_integer and _fits(inner, ir.INT32, bounds):
            if _fits(wide := as_int32(inner, bounds), expr.dtype, bounds):
                return wide
        case ir.Op("and", (inner, ir.Const(mask))) if inner.dtype == ir.UINT32 and 0 <= mask < 1 << 16:
            match inner:  # below the mask, an arithmetic shift gives the bits that a logical one does
                case ir.Op("shr", (word, ir.Const(shift))) if shift + mask.bit_length() <= 32:
                    return ir.cast(word, ir.INT32) >> shift & mask
            return ir.cast(inner, ir.INT32) & mask
        case ir.Op("and" | "or" | "xor" | "shr" | "floordiv" | "floormod" | "add" | "sub" as name, args):
            if all(_fits(arg, ir.INT32, bounds) for arg in args) and (name != "shr" or isinstance(args[1], ir.Const)):
                wide = ir.op(name, *(as_int32(arg, bounds) for arg in args))
                if expr.dtype == ir.INT32 or (expr.dtype.bits < 32 and _fits(wide, expr.dtype, bounds)):
                    return wide
    return ir.cast(expr, ir.INT32)


def _integer(expr: ir.Expr, bounds: Bounds) -> ir.Expr | None:
    """The small integer that a float is, if it is computed from integers without rounding."""
    found = None
    match expr:
        case ir.Const(value) if abs(value) < 1 << 16 and value == int(value) and repr(value) != "-0.0":
            found = ir.as_expr(int(value))
        case ir.Op("cast", (inner,)):
            found = inner if inner.dtype.is_integer else _integer(inner, bounds) if inner.dtype.is_float else None
        case ir.Op("add" | "sub" as name, (a, b)):
            x, y = _integer(a, bounds), _integer(b, bounds)
            if x is not None and y is not None:
                found = ir.op(name, ir.cast(x, ir.INT32), ir.cast(y, ir.INT32))
    known = expr.dtype == ir.FLOAT32 or expr.dtype in MANTISSA_BITS
    return found if found is not None and known and _fits(found, expr.dtype, bounds) else None


def _is_small_float(expr: ir.Expr, dtype: ir.DType) -> bool:
    """Whether it decodes a few bits, to values that `dtype` holds and that are multiples of 2**-8."""
    field = field_of(expr, Facts())
    return field is not None and all(
        (each * 256).is_integer() and ir.representable(each, dtype) == each for each in field.values.tolist()
    )


def _exactly(expr: ir.Expr, dtype: ir.DType, bounds: Bounds) -> ir.Expr | None:
    """A float32 as the same value of a 16-bit type."""
    if isinstance(expr, ir.Op) and expr.name == "cast" and expr.args[0].dtype == dtype:
        return expr.args[0]
    if isinstance(expr, ir.Const):
        return ir.cast(expr, dtype) if ir.cast(ir.cast(expr, dtype), expr.dtype) is expr else None
    if (integer := _integer(expr, bounds)) is not None and _fits(integer, dtype, bounds):
        return ir.cast(integer, dtype)
    return ir.cast(expr, dtype) if _is_small_float(expr, dtype) else None


def narrowed(expr: ir.Expr, bounds: Bounds) -> ir.Expr:
    """An equal 16-bit float, whose top operation is a conversion of an integer, or is in 16 bits, if it can be."""
    if (integer := _integer(expr, bounds)) is not None:
        return ir.cast(integer, expr.dtype)
    match expr:
        case ir.Op("cast", (ir.Op("add" | "sub" | "mul" as name, (a, b)) as wide,)) if wide.dtype == ir.FLOAT32:
            # With such a value on one side, the float32 result has no fewer digits where it is subnormal.
            variables = (each for each in (a, b) if not isinstance(each, ir.Const))
            if any(_integer(each, bounds) is not None or _is_small_float(each, expr.dtype) for each in variables):
                x, y = _exactly(a, expr.dtype, bounds), _exactly(b, expr.dtype, bounds)
                if x is not None and y is not None:
                    return ir.op(name, x, y)
    return expr


def converts_small_integers(expr: ir.Expr, bounds: Bounds) -> bool:
    """Whether a float32 expression converts a field of a word."""
    casts = (each for each in ir.subexpressions(expr) if isinstance(each, ir.Op) and each.name == "cast")
    integers = (each.args[0] for each in casts if each.dtype == ir.FLOAT32 and each.args[0].dtype.is_integer)
    return any(each.buffers and bounds(each)[1] - bounds(each)[0] < 1 << 7 for each in integers)
