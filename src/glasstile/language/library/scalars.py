"""Functions of scalars that are composed of simpler ones."""

from __future__ import annotations

from typing import Any

from glasstile import ir
from glasstile.language.ops import maths
from glasstile.language.tracer.names import snapshot
from glasstile.language.tracer.values import Value, common_type, select

_WORD_BITS = 32


def _floats(*operands: Any) -> list[Value]:
    kind = common_type(operands)
    return [snapshot("operand", maths.cast(each, kind if kind.is_float else "float32")) for each in operands]


def hypot(x1: Any, x2: Any) -> Value:
    """`sqrt(x1 * x1 + x2 * x2)`, with no overflow on the way."""
    a, b = (abs(each) for each in _floats(x1, x2))
    large, small = select(a < b, b, a), select(a < b, a, b)
    ratio = select(small == large, 1, small / large)
    return select(maths.isinf(a) | maths.isinf(b), maths.infinity(a.dtype), large * maths.sqrt(1 + ratio * ratio))


def ldexp(x1: Any, x2: Any) -> Value:
    """`x1 * 2 ** x2`. It takes three steps, since that power alone may be out of range."""
    (x,) = _floats(x1)
    kind = x.dtype if x.dtype.bits == 64 else ir.FLOAT32
    bias, shift = (1023, 52) if kind.bits == 64 else (127, 23)
    exponent = snapshot("exponent", maths.cast(maths.clamp(x2, 3 * (1 - bias), 3 * (bias - 1)), "int32"))
    result = x.astype(kind)
    for _ in range(3):
        # The remainder goes first, so that only the last step can round.
        rest = maths.truncmod(exponent, bias - 1)
        step = snapshot("step", select(rest == 0, maths.clamp(exponent, 1 - bias, bias - 1), rest))
        result = result * maths.reinterpret(maths.cast(step + bias, f"int{kind.bits}") << shift, kind)
        exponent = snapshot("exponent", exponent - step)
    return result.astype(x.dtype)


def nextafter(x1: Any, x2: Any) -> Value:
    """The neighbour of `x1`, in its own type, on the side of `x2`."""
    wide, towards = _floats(x1, x2)
    (x,) = _floats(x1) if isinstance(x1, Value) and x1.dtype.is_float else (wide,)
    bits, end = ir.unsigned(x.dtype.bits), towards.astype(x.dtype)
    moved = maths.reinterpret(x, bits) + select((wide < towards) == (x > 0), 1, -1).astype(bits)
    least = maths.copysign(maths.reinterpret(maths.cast(1, bits), x.dtype), end)
    found = select(wide == towards, end, select(x == 0, least, maths.reinterpret(moved, x.dtype)))
    return select(maths.isnan(x) | maths.isnan(towards), x + end, found)


def ieee_frsqrt(x: Any) -> Value:
    """`1 / sqrt(x)` in float32, worked out in float64."""
    return (1 / maths.sqrt(maths.cast(x, "float64"))).astype("float32")


def clamp_symmetric(x: Any, limit: Any) -> Value:
    """`x`, with its magnitude limited to that of `limit`. A NaN in either gives NaN."""
    (number,) = _floats(x)
    size, most = abs(number), abs(maths.cast(limit, number.dtype))
    return maths.copysign(select((size <= most) | maths.isnan(size), size, most), number)


def find_nth_set(mask: Any, base: Any, offset: Any) -> Value:
    """CUDA's `__fns`: the position of the `offset`-th set bit from `base` on, or down from it. All ones if none."""
    bits, start, steps = (
        snapshot("bits", maths.cast(*each)) for each in ((mask, "uint32"), (base, "int32"), (offset, "int32"))
    )
    ones = maths.cast(-1, "uint32")
    below = maths.popcount(bits & ~(ones << start)).astype("int32")
    at_start = (bits >> start & 1).astype("int32")
    # The answer is the set bit that has `rank` set bits below it.
    rank = snapshot("rank", select(steps > 0, below + steps - 1, below + at_start + steps))
    rank = snapshot("rank", select(steps == 0, select(at_start == 1, below, -1), rank))
    position: Any = 0
    for bit in reversed(range(_WORD_BITS.bit_length() - 1)):
        further = position + (1 << bit)
        fits = maths.popcount(bits & ~(ones << further)).astype("int32") <= rank
        position = snapshot("position", select(fits, further, position))
    return select((rank >= 0) & (rank < maths.popcount(bits).astype("int32")), position.astype("uint32"), ones)
