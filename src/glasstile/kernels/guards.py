"""Whether all that a `gt.jit` function may have read while it was traced, apart from plain arguments, is unchanged.

That is its globals, its closure and the objects that it was given, and the same for each function that it may call.
The bytecode says which attributes of those are used. The check runs on every call, so it is compiled. For a body that
mentions `GAIN` and `config.tile.rows`, it is:

    c0["GAIN"] is c1 and c0["config"].tile.rows is c2
"""

from __future__ import annotations

import dis
import inspect
import operator
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, lru_cache
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from glasstile.diagnostics import CompileError
from glasstile.kernels.keys import argument_key, needs_guard, value_key
from glasstile.kernels.memo import ENVIRONMENT, remember
from glasstile.language.frontend import late_annotations, source, syntax
from glasstile.language.tracer import objects
from glasstile.language.tracer.objects import ATOMS, SEQUENCES, Origin, holds_state, origin_of
from glasstile.runtime.tensors import is_tensor

_ABSENT = object()
_LAYOUT = {"shape", "ndim", "size", "dim", "numel", "nbytes", "stride", "strides", "is_contiguous"}
_LAYOUT |= {"dtype", "itemsize", "element_size", "device", "is_cuda"}
_IS_NONE = "is None"  # as a last step: nothing else is asked of the value
_COMPARES_WITH_NONE = (None, "LOAD_CONST", "IS_OP")
_STATES = 64  # of a function's surroundings, whose kernels are found again when one comes back
_LONGEST_PATH = 400  # characters; a longer one is named, which keeps the expressions of a deep structure shallow


class _Use(NamedTuple):
    """A variable, and the attributes (as text) and constant keys (in a tuple) that are taken from it in a row."""

    is_global: bool
    name: str
    steps: tuple[str | tuple[Any], ...] = ()


@lru_cache(maxsize=1024)
def _uses(code: CodeType) -> tuple[_Use, ...]:
    """Return how a function, with those in it, uses its globals, its parameters and its closure."""
    found: list[_Use] = []
    instructions = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    cells = {*code.co_cellvars, *code.co_freevars}
    for at, each in enumerate(instructions):
        is_global = each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
        if is_global or ("LOAD" in each.opname and "DEREF" in each.opname):
            found.append(_Use(is_global, each.argval, _steps(instructions, at + 1)))
        elif "LOAD_FAST" in each.opname:  # one instruction may load two; a cell is loaded only to build a closure
            *first, last = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            found += [_Use(False, name) for name in first if name not in cells]
            found += [_Use(False, last, _steps(instructions, at + 1))] * (last not in cells)
    if not {"super", "locals", "vars", "eval"}.isdisjoint(code.co_names):
        found += [_Use(False, name) for name in (*code.co_varnames, *cells)]
    if "globals" in code.co_names:
        found += [_Use(True, each) for each in code.co_consts if isinstance(each, str)]
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        found += [use for use in _uses(inner) if use.is_global or use.name in inner.co_freevars]
    return tuple(dict.fromkeys(found))


def _annotation_uses(function: FunctionType) -> list[_Use]:
    """Return what the annotations in a kernel's or a factory's body use, of which the bytecode may have nothing."""
    names = {name for each in objects.nested_code(function.__code__) for name in each.co_names}
    if not names.isdisjoint(("Kernel", "prim_func", "const")):
        with suppress(CompileError):
            node = source.definition(function).node
            own = syntax.local_names(node).union(function.__code__.co_freevars)
            uses = (use for stmt in node.body for code in late_annotations.compiled(stmt) for use in _uses(code))
            return [use._replace(is_global=use.name not in own) for use in uses]
    return []


def _steps(instructions: list[dis.Instruction], at: int) -> tuple[str | tuple[Any], ...]:
    steps: list[str | tuple[Any]] = []
    while at + 1 < len(instructions):
        this, following = instructions[at : at + 2]
        if this.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append(this.argval)
        elif this.opname.endswith("_NONE") or (this.argval, this.opname, following.opname) == _COMPARES_WITH_NONE:
            return (*steps, _IS_NONE)
        elif this.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(this.argval) in (int, str):
            if following.opname != "BINARY_SUBSCR" and (following.opname, following.argrepr) != ("BINARY_OP", "[]"):
                break
            steps.append((this.argval,))
            at += 1
        else:
            break
        at += 1
    return tuple(steps)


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
    return isinstance(value, ATOMS) or (type(value) is tuple and all(map(_is_plain, value)))


@lru_cache(maxsize=256)
def _compiled(checks: tuple[str, ...]) -> CodeType:
    lines = "".join(f"\n  if not ({each}): return False" for each in checks)
    text = f"def holds():\n try:{lines}\n  return True\n except Exception: return False"
    with source.PARSING:
        return compile(text, "<guard>", "exec", dont_inherit=True)


class _Checks:
    """Collects the conditions. A `path` is the text of an expression that gives `value` now."""

    def __init__(self) -> None:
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
        for use in (*_uses(code), *_annotation_uses(function)):
            if use.is_global and use.name in scope:
                self.follow(f"{self.constant(scope)}[{use.name!r}]", scope[use.name], use.steps)
            elif not use.is_global and use.name in closure:
                self.follow(f"{self.constant(cells[use.name])}.cell_contents", closure[use.name], use.steps)
            elif not use.is_global and use.name in given:
                self.follow(*given[use.name], use.steps)
        self.same_object(f"{self.constant(function)}.__code__", code)  # a notebook's autoreload replaces it
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self.whole(f"{self.constant(function)}.{name}", getattr(function, name))
        for name, value in vars(function).items():
            self.whole(f"{self.constant(vars(function))}[{name!r}]", value)
        self._imports(code)
        self._environment(code)

    def _environment(self, code: CodeType) -> None:
        """Guard the environment variables that a function which reads some may name."""
        for each in objects.nested_code(code):
            for name in each.co_consts if not {"environ", "getenv"}.isdisjoint(each.co_names) else ():
                if isinstance(name, str) and name.isidentifier():
                    key = os.environ.encodekey(name)
                    self.whole(f"{self.constant(ENVIRONMENT)}.get({key!r})", ENVIRONMENT.get(key))

    def _imports(self, code: CodeType) -> None:
        """A module that the body imports counts with those of its attributes that the body may name."""
        names = [name for each in objects.nested_code(code) for name in each.co_names]
        for module in filter(holds_state, map(sys.modules.get, names)):
            for name in (each for each in names if each in vars(module)):
                self.whole(f"{self.constant(module)}.{name}", vars(module)[name])

    def follow(self, path: str, value: Any, steps: tuple[Any, ...]) -> None:
        """Guard what some attributes and keys, taken in a row, lead to."""
        for step in steps:
            if step is _IS_NONE:
                return self.require(f"{path} is {'' if value is None else 'not '}None")
            if is_tensor(value) and step in _LAYOUT:
                return self.require(f"layout({path}) == {self.constant(_layout(value))}")
            if isinstance(step, tuple):
                if type(value) not in (dict, list, tuple) or (part := _item(value, *step)) is _ABSENT:
                    break
                path, value = f"{path}[{step[0]!r}]", part
            elif not holds_state(value) or is_tensor(value):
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

    def whole(self, path: str, value: Any, is_named: bool = False) -> None:
        """Guard a value and all that it leads to. One that `is_named` in the code counts with a tensor's elements."""
        if _is_plain(value):
            if path != (name := self.constant(value)):
                self.require(f"{path} is {name} or equal({path}, {name})")
        elif is_tensor(value) or isinstance(value, objects.ARRAYS):
            self._tensor(path, value, is_named)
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
        """Weights and caches that merely hang on an object change at every step, and no trace reads them."""
        if is_tensor(value):
            self.require(f"layout({path}) == {self.constant(_layout(value))}")
        on_host = isinstance(value, objects.ARRAYS) or getattr(value, "is_cpu", False)
        is_readable = on_host or not any(extent > 1 for extent in getattr(value, "shape", ()))
        if is_named or (is_readable and not getattr(value, "requires_grad", False)):
            self.require(f"elements({path}) == {self.constant(_elements(value))}")

    def _parts(self, path: str, value: Any) -> None:
        if isinstance(value, ContextVar):
            return self.whole(f"{self.same_object(path, value)}.get(None)", value.get(None))
        if isinstance(value, objects.QUEUES):  # other threads fill it
            return None
        if not holds_state(value):
            inner = getattr(value, "__dict__", {}).get("__wrapped__")  # of a macro or of another `gt.jit` function
            return None if inner is None else self.whole(self.constant(inner), inner)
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
            for name, part in objects.attributes_of(value).items():
                self.whole(f"{self.constant(vars(value))}[{name!r}]", part)
        else:
            self._instance(path, value, contents)
        for other in filter(lambda each: not isinstance(each, Iterator), contents.others):
            self.whole(self.constant(other), other)

    def _instance(self, path: str, value: Any, contents: objects.Contents) -> None:
        kind = type(value)
        self.require(f"type({path}) is {self.constant(kind)}")
        if isinstance(value, set | frozenset):
            self.require(f"{path} == {self.constant(frozenset(value))}")
        elif isinstance(value, dict | MappingProxyType):
            self.require(f"all_equal({path}, {self.constant(tuple(value))})")
            self._values(path, f"{path}.values()", [(self.constant(key), part) for key, part in contents.items])
        elif isinstance(value, SEQUENCES):
            self._values(path, path, [(str(at), part) for at, part in contents.items])
        elif not contents.attributes and origin_of(kind) is not Origin.USER:  # its state cannot be seen
            self.require(f"{path} is {self.constant(value)} or {path} == {self.constant(value)}")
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
        self.renew()

    def renew(self) -> None:
        checks, function = _Checks(), self.function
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
        self.holds = checks.names["holds"]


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
        """
        with _lock:
            guards = [guard for each in {self, *_changing} for known in tuple(each._known.values()) for guard in known]
        valid = [each for each in guards if each.holds()]
        try:
            yield
        finally:
            stale = [each for each in valid if not each.holds()]
            for guard in stale:
                guard.renew()
            if any(each.function is self._function for each in stale):
                with _lock:
                    _changing.add(self)


_changing: WeakSet[Guards] = WeakSet()  # of the functions whose traces have changed what they read
_lock, _choosing = threading.Lock(), threading.RLock()
