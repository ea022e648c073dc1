"""Made-up arguments for a kernel."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glasstile import ir
from glasstile.diagnostics import ArgumentError
from glasstile.language.tracer.absent import lacking
from glasstile.runtime import staging
from glasstile.runtime.signature import Signature
from glasstile.runtime.tensors import HOST, Tensor, allocate


class TensorSupplyType(Enum):
    """What fills a floating-point tensor. One of integers gets small integers, unless this is `Zero` or `One`."""

    Integer = 1  # from -2 to 2
    Uniform = 2  # from -1 to 1
    Normal = 3  # with the mean -1, on which TileLang's scripts rely, and the deviation 1
    Randn = 4  # the standard normal
    Zero = 5
    One = 6
    Auto = 7  # the same as Uniform


@dataclass(frozen=True)
class Parameter:
    """What a `supply_prog` is told about each input. A scalar has the shape `()`.

    `dtype` is PyTorch's if that is in use, and otherwise NumPy's.
    """

    name: str
    dtype: Any
    shape: tuple[int, ...]

    __getattr__ = lacking({}, "KernelParam")

    def torch_dtype(self) -> Any:
        """TileLang's other spelling."""
        return self.dtype

    def is_scalar(self) -> bool:
        return not self.shape

    def is_unsigned(self) -> bool:
        return "uint" in str(self.dtype)

    def is_float8(self) -> bool:
        return "float8" in str(self.dtype)

    def is_float4(self) -> bool:
        return "float4" in str(self.dtype)

    def is_boolean(self) -> bool:
        return "bool" in str(self.dtype)


def _values(supply: TensorSupplyType, dtype: ir.DType, shape: tuple[int, ...], rng: np.random.Generator) -> Any:
    if supply in (TensorSupplyType.Zero, TensorSupplyType.One):
        return int(supply is TensorSupplyType.One)
    if supply is TensorSupplyType.Integer or not dtype.is_float:
        low, high = ir.finite_range(dtype)
        return rng.integers(int(max(low, -2)), int(min(high, 2)), shape, np.int8, endpoint=True)
    if supply in (TensorSupplyType.Normal, TensorSupplyType.Randn):
        return rng.standard_normal(shape, np.float32) - (supply is TensorSupplyType.Normal)
    return rng.random(shape, np.float32) * 2 - 1


def filled(tensor: Tensor, values: NDArray[Any] | int) -> Any:
    """The tensor's own array, after writing `values` to it wherever it is."""
    with staging.on_host({} if tensor.place == HOST else {0: tensor}, {0}) as copies:
        (copies[0] if copies else tensor.array())[...] = values
    return tensor.owner


def scalar_values(signature: Signature, sizes: Mapping[str, int]) -> dict[ir.Var, Any]:
    """Dynamic sizes come from `sizes`, as may scalar parameters, which are otherwise 1."""
    program = signature.program
    names = [var.name for var in program.scalars]
    if unknown := [name for name in sizes if name not in names]:
        notes = [f"sizes: {', '.join(names) or 'none'}"]
        raise ArgumentError("size", f"`{program.name}` has no size `{unknown[0]}`", program.loc, notes=notes)
    needed = [var.name for var in program.scalars if var in program.sizes or var in signature.shape_vars]
    if missing := [name for name in needed if name not in sizes]:
        example = f'sizes={{"{missing[0]}": 128}}'
        message = f"inputs cannot be made up without a value for the dynamic size `{missing[0]}`"
        raise ArgumentError("size", message, program.loc, fix=f"give `{example}`, or the inputs themselves")
    return {var: sizes.get(var.name, 1) for var in program.scalars}


def parameters(signature: Signature, sizes: Mapping[str, int] | None) -> list[Parameter]:
    """Without `sizes`, a dynamic extent is given as its expression."""
    torch = sys.modules.get("torch")
    values = scalar_values(signature, sizes) if sizes else None

    def shape(param: ir.Buffer | ir.Var) -> Any:
        if isinstance(param, ir.Var):
            return ()
        return param.shape if values is None else signature.geometry(param, values)[0]

    return [
        Parameter(param.name, getattr(torch, param.dtype) if torch else param.dtype.numpy, shape(param))
        for param in signature.inputs
    ]


def sizes_by_name(signature: Signature, sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the entries of `sizes` that a call must pass by name, since no tensor determines them."""
    names = [size.name for size in signature.program.sizes if size not in signature.shape_vars]
    return {name: sizes[name] for name in names if name in sizes}


def make_inputs(
    signature: Signature, supply: TensorSupplyType, sizes: Mapping[str, int], like: Tensor | None
) -> list[Any]:
    """A call's arguments, in the library and the place of `like`."""
    if not isinstance(supply, TensorSupplyType):
        raise ArgumentError("option", f"the supply type must be a `TensorSupplyType`, not {supply!r}")
    values, rng = scalar_values(signature, sizes), np.random.default_rng(0)

    def make(param: ir.Buffer | ir.Var) -> Any:
        if isinstance(param, ir.Var):
            return values[param]
        shape, strides = signature.geometry(param, values)
        return filled(allocate(param.name, param.dtype, shape, strides, like), _values(supply, param.dtype, shape, rng))

    return [make(param) for param in signature.inputs]
