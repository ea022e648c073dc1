"""Tracing a plain function from outside the kernel, when it is handed containers or objects that hold variables.

Plain Python would take `old = self.total` for the variable itself, and `self.total += x` for a new attribute.
"""

from __future__ import annotations

from functools import lru_cache
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from glasstile.diagnostics import CompileError
from glasstile.language.frontend import rewriter, source
from glasstile.language.tracer.buffers import Variable
from glasstile.language.tracer.objects import BODY, holds_state, is_rewritten, reachable


def holds_variables(value: Any) -> bool:
    return any(isinstance(part, Variable) for _, contents in reachable(value) for part in contents.parts())


def plain_function(callee: Any) -> FunctionType | None:
    """Return the user's own function behind a function, a method or a callable object, unless it is traced already."""
    if not isinstance(callee, FunctionType | MethodType | type):
        callee = type(callee).__call__ if callable(callee) else None
    function = getattr(callee, "__func__", callee)
    return (
        function
        if isinstance(function, FunctionType) and holds_state(function) and not is_rewritten(function)
        else None
    )


@lru_cache(maxsize=256)
def _code(definition: source.Definition, original: CodeType) -> CodeType:
    with source.PARSING:
        return rewriter.rewrite_as_helper(definition.node, definition.owner, original)


def as_helper(callee: Any, function: FunctionType, body_for: Any) -> Any:
    """Return `callee` with its `function` rewritten, or as it is if Python has no source for that.

    `body_for(text)` gives the `Body` that it is taken to be defined in.
    """
    try:
        definition = source.definition(function)
    except CompileError:
        return callee
    code = _code(definition, function.__code__)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    cells[BODY] = CellType(body_for(definition.text))
    closure = tuple(cells[name] for name in code.co_freevars)
    traced = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    traced.__kwdefaults__ = function.__kwdefaults__
    return (
        traced
        if callee is function
        else MethodType(traced, callee.__self__ if isinstance(callee, MethodType) else callee)
    )
