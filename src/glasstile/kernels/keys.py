"""Keys for Python values. Equal keys make the same kernel, so 1, 1.0 and True differ, as do 0.0 and -0.0.

Numbers, containers and dataclasses count by value. Any other object counts by identity, and a `guards.Guard` notices
when it changes.
"""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Mapping
from enum import Enum
from types import MethodType
from typing import Any

import numpy as np

from glasstile.language.tracer.objects import attributes_of, holds_state, objects_in
from glasstile.language.tracer.values import Value
from glasstile.runtime.tensors import describe, is_tensor

_DEPTH = 6  # of the containers that count by value; one may hold itself


class _Same:
    """Equal only for the very same object, which it keeps alive."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _tensor_key(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.shape, value.strides, value.dtype
    described = describe(value)
    return described and (described.shape, described.strides, described.dtype)


def argument_key(value: Any) -> Any:
    """Return a key for a run-time argument, which holds all that a trace can see of it."""
    try:
        return value.shape, value.stride(), value.dtype
    except (AttributeError, RuntimeError):  # it is no dense tensor of PyTorch's
        return _tensor_key(value) if is_tensor(value) else type(value)


def tensor_or_value_key(value: Any) -> Any:
    if type(value) is int:
        return value
    return argument_key(value) if is_tensor(value) else value_key(value)


def value_key(value: Any, depth: int = _DEPTH) -> Any:
    """Return a key for a compile-time value."""
    kind = type(value)
    if kind is int or kind is bool or value is None or isinstance(value, str | Enum):
        return kind, value
    if isinstance(value, float | np.generic):
        return kind, repr(value)
    if isinstance(value, Value):
        return kind, value.expr
    if isinstance(value, type) or not depth:
        return _Same(value)
    if hasattr(kind, "__dataclass_fields__"):
        return kind, *_attribute_keys(value, depth)
    if isinstance(value, tuple | list):
        return kind, *[value_key(each, depth - 1) for each in value]
    if isinstance(value, Mapping):
        return kind, *[(value_key(name, depth - 1), value_key(each, depth - 1)) for name, each in value.items()]
    if isinstance(value, set | frozenset):
        return kind, frozenset(value_key(each, depth - 1) for each in value)
    if isinstance(value, np.ndarray):
        return kind, _tensor_key(value), hashlib.sha256(value.tobytes()).digest()
    if is_tensor(value):
        return _Same(value), _tensor_key(value), getattr(value, "_version", None)
    if isinstance(value, MethodType):
        return _Same(value.__func__), value_key(value.__self__, depth - 1)
    if kind.__eq__ is object.__eq__ or kind.__hash__ is None or kind is memoryview:
        return _Same(value)
    return kind, value, *(_attribute_keys(value, depth) if holds_state(value) else ())


def _attribute_keys(value: Any, depth: int) -> list[Any]:
    return [(name, value_key(each, depth - 1)) for name, each in attributes_of(value).items()]


def needs_guard(value: Any, depth: int = _DEPTH) -> bool:
    """Whether a trace may read more of a compile-time value than its key shows."""
    if type(value) in (tuple, list, dict, set, frozenset) and depth:
        return any(needs_guard(each, depth - 1) for each in (*value, *(value.values() if type(value) is dict else ())))
    if type(value) is threading.local or objects_in(value):
        return True
    return not is_tensor(value) and (holds_state(value) or "__wrapped__" in getattr(value, "__dict__", ()))
