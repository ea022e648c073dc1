"""The NumPy meaning of every `ir.Op` and cast.

Operands are NumPy arrays or scalars of the stated type. Overflow and invalid operations give the GPU's results, so call
these under `np.errstate(all="ignore")`. Integer division by zero gives zero, and NumPy's shifts move every bit out
where the count is outside the type's width.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from glasstile import ir

Function = Callable[..., Any]

_of_numpy = cache(lambda storage: ir.DTYPES[storage.name])
_SMALLEST_NORMAL = np.float32(2.0**-126)


def dtype_of(values: Any) -> ir.DType:
    return _of_numpy(values.dtype)


def bitcast(values: Any, dtype: ir.DType) -> Any:
    return np.asarray(values).view(dtype.numpy)[()]


def _to_odd(rounded: Any, error: Any) -> Any:
    """Give an inexact result an odd last bit, so that rounding it again to fewer bits is one correct rounding."""
    even = bitcast(rounded, ir.unsigned(rounded.dtype.itemsize * 8)) % 2 == 0
    toward = np.copysign(np.inf, error).astype(rounded.dtype)
    return np.where(even & (abs(error) > 0) & np.isfinite(rounded), np.nextafter(rounded, toward), rounded)[()]


def _float_to_integer(values: Any, dtype: ir.DType) -> Any:
    low, high = ir.finite_range(dtype)
    wide = np.nan_to_num(values.astype(np.float64))
    beyond = wide >= float(high + 1)  # `high` itself may not be a float64
    inside = np.where(beyond, 0.0, np.maximum(wide, float(low))).astype(dtype.numpy)
    return np.where(beyond, dtype.numpy.type(high), inside)[()]


def cast(values: Any, dtype: ir.DType) -> Any:
    """As `ir.representable`: integers wrap, floats round to nearest even, fp8 and float to integer saturate."""
    if values.dtype == dtype.numpy:
        return values
    source = dtype_of(values)
    if source.is_float and source.bits < 32:
        values = values.astype(np.float32)
    if source.is_float and dtype.is_integer:
        return _float_to_integer(values, dtype)
    if dtype == ir.FLOAT8_E8M0:
        return ir.to_scale(values).astype(dtype.numpy)
    if dtype.is_float and dtype.bits < 32:
        if values.dtype != np.float32:
            wide = values.astype(np.float64)
            narrow = wide.astype(np.float32)
            values = _to_odd(narrow, wide - narrow.astype(np.float64))
        if dtype.bits == 8:
            low, high = map(np.float32, ir.finite_range(dtype))
            values = np.minimum(np.maximum(values, low), high)
    return values.astype(dtype.numpy)


def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """The rounded sum and its error (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _halves(value: Any) -> tuple[Any, Any]:
    """Two float64s of 26 bits each that add up to `value` (Veltkamp)."""
    scaled = value * 134217729.0
    high = scaled - (scaled - value)
    return high, value - high


def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` with one rounding."""
    dtype = dtype_of(a)
    a, b, c = (each.astype(np.float64) for each in (a, b, c))
    product = a * b
    total, error = _two_sum(product, c)
    if dtype != ir.FLOAT64:
        return cast(_to_odd(total, error), dtype)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    rest = _to_odd(*_two_sum(error, lost))
    return np.where(np.isfinite(rest) & (rest != 0), total + rest, total)[()]


def flush(values: Any) -> Any:
    """float32 subnormals become zeros of the same sign."""
    return np.where(abs(values) < _SMALLEST_NORMAL, np.copysign(np.float32(0), values), values)[()]


def popcount(values: Any) -> Any:
    as_bytes = np.array(values)[..., None].view(np.uint8)
    return np.unpackbits(as_bytes, axis=-1).sum(-1).astype(values.dtype)


def clz(values: Any) -> Any:
    bits = values.dtype.itemsize * 8
    smeared = bitcast(values, ir.unsigned(bits))
    for power in range(bits.bit_length() - 1):
        smeared = smeared | smeared >> smeared.dtype.type(1 << power)
    return popcount(~smeared).astype(values.dtype)


def select(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b) if condition.ndim else a if condition else b


def _as_unsigned(compute: Function) -> Function:
    def apply(a: Any, b: Any) -> Any:
        carrier = f"u{a.itemsize}"
        return compute(a.astype(carrier), b.astype(carrier)).astype(a.dtype)

    return apply


def _rsqrt(values: Any) -> Any:
    return np.reciprocal(np.sqrt(values))


def _erf(values: Any) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(values)[()]


_ANY_TYPE: dict[str, Function] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", *ir.COMPARISONS)
}
_INTEGER: dict[str, Function] = {
    **_ANY_TYPE,
    **{"floordiv": operator.floordiv, "floormod": operator.mod, "truncmod": np.fmod, "fmod": np.fmod},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert},
    **{"shl": operator.lshift, "shr": operator.rshift, "min": np.minimum, "max": np.maximum},
    **{"popcount": popcount, "clz": clz, "isnan": np.isnan, "isinf": np.isinf, "isfinite": np.isfinite},
    "truncdiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "ceildiv": lambda a, b: a // b + (a % b != 0).astype(a.dtype),
    "wrapped": lambda a: a,
    "udiv": _as_unsigned(operator.floordiv),
    "urem": _as_unsigned(operator.mod),
    "fma": lambda a, b, c: a * b + c,
}
# Exact in every float type that is at least as wide as the operands.
_EXACT: dict[str, Function] = {
    **_ANY_TYPE,
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil", "trunc", "fmod", "copysign", *ir.TESTS)},
    **{"div": operator.truediv, "min": np.fmin, "max": np.fmax, "round": np.rint, "truncmod": np.fmod},
    "floordiv": lambda a, b: np.floor(a / b),
    "floormod": lambda a, b: a - np.floor(a / b) * b,
    "truncdiv": lambda a, b: np.trunc(a / b),
}
# Computed in float64, so that the result does not depend on the host's vector library.
_TRANSCENDENTAL: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{"rsqrt": _rsqrt, "erf": _erf, "pow": np.power},
    "exp10": lambda values: np.power(10.0, values),
}


def _through(wide: ir.DType, compute: Function, result: ir.DType) -> Function:
    return lambda *args: cast(compute(*(arg.astype(wide.numpy) for arg in args)), result)


@cache
def function(name: str, dtype: ir.DType) -> Function:
    """An operator of `ir.ARITY`, other than a cast, on operands of type `dtype`."""
    if name == "select":
        return select
    result = ir.BOOL if name in ir.COMPARISONS or name in ir.TESTS else dtype
    if name in ir.FAST_MATH:
        exact = np.reciprocal if name == "fast_rcp" else function(name.removeprefix("fast_"), dtype)
        return lambda values: flush(exact(flush(values)))
    if dtype == ir.BOOL and name not in ("and", "or", "xor", "not", "min", "max", *ir.COMPARISONS):
        return _through(ir.INT32, function(name, ir.INT32), result)
    if not dtype.is_float and name in _INTEGER:
        return _INTEGER[name]
    if name == "fma":
        return fma
    if name in _TRANSCENDENTAL or not dtype.is_float:
        return _through(ir.FLOAT64, _TRANSCENDENTAL.get(name) or _EXACT[name], result)
    return _EXACT[name] if dtype.bits >= 32 else _through(ir.FLOAT32, _EXACT[name], result)


def apply(name: str, *args: Any) -> Any:
    """`function` for the type of the last operand."""
    return function(name, dtype_of(args[-1]))(*args)


def meaning(node: ir.Op) -> Function:
    """What a node computes from the values of its `args`."""
    if node.name in ("cast", "bitcast"):
        convert, dtype = cast if node.name == "cast" else bitcast, node.dtype
        return lambda values: convert(values, dtype)
    return function(node.name, node.args[-1].dtype)
