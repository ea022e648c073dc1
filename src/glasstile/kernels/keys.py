"""Keys for Python values. Equal keys make the same kernel, so 1, 1.0 and True differ, as do 0.0 and -0.0."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from glasstile.language.tracer.values import Value
from glasstile.runtime.tensors import describe, is_tensor

_DEPTH = 6  # of the attributes and items that are followed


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
    """Of a run-time argument: all about it that a trace can see."""
    try:
        return value.shape, value.stride(), value.dtype
    except (AttributeError, RuntimeError):  # it is no dense tensor of PyTorch's
        return _tensor_key(value) if is_tensor(value) else type(value)


def tensor_or_value_key(value: Any) -> Any:
    if type(value) is int:
        return value
    return argument_key(value) if is_tensor(value) else value_key(value)


def value_key(value: Any, depth: int = _DEPTH) -> Any:
    """Of a compile-time value. An object counts with its present attributes, so that a change to one is noticed."""
    kind = type(value)
    if kind is int or kind is bool or value is None or isinstance(value, str | Enum):
        return kind, value
    if isinstance(value, float | np.generic):
        return kind, repr(value)
    if isinstance(value, Value):
        return kind, value.expr
    if isinstance(value, type | ModuleType | FunctionType) or not depth:
        return _Same(value)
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
    if dataclasses.is_dataclass(value):
        return kind, *[value_key(getattr(value, each.name, None), depth - 1) for each in dataclasses.fields(value)]
    return _object_key(value, depth)


def _object_key(value: Any, depth: int) -> Any:
    attributes = getattr(value, "__dict__", {}).items()
    public = [
        (name, each) for name, each in attributes if not name.startswith("_") or isinstance(each, int | float | str)
    ]
    state = [(name, argument_key(x) if hasattr(x, "__dlpack__") else value_key(x, depth // 2)) for name, x in public]
    try:
        hash(value)
    except TypeError:
        return _Same(value), *state
    return type(value), value, *state
