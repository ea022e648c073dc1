"""The value of an index expression, on ints or on NumPy arrays of them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from glasstile.ir.dtypes import BOOL, INT32, INT64, DType, finite_range, unsigned
from glasstile.ir.expr import DIVISIONS, Bounded, Const, Expr, Op, Var
from glasstile.ir.visit import subexpressions

_EXACT = (INT32, INT64)


class NotAnIndex(ValueError):
    """The expression reads memory, computes with floats, or uses a variable that has no value."""


def _truncdiv(a: Any, b: Any) -> Any:
    return abs(a) // abs(b) * (1 - 2 * ((a < 0) != (b < 0)))


def _select(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b) if isinstance(condition, np.ndarray) else a if condition else b


def _wrap(value: Any, dtype: DType) -> Any:
    if dtype.bits == 64 and isinstance(value, np.ndarray | np.generic):
        return value  # NumPy's own arithmetic has wrapped it
    least = finite_range(dtype)[0]
    wide = value.astype(np.int64) if isinstance(value, np.ndarray) else int(value)
    return (wide - least) % (1 << dtype.bits) + least


def _count(count: Any) -> Any:
    """A shift by a negative count moves every bit out, as one by a large count does."""
    return _select((count < 0) | (count > 64), 64, count)


_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "xor", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    **{"floormod": operator.mod, "and": operator.and_, "or": operator.or_, "not": operator.invert},
    **{"select": _select, "truncdiv": _truncdiv, "wrapped": lambda a: a},
    "shl": lambda a, count: a << _count(count),
    "shr": lambda a, count: a >> _count(count),
    "ceildiv": lambda a, b: (a + (b - 1)) // b if isinstance(b, int) and b > 0 else -(-a // b),
    "truncmod": lambda a, b: a - _truncdiv(a, b) * b,
    "min": lambda a, b: _select(a < b, a, b),
    "max": lambda a, b: _select(a < b, b, a),
}


def evaluate(expr: Expr | int, values: Mapping[Var, Any]) -> Any:
    """int32 and int64 arithmetic is exact, except under `wrapped`. That of the other integer types wraps."""
    if isinstance(expr, int):
        return expr
    known: dict[Expr, Any] = {}
    for node in subexpressions(expr):
        args = [known[arg] for arg in node.args]
        if node.dtype.is_float:
            raise NotAnIndex(node)
        match node:
            case Const(value):
                known[node] = value
            case Var() if node in values:
                known[node] = values[node]
            case Bounded():
                known[node] = args[0]
            case Op("cast") if node.dtype == BOOL:
                known[node] = args[0] != 0
            case Op("cast") if node.args[0].dtype.kind == "uint" and node.args[0].dtype.bits >= node.dtype.bits:
                known[node] = _wrap(args[0], node.dtype)
            case Op("cast") if node.dtype.bits >= min(node.args[0].dtype.bits, 32):
                known[node] = args[0] + 0
            case Op("not") if node.dtype == BOOL:
                known[node] = args[0] ^ True
            case Op("udiv" | "urem" as name):
                above, below = (_wrap(arg, unsigned(node.dtype.bits)) for arg in args)
                known[node] = above // below if name == "udiv" else above % below
            case Op(name) if name in DIVISIONS and isinstance(args[1], np.ndarray):
                with np.errstate(divide="ignore"):  # both sides of a choice are evaluated
                    known[node] = _OPERATORS[name](*args)
            case Op(name) if name in _OPERATORS:
                known[node] = _OPERATORS[name](*args)
            case _:
                raise NotAnIndex(node)
        if isinstance(node, Op) and node.dtype != BOOL and (node.name == "wrapped" or node.dtype not in _EXACT):
            known[node] = _wrap(known[node], node.dtype)
    return known[expr]
