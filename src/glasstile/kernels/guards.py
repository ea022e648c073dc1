"""Whether all that a `gt.jit` function may have read while it was traced, apart from plain arguments, is unchanged.

That is its globals, its closure and the objects that it was given, and the same for each function that it may call.
The bytecode says which attributes of those are used. The check runs on every call, so it is compiled. For a body that
mentions `GAIN` and `config.tile.rows`, it is:

    c0["GAIN"] is c1 and c0["config"].tile.rows is c2
"""

from __future__ import annotations

import inspect
import itertools
import operator
import os
import sys
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cached_property, lru_cache
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any
from weakref import WeakSet

import numpy as np

from glasstile.kernels.keys import argument_key, needs_guard, value_key
from glasstile.kernels.memo import ENVIRONMENT, remember
from glasstile.kernels.tensor_reads import noting_reads
from glasstile.kernels.uses import IS_NONE, annotation_uses, environment_names, uses_in
from glasstile.language.frontend import source
from glasstile.language.tracer import objects
from glasstile.language.tracer.objects import ATOMS, SEQUENCES, Origin, holds_state, origin_of
from glasstile.runtime.tensors import is_tensor

_ABSENT = object()
_LAYOUT = {"shape", "ndim", "size", "dim", "numel", "nbytes", "stride", "strides", "is_contiguous"}
_LAYOUT |= {"dtype", "itemsize", "element_size", "device", "is_cuda"}
_TORCH_SETTINGS = {"get_default_dtype", "get_default_device", "get_float32_matmul_precision", "is_grad_enabled"}
_TORCH_SETTINGS |= {"are_deterministic_algorithms_enabled", "is_autocast_enabled", "is_inference_mode_enabled"}
_INNER_FUNCTIONS = ("__wrapped__", "registry")  # of a macro, a `gt.jit` function or a `functools.singledispatch`
_STATES = 64  # of a function's surroundings, whose kernels are found again when one comes back
_LONGEST_PATH = 400  # characters; a longer one is named, which keeps the expressions of a deep structure shallow


def _equal(a: Any, b: Any) -> bool:
    """Whether two values without state make the same kernel. 1, 1.0 and True do not, nor do 0.0 and -0.0."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return repr(a) == repr(b) if isinstance(a, float | complex | np.generic) else isinstance(a, ATOMS) and a == b


def _all_equal(values: Any, saved: tuple[Any, ...]) -> bool:
    return len(values) == len(saved) and (all(map(operator.is_, values, saved)) or all(map(_equal, values, saved)))


def _layout(tensor: Any) -> tuple[Any, ...]:
    return argument_key(tensor), getattr(tensor, "device", None)


def _elements(tensor: Any) -> Any:
    """What changes with a tensor's elements. PyTorch counts the writes, but for tensors of its inference mode."""
    if isinstance(tensor, objects.ARRAYS):
        return tensor.tobytes() if isinstance(tensor, np.ndarray) else bytes(tensor)
    with suppress(AttributeError, RuntimeError):
        if tensor.is_cpu and tensor.numel() <= 4096:  # NumPy may write to it, which PyTorch does not count
            return repr(tensor.tolist())
        return tensor.data_ptr(), tensor._version
    return id(tensor)


def _is_plain(value: Any) -> bool:
    return (isinstance(value, ATOMS) and not holds_state(value)) or (
        type(value) is tuple and all(map(_is_plain, value))
    )


@lru_cache(maxsize=256)
def _compiled(checks: tuple[str, ...]) -> CodeType:
    lines = "".join(f"\n  if not ({each}): return False" for each in checks)
    text = f"def holds():\n try:{lines}\n  return True\n except Exception: return False"
    with source.PARSING:
        return compile(text, "<guard>", "exec", dont_inherit=True)


class _Checks:
    """Collects the conditions. A `path` is the text of an expression that gives `value` now.

    `unwatched` has the ids of the tensors whose elements do not count. It has none of those that were `read`.
    """

    def __init__(self, read: Collection[int]) -> None:
        self._read, self.unwatched = read, set[int]()
        self.checks: dict[str, None] = {}
        self.names: dict[str, Any] = {
            "equal": _equal,
            "all_equal": _all_equal,
            "layout": _layout,
            "elements": _elements,
        }
        self._constants: dict[int, str] = {}
        self._whole: dict[int, tuple[Any, str]] = {}
        self._functions: set[tuple[Any, ...]] = set()
        self._pending: list[Callable[[], None]] = []

    def constant(self, value: Any) -> str:
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self.names[name] = value
        return name

    def require(self, condition: str) -> None:
        self.checks[condition] = None

    def same_object(self, path: str, value: Any) -> str:
        if path != (name := self.constant(value)):
            self.require(f"{path} is {name}")
        return name

    def run(self) -> None:
        while self._pending:
            self._pending.pop()()

    def function(self, function: FunctionType, given: Mapping[str, tuple[str, Any]]) -> None:
        """Guard what a function uses. `given` has the path and the value of some of its parameters."""
        key = (function, *[(name, id(value)) for name, (_, value) in given.items()])
        if key in self._functions:
            for path, value in given.values():
                self.same_object(path, value)
            return
        self._functions.add(key)
        code, scope = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        closure = objects.closure_of(function)
        built_in, absent = function.__builtins__, set()  # type: ignore[attr-defined]
        for use in (*uses_in(code), *annotation_uses(function)):
            if use.is_global and use.name in scope:
                self.follow(f"{self.constant(scope)}[{use.name!r}]", scope[use.name], use.steps)
            elif use.is_global:
                absent.add(use.name)
                if use.name in built_in and getattr(built_in[use.name], "__module__", None) != "builtins":
                    self.follow(f"{self.constant(built_in)}[{use.name!r}]", built_in[use.name], use.steps)
            elif not use.is_global and use.name in closure:
                self.follow(f"{self.constant(cells[use.name])}.cell_contents", closure[use.name], use.steps)
            elif not use.is_global and use.name in given:
                self.follow(*given[use.name], use.steps)
        for name in sorted(absent):
            self.require(f"{name!r} not in {self.constant(scope)}")
        self.same_object(f"{self.constant(function)}.__code__", code)  # a notebook's autoreload replaces it
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self.whole(f"{self.constant(function)}.{name}", getattr(function, name))
        for name, value in vars(function).items():
            self.whole(f"{self.constant(vars(function))}[{name!r}]", value)
        self._imports(code, scope.get("__package__") or "")
        self._environment(code)

    def _environment(self, code: CodeType) -> None:
        """Guard the environment variables that a function names, or all of them if it computes a name."""
        for name in (name for each in objects.nested_code(code) for name in environment_names(each)):
            if name is None:
                self.require(f"{self.constant(ENVIRONMENT)} == {self.constant(dict(ENVIRONMENT))}")
            else:
                key = os.environ.encodekey(name)
                self.whole(f"{self.constant(ENVIRONMENT)}.get({key!r})", ENVIRONMENT.get(key))

    def _imports(self, code: CodeType, package: str) -> None:
        """A module that the body imports or names in a string counts with the attributes that the body may name."""
        codes = list(objects.nested_code(code))
        names = [name for each in codes for name in each.co_names]
        parents = ["", *itertools.accumulate(f"{each}." for each in package.split(".") if each)]
        spelled = {parent + name for parent in parents for name in names}
        if "" in names:  # as in `from . import settings`
            spelled.update(each.rstrip(".") for each in parents)
        if not {"import_module", "__import__", "modules"}.isdisjoint(names):
            spelled.update(text for each in codes for text in each.co_consts if isinstance(text, str))
        for module in filter(holds_state, map(sys.modules.get, sorted(spelled))):
            for name in (each for each in names if each in vars(module)):
                self.whole(f"{self.constant(module)}.{name}", vars(module)[name])

    def follow(self, path: str, value: Any, steps: tuple[Any, ...]) -> None:
        """Guard what some attributes and keys, taken in a row, lead to."""
        for at, step in enumerate(steps):
            if step is IS_NONE:
                return self.require(f"{path} is {'' if value is None else 'not '}None")
            if is_tensor(value) and step in _LAYOUT:
                return self.require(f"layout({path}) == {self.constant(_layout(value))}")
            if isinstance(step, tuple):
                if type(value) not in (dict, list, tuple) or (part := _item(value, *step)) is _ABSENT:
                    break
                path, value = f"{path}[{step[0]!r}]", part
            elif is_tensor(value):
                break
            elif not holds_state(value):
                self._setting(path, value, steps[at:])
                break
            elif (part := _stored(value, step)) is not _ABSENT:
                path, value = f"{path}.{step}", part
            elif (method := _method(value, step)) is not None:
                self.require(f"type({path}) is {self.constant(type(value))}")
                if hasattr(value, "__dict__") and not isinstance(inspect.getattr_static(value, step), cached_property):
                    self.require(f"{step!r} not in {path}.__dict__")
                self.same_object(f"{self.constant(type(value))}.{step}", getattr(type(value), step))
                return self.function(method, {method.__code__.co_varnames[0]: (path, value)})
            else:
                break
        self.whole(path, value, is_named=True)

    def _setting(self, path: str, value: Any, steps: tuple[Any, ...]) -> None:
        """Guard what a library's module or object gives, if that is a number, a string or a mode of PyTorch."""
        name = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
        if objects.is_ours(name) or _is_plain(value):
            return
        with suppress(Exception):  # such as in a branch that is never traced
            for step in itertools.takewhile(lambda each: each is not IS_NONE, steps):
                if isinstance(step, tuple):
                    path, value = f"{path}[{step[0]!r}]", value[step[0]]
                elif name == "torch" and step in _TORCH_SETTINGS:
                    return self.require(f"{path}.{step}() == {self.constant(getattr(value, step)())}")
                else:
                    path, value = f"{path}.{step}", getattr(value, step)
                if _is_plain(value):
                    return self.whole(path, value)

    def whole(self, path: str, value: Any, is_named: bool = False) -> None:
        """Guard a value and all that it leads to. One that `is_named` in the code counts with a tensor's elements."""
        if _is_plain(value):
            if path != (name := self.constant(value)):
                self.require(f"{path} is {name} or equal({path}, {name})")
        elif is_tensor(value) or isinstance(value, objects.ARRAYS):
            self._tensor(path, value, is_named)
            for each in objects.objects_in(value):
                self.whole(self.constant(each), each)
        elif id(value) in self._whole:
            self.require(f"{path} is {self._whole[id(value)][1]}")
        else:
            is_code = isinstance(value, FunctionType | type | ModuleType) or not holds_state(value)
            if is_code or len(path) > _LONGEST_PATH:
                path = self.same_object(path, value)
            if not isinstance(value, MethodType):  # each look-up makes a new one
                self._whole[id(value)] = value, path
            self._pending.append(lambda: self._parts(path, value))

    def _tensor(self, path: str, value: Any, is_named: bool) -> None:
        """Weights and caches that merely hang on an object change at every step, and few traces read them."""
        if is_tensor(value):
            self.require(f"layout({path}) == {self.constant(_layout(value))}")
        on_host = isinstance(value, objects.ARRAYS) or getattr(value, "is_cpu", False)
        is_readable = on_host or not any(extent > 1 for extent in getattr(value, "shape", ()))
        if is_named or id(value) in self._read or (is_readable and not getattr(value, "requires_grad", False)):
            self.require(f"elements({path}) == {self.constant(_elements(value))}")
        else:
            self.unwatched.add(id(value))

    def _parts(self, path: str, value: Any) -> None:
        if isinstance(value, ContextVar):
            return self.whole(f"{self.same_object(path, value)}.get(None)", value.get(None))
        if isinstance(value, objects.QUEUES):  # other threads fill it
            return None
        if type(value) is threading.local:
            return self._values(f"{path}.__dict__", None, [(repr(name), part) for name, part in vars(value).items()])
        if not holds_state(value):
            for name in _INNER_FUNCTIONS:
                if (inner := getattr(value, "__dict__", {}).get(name)) is not None:
                    self.whole(self.constant(inner), inner)
            return None
        if isinstance(value, FunctionType):
            return self.function(value, {})
        if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType) and holds_state(value.__func__):
            function = value.__func__
            self.same_object(f"{path}.__func__", function)
            owner = dict.fromkeys(function.__code__.co_varnames[:1], (f"{path}.__self__", value.__self__))
            return self.function(function, owner)
        contents = objects.contents_of(value)
        if isinstance(value, objects.CODE):
            self.require(f"{path} == {self.constant(value)}")
        elif isinstance(value, type | ModuleType):
            self.require(f"len({self.constant(vars(value))}) == {len(vars(value))}")
            for name, part in objects.attributes_of(value).items():
                self.whole(f"{self.constant(vars(value))}[{name!r}]", part)
        else:
            self._instance(path, value, contents)
        for other in filter(lambda each: not isinstance(each, Iterator), contents.others):
            self.whole(self.constant(other), other)

    def _instance(self, path: str, value: Any, contents: objects.Contents) -> None:
        kind = type(value)
        self.require(f"type({path}) is {self.constant(kind)}")
        if isinstance(value, ATOMS):
            self.require(f"{path} is {self.constant(value)} or equal({path}, {self.constant(value)})")
        elif isinstance(value, set | frozenset):
            self.require(f"{path} == {self.constant(frozenset(value))}")
        elif isinstance(value, dict | MappingProxyType):
            self.require(f"all_equal({path}, {self.constant(tuple(value))})")
            self._values(path, f"{path}.values()", [(self.constant(key), part) for key, part in contents.items])
        elif isinstance(value, SEQUENCES):
            self._values(path, path, [(str(at), part) for at, part in contents.items])
        elif not contents.attributes and origin_of(kind) is not Origin.USER:  # its state cannot be seen
            self.require(f"{path} is {self.constant(value)} or {path} == {self.constant(value)}")
        for member in filter(holds_state, value) if isinstance(value, set | frozenset | dict) else ():
            self.whole(self.constant(member), member)
        if hasattr(value, "__dict__"):
            self._values(f"{path}.__dict__", None, [(repr(name), part) for name, part in vars(value).items()])
        for name in objects.slot_names(kind):  # type: ignore[arg-type]
            if name in contents.attributes:
                self.whole(f"{path}.{name}", contents.attributes[name])
            else:
                self.require(f"not hasattr({path}, {name!r})")

    def _values(self, path: str, values: str | None, parts: list[tuple[str, Any]]) -> None:
        """Guard the items of a container. If there are many numbers, `values` gives them all, in order."""
        if len(parts) > 16 and values and all(_is_plain(part) for _, part in parts):
            return self.require(f"all_equal({values}, {self.constant(tuple(part for _, part in parts))})")
        self.require(f"len({path}) == {len(parts)}")
        for key, part in parts:
            self.whole(f"{path}[{key}]", part)


def _item(container: Any, key: Any) -> Any:
    with suppress(LookupError, TypeError):
        return container[key]
    return _ABSENT


def _stored(holder: Any, name: str) -> Any:
    """Return an attribute that is data, of the object or of its class. No function computes it."""
    found = inspect.getattr_static(holder, name, _ABSENT)
    if found is _ABSENT and origin_of(type(holder).__mro__[-2]) is Origin.INSTALLED:
        return getattr(holder, name, _ABSENT)  # as a PyTorch module keeps its parameters and its children
    is_own = isinstance(holder, ModuleType) or name in getattr(holder, "__dict__", ())
    if isinstance(found, MemberDescriptorType) or (is_own and not isinstance(holder, type)):
        return getattr(holder, name, _ABSENT)
    return _ABSENT if hasattr(type(found), "__get__") else found


def _method(holder: Any, name: str) -> FunctionType | None:
    """Return the user's function behind a method, a macro or a property, if it takes the object by name."""
    found = _ABSENT if isinstance(holder, type) else inspect.getattr_static(holder, name, _ABSENT)
    found = found.fget if isinstance(found, property) else found.func if isinstance(found, cached_property) else found
    found = vars(found)["__wrapped__"] if hasattr(type(found), "is_macro") else found
    return found if isinstance(found, FunctionType) and holds_state(found) and found.__code__.co_argcount else None


class Guard:
    """`holds()` says whether a trace of `function` would see what it saw when this was made.

    `given` has the arguments that are objects, by parameter. `others` are further objects that it may read.
    """

    holds: Callable[[], bool]

    def __init__(self, function: Any, given: Mapping[str, Any], others: Iterable[Any]) -> None:
        self.function, self._given, self._others = function, dict(given), tuple(others)
        self._read: set[int] = set()
        self.renew()

    def renew(self, read: Iterable[int] = ()) -> None:
        """Make it hold for the present state. From now on, the elements of the tensors with the ids `read` count."""
        self._read.update(read)
        checks, function = _Checks(self._read), self.function
        if isinstance(function, FunctionType):
            checks.function(function, {name: (checks.constant(value), value) for name, value in self._given.items()})
        is_direct = isinstance(function, FunctionType) and not hasattr(function, "__wrapped__")
        named = set(function.__code__.co_varnames) if is_direct else set()
        unfollowed = [value for name, value in self._given.items() if name not in named]
        for each in (function, *unfollowed, *self._others):
            if each is not function or not isinstance(each, FunctionType):
                checks.whole(checks.constant(each), each, is_named=True)
        checks.run()
        exec(_compiled(tuple(checks.checks)), checks.names)
        self.holds, self.unwatched = checks.names["holds"], checks.unwatched


class Guards:
    """The guards of one function. Each stands for one state of its surroundings, and so is part of a kernel's key."""

    def __init__(self, function: Any, others: Iterable[Any] = ()) -> None:
        self._function, self._others = function, tuple(others)
        self._known: dict[Hashable, tuple[Guard, ...]] = {}

    def present(self, arguments: Mapping[str, Any]) -> Guard:
        """Return a guard that holds now, for a call with these compile-time arguments. An earlier one is used again."""
        given = {name: value for name, value in arguments.items() if needs_guard(value)}
        key = value_key(given)
        with _choosing:
            known = self._known.get(key, ())
            guard = next((each for each in known if each.holds()), None)
            if guard is None:
                guard = Guard(self._function, given, self._others)
                remember(self._known, key, (guard, *known[: _STATES - 1]))
        return guard

    @contextmanager
    def excusing_own_changes(self) -> Iterator[None]:
        """Around a trace. What it changes itself, such as a counter or a cache, makes none of its kernels stale.

        Nor those of other functions whose traces change things, or two that share a counter would take turns for ever.
        A tensor that it takes numbers from counts with its elements afterwards.
        """
        with _lock:
            guards = [guard for each in {self, *_changing} for known in tuple(each._known.values()) for guard in known]
        valid = [each for each in guards if each.holds()]
        own, read = [each for each in valid if each.function is self._function and each.unwatched], dict[int, Any]()
        try:
            with noting_reads(read) if own else nullcontext():
                yield
        finally:
            stale = [each for each in valid if not each.holds()]
            for guard in (each for each in own if not each.unwatched.isdisjoint(read)):
                guard.renew(guard.unwatched.intersection(read))
            for guard in stale:
                guard.renew()
            if any(each.function is self._function for each in stale):
                with _lock:
                    _changing.add(self)


_changing: WeakSet[Guards] = WeakSet()  # of the functions whose traces have changed what they read
_lock, _choosing = threading.Lock(), threading.RLock()
