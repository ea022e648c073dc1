"""Logic, shifts, bit fields and moves (PTX ISA, "Logic and Shift Instructions", `bfe`, `bfi`, `prmt` and `mov`)."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from glasstile.isa.machine import Array
from glasstile.isa.nvidia.ptx.form import Form, join_bits, opcode, split_bits, times, variants, width
from glasstile.isa.nvidia.ptx.integers import INTEGERS

BITS = "b16 b32 b64"
LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
# The selector that each of prmt's modes stands for, by the low two bits of its last operand.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _shift_left(value: Array, count: Array) -> Array:
    """Shift left. NumPy and PTX agree that a count of the width or more shifts everything out."""
    return value << np.minimum(count, 64).astype(value.dtype)


def _shift_right(value: Array, count: Array) -> Array:
    return value >> np.minimum(count, 64).astype(value.dtype)


def _low_bits(count: Array, like: Array) -> Array:
    return ~_shift_left(~np.zeros(1, like.dtype), count)


def _digits(value: Array) -> Array:
    """Return the bits along a new last axis, lowest first."""
    return np.unpackbits(np.ascontiguousarray(value)[..., None].view(np.uint8), axis=-1, bitorder="little")


def _length(value: Array) -> Array:
    return np.where(value == 0, 0, 8 * value.itemsize - _digits(value)[..., ::-1].argmax(-1))


def _reversed(value: Array) -> Array:
    return np.ascontiguousarray(np.packbits(_digits(value)[..., ::-1], -1, "little")).view(value.dtype)[..., 0]


def _find(as_shift: bool, value: Array) -> Array:
    length = _length(np.where(value < 0, ~value, value))
    return np.where(length == 0, -1, 8 * value.itemsize - length if as_shift else length - 1)


def _extract(value: Array, start: Array, length: Array) -> Array:
    start, length = start & 0xFF, length & 0xFF
    field, kept = _shift_right(value, start), _low_bits(length, value)
    negative = (value.dtype.kind == "i") & (length > 0) & (_shift_right(field, length - 1) & 1 == 1)
    return np.where(negative, field | ~kept, field & kept)


def _insert(field: Array, into: Array, start: Array, length: Array) -> Array:
    place = _shift_left(_low_bits(length & 0xFF, into), start & 0xFF)
    return into & ~place | _shift_left(field, start & 0xFF) & place


def _field_in_range(*args: Array) -> Array:
    return (args[-2] < 256) & (args[-1] < 256)


def _count(mode: str, count: Array) -> Array:
    return count & 31 if mode == "wrap" else np.minimum(count, 32)


def _extend(mode: str, value: Array, length: Array) -> Array:
    return _extract(value, np.zeros(1, np.uint32), _count(mode, length))


def _mask(mode: str, start: Array, length: Array) -> Array:
    return _shift_left(_low_bits(_count(mode, length), length), _count(mode, start))


def _funnel(direction: str, mode: str, low: Array, high: Array, count: Array) -> Array:
    both = join_bits([low, high])
    return both << _count(mode, count) >> 32 if direction == "l" else both >> _count(mode, count)


def _look_up(a: Array, b: Array, c: Array, table: Array) -> Array:
    result = np.zeros(1, np.uint32)
    for row in range(8):
        if int(table.flat[0]) >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _permute(mode: str, a: Array, b: Array, selector: Array) -> Array:
    if mode:
        selector = np.array(_PERMUTATIONS[mode], np.uint32)[selector & 3]
    both, chosen = join_bits([a, b]), []
    for position in range(4):
        nibble = selector >> 4 * position
        byte = (both >> 8 * (nibble & 7)).astype(np.int8)
        chosen.append(np.where(nibble & 8, byte >> 7, byte))
    return join_bits(chosen)


def _moves() -> Iterator[Form]:
    for kind in f"pred {BITS} {INTEGERS} f32 f64".split():
        yield Form(f"mov.{kind}", kind, kind, lambda value: value)
    for whole, count in (("b16", 2), ("b32", 2), ("b32", 4), ("b64", 2), ("b64", 4)):
        parts = f"{{{count}}}b{width(whole) // count}"
        yield Form(f"mov.{whole}", whole, parts, join_bits)
        yield Form(f"mov.{whole}", parts, whole, partial(split_bits, count=count))
    for (mode,) in variants("- " + " ".join(_PERMUTATIONS)):
        yield Form(opcode("prmt.b32", mode), "b32", "b32 b32 b32", partial(_permute, mode))


def forms() -> Iterator[Form]:
    for kind in f"pred {BITS}".split():
        for name, function in LOGIC.items():
            yield Form(f"{name}.{kind}", kind, times(2, kind), function)
        yield Form(f"not.{kind}", kind, kind, np.invert)
    for kind in BITS.split():
        yield Form(f"cnot.{kind}", kind, kind, lambda value: value == 0)
        yield Form(f"shl.{kind}", kind, f"{kind} u32", _shift_left)
    for kind in f"{BITS} {INTEGERS}".split():
        yield Form(f"shr.{kind}", kind, f"{kind} u32", _shift_right)
    yield Form("lop3.b32", "b32", "b32 b32 b32 #u8", _look_up)
    for kind in ("b32", "b64"):
        yield Form(f"popc.{kind}", "u32", kind, lambda value: _digits(value).sum(-1))
        yield Form(f"clz.{kind}", "u32", kind, lambda value: 8 * value.itemsize - _length(value))
        yield Form(f"brev.{kind}", kind, kind, _reversed)
        yield Form(f"bfi.{kind}", kind, f"{kind} {kind} u32 u32", _insert, defined=_field_in_range)
    for kind in ("u32", "s32", "u64", "s64"):
        yield Form(f"bfe.{kind}", kind, f"{kind} u32 u32", _extract, defined=_field_in_range)
        yield Form(f"bfind.{kind}", "u32", kind, partial(_find, False))
        yield Form(f"bfind.shiftamt.{kind}", "u32", kind, partial(_find, True))
    for mode in ("clamp", "wrap"):
        yield Form(f"bmsk.{mode}.b32", "b32", "u32 u32", partial(_mask, mode))
        for kind in ("u32", "s32"):
            yield Form(f"szext.{mode}.{kind}", kind, f"{kind} u32", partial(_extend, mode))
        for direction in "lr":
            yield Form(f"shf.{direction}.{mode}.b32", "b32", "b32 b32 u32", partial(_funnel, direction, mode))
    yield from _moves()
