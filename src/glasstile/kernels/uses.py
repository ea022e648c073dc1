"""What a function takes from outside itself, as its bytecode shows: variables, attributes and the environment."""

from __future__ import annotations

import dis
import itertools
import re
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from glasstile.diagnostics import CompileError
from glasstile.language.frontend import late_annotations, source, syntax
from glasstile.language.tracer import objects

IS_NONE = "is None"  # as a last step: nothing else is asked of the value
_COMPARES_WITH_NONE = (None, "LOAD_CONST", "IS_OP")


class Use(NamedTuple):
    """A variable, and the attributes (as text) and constant keys (in a tuple) that are taken from it in a row."""

    is_global: bool
    name: str
    steps: tuple[str | tuple[Any], ...] = ()


@lru_cache(maxsize=1024)
def uses_in(code: CodeType) -> tuple[Use, ...]:
    """Return how a function, with those in it, uses its globals, its parameters and its closure."""
    found: list[Use] = []
    instructions = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    cells = {*code.co_cellvars, *code.co_freevars}
    for at, each in enumerate(instructions):
        is_global = each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
        if is_global or ("LOAD" in each.opname and "DEREF" in each.opname):
            found.append(Use(is_global, each.argval, _steps(instructions, at + 1)))
        elif "LOAD_FAST" in each.opname:  # one instruction may load two; a cell is loaded only to build a closure
            *first, last = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            found += [Use(False, name) for name in first if name not in cells]
            found += [Use(False, last, _steps(instructions, at + 1))] * (last not in cells)
    if not {"super", "locals", "vars", "eval"}.isdisjoint(code.co_names):
        found += [Use(False, name) for name in (*code.co_varnames, *cells)]
    if not {"globals", "eval"}.isdisjoint(code.co_names):
        texts = (each for each in code.co_consts if isinstance(each, str))
        found += [Use(True, name) for text in texts for name in re.findall(r"\w+", text)]
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        found += [use for use in uses_in(inner) if use.is_global or use.name in inner.co_freevars]
    return tuple(dict.fromkeys(found))


def annotation_uses(function: FunctionType) -> list[Use]:
    """Return what the annotations in a kernel's or a factory's body use, of which the bytecode may have nothing."""
    names = {name for each in objects.nested_code(function.__code__) for name in each.co_names}
    if not names.isdisjoint(("Kernel", "prim_func", "const")):
        with suppress(CompileError):
            node = source.definition(function).node
            own = syntax.local_names(node).union(function.__code__.co_freevars)
            uses = (use for stmt in node.body for code in late_annotations.compiled(stmt) for use in uses_in(code))
            return [use._replace(is_global=use.name not in own) for use in uses]
    return []


def _steps(instructions: list[dis.Instruction], at: int) -> tuple[str | tuple[Any], ...]:
    steps: list[str | tuple[Any]] = []
    while at + 1 < len(instructions):
        this, following = instructions[at : at + 2]
        if this.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append(this.argval)
        elif this.opname.endswith("_NONE") or (this.argval, this.opname, following.opname) == _COMPARES_WITH_NONE:
            return (*steps, IS_NONE)
        elif this.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(this.argval) in (int, str):
            if following.opname != "BINARY_SUBSCR" and (following.opname, following.argrepr) != ("BINARY_OP", "[]"):
                break
            steps.append((this.argval,))
            at += 1
        else:
            break
        at += 1
    return tuple(steps)


@lru_cache(maxsize=1024)
def environment_names(code: CodeType) -> tuple[str | None, ...]:
    """Return the name that each use of the environment gives, or `None` where that is no constant."""
    if {"environ", "getenv"}.isdisjoint(code.co_names):
        return ()
    listed = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    listed = [each for each in listed if each.opname == "LOAD_CONST" or each.argval != "get"]
    found: list[str | None] = []
    for this, first, second in itertools.zip_longest(listed, listed[1:], listed[2:], fillvalue=listed[-1]):
        if this.argval in ("environ", "getenv") and this.opname.startswith("LOAD_") and this.opname != "LOAD_CONST":
            is_whole = second.opname.startswith(("LOAD_CONST", "LOAD_SMALL", "CALL", "PRECALL", "BINARY_SUBSCR"))
            is_constant = first.opname == "LOAD_CONST" and (is_whole or second.argrepr == "[]")
            found.append(first.argval if is_constant and isinstance(first.argval, str) else None)
    return tuple(found)
