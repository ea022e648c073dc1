"""The variables that a function's annotations mention, when Python does not evaluate those as it defines the function.

That is so for quoted annotations, under `from __future__ import annotations`, and for all of them from Python 3.14.
The variables of an enclosing function are then in no closure, and may have changed or gone when they are needed.
"""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

from glasstile.language.frontend import syntax
from glasstile.language.frontend.source import PARSING, Definition

if sys.version_info >= (3, 14):
    import annotationlib

# For each `gt.jit` factory that is running: what its annotations, and those of the functions in it, mention.
_inherited: ContextVar[Mapping[CodeType, Mapping[str, Any]]] = ContextVar("inherited")


def are_late(function: FunctionType) -> bool:
    """Whether some annotation of this function may be evaluated after its definition."""
    if function.__code__.co_flags & syntax.POSTPONED_ANNOTATIONS or sys.version_info >= (3, 14):
        return True
    return any(type(each) is str for each in function.__annotations__.values())


def signature(function: Any) -> inspect.Signature:
    """Return the signature, even if an annotation that is only for readers cannot be evaluated."""
    if sys.version_info >= (3, 14):
        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def as_defined(function: FunctionType) -> dict[str, Any]:
    """Return the parameters' annotations. Call it at the definition: Python 3.14 evaluates them when first asked."""
    if sys.version_info >= (3, 14):
        found = annotationlib.get_annotations(function, format=annotationlib.Format.FORWARDREF)
        return {name: getattr(each, "__forward_arg__", each) for name, each in found.items()}
    return dict(function.__annotations__)


def _expressions(node: ast.AST) -> Iterator[ast.expr]:
    for annotation in filter(None, (getattr(each, "annotation", None) for each in ast.walk(node))):
        if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
            with suppress(SyntaxError), PARSING:
                annotation = ast.parse(annotation.value.strip(), mode="eval")
        yield annotation


@lru_cache(maxsize=256)
def mentioned(node: ast.AST) -> frozenset[str]:
    """Return the names in the annotations of a function, of its body and of the functions in it."""
    return frozenset(part.id for each in _expressions(node) for part in ast.walk(each) if isinstance(part, ast.Name))


@lru_cache(maxsize=256)
def compiled(node: ast.AST) -> tuple[CodeType, ...]:
    """Return the code of each of those annotations."""
    whole = (each.value if isinstance(each, ast.Starred) else each for each in _expressions(node))
    with PARSING:
        return tuple(compile(ast.Expression(each), "<annotation>", "eval", dont_inherit=True) for each in whole)


@lru_cache(maxsize=256)
def enclosing_names(definition: Definition) -> frozenset[str]:
    """Return the mentioned names that are variables of a function around this one, and so are not globals."""
    scopes = [syntax.local_names(each) for each in definition.around if not isinstance(each, ast.ClassDef)]
    return mentioned(definition.node) & frozenset().union(*scopes)


def _has_defined(frame: FrameType, function: FunctionType, definition: Definition) -> bool:
    """Whether this run of the code around a function made it. Another run may only have been handed it."""
    if function.__code__.co_firstlineno <= frame.f_lineno <= definition.node.lineno:
        return True
    named = frame.f_locals.get(definition.node.name)
    return inspect.unwrap(getattr(named, "__func__", named)) is function  # type: ignore[arg-type]


def enclosing_variables(function: FunctionType, definition: Definition) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what the annotations of a function that is being defined mention of the functions around it.

    The second result is that of the class which it stands in. Only the annotations of its own parameters see those.
    """
    found: dict[str, Any] = {}
    of_class: dict[str, Any] = {}
    inner: CodeType = function.__code__
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "<module>":
        if frame.f_code.co_filename == inner.co_filename and any(each is inner for each in frame.f_code.co_consts):
            is_innermost = inner is function.__code__
            if not is_innermost or _has_defined(frame, function, definition):
                inner = frame.f_code
                if inner.co_flags & inspect.CO_OPTIMIZED:
                    found = {**_inherited.get({}).get(inner, {}), **frame.f_locals, **found}
                elif is_innermost:
                    of_class = dict(frame.f_locals)
        frame = frame.f_back
    in_body, in_signature = mentioned(definition.node) & found.keys(), mentioned(definition.node.args) & of_class.keys()
    return {name: found[name] for name in in_body}, {name: of_class[name] for name in in_signature}


@contextmanager
def inheriting(factory: FunctionType, variables: Mapping[str, Any]) -> Iterator[None]:
    """Let the functions that a factory defines see `variables`, of scopes around it that may have ended."""
    token = _inherited.set({**_inherited.get({}), factory.__code__: variables})
    try:
        yield
    finally:
        _inherited.reset(token)
