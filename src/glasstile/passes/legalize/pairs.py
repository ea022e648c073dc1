"""NVIDIA's chips convert to 16-bit floats, and compute with them, two at a time, and likewise convert to fp8.

The results are the same.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from glasstile import ir
from glasstile.arith import Facts, rewrite_with_facts
from glasstile.diagnostics import Location, remark
from glasstile.isa.chips import Chip
from glasstile.isa.nvidia.ptx import Ptx
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.legalize.fields import Field, as_floats, as_integers, field_of, has_integers
from glasstile.passes.legalize.small_integers import MANTISSA_BITS, as_int32, converts_small_integers, narrowed
from glasstile.passes.lower.transfers import looped, words
from glasstile.passes.lower.unpack import packed_registers
from glasstile.passes.normalize.simplify import only_store

_PAIR_TYPES = {ir.FLOAT16: "f16x2", ir.BFLOAT16: "bf16x2"}
_AND_THEN_XOR = Ptx("lop3.b32 %0, %1, %2, %3, 0x6a;", "=r,r,r,r", pure=True)
_PERMUTE = Ptx("prmt.b32 %0, %1, %2, %3;", "=r,r,r,r", pure=True)
_FP8_PAIR_TYPES = {ir.FLOAT8_E4M3: "e4m3x2", ir.FLOAT8_E5M2: "e5m2x2"}


def _bits(value: float, dtype: ir.DType) -> int:
    return int(dtype.numpy.type(value).view("uint16"))


def _pair(value: float, dtype: ir.DType) -> ir.Expr:
    """Both halves of a register holding `value`."""
    return ir.Const(_bits(value, dtype) * 0x10001, ir.UINT32)


class _Packer:
    """Computes two iterations of one loop at once. A pair is a uint32 with the even iteration in its low half."""

    def __init__(
        self, loop: ir.For, pairs: int, views: Mapping[ir.Buffer, ir.Buffer], facts: Facts, chip: Chip, loc: Location
    ) -> None:
        self.views = views  # of the arrays whose registers hold several elements
        self.loop, self.chip, self.pair = loop, chip, ir.Var(loop.var.name)
        self.facts = facts.ranging((self.pair, pairs))
        self.body: list[ir.Stmt] = []
        self.loc = loc

    def halves(self, expr: ir.Expr) -> list[ir.Expr]:
        return [self.facts.simplify(ir.substitute(expr, {self.loop.var: self.pair * 2 + half})) for half in (0, 1)]

    def word(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> ir.Expr | None:
        """The index of the register that holds both iterations' elements, if one does."""
        if buffer.scope is not ir.Scope.LOCAL or not indices or buffer.size_bytes % 4:
            return None
        low, high = self.halves(ir.as_expr(buffer.offset(indices)))
        adjacent = self.facts.simplify(high - low) is ir.ONE and self.facts.alignment(low) % 2 == 0
        return self.facts.simplify(low // 2) if adjacent else None

    def call(self, instruction: Ptx, *inputs: ir.Expr) -> ir.Expr:
        result = ir.Var("pair", ir.UINT32)
        self.body.append(ir.Call(instruction, inputs, (result,), loc=self.loc))
        return result

    def computes(self, dtype: ir.DType) -> bool:
        return dtype == ir.FLOAT16 or self.chip.has("bf16_arithmetic")

    def arithmetic(self, name: str, dtype: ir.DType, *inputs: ir.Expr) -> ir.Expr:
        return self.call(Ptx(f"{name}.rn.{_PAIR_TYPES[dtype]} %0, %1, %2;", "=r,r,r", pure=True), *inputs)

    def bounds(self, value: ir.Expr) -> tuple[int, int]:
        """Return the least and the greatest value of an integer over both iterations."""
        halves = self.halves(value)
        if all(0 <= self.facts.bounds(each)[1] < 1 << 31 and each.dtype.bits <= 32 for each in halves):
            halves = [as_int32(each, self.facts.bounds) for each in halves]
        lows, highs = zip(*map(self.facts.bounds, halves))
        return min(lows), max(highs)

    def _in_register(self, field: Field) -> tuple[ir.Expr, ir.Expr]:
        """Return the 32-bit register that holds a field, and where the field starts in it."""
        word, start = field.word, field.start
        if isinstance(word, ir.Load) and (view := self.views.get(word.buffer)) is not None:
            (index,), count = word.indices, view.dtype.bits // word.dtype.bits
            if self.facts.bounds(start)[1] + field.bits <= word.dtype.bits:
                start = self.facts.simplify(start + index % count * word.dtype.bits)
                word = ir.Load(view, (self.facts.simplify(index // count),))
        return ir.cast(word, ir.UINT32), start

    def _gathered(self, fields: list[Field], room: int) -> tuple[ir.Expr, list[ir.Expr]]:
        """Return a word with one field in each half and anything elsewhere, and where in its half each starts.

        That is at most `room`. Fields that lie 16 bits apart in one word need at most a shift, and others a `prmt`.
        """
        simplify, (sources, starts) = self.facts.simplify, zip(*map(self._in_register, fields))
        within = [simplify(start % 8) for start in starts]
        places = [each if self.facts.bounds(each)[1] <= room else ir.ZERO for each in within]
        if sources[0] is sources[1] and ir.as_int(simplify(starts[1] - starts[0])) == 16:
            return sources[0] >> simplify(starts[0] - places[0]), [places[0]] * 2
        is_byte = sources[0] is sources[1] and self.facts.bounds(sources[0])[1] < 1 << 8
        if is_byte and starts == (ir.ZERO, ir.Const(4)) and places[1] is ir.ZERO:
            return sources[0] * 0x1001, places  # the nibbles of a lone byte, with no shift
        moved = (source >> simplify(each - place) for source, each, place in zip(sources, within, places))
        selector = simplify(starts[0] // 8 * 0x11 + starts[1] // 8 * 0x1100 + 0x5410)
        return self.call(_PERMUTE, *moved, ir.cast(selector, ir.UINT32)), places

    def _in_halves(self, halves: Iterable[ir.Expr]) -> ir.Expr:
        low, high = (ir.cast(self.facts.simplify(each), ir.UINT32) for each in halves)
        return low | high << 16

    def _biased(self, fields: list[Field], flip: int, offset: int, dtype: ir.DType) -> tuple[ir.Expr, ir.Expr] | None:
        """Return two pairs of floats whose difference is `(field ^ flip) - offset`.

        An integer that is ORed into the mantissa of a power of two adds itself to it exactly, if its lowest bit lands
        on the units. So the exponent is chosen by where the field lies, which saves shifting it.
        """
        mantissa, bits = MANTISSA_BITS[dtype], fields[0].bits
        room = mantissa - max(bits, offset.bit_length())
        if offset < 0 or room < 0:
            return None
        both, places = self._gathered(fields, room)
        powers = [_bits(1 << mantissa, dtype) - place * (1 << mantissa) for place in places]
        masks = self._in_halves(ir.Const((1 << bits) - 1) << place for place in places)
        flips, zeros = (
            self._in_halves(power + (ir.Const(each) << place) for power, place in zip(powers, places))
            for each in (flip, offset)
        )
        return self.call(_AND_THEN_XOR, both, masks, flips), zeros

    def _fields(self, expr: ir.Expr) -> list[Field]:
        """Return the field of each iteration, if both decode theirs alike."""
        found = [field for half in self.halves(expr) if (field := field_of(half, self.facts))]
        return found if len(found) == 2 and found[0].values.tobytes() == found[1].values.tobytes() else []

    def _from_integers(self, value: ir.Expr, dtype: ir.DType) -> tuple[ir.Expr, ir.Expr, int] | None:
        """Return what `_biased` does for any small integers, and their offset."""
        if (fields := self._fields(value)) and (form := as_integers(fields[0].values)):
            flip, offset = form
        elif value.dtype.is_integer:
            (low, high), flip = self.bounds(value), 0
            if high - low >= 1 << MANTISSA_BITS[dtype]:
                return None
            offset, codes = -low, np.arange(1 << (high - low).bit_length(), dtype=np.float64)
            halves = (self.facts.simplify(as_int32(each, self.facts.bounds) - low) for each in self.halves(value))
            fields = [Field(each, ir.ZERO, codes) for each in halves]
        else:
            return None
        biased = self._biased(fields, flip, offset, dtype)
        return biased and (*biased, offset)

    def _from_small_floats(self, expr: ir.Expr) -> ir.Expr | None:
        """The bits of a small float go to the same parts of a 16-bit one, and a factor makes up for the bias."""
        if not (fields := self._fields(expr)) or (form := as_floats(fields[0].values, expr.dtype)) is None:
            return None
        (both, _), (place, factor), bits = self._gathered(fields, 0), form, fields[0].bits
        signs = both << 16 - bits & 0x80008000
        magnitudes = ir.Const((((1 << bits - 1) - 1) << place) * 0x10001, ir.UINT32)
        small = self.call(_AND_THEN_XOR, both << place, magnitudes, signs)
        return self.arithmetic("mul", expr.dtype, small, _pair(factor, expr.dtype))

    def _converted(self, expr: ir.Expr) -> ir.Expr | None:
        """Return small integers or floats as a pair, by bit operations."""
        dtype = expr.dtype
        value = expr.args[0] if isinstance(expr, ir.Op) and expr.name == "cast" else expr
        match value:  # what both iterations add to an integer, such as a zero point, is converted apart
            case ir.Op("add" | "sub" as name, (a, b)) if b.buffers and b.dtype.is_integer:
                limit = 1 << MANTISSA_BITS[dtype]
                exact = all(abs(n) < limit for each in (value, b) for n in self.bounds(each))
                if exact and len(set(self.halves(b))) == 1 and (found := self._from_integers(a, dtype)):
                    (biased, zeros, offset), point = found, self._paired(ir.cast(b, dtype))
                    if max(map(abs, self.bounds(b))) + offset > limit:
                        return self.arithmetic(name, dtype, self.arithmetic("sub", dtype, biased, zeros), point)
                    # Its sum with the bias is exact too, and all the weights of one zero point share that.
                    zeros = self.arithmetic("add" if name == "sub" else "sub", dtype, zeros, point)
                    return self.arithmetic("sub", dtype, biased, zeros)
        if found := self._from_integers(value if value.dtype.is_integer else expr, dtype):
            return self.arithmetic("sub", dtype, *found[:2])
        return self._from_small_floats(expr)

    def _paired(self, expr: ir.Expr) -> ir.Expr:
        return self.call(Ptx("mov.b32 %0, {%1, %2};", "=r,h,h", pure=True), *self.halves(expr))

    def packed(self, expr: ir.Expr) -> ir.Expr:
        dtype = expr.dtype
        expr = narrowed(expr, self.bounds) if self.computes(dtype) else expr
        if self.computes(dtype) and has_integers(expr) and (converted := self._converted(expr)) is not None:
            remark("pairs", "packed-conversion", "narrow values become floats by bit operations, in pairs", self.loc)
            return converted
        match expr:
            case ir.Const(value):
                return _pair(value, dtype)
            case ir.Load(buffer, indices) if (word := self.word(buffer, indices)) is not None:
                return ir.Load(words(buffer), (word,))
            case ir.Op("add" | "sub" | "mul" as name, (a, b)) if self.computes(dtype):
                return self.arithmetic(name, dtype, self.packed(a), self.packed(b))
            case ir.Op("cast", (value,)) if value.dtype == ir.FLOAT32:
                if self.computes(dtype) and converts_small_integers(value, self.bounds):
                    message = f"small integers are converted one by one, since float32 values scale them; use {dtype}"
                    remark("pairs", "conversion-not-packed", message, self.loc, slow=True)
                convert = Ptx(f"cvt.rn.{_PAIR_TYPES[dtype]}.f32 %0, %2, %1;", "=r,f,f", pure=True)
                return self.call(convert, *self.halves(value))
        return self._paired(expr)


def _fp8_words(loop: ir.For, store: ir.Store, facts: Facts) -> ir.Body | None:
    """Return a loop that converts float32 to fp8 as one that fills a whole register at a time, if it can."""
    buffer, value, word = store.buffer, store.value, ir.Var(loop.var.name)
    count, left = divmod(ir.as_int(loop.extent) or 1, 4)
    if left or buffer.scope is not ir.Scope.LOCAL or buffer.size_bytes % 4:
        return None
    if not isinstance(value, ir.Op) or value.name != "cast" or value.args[0].dtype != ir.FLOAT32:
        return None
    facts, parts = facts.ranging((word, count)), (ir.as_expr(buffer.offset(store.indices)), value.args[0])
    offsets, values = ([facts.simplify(ir.substitute(e, {loop.var: word * 4 + n})) for n in range(4)] for e in parts)
    if facts.alignment(offsets[0]) % 4 or [ir.as_int(facts.simplify(at - offsets[0])) for at in offsets] != [
        0,
        1,
        2,
        3,
    ]:
        return None
    convert, packed = f"cvt.rn.satfinite.{_FP8_PAIR_TYPES[buffer.dtype]}.f32", ir.Var("packed", ir.UINT32)
    text = f"{{ .reg .b16 low, high; {convert} low, %2, %1; {convert} high, %4, %3; mov.b32 %0, {{low, high}}; }}"
    body = (
        ir.Call(Ptx(text, "=r,f,f,f,f", pure=True), tuple(values), (packed,), loc=store.loc),
        ir.Store(words(buffer), (facts.simplify(offsets[0] // 4),), packed, loc=store.loc),
    )
    return looped([(word, count)], body, loop.loc)


@kernel_pass(needs={"lower_to_threads"}, before={"flatten"})
def pack_pairs(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Compute and convert the 16-bit floats of two neighbouring iterations in one register, and fp8 of four."""

    def rule(stmt: ir.Stmt, facts: Facts) -> ir.Stmt | ir.Body:
        if not isinstance(stmt, ir.For) or stmt.kind is not ir.LoopKind.INDEPENDENT:
            return stmt
        pairs, odd = divmod(ir.as_int(stmt.extent) or 1, 2)
        if odd or (store := only_store(stmt.body)) is None:
            return stmt
        if store.buffer.dtype in _FP8_PAIR_TYPES and context.chip.has("fp8"):
            return _fp8_words(stmt, store, facts) or stmt
        if store.buffer.dtype not in _PAIR_TYPES:
            return stmt
        if isinstance(store.value, ir.Load) and store.value.buffer.scope is not ir.Scope.LOCAL:
            return stmt
        packer = _Packer(stmt, pairs, views, facts, context.chip, store.loc)
        if (word := packer.word(store.buffer, store.indices)) is None:
            return stmt
        value = packer.packed(store.value)
        body = (*packer.body, ir.Store(words(store.buffer), (word,), value, loc=store.loc))
        return looped([(packer.pair, pairs)], body, stmt.loc)

    if context.chip.vendor != "nvidia" or not context.options.pack_pairs:
        return kernel
    views = packed_registers(kernel)
    return replace(kernel, body=rewrite_with_facts(kernel.body, Facts.of(kernel), rule))
