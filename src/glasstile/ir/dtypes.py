"""Element types."""

from __future__ import annotations

from functools import cache, cached_property
from typing import Any

import numpy as np

# The greatest finite value of each type that NumPy lacks.
_GREATEST = {
    **{"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "bfloat16": (2 - 2**-7) * 2.0**127},
    **{"float8_e4m3fnuz": 240.0, "float8_e5m2fnuz": 57344.0, "float8_e8m0fnu": 2.0**127},
}


def _ml_dtypes() -> Any:
    import ml_dtypes  # only when needed, since some of its releases take over a second to import

    return ml_dtypes


def float_limits(dtype: np.dtype[Any]) -> Any:
    """`np.finfo`, also for the types that NumPy lacks."""
    return (np if dtype.type in (np.float16, np.float32, np.float64) else _ml_dtypes()).finfo(dtype)


class DType(str):
    """An element type. It is its own name, so `FLOAT16 == "float16"`."""

    bits: int
    kind: str  # "bool", "int", "uint" or "float"

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(_ml_dtypes(), self) if self in _GREATEST else str(self))

    @cached_property
    def bytes(self) -> int:
        return self.bits // 8

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_named, (str(self),)


DTYPES: dict[str, DType] = {}


def _define(name: str, kind: str, bits: int) -> DType:
    dtype = DTYPES[name] = DType(name)
    dtype.kind, dtype.bits = kind, bits
    return dtype


BOOL = _define("bool", "bool", 8)
INT8 = _define("int8", "int", 8)
INT16 = _define("int16", "int", 16)
INT32 = _define("int32", "int", 32)
INT64 = _define("int64", "int", 64)
UINT8 = _define("uint8", "uint", 8)
UINT16 = _define("uint16", "uint", 16)
UINT32 = _define("uint32", "uint", 32)
UINT64 = _define("uint64", "uint", 64)
FLOAT8_E4M3 = _define("float8_e4m3fn", "float", 8)
FLOAT8_E5M2 = _define("float8_e5m2", "float", 8)
# AMD's variants have no -0.0 and no infinity, and their one NaN has the bits of -0.0.
FLOAT8_E4M3_FNUZ = _define("float8_e4m3fnuz", "float", 8)
FLOAT8_E5M2_FNUZ = _define("float8_e5m2fnuz", "float", 8)
FLOAT8_E8M0 = _define("float8_e8m0fnu", "float", 8)  # the scale of the MX formats: a power of two, or NaN
FLOAT16 = _define("float16", "float", 16)
BFLOAT16 = _define("bfloat16", "float", 16)
FLOAT32 = _define("float32", "float", 32)
FLOAT64 = _define("float64", "float", 64)


def dtype_named(name: str) -> DType:
    return DTYPES[name]


def unsigned(bits: int) -> DType:
    return DTYPES[f"uint{bits}"]


@cache
def finite_range(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest finite value."""
    if dtype.is_float:
        top = _GREATEST.get(dtype) or float(np.finfo(dtype.numpy).max)
        return 1 / top if dtype == FLOAT8_E8M0 else -top, top
    if dtype.kind == "int":
        return -(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1
    return 0, 1 if dtype == BOOL else (1 << dtype.bits) - 1


def to_scale(values: Any) -> Any:
    """Round magnitudes up to the powers of two that e8m0 holds, so that what they scale cannot overflow."""
    size = np.clip(np.abs(np.asarray(values, np.float64)), *finite_range(FLOAT8_E8M0))
    fraction, exponent = np.frexp(size)
    return np.ldexp(np.ceil(fraction * 2) / 2, exponent)


def representable(value: bool | int | float, dtype: DType) -> bool | int | float:
    """What `value` becomes in `dtype`: integers wrap, floats round to nearest even, and fp8 saturates."""
    if dtype == BOOL:
        return bool(value)
    low, high = finite_range(dtype)
    if dtype.is_integer:
        if isinstance(value, float):  # truncates and saturates, as the GPU's conversion does
            return 0 if value != value else int(min(max(value, low), high))
        return (int(value) - low) % (1 << dtype.bits) + low
    if dtype == FLOAT8_E8M0:
        return float(to_scale(value))
    if dtype.bits == 8 and value == value:
        value = min(max(value, low), high)
    with np.errstate(over="ignore"):
        return float(np.float64(value).astype(dtype.numpy))
