"""Comparison and selection (PTX ISA, "Comparison and Selection Instructions", and their half precision forms)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from glasstile.isa.machine import Array
from glasstile.isa.nvidia.ptx.bits import BITS, LOGIC
from glasstile.isa.nvidia.ptx.form import SINCE_HOPPER, Form, opcode, paired, split_bits, storage, times, variants
from glasstile.isa.nvidia.ptx.integers import INTEGERS
from glasstile.isa.nvidia.ptx.rounding import FORMATS, format_of

Test = Callable[[Array, Array], Array]

_ORDERED: dict[str, Test] = {
    "eq": np.equal, "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def _compare_floats(name: str, kind: str, flush: bool, a: Array, b: Array) -> Array:
    x, y = (format_of(kind).decode(each, flush) for each in (a, b))
    unordered = np.isnan(x) | np.isnan(y)
    if name in ("nan", "num"):
        return unordered == (name == "nan")
    return _ORDERED[name[:2]](x, y) | (unordered & name.endswith("u"))


def _tests(kind: str, ftz: str = "") -> dict[str, Test]:
    """Return the comparisons of one type; of one half, for a pair."""
    if "f" in kind:
        names = [*_ORDERED, *(f"{name}u" for name in _ORDERED), "num", "nan"]
        return {name: partial(_compare_floats, name, kind, bool(ftz)) for name in names}
    if kind[0] == "b":
        return {name: _ORDERED[name] for name in ("eq", "ne")}
    return _ORDERED | ({name: _ORDERED[same] for name, same in _UNSIGNED.items()} if kind[0] == "u" else {})


def _set_predicates(test: Test, logic: str, a: Array, b: Array, *other: Array) -> list[Array]:
    holds = test(a, b)
    return [LOGIC[logic](each, *other) if logic else each for each in (holds, ~holds)]


def _set_each_half(test: Test, a: Array, b: Array) -> list[Array]:
    return [test(x, y) for x, y in zip(split_bits(a, 2), split_bits(b, 2))]


def _set(test: Test, result: str, a: Array, b: Array) -> Array:
    """Give the meaning of `set`, where true is 1.0 in a float and all ones in an integer."""
    true = FORMATS[result].encode(np.ones(1)) if result in FORMATS else ~np.zeros(1, storage(result))
    return true * test(a, b)


def _by_sign(test: Test, a: Array, b: Array, c: Array) -> Array:
    return np.where(test(c, np.zeros(1, c.dtype)), a, b)


def forms() -> Iterator[Form]:
    for kind, ftz, logic in (
        *variants(f"{BITS} {INTEGERS} f32 f64", "-", "-"),
        *variants("f32", "ftz", "-"),
        *variants("b32 u32 s32 u64 s64 f32", "-", "and or xor"),
    ):
        for name, test in _tests(kind, ftz).items():
            operands = times(2, kind) + " pred" * bool(logic)
            meaning = partial(_set_predicates, test, logic)
            yield Form(opcode("setp", name, logic, ftz, kind), "pred|pred", operands, meaning)
    for kind, result in variants("u32 s32 f32", "u32 s32 f32"):
        for name, test in _tests(kind).items():
            yield Form(f"set.{name}.{result}.{kind}", result, times(2, kind), partial(_set, test, result))
    for kind, needs in (("f16", None), ("bf16", SINCE_HOPPER)):
        pair = f"{kind}x2"
        for name, test in _tests(kind).items():
            yield Form(f"setp.{name}.{kind}", "pred", times(2, kind), test, needs)
            yield Form(f"setp.{name}.{pair}", "pred|pred", times(2, pair), partial(_set_each_half, test), needs)
            for result, half in ((pair, kind), ("u32", "u16")):
                meaning = paired(partial(_set, test, half))  # type: ignore[assignment]
                yield Form(f"set.{name}.{result}.{pair}", result, times(2, pair), meaning, needs)
    for kind in f"{BITS} {INTEGERS} f32 f64".split():
        yield Form(f"selp.{kind}", kind, f"{kind} {kind} pred", lambda a, b, choice: np.where(choice, a, b))
        for sign in ("s32", "f32"):
            yield Form(f"slct.{kind}.{sign}", kind, f"{kind} {kind} {sign}", partial(_by_sign, _tests(sign)["ge"]))
