"""What an expression makes of a few bits of one word, found by trying every value of those bits.

    float16(((word >> 4 * k & 15) ^ 8) - 8)      ->      Field(word, start=4 * k, values=[0, 1, ..., 7, -8, ..., -1])

So it does not matter how a weight is decoded: by shifts, divisions, selects, sign extension or the bits of a float.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from glasstile import ir
from glasstile.arith import Facts
from glasstile.diagnostics.frozen import frozen_by_identity
from glasstile.isa import scalar

_MOST_BITS = 8
_MOST_NODES = 96
_WORD_BITS = 32


@frozen_by_identity
class Field:
    """The bits of the integer `word` from `start` on, which index `values`. They lie within 32 bits."""

    word: ir.Expr
    start: ir.Expr
    values: NDArray[np.float64]

    @property
    def bits(self) -> int:
        return len(self.values).bit_length() - 1


def _ones(dtype: ir.DType) -> int:
    return (1 << dtype.bits) - 1


def _power(expr: ir.Expr) -> int | None:
    number = ir.as_int(expr)
    return number.bit_length() - 1 if number and number > 0 and number & (number - 1) == 0 else None


def _extended(mask: int, dtype: ir.DType) -> int:
    """Return the bits of an integer that decide those under `mask`, which may reach into its sign extension."""
    signed = dtype.kind == "int" and mask > _ones(dtype)
    return mask & _ones(dtype) | signed << dtype.bits - 1


def _needed(node: ir.Op, mask: int) -> list[int]:
    """Return the bits of each operand that decide the bits of `node` under `mask`."""
    everything = [_ones(arg.dtype) for arg in node.args]
    if not node.dtype.is_integer or not all(arg.dtype.is_integer for arg in node.args):
        return everything
    last = node.args[-1]
    count = ir.as_int(last) if node.name in ("shl", "shr") else _power(last)
    match node.name:
        case "cast" | "bitcast" | "wrapped":
            return [_extended(mask, last.dtype)]
        case "and":
            return [mask & (arg.value if isinstance(arg, ir.Const) else -1) for arg in reversed(node.args)]
        case "or" | "xor" | "not":
            return [mask] * len(node.args)
        case "shr" | "floordiv" if count is not None and 0 <= count < node.dtype.bits:
            return [_extended(mask << count, node.dtype), 0]
        case "shl" | "mul" if count is not None and count >= 0:
            return [mask >> count, 0]
        case "floormod" if count is not None:
            return [mask & (1 << count) - 1, 0]
        case "add" | "sub" | "mul" | "neg":
            return [(1 << mask.bit_length()) - 1] * len(node.args)
    return everything


def _is_source(node: ir.Expr) -> bool:
    """A value that is not looked into: a load, a variable, or a shift by a variable count."""
    shifts = isinstance(node, ir.Op) and node.name in ("shl", "shr") and bool(node.args[1].vars)
    return shifts or not isinstance(node, ir.Op | ir.Const)


def _nodes(expr: ir.Expr) -> list[ir.Expr]:
    """Return the nodes down to the sources, operands first."""
    found: dict[ir.Expr, None] = {}

    def visit(node: ir.Expr) -> None:
        if node not in found:
            for arg in () if _is_source(node) else node.args:
                visit(arg)
            found[node] = None

    visit(expr)
    return list(found)


def has_integers(expr: ir.Expr) -> bool:
    """Whether it computes with integers other than the indices of its loads."""
    return any(node.dtype.is_integer for node in _nodes(expr))


def _tabulated(nodes: list[ir.Expr], source: ir.Expr, first: int, bits: int) -> NDArray[np.float64]:
    known: dict[ir.Expr, Any] = {source: (np.arange(1 << bits) << first).astype(source.dtype.numpy)}
    with np.errstate(all="ignore"):
        for node in nodes:
            if isinstance(node, ir.Const):
                known[node] = np.full(1 << bits, node.value, node.dtype.numpy)
            elif isinstance(node, ir.Op) and node is not source:
                known[node] = scalar.meaning(node)(*(known[arg] for arg in node.args))
        return known[nodes[-1]].astype(np.float64)


def _as_signed(count: ir.Expr) -> ir.Expr | None:
    """Return a shift's count computed in int32. It is the same if it is a valid count, whatever wraps on the way."""
    if count.dtype == ir.INT32 or isinstance(count, ir.Const):
        return ir.cast(count, ir.INT32)
    if not isinstance(count, ir.Op):
        return None
    if count.name == "cast":
        return count.args[0] if count.args[0].dtype == ir.INT32 else None
    args = [signed for arg in count.args if (signed := _as_signed(arg)) is not None]
    return ir.op(count.name, *args) if count.name in ir.POLYNOMIAL and len(args) == len(count.args) else None


def _unshifted(field: Field, facts: Facts) -> Field | None:
    """Return a field of a word that is shifted by a variable count as one of the word itself."""
    if not isinstance(shift := field.word, ir.Op) or (count := _as_signed(shift.args[1])) is None:
        return None
    word, start = shift.args[0], facts.simplify(field.start + count if shift.name == "shr" else field.start - count)
    (fewest, most), (first, last) = facts.bounds(count), facts.bounds(start)
    if fewest < 0 or most >= word.dtype.bits or first < 0 or last + field.bits > _WORD_BITS:
        return None
    while isinstance(word, ir.Op) and word.name == "cast" and last + field.bits <= word.dtype.bits:
        if not (inner := word.args[0]).dtype.is_integer or inner.dtype.bits > _WORD_BITS:
            break
        word = inner
    return Field(word, start, field.values)


def field_of(expr: ir.Expr, facts: Facts) -> Field | None:
    """Return `expr` as a table, if it depends on nothing but up to 8 adjacent bits of one integer."""
    nodes = _nodes(expr)
    sources = list(filter(_is_source, nodes))
    if len(sources) != 1 or len(nodes) > _MOST_NODES:
        return None
    (source,), masks = sources, {expr: _ones(expr.dtype)}
    if not source.dtype.is_integer or source.dtype.bits > _WORD_BITS:
        return None
    for node in reversed(nodes):
        if isinstance(node, ir.Op) and node is not source:
            for arg, mask in zip(node.args, _needed(node, masks[node])):
                masks[arg] = masks.get(arg, 0) | mask
    first = (masks[source] & -masks[source]).bit_length() - 1
    if first < 0 or (bits := masks[source].bit_length() - first) > _MOST_BITS:
        return None
    values = _tabulated(nodes, source, first, bits)
    while len(values) > 2 and values[::2].tobytes() == values[1::2].tobytes():  # bits that turn out not to matter
        values, first = values[::2], first + 1
    while len(values) > 2 and values[: len(values) // 2].tobytes() == values[len(values) // 2 :].tobytes():
        values = values[: len(values) // 2]
    field = Field(source, ir.Const(first), values)
    return _unshifted(field, facts) or field


def as_integers(values: NDArray[np.float64]) -> tuple[int, int] | None:
    """Return `(flip, offset)` if the value of each code is `(code ^ flip) - offset`. Two's complement is one such."""
    flip, least, codes = int(values.argmin()), float(values.min()), np.arange(len(values))
    is_linear = least.is_integer() and values.tobytes() == ((codes ^ flip) + (least + 0.0)).tobytes()
    return (flip, -int(least)) if is_linear else None


def as_floats(values: NDArray[np.float64], dtype: ir.DType) -> tuple[int, float] | None:
    """Return `(place, factor)` if the codes are small floats, such as E2M1.

    A code's top bit is then the sign, and the others, at `place` in a 16-bit float, give its value over `factor`.
    """
    half = len(values) // 2
    magnitudes = np.arange(half)
    for place in range(dtype.bits - half.bit_length() + 1) if half > 1 else ():
        words = np.concatenate([magnitudes << place, magnitudes << place | 1 << dtype.bits - 1]).astype(np.uint16)
        with np.errstate(all="ignore"):
            small = words.view(dtype.numpy).astype(np.float64)
            factor = float(values[1] / small[1])
            if (small * factor).tobytes() == values.tobytes() and ir.representable(factor, dtype) == factor:
                return place, factor
    return None
