"""Buffers and variables whose elements are vectors. Each is a buffer of scalars with one more dimension."""

from __future__ import annotations

from typing import Any, NoReturn

from glasstile import ir
from glasstile.language.tracer.buffers import Handle, Slice, Variable
from glasstile.language.tracer.dtypes import VectorType, with_lanes
from glasstile.language.tracer.values import Value, not_a_scalar
from glasstile.language.tracer.vectors import Vector, VectorOperand, to_vector


class VectorTile(Handle):
    """Indexing it gives the slice that holds one vector."""

    @property
    def shape(self) -> tuple[Any, ...]:
        return super().shape[:-1]

    @property
    def dtype(self) -> Any:
        return with_lanes(self.buffer.dtype, self.buffer.shape[-1])  # type: ignore[arg-type]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__((*(key if isinstance(key, tuple) else (key,)), slice(None)))


class VectorVariable(VectorOperand, Variable):  # type: ignore[misc]
    """A `T.alloc_var` of a vector type."""

    @property
    def dtype(self) -> VectorType:  # type: ignore[override]
        return with_lanes(self.buffer.dtype, self.buffer.dims[0])

    @property
    def expr(self) -> NoReturn:
        raise not_a_scalar(self.vector())

    def __repr__(self) -> str:
        return self.buffer.name

    def vector(self) -> Vector:
        return Vector([Value(ir.Load(self.buffer, (lane,))) for lane in range(self.dtype.lanes)])

    def astype(self, dtype: Any) -> Any:
        return self.vector().astype(dtype)

    def store(self, value: Any) -> None:
        Slice(ir.Region.whole(self.buffer), (0,)).store(to_vector(value, self.dtype.lanes))
