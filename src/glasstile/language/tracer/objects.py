"""What the user's Python objects hold: their items, their attributes, and the outer variables of their functions."""

from __future__ import annotations

import argparse
import array
import collections
import functools
import gc
import io
import queue
import random
import re
import sys
import sysconfig
import weakref
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from functools import lru_cache
from operator import length_hint
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

BODY = "<body>"  # a rewritten function's name for its `Body`; no program can spell it
ATOMS = (type(None), type(...), int, float, complex, str, bytes, range, np.generic, np.dtype, Enum)
SEQUENCES = (list, tuple, collections.deque)
ARRAYS = (np.ndarray, bytearray, array.array, memoryview)

_OUR_PACKAGES = ("glasstile", "tilelang", "tvm")
_SITE = re.compile(r"[/\\](site|dist)-packages[/\\]")
_RESERVED = re.compile(r"_.*_")  # the names that Python and `enum` keep for themselves
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")
_RECORDS = (SimpleNamespace, argparse.Namespace, collections.UserList, MutableMapping, weakref.ref)
_HOLDERS = (dict, MappingProxyType, set, frozenset, *SEQUENCES, *ARRAYS, *_RECORDS)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()), MappingProxyType)
QUEUES = (queue.Queue, queue.SimpleQueue)
_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType)
CODE = (FunctionType, *_METHODS, functools.partial, staticmethod, classmethod, property)
_GENERATORS = (Iterator, random.Random, np.random.Generator)
_STATEFUL = (*_HOLDERS, *_VIEWS, *QUEUES, *CODE, *_GENERATORS, ContextVar, type, ModuleType)


class Origin(Enum):
    USER = "the user's own code"
    INSTALLED = "an installed package"
    BUILT_IN = "Python or glasstile"


def origin_of(thing: FunctionType | type | ModuleType) -> Origin:
    if isinstance(thing, FunctionType):
        return origin_at(str(thing.__globals__.get("__name__")), thing.__code__.co_filename)
    if isinstance(thing, type) and thing.__module__ == "builtins" and "__module__" in vars(thing):
        return Origin.USER  # a class from `exec`, in a scope that has no name
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(thing.__module__)
    name = str(getattr(module, "__name__", ""))
    return origin_at(name, "<frozen" if name in sys.builtin_module_names else str(getattr(module, "__file__", "")))


def is_ours(module: str) -> bool:
    return module.partition(".")[0] in _OUR_PACKAGES


@lru_cache(maxsize=4096)
def origin_at(module: str, file: str) -> Origin:
    """Return whose code this is. An installed package that defines kernels counts as the user's own."""
    package = module.partition(".")[0]
    if is_ours(module):
        return Origin.USER if module == "glasstile.demo" else Origin.BUILT_IN
    if _SITE.search(file):
        return Origin.USER if package in _packages_with_kernels else Origin.INSTALLED
    return Origin.BUILT_IN if file.startswith(_STANDARD) and package != "__main__" else Origin.USER


_packages_with_kernels: set[str] = set()


def note_kernel(function: FunctionType) -> None:
    """Count the package that defines this kernel function as the user's own, even if it is installed."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package not in _packages_with_kernels:
        _packages_with_kernels.add(package)
        origin_at.cache_clear()


def is_rewritten(function: Any) -> bool:
    """Whether this is a function defined inside a kernel, whose reads and assignments the tracer sees."""
    return isinstance(function, FunctionType) and any(
        name.startswith(BODY[:-1]) for name in function.__code__.co_freevars
    )


@lru_cache(maxsize=1024)
def _may_hold_state(kind: type) -> bool:
    if issubclass(kind, ATOMS):  # but for the user's own subclass, with methods or attributes of its own
        own = [part for base in kind.__mro__ if origin_of(base) is Origin.USER for part in attributes_of(base).items()]
        has_methods = any(isinstance(part, CODE) and not name.startswith("_") for name, part in own)
        return has_methods or (origin_of(kind) is Origin.USER and not issubclass(kind, Enum))
    return issubclass(kind, _STATEFUL) or origin_of(kind) is not Origin.BUILT_IN


def holds_state(value: Any) -> bool:
    """Whether this, or something that it leads to, may change in a way that matters to a kernel."""
    if isinstance(value, FunctionType | type | ModuleType):
        return origin_of(value) is Origin.USER
    if isinstance(value, io.IOBase):  # what is written to a stream cannot come back
        is_in_memory = isinstance(value, io.StringIO | io.BytesIO) and value not in (sys.stdout, sys.stderr)
        return not value.closed and (is_in_memory or getattr(value, "mode", None) in ("r", "rb", "rt"))
    return _may_hold_state(type(value))  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def slot_names(kind: type) -> tuple[str, ...]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType))


def attributes_of(value: Any) -> dict[str, Any]:
    """Return the attributes that an object stores itself, in its dictionary or in slots."""
    found = dict(getattr(value, "__dict__", ()))
    if isinstance(value, type | ModuleType):
        return {name: each for name, each in found.items() if not _RESERVED.fullmatch(name) or isinstance(each, CODE)}
    for name in slot_names(type(value)):  # type: ignore[arg-type]
        with suppress(AttributeError):
            found[name] = getattr(value, name)
    return found


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the variables of enclosing functions that have a value."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of the functions, classes and comprehensions in it."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from nested_code(each)


@lru_cache(maxsize=1024)
def _mentioned(code: CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for each in nested_code(code) for name in each.co_names))


def _outer_variables(function: FunctionType) -> dict[str, Any]:
    names = _mentioned(function.__code__)
    found = {name: function.__globals__[name] for name in names if name in function.__globals__} | closure_of(function)
    # What evaluates a class's annotations or type parameters holds the class's own dictionary, where Python keeps its
    # caches, such as `__slotnames__` and `__annotations_cache__`. The user's part of it is watched through the class.
    found.pop("__classdict__", None)
    for name, module in list(found.items()):
        if isinstance(module, ModuleType) and holds_state(module):
            found |= {f"{name}.{each}": vars(module)[each] for each in names if each in vars(module)}
    return found


def functions_in(value: Any) -> list[Any]:
    """Return what a call of a method, a partial function or a descriptor involves."""
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, property):
        return [value.fget, value.fset]
    return [getattr(value, name) for name in ("__func__", "__self__") if hasattr(value, name)]


class Contents(NamedTuple):
    """One level of an object. `position` stands for what has no parts: an array's bytes, an iterator's progress."""

    items: list[tuple[Any, Any]]
    attributes: dict[str, Any]
    position: Any = None
    others: tuple[Any, ...] = ()  # reachable from it, but not replaceable

    def parts(self) -> list[Any]:
        return [*(value for _, value in self.items), *self.attributes.values(), *self.others]


def contents_of(value: Any) -> Contents:
    """Return a copy of one level of something that `holds_state`."""
    if isinstance(value, FunctionType):
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        outer = {} if is_rewritten(value) else _outer_variables(value)
        return Contents([], outer | vars(value), others=defaults)
    if isinstance(value, CODE):
        return Contents([], {}, others=tuple(functions_in(value)))
    if isinstance(value, ModuleType):
        return Contents([], {})
    if isinstance(value, type):
        return Contents([], attributes_of(value), others=value.__bases__)
    items: list[tuple[Any, Any]] = []
    if isinstance(value, dict | MappingProxyType):
        is_plain = isinstance(value, dict) and not isinstance(value, collections.OrderedDict)
        items = list(dict.items(value) if is_plain else value.items())  # type: ignore[arg-type]
    elif isinstance(value, SEQUENCES):
        items = list(enumerate(value))
    return Contents(items, attributes_of(value), _position(value), (type(value), *_sources(value), *objects_in(value)))


def objects_in(value: Any) -> list[Any]:
    """Return the elements of a NumPy array of objects, and nothing for any other value."""
    return list(value.flat) if isinstance(value, np.ndarray) and value.dtype == object else []


def _position(value: Any) -> Any:
    if isinstance(value, ARRAYS):
        return value.tobytes() if isinstance(value, np.ndarray) else bytes(value)
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        return frame and (frame.f_lasti, [x if isinstance(x, int) else id(x) for x in frame.f_locals.values()])
    if isinstance(value, random.Random | np.random.Generator):
        return value.getstate() if isinstance(value, random.Random) else repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state(legacy=False))
    if isinstance(value, QUEUES):
        return value.qsize()
    if isinstance(value, ContextVar):
        return id(value.get(None))
    if isinstance(value, io.IOBase):
        with suppress(OSError, ValueError):
            return value.tell()
        return -1
    if isinstance(value, Iterator):
        return length_hint(value)
    return getattr(value, "_version", None) if hasattr(type(value), "__dlpack__") else None


def _sources(value: Any) -> list[Any]:
    """The iterators that an `enumerate`, a `zip`, a `map` or a `filter` draws from.

    For a generator, it is its variables too. For a view, it is the dictionary, and for a weak reference its object.
    """
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, _VIEWS):
        return gc.get_referents(value)
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        if frame is None or any(name.startswith(BODY[:-1]) for name in frame.f_locals):  # its reads are seen
            return [value.gi_yieldfrom]
        return [value.gi_yieldfrom, *frame.f_locals.values(), *map(frame.f_globals.get, _mentioned(frame.f_code))]
    return list(value.__reduce__()[1]) if isinstance(value, enumerate | zip | map | filter) else []


def parts_of(root: Any) -> list[Any]:
    """Return `root` and all the data that it holds, at any depth."""
    return [root, *(part for _, contents in reachable(root, through_code=False) for part in contents.parts())]


def reachable(root: Any, through_code: bool = True) -> Iterator[tuple[Any, Contents]]:
    """Yield each object with state that `root` leads to, once, with its contents."""
    seen: dict[int, Any] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) in seen or not holds_state(value) or (not through_code and isinstance(value, (*CODE, type))):
            continue
        seen[id(value)] = value
        contents = contents_of(value)
        yield value, contents
        pending += contents.parts()
