"""Tiles of 4-bit elements.

A global tensor packs two into each byte along its last dimension, the first in the low bits. On the chip each has a
byte of its own, in a type that holds all its values and that the tensor cores multiply.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NoReturn

from glasstile import ir
from glasstile.language.tracer import dtypes, moments
from glasstile.language.tracer.buffers import Element, Handle, Slice, Variable, too_narrow
from glasstile.language.tracer.dtypes import NarrowType
from glasstile.language.tracer.extents import Extent
from glasstile.language.tracer.packing import Nibbles
from glasstile.language.tracer.tracing import emit, error
from glasstile.language.tracer.values import Value, public, select, to_expr, wrap

_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between E2M1's magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6


def encoded(kind: NarrowType, value: Any) -> Value:
    """The four bits of a value, in an int32. Integers wrap; floats round to nearest even, and saturate."""
    if not kind.is_float:
        return wrap(to_expr(value, ir.INT32)) & 15
    number = wrap(to_expr(value, ir.FLOAT32))
    size = abs(number)
    below = ((size < middle if code % 2 else size <= middle).astype("int32") for code, middle in enumerate(_MIDPOINTS))
    return (7 - sum(below)) | (wrap(ir.bitcast(number.expr, ir.INT32)) >> 28 & 8)


def decoded(kind: NarrowType, bits: Value) -> Value:
    """The value of four bits, in `kind.wide`."""
    if not kind.is_float:
        return (bits if kind == "uint4" else (bits ^ 8) - 8).astype(kind.wide)
    return wrap(ir.bitcast(to_expr(ir.float4_as_e4m3(bits, select), ir.UINT8), kind.wide))


@dtypes.make_value.register(NarrowType)
def rounded(kind: NarrowType, value: Any) -> Value:
    """The nearest value of that type, as it takes part in arithmetic."""
    return decoded(kind, encoded(kind, value)).astype(kind.arithmetic)


def packed_shape(shape: tuple[Extent, ...]) -> tuple[Extent, ...]:
    if not shape or (isinstance(shape[-1], int) and shape[-1] % 2):
        raise error("shape", f"two 4-bit elements share a byte, so the last dimension of {shape} must be even")
    return (*shape[:-1], shape[-1] // 2)


def packed_strides(strides: tuple[Extent, ...]) -> tuple[Extent, ...]:
    if strides[-1] != 1 or any(isinstance(step, int) and step % 2 for step in strides[:-1]):
        fix = "make the last stride 1, and the others even"
        raise error("shape", f"two 4-bit elements share a byte, so their strides cannot be {strides}", fix)
    return (*(step // 2 for step in strides[:-1]), 1)


class NarrowTile(Handle):
    """A buffer or a slice. `buffer` is its storage, and `wide` is the same box with a byte for each element."""

    narrow: NarrowType

    def __init__(self, kind: NarrowType, buffer: ir.Buffer, wide: Handle | Slice | None = None) -> None:
        super().__init__(buffer, named=wide is not None)
        self.narrow, self.is_packed = kind, buffer.scope is ir.Scope.GLOBAL
        if wide is None and self.is_packed:
            shape = (*buffer.shape[:-1], buffer.shape[-1] * 2)
            strides = buffer.strides and (*(step * 2 for step in buffer.strides[:-1]), 1)
            wide = Handle(replace(buffer, dtype=kind.wide, shape=shape, strides=strides))
        self.wide = Handle(buffer) if wide is None else wide

    def take_name(self, name: str) -> None:
        if not self.named and isinstance(self.wide, Handle):
            self.wide.take_name(name)
        super().take_name(name)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.wide.shape

    @property
    def strides(self) -> tuple[Any, ...]:
        return tuple(map(public, self.wide.buffer.steps))

    @property
    def dtype(self) -> Any:
        return self.narrow

    def address(self) -> NoReturn:
        raise too_narrow(self)

    def __getitem__(self, key: Any) -> Any:
        part = self.wide[key]  # type: ignore[index]
        return NarrowElement(self, part) if isinstance(part, Element) else NarrowTile(self.narrow, self.buffer, part)

    def __setitem__(self, key: Any, value: Any) -> None:
        target = self[key]
        if not isinstance(target, NarrowElement):
            raise error("type", "a slice of 4-bit elements cannot be assigned to", "use `T.copy` or `T.fill`")
        target.store(value)


class NarrowElement(Value):
    """A value, or the origin of a box."""

    def __init__(self, tile: NarrowTile | NarrowElement, wide: Element) -> None:
        self.wide = wide
        self.narrow: NarrowType = tile.narrow
        self.buffer: ir.Buffer = tile.buffer
        self.is_packed: bool = tile.is_packed

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype(self.narrow.arithmetic)

    @property
    def expr(self) -> ir.Expr:
        if not self.is_packed:
            return ir.cast(self.wide.expr, self.narrow.arithmetic)
        *leading, last = self.wide.indices
        byte = Value(moments.at(self.wide.moment, ir.Load(self.buffer, (*leading, last // 2)))).astype("int32")
        return to_expr(decoded(self.narrow, byte >> ir.cast(last % 2, ir.INT32) * 4 & 15), self.narrow.arithmetic)

    def store(self, value: Any) -> None:
        if not self.is_packed:
            return self.wide.store(rounded(self.narrow, value))
        pairs, shape = self.buffer, self.wide.buffer.shape
        nibbles = Nibbles(pairs.name, ir.INT32, shape, ir.Scope.GLOBAL, base=pairs.root, pairs=pairs)
        emit(ir.Store(nibbles, self.wide.indices, to_expr(encoded(self.narrow, value), ir.INT32)))


class NarrowVariable(Variable):
    """A `T.alloc_var` that rounds what it is given to a 4-bit type."""

    def __init__(self, kind: NarrowType, buffer: ir.Buffer) -> None:
        super().__init__(buffer)
        self.kind = kind

    def store(self, value: Any) -> None:
        super().store(rounded(self.kind, value))


def widened(operand: Any) -> Any:
    return operand.wide if isinstance(operand, NarrowTile | NarrowElement) else operand
