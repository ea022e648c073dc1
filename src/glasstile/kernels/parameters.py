"""A kernel's parameters as host code sees them, under the names that TileLang's `KernelParam` has."""

from __future__ import annotations

from typing import Any

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.language.tracer.absent import lacking
from glasstile.language.tracer.dtypes import dtype
from glasstile.language.tracer.values import public


@frozen
class Declared:
    """A dynamic size in `shape` is the `T.dynamic` that stands for it."""

    name: str
    dtype: dtype
    shape: tuple[Any, ...]

    __getattr__ = lacking({}, "KernelParam")

    def torch_dtype(self) -> Any:
        return self.dtype.as_torch()

    def tilelang_dtype(self) -> Any:
        return self.dtype

    def is_scalar(self) -> bool:
        return not self.shape

    def is_unsigned(self) -> bool:
        return self.dtype.kind == "uint"

    def is_float8(self) -> bool:
        return self.dtype.startswith("float8")

    def is_float4(self) -> bool:
        return self.dtype.startswith("float4")

    def is_boolean(self) -> bool:
        return self.dtype == ir.BOOL


def describe(parameter: ir.Buffer | ir.Var) -> Declared:
    return Declared(parameter.name, dtype(parameter.dtype), tuple(map(public, getattr(parameter, "shape", ()))))
