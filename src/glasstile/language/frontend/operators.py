"""Python's operators and built-in functions, where an operand may be a run-time value."""

from __future__ import annotations

import builtins
import operator
import sys
from collections import deque
from collections.abc import Callable, KeysView, ValuesView
from functools import partial, reduce
from types import BuiltinMethodType
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.language.frontend import outside, slots
from glasstile.language.frontend.misuse import check_iterable
from glasstile.language.ops import branches, debugging, loops, maths
from glasstile.language.tracer.state import Slot
from glasstile.language.tracer.text import UnknownText, joined, unknown, unknown_characters
from glasstile.language.tracer.tracing import current, error, in_kernel
from glasstile.language.tracer.values import Value, is_scalar, number_type, plain

OPERATORS = {
    **{"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv", "Mod": "mod", "Pow": "pow"},
    **{"LShift": "lshift", "RShift": "rshift", "BitOr": "or", "BitXor": "xor", "BitAnd": "and", "MatMult": "matmul"},
}
_ORDERS = {"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge"}
_UNARY = {"USub": "neg", "UAdd": "pos", "Invert": "invert"}
_VIEWS = dict | KeysView | ValuesView


def binary(how: str, a: Any, b: Any, in_place: bool = False) -> Any:
    """The operator or comparison that the syntax tree calls `how`."""
    name = OPERATORS.get(how) or _ORDERS[how]
    if isinstance(a, str) and name == "mod":
        return _formatting(operator.mod)(a, b)
    attempts = [(a, f"__i{name}__", b)] * in_place + [(a, f"__{name}__", b)]
    attempts += [(b, f"__r{name}__", a)] * is_scalar(a)
    for holder, special, other in attempts:
        if (method := outside.special_method(holder, special)) is not None:
            is_overridden = type(b) is not type(a) and isinstance(b, type(a))  # a subclass on the right goes first
            if not is_overridden and (result := method(other)) is not NotImplemented:
                return result
        elif hasattr(type(holder), special) and not is_scalar(holder):
            break
    return getattr(operator, f"__{'i' * in_place}{name}__")(a, b)


def unary(how: str, operand: Any) -> Any:
    special = f"__{_UNARY[how]}__"
    if how == "Invert" and number_type(operand) is bool:
        raise error("type", "`~` on a Python bool gives -1 or -2, which are both true", "write `not`")
    method = outside.special_method(operand, special)
    return method() if method else getattr(operator, special)(operand)


def _is_instance(value: Any, kinds: Any) -> bool:
    kind = number_type(value)
    return isinstance(value, kinds) or (kind is not None and issubclass(kind, kinds))


def _type(value: Any, *rest: Any, **keywords: Any) -> Any:
    """A new class belongs to the module of the traced code that calls this."""
    if len(rest) == 2:
        rest = rest[0], {"__module__": sys._getframe(1).f_globals.get("__name__", "builtins"), **rest[1]}
    return number_type(value) or type(value, *rest, **keywords)


def _formatting(python: Callable[..., Any]) -> Callable[..., Any]:
    """Python's own formatting, whose result is not known if it shows a run-time value."""

    def formatted(*args: Any, **keywords: Any) -> Any:
        result = python(*args, **keywords)
        return unknown(result) if isinstance(result, str) and debugging.is_unknown([args, keywords]) else result

    return formatted


def _spelling(python: Callable[..., Any]) -> Callable[..., Any]:
    """`str`, `repr` or `format`. Of a run-time value they give what an f-string does."""

    def spelled(*args: Any, **keywords: Any) -> Any:
        if args and (number_type(args[0]) or (isinstance(args[0], UnknownText) and python is str)):
            return joined(debugging.field(args[0], -1, "".join(args[1:])))
        return _formatting(python)(*args, **keywords)

    return spelled


def _join(separator: str, items: Any) -> str:
    items = list(items)
    if not any(hasattr(each, "parts") and isinstance(each, str) for each in items):
        return separator.join(items)
    return joined(*[part for each in items for part in (separator, each)][1:])


def _reading_text(python: Callable[..., Any]) -> Callable[..., Any]:
    """A built-in function that looks into the strings that it is given."""

    def read(*args: Any, **keywords: Any) -> Any:
        for each in args:
            if isinstance(each, UnknownText):
                raise unknown_characters(each)
        return python(*args, **keywords)

    return read


def _asking(python: Callable[..., Any], special: str) -> Callable[..., Any]:
    """A built-in function that calls a special method of its one argument."""

    def ask(*args: Any, **keywords: Any) -> Any:
        method = outside.special_method(args[0], special) if len(args) == 1 and not keywords else None
        return method() if method else python(*args, **keywords)

    return ask


def _consuming(name: str, function: Callable[..., Any], iterables: slice) -> Callable[..., Any]:
    """A built-in function that iterates over those of its arguments. An error says which function it was."""

    def consume(*args: Any, **keywords: Any) -> Any:
        for each in (*args[iterables], keywords.get("iterable") if function is enumerate else None):
            if not (name == "reversed" and hasattr(type(each), "__reversed__")):
                check_iterable(each, f"in {name}()")
        return function(*args, **keywords)

    return consume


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
    if (method := outside.special_method(container, "__contains__")) is not None:
        return plain(branches.decide(method(item)))
    if isinstance(item, UnknownText):
        raise unknown_characters(item)
    if isinstance(container, np.ndarray) and isinstance(item, Value):
        container = container.ravel().tolist()
    holds_values = isinstance(container, tuple | list) and any(isinstance(each, Value) for each in container)
    is_collection = isinstance(container, tuple | list | deque | set | frozenset | range | _VIEWS)
    if (isinstance(item, Value) and is_collection) or (is_scalar(item) and holds_values):
        return branches.Or(*(item == each for each in loops.expand(container)))
    return item in container


COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{how: partial(binary, how) for how in _ORDERS},
    **{"Is": _is, "IsNot": lambda a, b: branches.Not(_is(a, b)), "In": _contains},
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
    int: _or_at_run_time(_reading_text(int), lambda x: x if x.dtype.is_integer else x.astype("int32")),
    float: _or_at_run_time(_reading_text(float), lambda x: x.astype("float64" if x.dtype == "float64" else "float32")),
    bool: _or_at_run_time(bool, lambda value: value != 0),
    round: _or_at_run_time(round, maths.round),
    all: _quantifier(True),
    any: _quantifier(False),
    isinstance: _is_instance,
    np.isscalar: lambda value: number_type(value) is not None or np.isscalar(value),
    type: _type,
    **{python: _spelling(python) for python in (str, repr, ascii, format)},
    **{python: _reading_text(python) for python in (ord, complex)},
    **{python: _asking(python, f"__{python.__name__}__") for python in (abs, iter, next, reversed)},
    map: lambda function, *items, **keywords: map(callable_for(function), *map(outside.iterable, items), **keywords),
    hasattr: _has_attribute,
    getattr: _get_attribute,
    setattr: lambda holder, name, value: slots.write(current(), holder, Slot(name, True), value, names_it=False),
    print: debugging.python_print,
    builtins.breakpoint: lambda: debugging.breakpoint() if in_kernel() else builtins.breakpoint(),
}
_ITERATED: dict[Any, slice] = {  # the arguments that each function iterates over
    **dict.fromkeys((enumerate, iter, reversed, sorted, sum, list, tuple, set, frozenset, dict), slice(1)),
    **{zip: slice(None), map: slice(1, None), filter: slice(1, None)},
}
_BUILTINS |= {each: _consuming(each.__name__, _BUILTINS.get(each, each), at) for each, at in _ITERATED.items()}
_BY_IDENTITY = {id(python): ours for python, ours in _BUILTINS.items()}


def callable_for(function: Any) -> Any:
    """Return what traced code calls in place of `function`. A built-in one comes to take run-time values too."""
    if id(function) in _BY_IDENTITY:
        return _BY_IDENTITY[id(function)]
    if isinstance(function, BuiltinMethodType):
        owner, name = function.__self__, function.__name__
        if name == "get" and isinstance(owner, dict):
            return partial(_get, owner)
        if isinstance(owner, str):
            is_format = name.startswith("format")
            return partial(_join, owner) if name == "join" else (_formatting if is_format else _reading_text)(function)
        return function
    return partial(outside.call, function) if outside.runs_users_code(function) else function
