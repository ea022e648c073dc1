"""Running a Python function under the tracer, and reporting what goes wrong at the user's lines."""

from __future__ import annotations

import ast
import inspect
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial, wraps
from types import CellType, CodeType, FunctionType
from typing import Any, TypeVar

from glasstile import ir
from glasstile.diagnostics import CompileError, Error, Location
from glasstile.language.frontend import late_annotations, outside, rewriter, source, syntax
from glasstile.language.frontend.control import Body
from glasstile.language.frontend.misuse import in_users_words
from glasstile.language.tracer import limits
from glasstile.language.tracer.objects import BODY, closure_of, note_kernel
from glasstile.language.tracer.state import PythonState
from glasstile.language.tracer.tracing import (
    Tracer,
    active,
    check_limit,
    current,
    error,
    here,
    is_users,
)

_Function = TypeVar("_Function", bound=Callable[..., Any])

# By the identity of the original code, which a factory's closures all share, and then by the outer names.
_rewritten: dict[int, dict[tuple[str, ...], CodeType]] = {}


def as_compile_error(failure: Exception, fallback: Location) -> Error:
    """Return an exception of tracing as an error at the user's lines, innermost first."""
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(failure.__traceback__) if is_users(frame)]
    traced = {code.co_filename for code, _ in frames if code.co_varnames[:1] == (BODY,)}
    installed = (sys.prefix, sys.base_prefix, "<frozen")
    own = (Location(code.co_filename, line) for code, line in reversed(frames))
    chain = list(dict.fromkeys(each for each in own if each.file in traced or not each.file.startswith(installed)))
    if isinstance(failure, Error):
        result = failure.at(chain[0] if chain else fallback)
    elif isinstance(failure, RecursionError):
        calls = Counter(Location(code.co_filename, line) for code, line in frames)
        where = max(chain, key=calls.__getitem__, default=fallback)
        result = CompileError("limit", "this nests too deeply for Python's stack", where)
    else:
        kind = "assertion" if isinstance(failure, AssertionError) else "python"
        kind, message, fix = in_users_words(failure) or (kind, f"{type(failure).__name__}: {failure}", "")
        result = CompileError.standing_for(failure)(kind, message, *chain[:1] or [fallback], fix=fix)
    for caller in [each for each in chain[1:] if each not in result.locations][:3]:
        result.locations.append(caller)
        result.labels.append("called from here")
    result.__context__ = None
    return result.with_traceback(None)


def reporting(function: _Function) -> _Function:
    """Decorate an entry point, so that every failure leaves it as a located error without the compiler's frames."""

    @wraps(function)
    def guarded(*args: Any, **keywords: Any) -> Any:
        try:
            return function(*args, **keywords)
        except Exception as failure:
            problem = as_compile_error(failure, here())
        raise problem

    return guarded  # type: ignore[return-value]


class Traceable:
    """A Python function whose body can run under the tracer. Decorators between it and us still apply."""

    def __init__(self, given: Any) -> None:
        given = given.__func__ if isinstance(given, staticmethod) else given
        self.given, self.function = given, inspect.unwrap(getattr(given, "__func__", given))
        if not isinstance(self.function, FunctionType):
            raise error("type", f"expected a function, not {given!r}")
        self.name, self.loc = self.function.__name__, source.location_of(self.function)
        note_kernel(self.function)
        self.annotations, self.closure = late_annotations.as_defined(self.function), closure_of(self.function)
        self.parent: Body | None = next((x for name, x in self.closure.items() if name.startswith(BODY[:-1])), None)
        tracer = active()
        self._home = tracer and (weakref.ref(tracer), tracer.block)
        # What late annotations mention: of the functions around this one, of its class, and of its module.
        self.outer: dict[str, Any] = {}
        self._of_class: dict[str, Any] = {}
        self._globals: dict[str, Any] = {}
        if source.has_source(self.function) and late_annotations.are_late(self.function):
            with suppress(CompileError):  # it is raised again if the source is needed
                self.outer, self._of_class = late_annotations.enclosing_variables(self.function, self.definition)
                names = late_annotations.mentioned(self.definition.node.args) & self.function.__globals__.keys()
                self._globals = {name: self.function.__globals__[name] for name in names}

    @cached_property
    def signature(self) -> inspect.Signature:
        return late_annotations.signature(self.given)

    @cached_property
    def definition(self) -> source.Definition:
        nested = self.parent and self.parent.source.definition_of(self.function.__code__)
        return nested or source.definition(self.function)

    def _check_annotations_can_see(self, node: ast.AST, known: Iterable[str] = ()) -> None:
        """A variable of a function that has returned is lost if only annotations mention it."""
        used = late_annotations.mentioned(node) & late_annotations.enclosing_names(self.definition)
        for name in sorted(used.difference(self.outer, self._of_class, self.function.__code__.co_freevars, known)):
            message = f"this annotation is evaluated late, and Python has not kept `{name}` for it"
            fix = f"mention `{name}` in the function's body too, or remove `from __future__ import annotations`"
            raise CompileError("scope", message, Location(self.loc.file, node.lineno), fix=fix)  # type: ignore[attr-defined]

    def _cells(self) -> dict[str, CellType]:
        code = self.function.__code__
        cells = {name: CellType(value) for name, value in self.outer.items()}
        cells |= zip(code.co_freevars, self.function.__closure__ or ())
        return {name: cell for name, cell in cells.items() if not name.startswith("<")}

    def _parameter(self, name: str) -> ast.arg | None:
        listed = ast.walk(self.definition.node.args)
        return next((each for each in listed if isinstance(each, ast.arg) and each.arg == name), None)

    def location_of(self, parameter: str) -> Location:
        return Location(self.loc.file, getattr(self._parameter(parameter), "lineno", self.loc.line))

    def annotation(self, name: str, known: dict[str, Any] | None = None) -> Any:
        """A parameter's annotation, evaluated if it was postponed. It may mention the parameters in `known`."""
        given = self.annotations.get(name, inspect.Parameter.empty)
        if type(given) is not str or given in ir.DTYPES:
            return given
        if (node := self._parameter(name)) is not None:
            self._check_annotations_can_see(node, known or ())
        variables = {**self._globals, **closure_of(self.function), **self.closure, **self.outer}
        variables |= {**self._of_class, **(known or {})}
        code = compile(given.strip(), self.loc.file, "eval").replace(co_firstlineno=self.location_of(name).line)
        return eval(code, {**self.function.__globals__, **variables})

    @cached_property
    def _body(self) -> FunctionType:
        original, cells = self.function.__code__, self._cells()
        if id(original) not in _rewritten:
            weakref.finalize(original, _rewritten.pop, id(original), None)
        versions, names = _rewritten.setdefault(id(original), {}), tuple(sorted(cells))
        if names not in versions:
            node = self.definition.node
            for each in syntax.nodes_of(node):
                if isinstance(each, ast.AnnAssign) and each.value is None:
                    self._check_annotations_can_see(each, syntax.local_names(node))
            try:
                with source.PARSING:
                    versions[names] = rewriter.rewrite(node, self.definition.owner, original, names)
            except RecursionError:
                raise CompileError("limit", f"`{self.name}` nests too deeply for Python's stack", self.loc) from None
        code = versions[names]
        return FunctionType(code, self.function.__globals__, closure=tuple(cells[name] for name in code.co_freevars))

    @cached_property
    def _inner_signature(self) -> inspect.Signature:
        return late_annotations.signature(self.function)

    def run(self, args: Sequence[Any], keywords: dict[str, Any], receive: Callable[[Body, str, Any], Any]) -> Any:
        """Trace one call. `receive` binds each parameter."""

        def traced(*args: Any, **keywords: Any) -> Any:
            bound = self._inner_signature.bind(*args, **keywords)
            bound.apply_defaults()
            tracer = current()
            check_limit(len(tracer.calls), limits.MACRO_DEPTH, "macros that call one another", "end the recursion")
            home = self._home[1] if self._home and self._home[0]() is tracer else None
            parent = self.parent if self.parent and self.parent.tracer is tracer else None
            body = Body(tracer, self.definition.text, parent, home)
            tracer.state.reach(self.function.__defaults__, home)
            tracer.calls.append(body)
            around, tracer.entry = tracer.entry, tracer.entry or sys._getframe()
            try:
                return self._body(body, *(receive(body, name, value) for name, value in bound.arguments.items()))
            finally:
                tracer.calls.pop()
                tracer.entry = around

        return outside.rewrapped(self.given, traced)(*args, **keywords)


def start(traceable: Traceable, eager: Any = None) -> Tracer:
    """Return a tracer for one run of a kernel function."""
    tracer = Tracer(traceable.name, traceable.loc, eager)
    tracer.state, tracer.new_body = PythonState(tracer), partial(Body, tracer)
    return tracer
