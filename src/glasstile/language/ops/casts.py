"""Casts with a stated rounding. They are plain arithmetic, so every chip has them, and with the same results."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from glasstile.language.ops import maths
from glasstile.language.tracer import dtypes
from glasstile.language.tracer.names import snapshot
from glasstile.language.tracer.tracing import error
from glasstile.language.tracer.values import Value, select, type_of

_MODES = ("rn", "rz", "rp", "rm", "rs")
_BIAS, _FRACTION_BITS = 127, 23  # of float32
_RANDOM_BITS = 16
# The bits of the fraction, and the exponent of the least normal number.
_FORMATS = {
    **{"float16": (10, -14), "bfloat16": (7, -126), "tfloat32": (10, -126), "float4_e2m1fn": (1, 0)},
    **{"float8_e4m3fn": (3, -6), "float8_e5m2": (2, -14), "float8_e4m3fnuz": (3, -7), "float8_e5m2fnuz": (2, -15)},
}
# What an overflow gives without saturation, in the types whose plain cast saturates: infinity, or else NaN.
_OVERFLOW_BITS = {"float8_e4m3fn": 0x7F, "float8_e5m2": 0x7C, "float8_e4m3fnuz": 0x80, "float8_e5m2fnuz": 0x80}


def _power_of_two(exponent: Value) -> Value:
    return maths.reinterpret(exponent + _BIAS << _FRACTION_BITS, "float32")


def _rounded_size(number: Value, name: str, mode: str, rbits: Any) -> Value:
    """Return the magnitude of a float32, rounded to the steps that the format has there, whatever its range."""
    fraction_bits, least = _FORMATS[name]
    bits = maths.reinterpret(number, "int32") & 0x7FFFFFFF
    if least == 1 - _BIAS:  # the same exponents, so the low bits are simply dropped, with a carry or without
        step = 1 << _FRACTION_BITS - fraction_bits
        whole, rest = bits // step, (bits % step).astype("float32") / step
    else:
        exponent = snapshot("exponent", maths.clamp((bits >> _FRACTION_BITS) - _BIAS, least, _BIAS - 1) - fraction_bits)
        steps = snapshot("steps", abs(number) * _power_of_two(-exponent))
        whole = snapshot("whole", maths.floor(steps).astype("int32"))
        rest = steps - whole
    rest = snapshot("rest", rest)
    is_inexact = (rest > 0) | ((whole == 0) & (bits != 0))
    if mode == "rs":
        up = rest >= 1 - (maths.cast(rbits, "uint32") & (1 << _RANDOM_BITS) - 1).astype("float32") / (1 << _RANDOM_BITS)
    elif mode == "rn":
        up = (rest > 0.5) | ((rest == 0.5) & (whole % 2 == 1))
    else:
        up = is_inexact & (mode != "rz") & ((maths.reinterpret(number, "int32") < 0) == (mode == "rm"))
    count = whole + up.astype("int32")
    size = maths.reinterpret(count * step, "float32") if least == 1 - _BIAS else count * _power_of_two(exponent)
    return snapshot("size", select(maths.isfinite(number), size, abs(number)))


def _or_beyond(overflows: Value, result: Value, number: Value) -> Value:
    """Return an 8-bit float, or where `number` overflows it, the type's infinity or NaN of that sign."""
    bits = maths.reinterpret(number, "uint32") >> 24 & 0x80 | _OVERFLOW_BITS[result.dtype]
    return select(overflows, maths.reinterpret(bits.astype("uint8"), result.dtype), result)


def _check(value: Any, name: str, mode: Any, sat: Any, rbits: Any) -> None:
    if mode and mode not in _MODES:
        raise error("value", f"there is no rounding mode {mode!r}", f"use one of {', '.join(_MODES)}")
    if not isinstance(sat, bool | np.bool_):
        raise error("value", f"`sat` is True or False, not {sat!r}")
    if mode == "rs" and rbits is None:
        raise error("value", 'stochastic rounding, `round="rs"`, needs random bits', "pass `rbits=T.rng_rand()`")
    if mode != "rs" and rbits is not None:
        raise error("value", f"the rounding {mode or 'rn'!r} uses no `rbits`", 'leave them out, or pass `round="rs"`')
    if rbits is not None and not type_of(rbits).is_integer:
        raise error("dtype", f"`rbits` is an integer, not a {type_of(rbits)}")
    is_narrow = type_of(value).is_float and type_of(value).bits <= 32
    if mode not in ("", "rn") and (name not in _FORMATS or not is_narrow):
        fix = "cast a float of up to 32 bits to a narrower one, or write the `cvt` with `T.inline_asm`"
        raise error("unsupported", f"a cast from {type_of(value)} to {name} has no rounding {mode!r}", fix)


def cast(value: Any, dtype: Any, round: str = "", sat: bool = True, rbits: Any = None) -> Value:
    """The value in another type. `round` is PTX's name of a mode, and "rs" rounds up with the chance of the remainder.

    Without `sat`, an overflow of an 8-bit float is an infinity or a NaN. With it, a stated rounding stays finite.
    """
    is_tf32 = dtype is dtypes.TFLOAT32 or (isinstance(dtype, str) and dtype == "tfloat32")
    name = "tfloat32" if is_tf32 else str(dtypes.dtype(dtype))
    _check(value, name, round, sat, rbits)
    if round in ("", "rn") and not (is_tf32 and round) and (sat or name not in _OVERFLOW_BITS):
        return maths.cast(value, dtype)
    number, greatest = snapshot("number", maths.cast(value, "float32")), float(maths.max_value(dtype))
    if round in ("", "rn") and not is_tf32:
        step = 2.0 ** (math.frexp(greatest)[1] - 1 - _FORMATS[name][0])
        midpoint = greatest + step / 2  # which goes to the even side
        overflows = abs(number) >= midpoint if greatest / step % 2 else abs(number) > midpoint
        return _or_beyond(overflows, maths.cast(value, dtype), number)
    size = _rounded_size(number, name, round, rbits)
    if is_tf32:
        greatest = (2 - 2.0 ** -_FORMATS[name][0]) * 2.0**_BIAS
    away = (number > 0) == (round == "rp") if round in ("rp", "rm") else maths.cast(round != "rz", "bool")
    overflows = (size > greatest) & (away | maths.isinf(number)) & (not sat)
    finite = select(size > greatest, greatest, size)
    if name in _OVERFLOW_BITS:
        return _or_beyond(overflows, maths.cast(maths.copysign(finite, number), dtype), number)
    return maths.cast(maths.copysign(select(overflows, maths.infinity("float32"), finite), number), dtype)
