"""Float formats, and exact rounding to them. Values travel as float64, which holds every narrower float exactly."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from glasstile import ir
from glasstile.isa.machine import Array

# By the letter that `.rn` and `.rni` have in common.
TO_INTEGER: dict[str, Callable[[Array], Array]] = {"n": np.rint, "z": np.trunc, "m": np.floor, "p": np.ceil}


class Format(NamedTuple):
    dtype: ir.DType
    fraction_bits: int
    least_exponent: int  # of a normal number
    largest: float

    @property
    def least_normal(self) -> float:
        return 2.0**self.least_exponent

    def decode(self, bits: Array, flush: bool = False) -> Array:
        value = bits.view(self.dtype.numpy).astype(np.float64)
        return self.flushed(value) if flush else value

    def flushed(self, value: Array) -> Array:
        return np.where(np.abs(value) < self.least_normal, np.copysign(0.0, value), value)

    def encode(self, value: Array) -> Array:
        """Return the bits of a value that the format holds.

        Every NaN becomes the canonical one, with all but the sign set.
        """
        bits = value.astype(self.dtype.numpy).view(f"u{self.dtype.bytes}")
        return np.where(np.isnan(value), bits.dtype.type((1 << self.dtype.bits - 1) - 1), bits)

    def round(self, value: Array, mode: str = "rn", finite: bool = False, flush: bool = False) -> Array:
        """Return the neighbour that `mode` chooses. With `finite`, infinities too become the largest number."""
        if self.dtype == ir.FLOAT64:
            return value
        exponent = np.frexp(value)[1] - 1
        step = (exponent if flush else np.maximum(exponent, self.least_exponent)) - self.fraction_bits
        rounded = np.ldexp(TO_INTEGER[mode[1]](np.ldexp(value, -step)), step)
        inward = mode == "rz" or (value > 0 if mode == "rm" else value < 0 if mode == "rp" else False)
        beyond = np.copysign(np.where(finite | (inward & np.isfinite(value)), self.largest, np.inf), value)
        rounded = np.where(np.abs(rounded) > self.largest, beyond, rounded)
        return self.flushed(rounded) if flush else rounded


def _format(dtype: ir.DType, fraction_bits: int, least_exponent: int) -> Format:
    return Format(dtype, fraction_bits, least_exponent, ir.finite_range(dtype)[1])


FORMATS = {
    "e4m3": _format(ir.FLOAT8_E4M3, 3, -6),
    "e5m2": _format(ir.FLOAT8_E5M2, 2, -14),
    "f16": _format(ir.FLOAT16, 10, -14),
    "bf16": _format(ir.BFLOAT16, 7, -126),
    "tf32": Format(ir.FLOAT32, 10, -126, (2 - 2.0**-10) * 2.0**127),
    "f32": _format(ir.FLOAT32, 23, -126),
    "f64": _format(ir.FLOAT64, 52, -1022),
}


def format_of(type_name: str) -> Format:
    return FORMATS[type_name.removesuffix("x2")]


def sticky_sum(a: Array, b: Array, mode: str = "rn") -> Array:
    """Return `a + b` rounded to odd, so that rounding it again to a narrower format equals rounding the exact sum."""
    total = -(-a - b) if mode == "rm" else a + b  # an exact zero is negative when rounding down
    from_b = total - a
    lost = (a - (total - from_b)) + (b - from_b)
    inexact = np.isfinite(total) & (lost != 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(inexact, np.nextafter(total, np.copysign(np.inf, lost)), total)


def clamped(value: Array, how: str) -> Array:
    """Apply `.sat`, which clamps to [0, 1] and makes a NaN 0, or `.relu`, which makes what is negative 0."""
    if how == "sat":
        return np.where(value > 0, np.minimum(value, 1.0), 0.0)
    return np.where(value <= 0, 0.0, value) if how == "relu" else value
