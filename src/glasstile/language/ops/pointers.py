"""Tensors at addresses that a kernel computes or loads, as from a table of pointers.

No pass knows which memory these are, so each access is a PTX load or store of its own, guarded by the tensor's shape.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

from glasstile import ir
from glasstile.diagnostics import remark
from glasstile.language.ops.assembly import inline_asm, natural_letter
from glasstile.language.tracer import dtypes
from glasstile.language.tracer.buffers import Element, Handle, Slice
from glasstile.language.tracer.extents import Extent
from glasstile.language.tracer.tracing import error, here, let, settled
from glasstile.language.tracer.values import Addressable, Value, to_expr

_IF_INSIDE = "{{ .reg .pred p; setp.ne.b32 p, $2, 0; {} }}"


class PointedTile(Addressable):
    """A tensor or a slice. `box` is the same part of a buffer that stands in for it, and is in no statement."""

    def __init__(self, start: ir.Expr, box: Handle | Slice) -> None:
        self.start, self.box = start, box
        self.shape, self.dtype = box.shape, box.dtype

    def __repr__(self) -> str:
        return "a tensor at a computed address"

    def __getitem__(self, key: Any) -> PointedTile | PointedElement:
        part = self.box[key]  # type: ignore[index]
        return PointedElement(self.start, part) if isinstance(part, Element) else PointedTile(self.start, part)

    def __setitem__(self, key: Any, value: Any) -> None:
        target = self[key]
        if not isinstance(target, PointedElement):
            raise error("type", "a slice cannot be assigned to", "use `T.copy(source, slice)`")
        target.store(value)


class PointedElement(Value):
    """A value, a place to store to, or the origin of a box."""

    def __init__(self, start: ir.Expr, box: Element) -> None:
        self.start, self.box = start, box
        self._bits = ir.unsigned(8 * box.dtype.bytes)

    def __repr__(self) -> str:
        return "an element at a computed address"

    @property
    def dtype(self) -> dtypes.dtype:
        return self.box.dtype

    def _place(self) -> tuple[Value, Value]:
        """The address, and whether the element is inside the tensor."""
        buffer, indices = self.box.buffer, self.box.indices
        offset = sum(ir.cast(index, ir.INT64) * to_expr(step, ir.INT64) for index, step in zip(indices, buffer.steps))
        inside = ir.all_of([(index >= 0) & (index < size) for index, size in zip(indices, buffer.shape)])
        return Value(self.start + offset * buffer.dtype.bytes), Value(inside)

    @cached_property
    def expr(self) -> ir.Expr:
        return self.box.moment.emitting(self._load) if self.box.moment else self._load()

    def _load(self) -> ir.Expr:
        bits, kind = self._bits, self.box.buffer.dtype
        text = _IF_INSIDE.format(f"mov.b{max(bits.bits, 16)} $0, 0; @p ld.global.u{bits.bits} $0, [$1];")
        loaded = inline_asm(text, f"={natural_letter(bits)},l,r", *self._place(), dtype=bits).expr
        return ir.ne(loaded, 0) if kind == ir.BOOL else ir.bitcast(loaded, kind)

    def store(self, value: Any) -> None:
        bits, stored = self._bits, to_expr(value, self.dtype)
        word = ir.cast(stored, bits) if stored.dtype == ir.BOOL else ir.bitcast(stored, bits)
        text = _IF_INSIDE.format(f"@p st.global.u{bits.bits} [$1], $0;")
        inline_asm(text, f"{natural_letter(bits)},l,r", Value(word), *self._place())


Pointed = PointedTile | PointedElement


def at_address(address: Value, shape: tuple[Extent, ...], dtype: ir.DType, strides: Any) -> PointedTile:
    if not address.dtype.is_integer or address.dtype.bits != 64:
        raise error("type", f"an address has 64 bits, and `{address!r}` is a {address.dtype}", "declare it `T.ptr`")

    def fixed(sizes: tuple[Extent, ...]) -> tuple[Extent, ...]:
        return tuple(each if isinstance(each, int) else settled("extent", each) for each in sizes)

    message = "a tensor at a computed address is read and written one element at a time"
    remark("copy", "slow-copy", message, here(), slow=True)
    buffer = ir.Buffer("pointed", dtype, fixed(shape), ir.Scope.GLOBAL, strides and fixed(strides), loc=here())
    return PointedTile(let("address", to_expr(address, ir.INT64)), Handle(buffer, named=True))
