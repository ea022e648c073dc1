"""From a Python function to its syntax tree, and to the variables that the tree may refer to."""

from __future__ import annotations
import __future__

import ast
import linecache
import sys
import threading
from collections.abc import Iterator
from functools import lru_cache
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from glasstile.diagnostics import CompileError, Location

POSTPONED_ANNOTATIONS = __future__.annotations.compiler_flag
PARSING = threading.RLock()  # CPython 3.11 shares the depth counter of its tree converter among threads


def location_of(function: FunctionType) -> Location:
    return Location(function.__code__.co_filename, function.__code__.co_firstlineno)


@lru_cache(maxsize=16)
def _definitions(text: str) -> dict[tuple[str, int], tuple[ast.FunctionDef, str | None]]:
    """Each function of a file by its name and first line, with the name of the class around it."""
    found = {}
    pending: list[tuple[ast.AST, str | None]] = [(ast.parse(text.removeprefix("\ufeff")), None)]
    while pending:
        node, owner = pending.pop()
        if isinstance(node, ast.FunctionDef):
            found[node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])] = node, owner
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += [(child, owner) for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
    return found


def _text(function: FunctionType) -> str:
    linecache.checkcache(function.__code__.co_filename)
    return "".join(linecache.getlines(function.__code__.co_filename, function.__globals__))


def has_source(function: FunctionType) -> bool:
    return function.__code__.co_name != "<lambda>" and bool(_text(function))


def definition(function: FunctionType) -> tuple[ast.FunctionDef, str | None]:
    """The function's tree, which must not be changed, and the name of the class that it is written in."""
    code, where = function.__code__, location_of(function)
    if code.co_name == "<lambda>":
        raise CompileError("no_source", "a lambda cannot hold a kernel's statements", where, fix="write it with `def`")
    text = _text(function)
    if not text:
        message = f"Python keeps no source for `{code.co_name}`, which was defined in {where.file}"
        raise CompileError("no_source", message, where, fix="define kernels in a file or in a notebook cell")
    try:
        with PARSING:
            return _definitions(text)[code.co_name, where.line]
    except (SyntaxError, KeyError):
        message = f"{where.file} no longer has `{code.co_name}` where it was defined"
        raise CompileError("no_source", message, where, fix="import the file again after changing it") from None


def own_nodes(function: ast.FunctionDef) -> Iterator[ast.AST]:
    """The nodes of a function's body. Functions and classes in it are given, but not entered."""
    pending: list[ast.AST] = list(function.body)
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            pending += ast.iter_child_nodes(node)


def _is_empty(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return True
    return False


def closure_variables(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: cell.cell_contents for name, cell in cells if not _is_empty(cell)}


def annotation_variables(function: FunctionType) -> dict[str, Any]:
    """What the annotations of a function that is being defined mention of the functions around it.

    Under `from __future__ import annotations`, those variables are in no closure.
    """
    found: dict[str, Any] = {}
    inner: CodeType = function.__code__
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "<module>":
        if frame.f_code.co_filename == inner.co_filename and any(each is inner for each in frame.f_code.co_consts):
            found, inner = {**frame.f_locals, **found}, frame.f_code
        frame = frame.f_back
    if not found or not has_source(function):
        return {}
    annotations = [getattr(node, "annotation", None) for node in ast.walk(definition(function)[0])]
    names = {node.id for each in annotations if each for node in ast.walk(each) if isinstance(node, ast.Name)}
    return {name: found[name] for name in names & found.keys()}
