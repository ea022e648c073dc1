"""Short texts that stand for programs, options and functions.

A function is known by its syntax tree and the values that it names, which are the same in every process, under every
version of Python and of glasstile, and whatever its comments and its place in the file.
"""

from __future__ import annotations

import ast
import dataclasses
import hashlib
import inspect
import linecache
import re
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.language.frontend.source import PARSING
from glasstile.language.tracer.values import Value
from glasstile.runtime.signature import Signature

_DEPTH = 8  # of the functions, containers and attributes that a fingerprint follows
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib"))
_Definition = ast.FunctionDef | ast.Lambda


def digest(*parts: Any) -> str:
    return hashlib.sha256(re.sub(r" at 0x[0-9a-fA-F]+", "", ascii(parts)).encode()).hexdigest()[:32]


def program_digest(signature: Signature) -> str:
    """Digest the traced IR. The result depends on the tracer and the printer, so it may change between releases."""
    return digest([text for text, _ in ir.program_lines(signature.program)], signature.outputs)


@lru_cache(maxsize=16)
def _definitions(text: str) -> list[_Definition]:
    with PARSING, suppress(SyntaxError):
        return [node for node in ast.walk(ast.parse(text.removeprefix("\ufeff"))) if isinstance(node, _Definition)]
    return []


def _holds(node: _Definition, code: CodeType) -> bool:
    """Whether a lambda has the parameters of `code`, and spans it. Python 3.10 keeps no columns to tell the second."""
    if not isinstance(node, ast.Lambda):
        return True
    if [each.arg for each in (*node.args.posonlyargs, *node.args.args)] != list(code.co_varnames[: code.co_argcount]):
        return False
    first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    spans = code.co_positions() if hasattr(code, "co_positions") else ()
    return all(first <= (line, start) and (end_line, end) <= last for line, end_line, start, end in spans if end)


def _definition(function: FunctionType) -> _Definition | None:
    """`None` if there is no source, or if it is not known which of the lambdas on a line is meant."""
    code = function.__code__
    found = [
        node
        for node in _definitions("".join(linecache.getlines(code.co_filename, function.__globals__)))
        if getattr(node, "name", "<lambda>") == code.co_name
        and min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
        and _holds(node, code)
    ]
    return found[0] if len(found) == 1 else None


def _syntax(node: Any) -> Any:
    """Unlike `ast.dump`, it leaves out docstrings, and the empty fields that each version of Python adds."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, list):
        kept = (each for each in node if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant)))
        return [_syntax(each) for each in kept if not (isinstance(each, ast.Constant) and each.value == "")]
    if isinstance(node, ast.AST):
        return type(node).__name__, [(name, _syntax(value)) for name, value in ast.iter_fields(node) if value]
    return node


def _bytecode(code: CodeType) -> Any:
    """For a function whose source Python did not keep."""
    return code.co_code, code.co_names, [_bytecode(x) if isinstance(x, CodeType) else x for x in code.co_consts]


class _Fingerprint:
    """With `is_deep`, lists, dictionaries and objects count by their contents, and otherwise by their type."""

    def __init__(self, is_deep: bool) -> None:
        self._is_deep = is_deep
        self._seen: dict[FunctionType, int] = {}
        self._package: str | None = None  # of the first function, which is followed even where it is installed

    def of(self, value: Any, depth: int) -> Any:
        if isinstance(value, Enum):
            return type(value).__name__, value.name
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, str):
            return str(value)
        if isinstance(value, int | float | bytes | None):
            return value
        if isinstance(value, Value):
            return repr(value.expr)
        if type(value).__name__ == "dtype" or isinstance(value, np.dtype | range):
            return str(value)
        name = getattr(value, "__name__", None) if callable(value) or isinstance(value, ModuleType) else None
        parts = self._parts(value) if depth else None
        if parts is None:
            return name if isinstance(name, str) else type(value).__name__
        found = [self.of(each, depth - 1) for each in parts]
        return sorted(found, key=ascii) if isinstance(value, set | frozenset) else found

    def _parts(self, value: Any) -> list[Any] | None:
        if isinstance(value, tuple | frozenset):
            return list(value)
        if isinstance(value, partial):
            return [value.func, value.args, *sorted(value.keywords.items())]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if callable(value) and isinstance(function := inspect.unwrap(value), FunctionType):
            return self._function_parts(function)
        if not self._is_deep or isinstance(value, type | ModuleType):
            return None
        if isinstance(value, Mapping):
            return [each for pair in value.items() for each in pair]
        if isinstance(value, list | set):
            return list(value)
        if isinstance(value, np.ndarray):
            return [value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()]
        if dataclasses.is_dataclass(value):  # a field that a later release adds has its default
            pairs = ((each, getattr(value, each.name, None)) for each in dataclasses.fields(value))
            return [(each.name, given) for each, given in pairs if given is not each.default]
        attributes = getattr(value, "__dict__", {})
        is_ours = type(value).__module__.startswith("glasstile.")
        plain = [pair for pair in attributes.items() if isinstance(pair[1], int | float | str | tuple)]
        return sorted(plain) if plain and not is_ours else None

    def _is_users(self, module: str, file: str) -> bool:
        package = module.partition(".")[0]
        self._package = self._package or package
        return package != "glasstile" and (package == self._package or not file.startswith(_LIBRARY_FOLDERS))

    def _function_parts(self, function: FunctionType) -> list[Any] | None:
        if not self._is_users(function.__module__ or "", function.__code__.co_filename):
            return None
        if function in self._seen:
            return [self._seen[function]]
        self._seen[function] = len(self._seen)
        node = _definition(function)
        text = _bytecode(function.__code__) if node is None else (_syntax(node.args), _syntax(node.body))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return [digest(text), *defaults, *self._named_values(function, node)]

    def _named_values(self, function: FunctionType, node: _Definition | None) -> Iterator[Any]:
        """What the function takes from outside, less the variables that it assigns, such as a count of its calls."""
        captured = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with suppress(ValueError):  # the variable has no value yet
                captured[name] = cell.cell_contents
        if node is None:
            yield from captured.values()
            return
        body = node.body if isinstance(node.body, list) else [node.body]
        nodes = [each for part in body for each in ast.walk(part)]
        read = {each.id for each in nodes if isinstance(each, ast.Name)}
        own = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        own |= {each.arg for each in (*ast.walk(node.args), *nodes) if isinstance(each, ast.arg)}
        own |= {each.name for each in nodes if isinstance(each, ast.FunctionDef)}
        attributes = sorted({each.attr for each in nodes if isinstance(each, ast.Attribute)})
        outside = {name: function.__globals__[name] for name in read & function.__globals__.keys()} | captured
        for name in sorted(outside.keys() - own):
            yield (value := outside[name])
            file = getattr(value, "__file__", None) if isinstance(value, ModuleType) else None
            if file and self._is_users(value.__name__, file):
                yield from (vars(value)[each] for each in attributes if each in vars(value))


def fingerprint(value: Any, is_deep: bool = True) -> Any:
    """Enough of a user's function or value to notice that it was edited, swapped or given other constants.

    Without `is_deep` it ignores what lists, dictionaries and objects hold, which may change as the program runs.
    """
    return _Fingerprint(is_deep).of(value, _DEPTH)
