"""Calls from traced code to the user's functions that were defined outside the kernel, special methods included.

One that can reach a run-time value or a buffer is traced, like one defined inside. Plain Python would take
`old = self.total` for the variable itself, and `self.total += x` for a new attribute. Any other runs as it is, and so
does one whose source Python has not kept.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any

from glasstile.diagnostics import CompileError
from glasstile.language.frontend import caches, rewriter, source
from glasstile.language.tracer.objects import BODY, closure_of, holds_state, is_rewritten, reachable
from glasstile.language.tracer.tracing import Tracer, active
from glasstile.language.tracer.values import Addressable, varies
from glasstile.language.tracer.variables import read_copied_variables
from glasstile.language.tracer.vectors import Vector


def is_traced(function: Any) -> bool:
    """Whether the tracer sees the body of this function or method."""
    function = getattr(function, "__func__", function)
    return is_rewritten(function) or hasattr(type(function), "is_macro")


def runs_users_code(function: Any) -> bool:
    """Whether this is a function, a class or a callable object of the user's, whose body the tracer does not see."""
    if isinstance(function, BuiltinFunctionType) or is_traced(function):
        return False
    function = getattr(function, "__func__", function)
    return holds_state(function) or holds_state(getattr(function, "__wrapped__", None))


def _is_plain(function: Any) -> bool:
    return isinstance(function, FunctionType) and holds_state(function) and not is_rewritten(function)


def _is_run_time(value: Any) -> bool:
    return isinstance(value, Addressable | Vector) or varies(value)


@lru_cache(maxsize=256)
def _code(definition: source.Definition, original: CodeType) -> CodeType:
    with source.PARSING:
        return rewriter.rewrite_as_helper(definition.node, definition.owner, original)


def _rewritten(tracer: Tracer, function: FunctionType) -> FunctionType | None:
    """Return the function as if it were defined in a kernel, or `None` if Python has no source for it."""
    try:
        definition = source.definition(function, is_helper=True)
    except CompileError:
        return None
    code = _code(definition, function.__code__)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    cells[BODY] = CellType(tracer.new_body(definition.text))
    closure = tuple(cells[name] for name in code.co_freevars)
    traced = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    traced.__kwdefaults__ = function.__kwdefaults__
    return traced


def rewrapped(outer: Any, core: Callable[..., Any]) -> Callable[..., Any]:
    """Return a copy of a decorated function in which `core` stands for the innermost one."""
    if isinstance(outer, MethodType):
        return MethodType(rewrapped(outer.__func__, core), outer.__self__)
    if not hasattr(outer, "__wrapped__"):
        return core
    inner, old = rewrapped(outer.__wrapped__, core), getattr(outer, "__closure__", None) or ()
    if not any(cell.cell_contents is outer.__wrapped__ for cell in old):
        return inner
    cells = tuple(CellType(inner) if cell.cell_contents is outer.__wrapped__ else cell for cell in old)
    copy = FunctionType(outer.__code__, outer.__globals__, outer.__name__, outer.__defaults__, cells)
    copy.__kwdefaults__ = outer.__kwdefaults__
    return copy


def _constructed(kind: type, initialise: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    made: Any = object.__new__(kind)
    initialise(made, *args, **keywords)
    return made


def _traced_form(tracer: Tracer, callee: Any) -> Any:
    """Return `callee` with the user's function behind it rewritten, or `None` if there is no such function."""
    if _is_plain(callee):
        return _rewritten(tracer, callee)
    if isinstance(callee, FunctionType):  # a library's decorator, such as `contextmanager`
        inner = getattr(callee, "__wrapped__", None)
        is_enclosed = _is_plain(inner) and any(each is inner for each in closure_of(callee).values())
        traced = _traced_form(tracer, inner) if is_enclosed else None
        return traced and rewrapped(callee, traced)
    if isinstance(callee, MethodType):
        traced = _traced_form(tracer, callee.__func__)
        return traced and MethodType(traced, callee.__self__)
    if type(callee) is partial:
        traced = _traced_form(tracer, callee.func)
        return traced and partial(traced, *callee.args, **callee.keywords)
    is_usual_class = type(callee).__call__ is type.__call__ and callee.__new__ is object.__new__
    method = _in_class(callee, "__init__") if is_usual_class else _in_class(type(callee), "__call__")
    traced = _rewritten(tracer, method) if _is_plain(method) else None
    return traced and (partial(_constructed, callee, traced) if is_usual_class else MethodType(traced, callee))


def call(function: Any, /, *args: Any, **keywords: Any) -> Any:
    """Call something that `runs_users_code`."""
    tracer = active()
    if tracer is None:
        return function(*args, **keywords)
    operands = [function, getattr(function, "__wrapped__", None), *args, *keywords.values()]
    is_handed_values = any(map(_is_run_time, operands))
    held = [] if is_handed_values and not caches.may_matter(tracer) else list(reachable(operands))
    is_reaching = is_handed_values or any(_is_run_time(part) for _, contents in held for part in contents.parts())
    traced = _traced_form(tracer, function) if is_reaching else None

    def run() -> Any:
        for each in () if traced else operands:
            tracer.state.read(each)
        return (traced or function)(*args, **keywords)

    result = caches.checked(tracer, run, held)
    for each in (getattr(function, "__self__", None), *args, *keywords.values()):
        read_copied_variables(each)
    return result


def _in_class(kind: type, name: str) -> Any:
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)


def special_method(holder: Any, name: str) -> Callable[..., Any] | None:
    """Return what calls the object's method of that name, if its class has one from outside the kernel."""
    method = _in_class(type(holder), name) if holds_state(holder) else None
    return partial(call, method, holder) if _is_plain(method) else None


def iterable(items: Any) -> Any:
    """Return what a `for` over `items` is to iterate over."""
    method = special_method(items, "__iter__")
    iterator = items if method is None else method()
    step = special_method(iterator, "__next__")
    return iterator if step is None else _stepped(step)


def _stepped(step: Callable[[], Any]) -> Iterator[Any]:
    with suppress(StopIteration):
        while True:
            yield step()


@contextmanager
def _entered(enter: Callable[[], Any], leave: Callable[..., Any]) -> Iterator[Any]:
    value = enter()
    try:
        yield value
    except BaseException as failure:
        if not leave(type(failure), failure, failure.__traceback__):
            raise
    else:
        leave(None, None, None)


def manager(given: Any) -> Any:
    """Return what a `with` statement is to enter."""
    enter, leave = special_method(given, "__enter__"), special_method(given, "__exit__")
    return _entered(enter, leave) if enter and leave else given
