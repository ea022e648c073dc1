"""Every form that the simulator executes. The hardware recordings and the manual's table are made from this list."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cache

from glasstile.isa.nvidia.ptx import bits, collectives, comparisons, conversions, floats, integers, matrices, memory
from glasstile.isa.nvidia.ptx.form import Form

FAMILIES: dict[str, Callable[[], Iterator[Form]]] = {
    "Integers": integers.forms,
    "Bits and moves": bits.forms,
    "Floats": floats.forms,
    "Comparisons": comparisons.forms,
    "Conversions": conversions.forms,
    "Memory": memory.forms,
    "Warps": collectives.forms,
    "Matrices": matrices.forms,
}

_POSITIONAL = re.compile(r"(?:[subf]|bf|tf)\d+(?:x2)?|e\dm\d(?:x2)?|pred|row|col")
_ACCESSES = ("ld", "st", "atom", "red", "fence")
# Cache hints, scopes and memory orders change no value, so one form serves them all.
_HINT = re.compile(
    r"global|weak|nc|ca|cg|cs|lu|cv|wb|wt|cta|cluster|gpu|sys|volatile|relaxed|acquire|release|acq_rel"
    r"|L1::(?:evict_\w+|no_allocate)|L2::(?:64|128|256)B"
)
_ORDERS = {"volatile": "relaxed", **{name: name for name in ("relaxed", "acquire", "release", "acq_rel")}}

_Key = tuple[str, tuple[str, ...], tuple[str, ...]]
is_positional = cache(_POSITIONAL.fullmatch)


def _key(opcode: str) -> _Key:
    """Return the key of an opcode in the table. Modifiers may come in any order, except for the types."""
    name, *words = opcode.replace("shared::cta", "shared").split(".")
    if name in _ACCESSES:
        words = [word for word in words if not _HINT.fullmatch(word)]
    return name, tuple(sorted(w for w in words if not is_positional(w))), tuple(filter(is_positional, words))


def memory_order(opcode: str) -> str | None:
    return next((_ORDERS[word] for word in opcode.split(".") if word in _ORDERS), None)


@cache
def all_forms() -> tuple[Form, ...]:
    return tuple(form for family in FAMILIES.values() for form in family())


@cache
def _by_mnemonic() -> dict[str, list[Form]]:
    found: dict[str, list[Form]] = {}
    for form in all_forms():
        found.setdefault(form.opcode.partition(".")[0], []).append(form)
    return found


@cache
def _by_key(mnemonic: str) -> dict[_Key, list[Form]]:
    found: dict[_Key, list[Form]] = {}
    for form in _by_mnemonic().get(mnemonic, ()):
        found.setdefault(_key(form.opcode), []).append(form)
    return found


def forms_of(opcode: str) -> list[Form]:
    """Return the forms with this opcode, which differ in their operands. None, if the simulator does not know it."""
    key = _key(opcode)
    return _by_key(key[0]).get(key, [])


def relatives(opcode: str) -> list[str]:
    """Return the known opcodes of the same instruction."""
    return [form.opcode for form in _by_mnemonic().get(opcode.partition(".")[0], ())]
