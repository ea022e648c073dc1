"""From a Python function to the syntax tree that it was compiled from."""

from __future__ import annotations

import ast
import linecache
import os
import threading
import time
import warnings
import weakref
from functools import cached_property, lru_cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from typing import NamedTuple

from glasstile.diagnostics import CompileError, Location
from glasstile.language.frontend import syntax
from glasstile.language.tracer.objects import nested_code

PARSING = threading.RLock()  # CPython 3.11 shares the depth counter of its tree converter among threads
_IMPORTED_AT = time.time()
_KEPT_VERSIONS = 4  # of each file, so that a job goes on while its source is edited


class Definition(NamedTuple):
    """A function's tree, which must not be changed, and what lies around it, innermost first."""

    node: ast.FunctionDef
    around: tuple[ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, ...]
    text: Text

    @property
    def owner(self) -> str | None:
        """The name of the class that it is written in."""
        return next((each.name for each in self.around if isinstance(each, ast.ClassDef)), None)


class Text:
    """One version of a file or a notebook cell."""

    def __init__(self, text: str) -> None:
        self.text = text.removeprefix("\ufeff")
        self._codes: dict[int, dict[tuple[str, int], list[CodeType]]] = {}

    @cached_property
    def _tree(self) -> ast.Module:
        try:
            with PARSING, warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python gave them when it first compiled the text
                return ast.parse(self.text)
        except (SyntaxError, ValueError):
            return ast.Module([], [])

    @cached_property
    def _definitions(self) -> dict[tuple[str, int], Definition]:
        found = {}
        pending: list[tuple[ast.AST, tuple]] = [(self._tree, ())]
        while pending:
            node, around = pending.pop()
            if isinstance(node, ast.FunctionDef):
                first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                found[node.name, first] = Definition(node, around, self)
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                around = (node, *around)
            pending += [(child, around) for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
        return found

    @cached_property
    def _lambdas(self) -> dict[int, Definition | None]:
        """Each lambda as a function that returns its expression, or `None` for a line that has several."""
        found: dict[int, Definition | None] = {}
        classes = [each for each in ast.walk(self._tree) if isinstance(each, ast.ClassDef)]
        for node in (each for each in ast.walk(self._tree) if isinstance(each, ast.Lambda)):
            around = tuple(each for each in reversed(classes) if each.lineno <= node.lineno <= (each.end_lineno or 0))
            function = syntax.changed(syntax.function("<lambda>", (), [ast.Return(node.body)]), args=node.args)
            syntax.place(function, node)
            found[node.lineno] = None if node.lineno in found else Definition(function, around, self)
        return found

    def definition_of(self, code: CodeType) -> Definition | None:
        """Return the function that has this code's name and first line."""
        if code.co_name == "<lambda>":
            return self._lambdas.get(code.co_firstlineno)
        return self._definitions.get((code.co_name, code.co_firstlineno))

    def compiles_to(self, code: CodeType) -> bool:
        flags = code.co_flags & syntax.POSTPONED_ANNOTATIONS
        if flags not in self._codes:
            found: dict[tuple[str, int], list[CodeType]] = {}
            try:
                with PARSING, warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    options = flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
                    module = compile(self.text, code.co_filename, "exec", options, dont_inherit=True)
            except (SyntaxError, ValueError):
                return False
            for each in nested_code(module):
                found.setdefault((each.co_name, each.co_firstlineno), []).append(each)
            self._codes[flags] = found
        return code in self._codes[flags].get((code.co_name, code.co_firstlineno), ())


# By the id of a code object. Texts that differ only in the annotations of local names compile to equal code.
_first_seen: dict[int, Text] = {}


def location_of(function: FunctionType) -> Location:
    return Location(function.__code__.co_filename, function.__code__.co_firstlineno)


@lru_cache(maxsize=64)
def _versions(file: str) -> list[Text]:
    """The first text that was seen of a file, and the latest ones."""
    return []


def present_text(function: FunctionType) -> Text | None:
    """Return what the function's file holds now, and keep it for functions that are traced after the next edit."""
    file = function.__code__.co_filename
    linecache.checkcache(file)
    text = Text("".join(linecache.getlines(file, function.__globals__)))
    if not text.text:
        return None
    with PARSING:
        versions = _versions(file)
        known = next((each for each in versions if each.text == text.text), None)
        if known is None:
            versions.append(text)
            del versions[1:-_KEPT_VERSIONS]
    text = known or text
    for code in nested_code(function.__code__):
        if id(code) not in _first_seen:
            _first_seen[id(code)] = text
            weakref.finalize(code, _first_seen.pop, id(code), None).atexit = False
    return text


def has_source(function: FunctionType) -> bool:
    code = function.__code__
    return code.co_name != "<lambda>" and bool(present_text(function) or _versions(code.co_filename))


def _may_have_changed(file: str) -> bool:
    """Whether a file on disk was written while this process ran. A notebook's cell is kept in memory."""
    _, read_at, _, path = linecache.cache.get(file, (0, None, [], file))  # type: ignore[misc]
    candidates = Path(path).parents if read_at is None else [Path(path)]  # a parent may be a zip archive
    status = next((each.stat() for each in candidates if os.path.isfile(each)), None)
    return status is not None and _IMPORTED_AT <= status.st_ctime <= time.time()


def definition(function: FunctionType, is_helper: bool = False) -> Definition:
    """Return the tree that the function was compiled from.

    A text is taken if it compiles to the function's code. Import hooks, such as pytest's, change that code, so a file
    that nobody has written since glasstile was imported is taken too. One that `is_helper` may be older than that, so
    its module must have such a hook. It may be a lambda.
    """
    code, where = function.__code__, location_of(function)
    if code.co_name == "<lambda>" and not is_helper:
        raise CompileError("no_source", "a lambda cannot hold a kernel's statements", where, fix="write it with `def`")
    present = present_text(function)
    versions = [each for each in (_first_seen.get(id(code)), present, *_versions(where.file)) if each is not None]
    if not versions:
        message = f"Python keeps no source for `{code.co_name}`, which was defined in {where.file}"
        raise CompileError("no_source", message, where, fix="define kernels in a file or in a notebook cell")
    for text in versions:
        if (found := text.definition_of(code)) is not None and text.compiles_to(code):
            return found
    loader = function.__globals__.get("__loader__")
    is_trusted = not (is_helper and type(loader) in (SourceFileLoader, type(None))) and not _may_have_changed(
        where.file
    )
    if present is not None and (found := present.definition_of(code)) and is_trusted:
        return found
    message = f"{where.file} has changed since `{code.co_name}` was defined, and its old text is gone"
    raise CompileError("no_source", message, where, fix="import the file again after changing it")
