"""Functions of scalars. Those on integers also work outside kernels, where Python numbers give Python numbers."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from glasstile import ir
from glasstile.language.tracer.dtypes import as_dtype, narrow_type
from glasstile.language.tracer.narrow import rounded
from glasstile.language.tracer.tracing import active, error
from glasstile.language.tracer.values import (
    Value,
    binary,
    common_type,
    is_scalar,
    plain,
    power,
    select,
    to_expr,
    type_of,
    wrap,
)

_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_LN2, _LOG2E = math.log(2), math.log2(math.e)


def _is_python(*operands: Any) -> bool:
    return all(isinstance(plain(each), int | float) for each in operands)


def _floats(*operands: Any) -> list[ir.Expr]:
    dtype = common_type(operands)
    return [to_expr(each, dtype if dtype.is_float else ir.FLOAT32) for each in operands]


def _function(name: str) -> Callable[[Any], Value]:
    def apply(x: Any) -> Value:
        if name in _ROUNDINGS and not type_of(x).is_float:
            return wrap(to_expr(x))
        (arg,) = _floats(x)
        if isinstance(arg, ir.Const) and name in ("log2", "floor", "ceil", "trunc") and 0 < arg.value < math.inf:
            return Value(ir.Const(float(getattr(math, name)(arg.value)), arg.dtype))  # sizes are computed with these
        return wrap(ir.op(name, arg))

    apply.__name__ = apply.__qualname__ = name
    return apply


exp, exp2, exp10, expm1 = map(_function, ("exp", "exp2", "exp10", "expm1"))
log, log2, log10, log1p = map(_function, ("log", "log2", "log10", "log1p"))
sqrt, rsqrt, erf = map(_function, ("sqrt", "rsqrt", "erf"))
sin, cos, tan, asin, acos, atan = map(_function, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_function, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
floor, ceil, trunc, _round_to_even = map(_function, _ROUNDINGS)
isnan, isinf, isfinite = map(_function, ("isnan", "isinf", "isfinite"))


def _on_two_floats(name: str) -> Callable[[Any, Any], Value]:
    return lambda x, y: wrap(ir.op(name, *_floats(x, y)))


atan2, fmod = map(_on_two_floats, ("atan2", "fmod"))


def copysign(x: Any, y: Any) -> Value:
    """Of a 16-bit float only the sign bit changes. A conversion on the way would replace a NaN's other bits."""
    if type_of(x) not in (ir.FLOAT16, ir.BFLOAT16) or _is_python(y):
        return _on_two_floats("copysign")(x, y)
    (source,) = _floats(y)
    sign = ir.cast(ir.bitcast(source, ir.unsigned(source.dtype.bits)) >> source.dtype.bits - 1, ir.UINT16)
    return wrap(ir.bitcast(ir.bitcast(to_expr(x), ir.UINT16) & 0x7FFF | sign << 15, type_of(x)))


def _approximate(name: str, before: float = 1, after: float = 1) -> Callable[[Any], Value]:
    """`after * name(before * x)` by the hardware's approximation, which works in float32."""

    def apply(x: Any) -> Value:
        arg = to_expr(x, ir.FLOAT32)
        result = ir.op(name, arg if before == 1 else arg * ir.Const(before, ir.FLOAT32))
        return wrap(ir.cast(result if after == 1 else result * ir.Const(after, ir.FLOAT32), _floats(x)[0].dtype))

    return apply


APPROXIMATIONS = {
    "__exp": _approximate("fast_exp2", before=_LOG2E),
    "__exp10": _approximate("fast_exp2", before=math.log2(10)),
    "__log": _approximate("fast_log2", after=_LN2),
    "__log2": _approximate("fast_log2"),
    "__log10": _approximate("fast_log2", after=math.log10(2)),
    "__sin": _approximate("fast_sin"),
    "__cos": _approximate("fast_cos"),
    "__tan": lambda x: cast(_approximate("fast_sin")(x) / _approximate("fast_cos")(x), _floats(x)[0].dtype),
}


def round(x: Any, rounding_mode: str = "ties-to-even") -> Value:
    if rounding_mode not in ("ties-to-even", "ties-away-from-zero"):
        raise error("value", f'`rounding_mode` is "ties-to-even" or "ties-away-from-zero", not {rounding_mode!r}')
    if rounding_mode == "ties-to-even" or not type_of(x).is_float:
        return _round_to_even(x)
    whole = trunc(x)  # adding a half first would round 0.49999997 up
    return select(abs(x - whole) >= 0.5, whole + copysign(cast(1, whole.dtype), x), whole)


def fma(x: Any, y: Any, z: Any) -> Value:
    """`x * y + z`, rounded once."""
    return wrap(ir.op("fma", *_floats(x, y, z)))


def sigmoid(x: Any) -> Value:
    (arg,) = _floats(x)
    return 1 / (1 + exp(-wrap(arg)))


def pow(x: Any, y: Any) -> Any:
    return x**y if _is_python(x, y) else power(x, y)


def abs(x: Any) -> Any:
    return builtins.abs(x if _is_python(x) else wrap(to_expr(x)))


def _binary(name: str, python: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: python(plain(a), plain(b)) if _is_python(a, b) else binary(name, a, b)


def _truncdiv(a: Any, b: Any) -> Any:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


floordiv, floormod = _binary("floordiv", operator.floordiv), _binary("floormod", operator.mod)
truncdiv, truncmod = _binary("truncdiv", _truncdiv), _binary("truncmod", lambda a, b: a - _truncdiv(a, b) * b)
shift_left, shift_right = _binary("shl", operator.lshift), _binary("shr", operator.rshift)
bitwise_and, bitwise_or = _binary("and", operator.and_), _binary("or", operator.or_)
bitwise_xor = _binary("xor", operator.xor)


def bitwise_not(x: Any) -> Any:
    return ~x


def _extreme(name: str, operands: tuple[Any, ...]) -> Any:
    if not _is_python(*operands):
        return reduce(lambda a, b: binary(name, a, b), operands)
    return (float if common_type(operands).is_float else int)(getattr(builtins, name)(operands))


def min(a: Any, b: Any, *more: Any) -> Any:
    return _extreme("min", (a, b, *more))


def max(a: Any, b: Any, *more: Any) -> Any:
    return _extreme("max", (a, b, *more))


def clamp(dst: Any, min_val: Any, max_val: Any) -> Any:
    return min(max(dst, min_val), max_val)


def ceildiv(a: Any, b: Any) -> Any:
    """`a / b` rounded up, for every sign, and with no overflow on the way."""
    if common_type((a, b)).is_float:
        raise error("type", f"`T.ceildiv` needs integers, not `{a!r}` and `{b!r}`", "use `//` where you have `/`")
    if _is_python(b) and b == 0:
        raise error("value", "this divides by zero")
    return -(-plain(a) // plain(b)) if _is_python(a, b) else binary("ceildiv", a, b)


def align_up(x: Any, multiple: Any) -> Any:
    return ceildiv(x, multiple) * multiple


def _bit_count(name: str) -> Callable[[Any], Value]:
    def apply(x: Any) -> Value:
        if not type_of(x).is_integer:
            raise error("type", f"`T.{name}` needs an integer, not a {type_of(x)}")
        return wrap(ir.op(name, to_expr(x)))

    return apply


popcount, clz = map(_bit_count, ("popcount", "clz"))


def find_first_set(value: Any) -> Value:
    """One more than the position of the lowest set bit, or 0 if there is none."""
    bits = wrap(to_expr(value))
    return select(bits == 0, 0, popcount(cast(bits ^ (bits - 1), bits.dtype)).astype("int32"))


def infinity(dtype: Any) -> Value:
    """Infinity. A type that has none gives its largest value."""
    kind = as_dtype(dtype)
    if kind == ir.FLOAT8_E5M2:  # a cast saturates, so only its bits give it
        return Value(ir.bitcast(ir.Const(0x7C, ir.UINT8), kind))
    return Value(ir.Const(math.inf, kind))


def _finite_bound(end: int, dtype: Any) -> Value:
    if narrow := narrow_type(dtype):
        return Value(ir.Const(narrow.finite_range[end], narrow.arithmetic))
    return Value(ir.Const(ir.finite_range(as_dtype(dtype))[end], as_dtype(dtype)))


def min_value(dtype: Any) -> Value:
    return _finite_bound(0, dtype)


def max_value(dtype: Any) -> Value:
    return _finite_bound(1, dtype)


def cast(value: Any, dtype: Any) -> Value:
    narrow = narrow_type(dtype)
    return rounded(narrow, value) if narrow else wrap(to_expr(value, as_dtype(dtype)))


def Cast(dtype: Any, value: Any) -> Value:
    return cast(value, dtype)


def _promoted_from(expr: ir.Expr, bits: int) -> bool:
    """Whether an int32 is one only because a literal, as in `x << 7`, met integers of that many bits."""
    if isinstance(expr, ir.Op) and expr.name == "cast":
        return expr.args[0].dtype.is_integer and expr.args[0].dtype.bits == bits
    if isinstance(expr, ir.Op) and expr.dtype == ir.INT32:
        parts = expr.args[1:] if expr.name == "select" else expr.args
        return all(isinstance(each, ir.Const) or _promoted_from(each, bits) for each in parts)
    tracer = active()
    known = tracer.definitions.get(expr) if tracer and isinstance(expr, ir.Var) else None
    return known is not None and _promoted_from(known, bits)


def reinterpret(value: Any, dtype: Any) -> Value:
    """The same bits as another type of the same width."""
    if is_scalar(dtype) and not is_scalar(value):
        value, dtype = dtype, value
    expr, kind = to_expr(value), as_dtype("uint64" if dtype == "handle" else dtype)
    literal = isinstance(value, int) and 0 <= value < 1 << kind.bits
    if literal or (expr.dtype == ir.INT32 and kind.bits < 32 and _promoted_from(expr, kind.bits)):
        expr = ir.cast(expr, ir.unsigned(kind.bits))
    if expr.dtype.bits != kind.bits:
        message = f"a {expr.dtype} has {expr.dtype.bits} bits, so it cannot be read as a {kind}"
        raise error("type", message, f"cast it to a type of {kind.bits} bits first")
    return wrap(ir.bitcast(expr, kind))


def index_to_coordinates(index: Any, shape: Any) -> list[Any]:
    """The coordinates of a row-major index."""
    coordinates = []
    for extent in reversed(shape):
        coordinates.append(index % extent)
        index = index // extent
    return coordinates[::-1]
