"""Element types as programs spell them, and the type that an operation on two of them has."""

from __future__ import annotations

import difflib
import importlib
import re
from functools import singledispatch
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.language.tracer.absent import Missing, lacking
from glasstile.language.tracer.tracing import dynamic_size, error

_ALIASES = {
    **dict.fromkeys(("float", "tfloat32"), ir.FLOAT32),
    **dict.fromkeys(("float8_e4m3", "e4m3_float8"), ir.FLOAT8_E4M3),
    **{"e4m3fnuz_float8": ir.FLOAT8_E4M3_FNUZ},
    **{"e5m2_float8": ir.FLOAT8_E5M2, "half": ir.FLOAT16, "double": ir.FLOAT64},
    **{"char": ir.INT8, "short": ir.INT16, "int": ir.INT32, "long": ir.INT64},
    **{"uchar": ir.UINT8, "ushort": ir.UINT16, "uint": ir.UINT32, "ulong": ir.UINT64},
}
_NAMES: dict[str, ir.DType] = {**ir.DTYPES, **_ALIASES}


@singledispatch
def make_value(kind: Any, value: Any) -> Any:
    """Return `value` as a run-time value of that type. The module that defines each sort of value registers it."""
    raise error("dtype", f"there are no values of the type {kind}")


class _Type(str):
    """What TileLang's programs ask of any type."""

    __getattr__ = lacking({"type_code": "ask `.is_float`, `.is_integer` and `.bits`"}, "dtype")

    def is_float4(self) -> bool:
        return self.startswith("float4") or self == UNPACKED

    def is_float4_e2m1fn(self) -> bool:
        return self.startswith("float4_e2m1fn")

    def is_float4_e2m1_unpacked(self) -> bool:
        return self == UNPACKED

    def with_lanes(self, lanes: int) -> Any:
        return with_lanes(self.element if isinstance(self, VectorType) else self, lanes)


class NarrowType(_Type):
    """A 4-bit type. `wide` holds it on the chip, and `storage` holds pairs of it in a global tensor."""

    bits, lanes = 4, 1
    bytes = itemsize = 1

    @property
    def is_float(self) -> bool:
        return self.startswith("float")

    @property
    def storage(self) -> ir.DType:
        return ir.UINT8 if self == "uint4" else ir.INT8

    @property
    def wide(self) -> ir.DType:
        return ir.FLOAT8_E4M3 if self.is_float else self.storage

    @property
    def arithmetic(self) -> ir.DType:
        return ir.FLOAT32 if self.is_float else ir.INT32

    @property
    def finite_range(self) -> tuple[float, float]:
        return (-6.0, 6.0) if self.is_float else (0, 15) if self == "uint4" else (-8, 7)

    def as_torch(self) -> Any:
        """The type of a pair, in the releases of PyTorch that have one, and else that of its byte."""
        return getattr(importlib.import_module("torch"), f"{self}_x2", dtype(self.storage).as_torch())

    def __call__(self, value: Any) -> Any:
        return make_value(self, value)


NARROW = {name: NarrowType(name) for name in ("int4", "uint4", "float4_e2m1fn")}


class _Unpacked(NarrowType):
    """TileLang's float4 in a byte. What is made with it is a float4_e2m1fn, which the compiler lays out."""

    bits, is_float = 8, True

    def as_torch(self) -> Any:
        return NARROW["float4_e2m1fn"].as_torch()

    def __call__(self, value: Any) -> Any:
        return NARROW["float4_e2m1fn"](value)


UNPACKED = _Unpacked("custom[float4_e2m1_unpacked]8")  # TVM's name
_UNPACKED_NAMES = (UNPACKED, "float4_e2m1_unpacked")


def narrow_type(spelling: Any) -> NarrowType | None:
    if not isinstance(spelling, str):
        return None
    return NARROW.get("float4_e2m1fn" if spelling in _UNPACKED_NAMES else spelling)


class VectorType(_Type):
    """`lanes` values of the type `element`, as in "float32x4". Calling it makes a vector of its arguments."""

    element: Any
    lanes: int

    @property
    def bits(self) -> int:
        """The width of one lane."""
        return int(self.element.bits)

    @property
    def bytes(self) -> int:
        return self.bits * self.lanes // 8

    itemsize = bytes

    def as_torch(self) -> Any:
        if self != "float4_e2m1fnx2":
            raise error("dtype", f"PyTorch has no type like {self}", f"add a dimension of {self.lanes} to the tensor")
        return importlib.import_module("torch").float4_e2m1fn_x2

    def __call__(self, *lanes: Any) -> Any:
        return make_value(self, lanes[0] if len(lanes) == 1 else lanes)


def vector_type(spelling: Any) -> VectorType | None:
    found = re.fullmatch(r"(\w+?)_?x(2|4|8|16|32|64)", spelling) if isinstance(spelling, str) else None
    if found is None or not (found[1] in _NAMES or found[1] in NARROW):
        return None
    element = dtype(found[1])
    result = VectorType(f"{element}x{found[2]}")
    result.element, result.lanes = element, int(found[2])
    return result


def with_lanes(element: Any, lanes: int) -> Any:
    if lanes != 1 and vector_type(f"{element}x{lanes}") is None:
        raise error("dtype", f"a vector has 2, 4, 8, 16, 32 or 64 lanes, not {lanes}")
    return dtype(element if lanes == 1 else f"{element}x{lanes}")


def as_dtype(spelling: Any) -> ir.DType:
    """The type named by a string, one of ours, a Python type, or a dtype of NumPy or PyTorch."""
    if isinstance(spelling, str):
        name = spelling
    elif spelling is float or spelling is int or spelling is bool:
        name = spelling.__name__
    elif isinstance(spelling, type) and issubclass(spelling, np.generic):
        name = np.dtype(spelling).name
    elif isinstance(spelling, np.dtype) or type(spelling).__name__ == "dtype":
        name = str(spelling).removeprefix("torch.")
    elif getattr(spelling, "__name__", "") == "ptr":
        name = "int64"
    elif isinstance(spelling, Missing):
        spelling()
    else:
        raise error("dtype", f"expected a data type, not {spelling!r}", 'name one, as in "float32" or `T.float32`')
    if name in _NAMES:
        return _NAMES[name]
    if vector := vector_type(name):
        fix = f"give it the type {vector.element}, and a last dimension of {vector.lanes}"
        raise error("dtype", f"{name} is a vector, where a scalar type is needed", fix)
    if narrow_type(name):
        raise error("dtype", f"{name} is narrower than a byte, so only tensors, tiles, variables and `T.cast` take it")
    if name.startswith(("float4", "float6")):
        raise error("dtype", f"{name} is narrower than a byte", "pack the values into uint8, and unpack with >> and &")
    near = difflib.get_close_matches(name.replace("fp", "float").replace("bf16", "bfloat16"), list(ir.DTYPES), 1)
    fix = f'did you mean "{near[0]}"?' if near else f"use one of {', '.join(ir.DTYPES)}"
    raise error("dtype", f'there is no data type "{name}"', fix)


class dtype(ir.DType, _Type):
    """An element type, which is also its own name. Calling one makes a value of that type."""

    lanes = 1

    def __new__(cls, spelling: Any) -> dtype:
        if isinstance(spelling, ir.DType):
            return _PUBLIC[spelling]
        name = str(spelling).removeprefix("torch.") if type(spelling).__name__ == "dtype" else spelling
        if isinstance(name, str) and name in _UNPACKED_NAMES:
            return UNPACKED  # type: ignore[return-value]
        return narrow_type(name) or vector_type(name) or _PUBLIC[as_dtype(spelling)]  # type: ignore[return-value]

    def __call__(self, value: Any = None) -> Any:
        """Without a value, it gives a name for a parameter or for `T.let`. An integer's is a dynamic size too."""
        if value is None:
            value = dynamic_size("", as_dtype(self)) if self.is_integer else ir.Var("unbound", as_dtype(self))
        return make_value(self, float(value) if isinstance(value, str) else value)

    @property
    def itemsize(self) -> int:
        return self.bytes

    def as_torch(self) -> Any:
        return getattr(importlib.import_module("torch"), self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype, (str(self),)


def _public(inner: ir.DType) -> dtype:
    result = str.__new__(dtype, inner)
    result.__dict__.update(inner.__dict__)
    return result


_PUBLIC = {inner: _public(inner) for inner in ir.DTYPES.values()}
TFLOAT32 = _public(ir.FLOAT32)  # float32 in all but a cast that states its rounding


def promoted(a: ir.DType, b: ir.DType) -> ir.DType:
    """A float beats an integer, and the wider beats the narrower; then unsigned beats signed."""
    if ir.FLOAT8_E8M0 in (a, b):  # its range is that of float32, and it holds hardly any result
        return ir.FLOAT64 if ir.FLOAT64 in (a, b) else ir.FLOAT32
    if a == b:
        return a
    if a.is_float and b.is_float and a.bits == b.bits:
        return ir.FLOAT16
    return max(a, b, key=lambda each: (each.is_float, each != ir.BOOL, each.bits, each.kind == "uint"))


def holds(target: ir.DType, number: int) -> bool:
    low, high = ir.finite_range(target)
    return target.is_integer and low <= number <= high
