"""One row of the table of instructions: an opcode with all its modifiers, its operands, and its NumPy meaning."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from glasstile import ir
from glasstile.isa.machine import Array, Machine

LANES = 32
FULL_MASK = (1 << LANES) - 1
JUNK = 0x7FFD_7FFD_7FFD_7FFD  # what stands for an unspecified value: a NaN in every float type
SINCE_HOPPER = "sm_90"


@cache
def width(type_name: str) -> int:
    """Return the bits of a PTX type. A predicate has one."""
    if type_name == "pred":
        return 1
    found = re.fullmatch(r"(?:e\dm\d|[a-z]+(\d+))(x2)?", type_name)
    assert found, type_name
    return int(found[1] or 8) * (2 if found[2] else 1)


@cache
def storage(type_name: str) -> np.dtype[Any]:
    """Return how a meaning sees a value: signed integers as such, predicates as bools, and the rest as bits."""
    if type_name == "pred":
        return np.dtype(bool)
    signed = type_name[0] == "s" and not type_name.endswith("x2")
    return np.dtype(f"{'i' if signed else 'u'}{width(type_name) // 8}")


class Slot(NamedTuple):
    """An operand of a form. Its notation, and what the meaning takes or gives:

    s32         a register or a constant: an array        ~s8      the same, in a register that may be wider
    {4}b32      a vector: a list of arrays                #b32     a constant
    b32|pred    a result with a second, optional one      [shared] an address in that space
    carry       the condition code, which is not written
    """

    type: str
    kind: str = "value"
    length: int = 1
    widens: bool = False


@cache
def _slot(notation: str) -> Slot:
    if notation == "carry":
        return Slot("pred", "carry")
    if notation[0] == "[":
        return Slot(notation[1:-1], "address")
    found = re.fullmatch(r"(?:\{(\d)\})?(#?)(~?)(\w+)(\|pred)?", notation)
    assert found, notation
    kind = "vector" if found[1] else "constant" if found[2] else "pair" if found[5] else "value"
    return Slot(found[4], kind, int(found[1] or 1), bool(found[3]))


@cache
def _slots(notations: str) -> tuple[Slot, ...]:
    return tuple(map(_slot, notations.split()))


class Lanes(NamedTuple):
    """The first argument of a meaning that touches memory or other lanes. `order` is `None` for a weak access."""

    machine: Machine
    mask: Array
    order: str | None

    @property
    def lane(self) -> Array:
        return self.machine.threads % LANES

    def by_warp(self, value: Array) -> Array:
        """Reshape the lanes to `[..., warp, lane]`."""
        return np.broadcast_to(value, self.mask.shape).reshape(*self.mask.shape[:-1], -1, LANES)

    def flat(self, by_warp: Array) -> Array:
        """Undo `by_warp`. One value for each warp is spread over its lanes."""
        return np.broadcast_to(by_warp, (*by_warp.shape[:-1], LANES)).reshape(*by_warp.shape[:-2], -1)

    def converge(self, members: Array | None = None, orders_memory: bool = False) -> None:
        if members is None:
            members = np.array([FULL_MASK], np.uint32)
        elif (self.mask & (members >> self.lane.astype(np.uint32) & 1 == 0)).any():
            fix = "put it in a branch that only the mask's lanes take, or widen the mask"
            self.machine.fault("divergent_barrier", "a lane executes a warp operation whose mask leaves it out", fix)
        self.machine.converge(members, self.mask, orders_memory)


class Tolerance(NamedTuple):
    """The error that the ISA allows an approximate instruction."""

    relative: float = 0.0
    absolute: float = 0.0


class Form(NamedTuple):
    """`meaning` takes one argument for each of `operands`, and gives one result, or a tuple of them, for `results`.

    needs      The chip feature without which it does not assemble.
    modes      What it does to memory.
    warp_wide  It exchanges values between lanes. With this or `modes`, `meaning` takes `Lanes` first.
    defined    Given the same arguments, where the ISA specifies the result.
    any_nan    The ISA does not say which NaN it gives.
    """

    opcode: str
    result_notation: str
    operand_notation: str
    meaning: Callable[..., Any]
    needs: str | None = None
    modes: tuple[ir.Mode, ...] = ()
    warp_wide: bool = False
    orders: bool = False
    tolerance: Tolerance | None = None
    defined: Callable[..., Array] | None = None
    any_nan: bool = False

    @property
    def results(self) -> tuple[Slot, ...]:
        return _slots(self.result_notation)

    @property
    def operands(self) -> tuple[Slot, ...]:
        return _slots(self.operand_notation)

    @property
    def name(self) -> str:
        """Unique in the table."""
        return " ".join(f"{self.opcode} {self.result_notation} {self.operand_notation}".split())


def variants(*choices: str) -> Iterator[tuple[str, ...]]:
    """Return every combination of one word from each choice. `-` stands for leaving the modifier out."""
    return product(*([word.strip("-") for word in choice.split()] for choice in choices))


def opcode(*words: str) -> str:
    return ".".join(filter(None, words))


def times(count: int, notation: str) -> str:
    return " ".join([notation] * count)


def split_bits(value: Array, count: int) -> list[Array]:
    """Return the equal parts of an unsigned value, lowest first."""
    size_bytes = value.itemsize // count
    return [(value >> 8 * size_bytes * part).astype(f"u{size_bytes}") for part in range(count)]


def join_bits(parts: Sequence[Array]) -> Array:
    """Join the parts that `split_bits` gives."""
    size_bytes = parts[0].itemsize
    joined = np.zeros(1, f"u{size_bytes * len(parts)}")
    for position, part in enumerate(parts):
        joined = joined | part.view(f"u{size_bytes}").astype(joined.dtype) << 8 * size_bytes * position
    return joined


def paired(meaning: Callable[..., Array]) -> Callable[..., Array]:
    """Return the meaning of an `x2` form, given that of one half."""
    return lambda *args: join_bits([meaning(*halves) for halves in zip(*(split_bits(arg, 2) for arg in args))])
