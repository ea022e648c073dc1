"""Float arithmetic (PTX ISA, "Floating-Point Instructions" and "Half Precision Floating-Point Instructions")."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from glasstile.isa.machine import Array
from glasstile.isa.nvidia.ptx.form import SINCE_HOPPER, Form, Tolerance, opcode, paired, times, variants
from glasstile.isa.nvidia.ptx.rounding import FORMATS, clamped, format_of, sticky_sum

ROUNDINGS = "rn rz rm rp"
HALVES = "f16 f16x2 bf16 bf16x2"
_DOUBLE_OVERFLOW = 2**1024 - 2**970  # halfway from the largest float64 to the next power of two

# Each gives a float64 that rounds to a narrower format as the exact result would.
_ARITHMETIC: dict[str, tuple[int, Callable[..., Array]]] = {
    "add": (2, sticky_sum),
    "sub": (2, lambda a, b, mode: sticky_sum(a, -b, mode)),
    "mul": (2, lambda a, b, mode: a * b),
    "fma": (3, lambda a, b, c, mode: sticky_sum(a * b, c, mode)),
    "div": (2, lambda a, b, mode: a / b),
    "rcp": (1, lambda a, mode: 1 / a),
    "sqrt": (1, lambda a, mode: np.sqrt(a)),
}
_ARITHMETIC["mad"] = _ARITHMETIC["fma"]


def float_meaning(
    function: Callable[..., Array], kind: str, mode: str = "rn", flush: bool = False, clamp: str = ""
) -> Callable[..., Array]:
    """Turn a function on float64 into one on the bits of `kind`."""
    format = format_of(kind)

    def meaning(*args: Array) -> Array:
        value = function(*(format.decode(arg, flush) for arg in args))
        return format.encode(clamped(format.round(value, mode, flush=flush), clamp))

    return paired(meaning) if kind.endswith("x2") else meaning


def _arithmetic(name: str, mode: str, ftz: str, clamp: str, kind: str, needs: str | None = None) -> Form:
    count, function = _ARITHMETIC[name]
    meaning = float_meaning(partial(function, mode=mode), kind, mode or "rn", bool(ftz), clamp)
    return Form(opcode(name, mode, ftz, clamp, kind), kind, times(count, kind), meaning, needs)


def _rounded_double(function: Callable[..., Any], mode: str, *args: float) -> float:
    """Round one element in rational arithmetic: nothing in NumPy is wider than float64 on every platform."""
    try:
        exact = function(*map(Fraction, args))
    except (OverflowError, ValueError, ZeroDivisionError):  # only the signs of the finite operands matter then
        return function(*(np.sign(each) if each and np.isfinite(each) else np.float64(each) for each in args))
    if not exact:
        return -function(*args, sign=-1) if mode == "rm" else function(*args)
    sign = 1 if exact > 0 else -1
    nearest = float(exact) if abs(exact) < _DOUBLE_OVERFLOW else sign * math.inf
    direction = {"rn": 0, "rz": -sign, "rm": -1, "rp": 1}[mode]
    is_wrong_side = nearest < exact if direction > 0 else nearest > exact
    return math.nextafter(nearest, direction * math.inf) if direction and is_wrong_side else nearest


def _doubles() -> Iterator[Form]:
    # `sign` negates each term, which turns round the sign of a sum that cancels.
    exactly: dict[str, Callable[..., Any]] = {
        "add": lambda a, b, sign=1: sign * a + sign * b,
        "sub": lambda a, b, sign=1: sign * a - sign * b,
        "mul": lambda a, b, sign=1: sign * a * b,
        "div": lambda a, b, sign=1: sign * a / b,
        "rcp": lambda a: 1 / a,
        **dict.fromkeys(("fma", "mad"), lambda a, b, c, sign=1: sign * a * b + sign * c),
    }
    for name, mode in (*variants("add sub mul", "-"), *variants(" ".join(exactly), ROUNDINGS), ("sqrt", "rn")):
        count, function = _ARITHMETIC[name][0], exactly.get(name, np.sqrt)
        if count == 3 or mode not in ("", "rn"):
            function = np.vectorize(partial(_rounded_double, function, mode), [np.float64])
        yield Form(opcode(name, mode, "f64"), "f64", times(count, "f64"), float_meaning(function, "f64"), any_nan=True)


def extreme(name: str, keeps_nan: bool, a: Array, b: Array) -> Array:
    """Compute `min` or `max`, where -0 is less than +0 and a NaN loses to a number unless it is kept."""
    less = (a < b) | ((a == b) & np.signbit(a))
    chosen = np.where(less == (name == "min"), a, b)
    if keeps_nan:
        return np.where(np.isnan(a) | np.isnan(b), np.nan, chosen)
    return np.where(np.isnan(a), b, np.where(np.isnan(b), a, chosen))


def _signs_and_extremes() -> Iterator[Form]:
    for kind, ftz in (*variants(f"f32 f64 {HALVES}", "-"), *variants("f32 f16 f16x2", "ftz")):
        for name, function in (("abs", np.abs), ("neg", np.negative)):
            meaning = float_meaning(function, kind, flush=bool(ftz))
            yield Form(opcode(name, ftz, kind), kind, kind, meaning, any_nan=True)
        for name, nan in variants("min max", "-" if kind == "f64" else "- NaN"):
            meaning = float_meaning(partial(extreme, name, bool(nan)), kind, flush=bool(ftz))
            yield Form(opcode(name, ftz, nan, kind), kind, times(2, kind), meaning, any_nan=kind == "f64")
    for kind in ("f32", "f64"):
        yield Form(f"copysign.{kind}", kind, times(2, kind), _with_sign)
        for name in ("finite", "infinite", "number", "notanumber", "normal", "subnormal"):
            yield Form(f"testp.{name}.{kind}", "pred", kind, partial(_test, name, kind))


def _with_sign(sign: Array, magnitude: Array) -> Array:
    top = 8 * sign.itemsize - 1
    return sign >> top << top | magnitude << 1 >> 1


def _test(name: str, kind: str, bits: Array) -> Array:
    value = FORMATS[kind].decode(bits)
    subnormal = (value != 0) & (np.abs(value) < FORMATS[kind].least_normal)
    return {
        "finite": np.isfinite(value),
        "infinite": np.isinf(value),
        "number": ~np.isnan(value),
        "notanumber": np.isnan(value),
        "normal": np.isfinite(value) & ~subnormal,  # zero counts as normal
        "subnormal": subnormal,
    }[name]


def _quick_quotient(a: Array, b: Array) -> Array:
    """Compute `a * (1 / b)`, where a subnormal reciprocal is flushed."""
    return a * FORMATS["f32"].flushed(1 / b)


def _within_a_turn(bits: Array) -> Array:
    value = np.abs(FORMATS["f32"].decode(bits))
    return (value <= 2 * np.pi) | ~np.isfinite(value)


def _approximations() -> Iterator[Form]:
    """Define the approximate instructions.

    The simulator gives the correctly rounded value, and the hardware one within the stated error of it.
    """

    def form(name: str, ftz: str, kind: str, function: Callable[..., Array], error: Tolerance, count: int = 1) -> Form:
        meaning = float_meaning(function, kind, flush=bool(ftz))
        defined = _within_a_turn if function in (np.sin, np.cos) else None
        return Form(opcode(name, ftz, kind), kind, times(count, kind), meaning, tolerance=error, defined=defined)

    for ftz in ("", "ftz"):
        yield form("div.approx", ftz, "f32", _quick_quotient, Tolerance(2**-22), 2)
        yield form("div.full", ftz, "f32", np.divide, Tolerance(2**-22), 2)
        yield form("rcp.approx", ftz, "f32", np.reciprocal, Tolerance(2**-23))
        yield form("sqrt.approx", ftz, "f32", np.sqrt, Tolerance(2**-23))
        yield form("rsqrt.approx", ftz, "f32", lambda a: 1 / np.sqrt(a), Tolerance(2**-22.9))
        yield form("sin.approx", ftz, "f32", np.sin, Tolerance(absolute=2**-20.5))
        yield form("cos.approx", ftz, "f32", np.cos, Tolerance(absolute=2**-20.5))
        yield form("lg2.approx", ftz, "f32", np.log2, Tolerance(2**-22, 2**-22))
        yield form("ex2.approx", ftz, "f32", np.exp2, Tolerance(2**-22))
    yield form("tanh.approx", "", "f32", np.tanh, Tolerance(2**-11))
    for pair in ("", "x2"):
        yield form("tanh.approx", "", f"f16{pair}", np.tanh, Tolerance(absolute=2**-10.987))
        yield form("ex2.approx", "", f"f16{pair}", np.exp2, Tolerance(2**-9.9))
        yield form("tanh.approx", "", f"bf16{pair}", np.tanh, Tolerance(absolute=2**-8))._replace(needs=SINCE_HOPPER)
        yield form("ex2.approx", "ftz", f"bf16{pair}", np.exp2, Tolerance(2**-7))._replace(needs=SINCE_HOPPER)


def forms() -> Iterator[Form]:
    for name, mode, ftz, clamp, kind in (
        *variants("add sub mul", f"- {ROUNDINGS}", "- ftz", "- sat", "f32"),
        *variants("fma mad", ROUNDINGS, "- ftz", "- sat", "f32"),
        *variants("div rcp sqrt", ROUNDINGS, "- ftz", "-", "f32"),
        *variants("add sub mul", "- rn", "- ftz", "- sat", "f16 f16x2"),
        *variants("fma", "rn", "- ftz", "- sat relu", "f16 f16x2"),
        *variants("fma", "rn", "-", "- relu", "bf16 bf16x2"),
    ):
        yield _arithmetic(name, mode, ftz, clamp, kind)
    for name, mode, kind in variants("add sub mul", "- rn", "bf16 bf16x2"):
        yield _arithmetic(name, mode, "", "", kind, SINCE_HOPPER)
    yield from _doubles()
    yield from _signs_and_extremes()
    yield from _approximations()
