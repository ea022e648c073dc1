"""Keys that turn selection into comparing unsigned integers: the greatest key comes first, and no two are equal.

A key is the value's bits, rearranged so that they compare as the value does, and then its place:

    [ ordered value | length - position | the value is -0.0 ]

So of equal values the one at the lowest position wins, and no key is 0. A key is one word of 32 or 64 bits where both
parts fit, and otherwise two words.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from glasstile import ir
from glasstile.diagnostics.frozen import frozen

Key = Sequence[ir.Expr]


def beats(a: Key, b: Key) -> ir.Expr:
    return a[0] > b[0] if len(a) == 1 else (a[0] > b[0]) | (ir.eq(a[0], b[0]) & (a[1] > b[1]))


@frozen
class SortKeys:
    """For lines of `length` elements of `dtype`."""

    dtype: ir.DType
    length: int
    descending: bool
    nan_first: bool

    @cached_property
    def ordered_type(self) -> ir.DType:
        return ir.unsigned(max(self.dtype.bits, 32))

    @cached_property
    def words(self) -> tuple[ir.DType, ...]:
        if self.dtype.bits == 64:
            return ir.UINT64, ir.UINT32
        return (ir.UINT32 if self.dtype.bits + self.length.bit_length() < 32 else ir.UINT64,)

    @property
    def size_bytes(self) -> int:
        return sum(word.bytes for word in self.words)

    @property
    def _place_bits(self) -> int:
        return 32 - self.dtype.bits if self.words[0] == ir.UINT32 else 32

    def _constant(self, value: int) -> ir.Expr:
        return ir.Const(value, self.ordered_type)

    @property
    def _sign(self) -> ir.Expr:
        return self._constant(1 << self.dtype.bits - 1)

    @property
    def _ones(self) -> ir.Expr:
        return self._constant((1 << self.dtype.bits) - 1)

    def _bits(self, value: ir.Expr) -> ir.Expr:
        raw = value if self.dtype == ir.BOOL else ir.bitcast(value, ir.unsigned(self.dtype.bits))
        return ir.cast(raw, self.ordered_type)

    def ordered(self, value: ir.Expr) -> ir.Expr:
        """The first part of the key. The two zeros of a float give the same, and so do all NaNs."""
        bits = self._bits(value)
        if self.dtype.is_float:
            rising = ir.select(bits > self._sign, bits ^ self._ones, bits | self._sign)
            nan = self._ones if self.nan_first == self.descending else self._constant(0)
            bits = ir.select(ir.op("isnan", value), nan, rising)
        elif self.dtype.kind == "int":
            bits ^= self._sign
        return bits if self.descending else bits ^ self._ones

    def joined(self, ordered: ir.Expr, place: ir.Expr) -> Key:
        if len(self.words) == 2:
            return ordered, place
        (word,) = self.words
        return (ir.cast(ordered, word) << ir.Const(self._place_bits, word) | ir.cast(place, word),)

    def parts(self, key: Key) -> tuple[ir.Expr, ir.Expr]:
        """The ordered value and the place."""
        if len(key) == 2:
            return key[0], key[1]
        (word,) = self.words
        ordered = ir.cast(key[0] >> ir.Const(self._place_bits, word), self.ordered_type)
        return ordered, ir.cast(key[0] & ir.Const((1 << self._place_bits) - 1, word), ir.UINT32)

    def place(self, position: ir.Expr) -> ir.Expr:
        return ir.cast((self.length - position) * 2, ir.UINT32)

    def key(self, value: ir.Expr, position: ir.Expr, keeps_sign_of_zero: bool) -> Key:
        place = self.place(position)
        if keeps_sign_of_zero and self.dtype.is_float:
            place |= ir.cast(ir.eq(self._bits(value), self._sign), ir.UINT32)
        return self.joined(self.ordered(value), place)

    def position(self, key: Key) -> ir.Expr:
        return self.length - ir.cast(self.parts(key)[1] >> 1, ir.INT32)

    def value(self, key: Key) -> ir.Expr:
        ordered, place = self.parts(key)
        bits = ordered if self.descending else ordered ^ self._ones
        if self.dtype.is_float:
            bits = ir.select(bits >= self._sign, bits ^ self._sign, bits ^ self._ones)
            bits = ir.select(ir.ne(place & 1, 0), self._sign, bits)
        elif self.dtype.kind == "int":
            bits ^= self._sign
        if self.dtype == ir.BOOL:
            return ir.ne(bits, 0)
        return ir.bitcast(ir.cast(bits, ir.unsigned(self.dtype.bits)), self.dtype)
