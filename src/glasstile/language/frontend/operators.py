"""Python's operators and built-in functions, where an operand may be a run-time value."""

from __future__ import annotations

import builtins
import operator
from collections import deque
from collections.abc import Callable, KeysView, ValuesView
from functools import partial, reduce
from types import BuiltinMethodType
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.language.frontend import slots
from glasstile.language.ops import branches, debugging, loops, maths
from glasstile.language.tracer.state import Slot
from glasstile.language.tracer.tracing import current, in_kernel
from glasstile.language.tracer.values import Value, is_scalar, plain

OPERATORS = {
    **{"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv", "Mod": "mod", "Pow": "pow"},
    **{"LShift": "lshift", "RShift": "rshift", "BitOr": "or", "BitXor": "xor", "BitAnd": "and", "MatMult": "matmul"},
}


_VIEWS = dict | KeysView | ValuesView


def _is(a: Any, b: Any) -> Any:
    """`flag is True` compares a run-time bool, as it does one of Python's."""
    value, other = (a, b) if isinstance(a, Value) else (b, a)
    return value == other if isinstance(value, Value) and type(other) is bool and value.dtype == ir.BOOL else a is b


def _get(table: dict[Any, Any], key: Any, default: Any = None) -> Any:
    if not isinstance(key, Value) or isinstance(key.expr, ir.Const):
        return table.get(key, default)
    result = default
    for each, value in loops.expand(list(table.items())):
        if is_scalar(each):
            result = branches.choose_between(key == each, value, result)
    return result


def _has_attribute(holder: Any, name: str) -> bool:
    current().state.read_slot(holder, Slot(name, True), asks_if_present=True)
    return hasattr(holder, name)


def _get_attribute(holder: Any, name: str, *default: Any) -> Any:
    if default and not _has_attribute(holder, name):
        return getattr(holder, name, *default)
    return slots.read(current(), holder, Slot(name, True))


def _contains(item: Any, container: Any) -> Any:
    if isinstance(container, np.ndarray) and isinstance(item, Value):
        container = container.ravel().tolist()
    holds_values = isinstance(container, tuple | list) and any(isinstance(each, Value) for each in container)
    is_collection = isinstance(container, tuple | list | deque | set | frozenset | range | _VIEWS)
    if (isinstance(item, Value) and is_collection) or (is_scalar(item) and holds_values):
        return branches.Or(*(item == each for each in loops.expand(container)))
    return item in container


COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{"Eq": operator.eq, "NotEq": operator.ne, "Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt},
    **{"GtE": operator.ge, "Is": _is, "IsNot": lambda a, b: branches.Not(_is(a, b)), "In": _contains},
    "NotIn": lambda item, container: branches.Not(_contains(item, container)),
}


def _extreme(python: Callable[..., Any], ours: Callable[..., Any], beats: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*args: Any, key: Callable[[Any], Any] | None = None, **default: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else args
        keys = items if key is None else [key(each) for each in items]
        if not any(isinstance(each, Value) for each in keys):
            result = items[python(range(len(items)), key=keys.__getitem__)] if items else python(items, **default)
            return int(result) if hasattr(result, "const_name") else result  # it no longer stands for that `T.const`
        if key is None:
            return reduce(ours, items)
        best = items[0], keys[0]
        for rival in zip(items[1:], keys[1:]):
            best = branches.choose_between(beats(rival[1], best[1]), rival, best)
        return best[0]

    return extreme


def _or_at_run_time(python: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **keywords: (ours if any(isinstance(x, Value) for x in args) else python)(*args, **keywords)


def _quantifier(conjunction: bool) -> Callable[[Any], Any]:
    def quantify(items: Any) -> Any:
        """A generator runs only until the result is settled, as in Python."""
        iterator, ended = iter(items), []

        def following() -> Any:
            for item in iterator:
                return plain(branches.decide(item))
            ended.append(True)
            return conjunction

        result: Any = conjunction
        while not ended and branches.decide(result) is not (not conjunction):
            result = branches.logical_test(conjunction, partial(plain, result), following)
        return result

    return quantify


_BUILTINS: dict[Any, Callable[..., Any]] = {
    range: _or_at_run_time(range, loops.serial),
    min: _extreme(min, maths.min, operator.lt),
    max: _extreme(max, maths.max, operator.gt),
    int: _or_at_run_time(int, lambda value: value if value.dtype.is_integer else value.astype("int32")),
    float: _or_at_run_time(float, lambda value: value.astype("float64" if value.dtype == "float64" else "float32")),
    bool: _or_at_run_time(bool, lambda value: value != 0),
    round: _or_at_run_time(round, maths.round),
    all: _quantifier(True),
    any: _quantifier(False),
    hasattr: _has_attribute,
    getattr: _get_attribute,
    setattr: lambda holder, name, value: slots.write(current(), holder, Slot(name, True), value, names_it=False),
    print: debugging.python_print,
    builtins.breakpoint: lambda: debugging.breakpoint() if in_kernel() else builtins.breakpoint(),
}
_BY_IDENTITY = {id(python): ours for python, ours in _BUILTINS.items()}


def in_a_kernel(function: Any) -> Any:
    """Return the version of a built-in function that also takes run-time values, or else the function itself."""
    if type(function) is BuiltinMethodType and function.__name__ == "get" and isinstance(function.__self__, dict):
        return partial(_get, function.__self__)
    return _BY_IDENTITY.get(id(function), function)
