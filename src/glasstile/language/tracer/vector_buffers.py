"""Buffers and variables whose elements are vectors. Each is a buffer of scalars with one more dimension."""

from __future__ import annotations

from typing import Any, NoReturn

from glasstile import ir
from glasstile.language.tracer.buffers import Element, Handle, Slice, Variable
from glasstile.language.tracer.dtypes import VectorType, with_lanes
from glasstile.language.tracer.tracing import error
from glasstile.language.tracer.values import Value, not_a_scalar
from glasstile.language.tracer.vectors import Vector, VectorOperand, to_vector


class VectorSlice(Slice):
    """A box of a `VectorTile`, with all the lanes. One that is a single vector may stand for the origin of a box."""

    has_lanes = True

    def as_origin(self, other: Any) -> Element | Slice:
        """Return what this means in a copy whose other operand is `other`."""
        is_box = getattr(other, "has_lanes", False) and len(getattr(other, "sliced", (0, 0))) > 1
        return Element(self.buffer, self.bounds.origin) if is_box and len(self.sliced) == 1 else self


class VectorTile(Handle):
    """Indexing it gives the slice that holds one vector."""

    has_lanes = True

    @property
    def strides(self) -> tuple[Any, ...]:
        return tuple(step // self.dtype.lanes for step in super().strides[:-1])

    @property
    def shape(self) -> tuple[Any, ...]:
        return super().shape[:-1]

    @property
    def dtype(self) -> Any:
        return with_lanes(self.buffer.dtype, self.buffer.shape[-1])  # type: ignore[arg-type]

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__((*(key if isinstance(key, tuple) else (key,)), slice(None)))
        assert isinstance(part, Slice)
        return VectorSlice(part.bounds, part.sliced)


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


def check_no_lanes(operand: Any) -> None:
    """For the operations on the last two dimensions, of which the lanes would be one."""
    if getattr(operand, "has_lanes", False):
        raise error("dtype", f"`{operand!r}` holds vectors, and this takes scalars", "see it as those, with `T.view`")
