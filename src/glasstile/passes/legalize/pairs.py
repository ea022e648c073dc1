"""NVIDIA's chips convert to 16-bit floats, and compute with them, two at a time. The results are the same."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.arith import Facts, rewrite_with_facts
from glasstile.diagnostics import Location, remark
from glasstile.isa.chips import Chip
from glasstile.isa.nvidia.ptx import Ptx
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.legalize.small_integers import MANTISSA_BITS, as_int32, converts_small_integers, narrowed
from glasstile.passes.lower.transfers import looped, words

_PAIR_TYPES = {ir.FLOAT16: "f16x2", ir.BFLOAT16: "bf16x2"}


def _bits(value: float, dtype: ir.DType) -> ir.Expr:
    """Both halves of a register holding `value`."""
    return ir.Const(int(dtype.numpy.type(value).view("uint16")) * 0x10001, ir.UINT32)


def _field(expr: ir.Expr, mask: int) -> tuple[ir.Expr, int]:
    """`(x, shift)` such that `x >> shift` has the bits of `expr` under `mask`."""
    if isinstance(expr, ir.Op) and expr.name == "floormod" and ir.as_int(expr.args[1]) == mask + 1:
        expr = expr.args[0]
    match expr:
        case ir.Op("floordiv", (source, ir.Const(divisor))) if divisor > 0 and divisor & (divisor - 1) == 0:
            return source, divisor.bit_length() - 1
    return expr, 0


class _Packer:
    """Computes two iterations of one loop at once. A pair is a uint32 with the even iteration in its low half."""

    def __init__(self, loop: ir.For, pairs: int, facts: Facts, chip: Chip, loc: Location) -> None:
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

    def _spread(self, even: ir.Expr, odd: ir.Expr, mask: int) -> ir.Expr:
        """A word that has `even` under `mask` in its low half and `odd` in its high one, and anything elsewhere."""
        (source, first), (other, second) = _field(even, mask), _field(odd, mask)
        gap = second - first
        if source is not other or gap <= 0 or gap + mask.bit_length() > 16 - gap or second + mask.bit_length() > 32:
            return ir.cast(even, ir.UINT32) | ir.cast(odd, ir.UINT32) << 16
        # Two fields of one word: a multiplication moves the second up, once nothing lies where it lands.
        both, (least, most) = ir.cast(source, ir.UINT32) >> first, self.facts.bounds(source)
        if least < 0 or most >> first >= 1 << 16 - gap:
            both &= mask | mask << gap
        return both * (1 + (1 << 16 - gap))

    def from_small_integers(self, value: ir.Expr, dtype: ir.DType) -> ir.Expr | None:
        """An integer below 2**mantissa, ORed into the float 2**mantissa, adds itself to it exactly."""
        (low, high), base = self.bounds(value), 1 << MANTISSA_BITS[dtype]
        if not -base < low <= 0 or high - low >= base or not self.computes(dtype):
            return None
        halves = [self.facts.simplify(as_int32(each, self.facts.bounds) - low) for each in self.halves(value)]
        mask, flipped = (1 << (high - low).bit_length()) - 1, 0
        match halves:  # the sign bit of a two's complement field is flipped by the same instruction that masks it
            case ir.Op("xor", (even, ir.Const(bits) as one)), ir.Op("xor", (odd, other)) if one is other:
                if 0 <= bits <= mask:
                    halves, flipped = [even, odd], bits
        and_then_xor = Ptx("lop3.b32 %0, %1, %2, %3, 0x6a;", "=r,r,r,r", pure=True)
        masks, exponents = ir.Const(mask * 0x10001, ir.UINT32), _bits(base + flipped, dtype)
        biased = self.call(and_then_xor, self._spread(halves[0], halves[1], mask), masks, exponents)
        return self.arithmetic("sub", dtype, biased, _bits(base - low, dtype))

    def _converted(self, value: ir.Expr, dtype: ir.DType) -> ir.Expr | None:
        """A small integer as a float. What both iterations add to it, such as a zero point, is converted apart."""
        match value:
            case ir.Op("add" | "sub" as name, (a, b)) if b.buffers and len(set(self.halves(b))) == 1:
                exact = all(abs(n) < 1 << MANTISSA_BITS[dtype] for each in (value, b) for n in self.bounds(each))
                if exact and (field := self.from_small_integers(a, dtype)) is not None:
                    return self.arithmetic(name, dtype, field, self._paired(ir.cast(b, dtype)))
        return self.from_small_integers(value, dtype)

    def _paired(self, expr: ir.Expr) -> ir.Expr:
        return self.call(Ptx("mov.b32 %0, {%1, %2};", "=r,h,h", pure=True), *self.halves(expr))

    def packed(self, expr: ir.Expr) -> ir.Expr:
        dtype = expr.dtype
        match narrowed(expr, self.bounds) if self.computes(dtype) else expr:
            case ir.Const(value):
                return _bits(value, dtype)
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
            case ir.Op("cast", (value,)) if value.dtype.is_integer:
                if (converted := self._converted(value, dtype)) is not None:
                    remark(
                        "pairs",
                        "packed-conversion",
                        "small integers become floats by bit operations, two at a time",
                        self.loc,
                    )
                    return converted
        return self._paired(expr)


def _inlined(body: ir.Body) -> ir.Store | None:
    """The one store of a body, with the values that it names first put in their places."""
    values: dict[ir.Var, ir.Expr] = {}
    for stmt in body[:-1]:
        if not isinstance(stmt, ir.Let) or stmt.value.size > 64:
            return None
        values[stmt.var] = ir.substitute(stmt.value, values)
    store = ir.substitute(body[-1], values)
    return store if isinstance(store, ir.Store) and store.value.size <= 256 else None


@kernel_pass(needs={"lower_to_threads"}, before={"flatten"})
def pack_pairs(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Compute and convert the 16-bit floats of two neighbouring iterations in one register."""

    def rule(stmt: ir.Stmt, facts: Facts) -> ir.Stmt | ir.Body:
        if not isinstance(stmt, ir.For) or stmt.kind is not ir.LoopKind.INDEPENDENT:
            return stmt
        pairs, odd = divmod(ir.as_int(stmt.extent) or 1, 2)
        if odd or (store := _inlined(stmt.body)) is None or store.buffer.dtype not in _PAIR_TYPES:
            return stmt
        if isinstance(store.value, ir.Load) and store.value.buffer.scope is not ir.Scope.LOCAL:
            return stmt
        packer = _Packer(stmt, pairs, facts, context.chip, store.loc)
        if (word := packer.word(store.buffer, store.indices)) is None:
            return stmt
        value = packer.packed(store.value)
        body = (*packer.body, ir.Store(words(store.buffer), (word,), value, loc=store.loc))
        return looped([(packer.pair, pairs)], body, stmt.loc)

    if context.chip.vendor != "nvidia" or not context.options.pack_pairs:
        return kernel
    return replace(kernel, body=rewrite_with_facts(kernel.body, Facts.of(kernel), rule))
