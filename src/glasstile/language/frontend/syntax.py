"""Building syntax trees, and finding which names a function binds."""

from __future__ import annotations
import __future__

import ast
import copy
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

POSTPONED_ANNOTATIONS = __future__.annotations.compiler_flag
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def method(owner: str, name: str, *args: Any) -> ast.Call:
    """`owner.name(*args)`. An argument that is no node becomes a constant."""
    arguments = [each if isinstance(each, ast.AST) else ast.Constant(each) for each in args]
    return ast.Call(ast.Attribute(load(owner), name, ast.Load()), arguments, [])  # type: ignore[arg-type]


def assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def arguments(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def later(value: ast.expr) -> ast.Lambda:
    return ast.Lambda(arguments(()), value)


def function(name: str, parameters: Iterable[str], body: list[ast.stmt]) -> ast.FunctionDef:
    template: Any = ast.parse("def f(): pass").body[0]  # its fields differ between versions of Python
    fields: dict[str, Any] = dict(ast.iter_fields(template), name=name, args=arguments(parameters), body=body)
    return ast.FunctionDef(**fields)


def changed(node: Any, **fields: Any) -> Any:
    """Return a copy of a node with other values in some fields."""
    result = copy.copy(node)
    for name, value in fields.items():
        setattr(result, name, value)
    return result


def place(node: ast.AST, model: Any) -> None:
    """Put the nodes that have no position yet on the first line of `model`."""
    pending = [node]
    while pending:
        each: Any = pending.pop()
        if each._attributes:
            if hasattr(each, "lineno"):
                continue
            each.lineno = each.end_lineno = model.lineno
            each.col_offset = each.end_col_offset = 0
        if type(each) is not ast.Name and type(each) is not ast.Constant:
            pending += ast.iter_child_nodes(each)


def own_nodes(body: Iterable[ast.stmt]) -> Iterator[ast.AST]:
    """Yield the nodes of some statements. Functions and classes in them are given, but not entered."""
    pending: list[ast.AST] = list(body)
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)


@lru_cache(maxsize=256)
def nodes_of(function: ast.FunctionDef | ast.AsyncFunctionDef) -> tuple[ast.AST, ...]:
    """Return the `own_nodes` of a function's body."""
    return tuple(own_nodes(function.body))


def parameter_names(listed: ast.arguments) -> list[str]:
    every = (*listed.posonlyargs, *listed.args, listed.vararg, *listed.kwonlyargs, listed.kwarg)
    return [each.arg for each in every if each is not None]


def bound_by(node: ast.AST) -> str | None:
    """Return the name that this node itself binds, if any."""
    match node:
        case ast.Name(name, ast.Store() | ast.Del()):
            return name
        case ast.alias(name, other):
            return other or name.partition(".")[0]
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return name
        case ast.ExceptHandler(name=found) | ast.MatchAs(name=found) | ast.MatchStar(name=found):
            return found
        case ast.MatchMapping(rest=found):
            return found
    return None


def names_bound_in(node: ast.AST) -> list[str]:
    """Return the names that a target, a pattern or an import binds."""
    return [name for name in map(bound_by, ast.walk(node)) if name]


def declarations(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[ast.Global | ast.Nonlocal]:
    return [node for node in nodes_of(function) if isinstance(node, ast.Global | ast.Nonlocal)]


def local_names(function: ast.FunctionDef | ast.AsyncFunctionDef) -> frozenset[str]:
    """Return the parameters and local variables of a function, without those of its comprehensions."""
    nodes = nodes_of(function)
    private = {part for node in nodes if isinstance(node, ast.comprehension) for part in ast.walk(node.target)}
    bound = {name for node in nodes if node not in private and (name := bound_by(node))}
    outer = {name for node in declarations(function) for name in node.names}
    return frozenset({*parameter_names(function.args), *bound} - outer)


def without_declarations(node: Any) -> Any:
    """Return statements, or a part of one, with `pass` for each `global` and `nonlocal` of their own scope."""
    if isinstance(node, list):
        return [without_declarations(each) for each in node]
    if isinstance(node, ast.Global | ast.Nonlocal):
        return ast.copy_location(ast.Pass(), node)
    if not isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case) or isinstance(node, _SCOPES):
        return node
    return changed(node, **{name: without_declarations(value) for name, value in ast.iter_fields(node)})


def match_as_branches(subject: str, cases: list[ast.match_case]) -> list[ast.stmt] | None:
    """Return `if` statements for cases that only compare the subject with values, or `None` if one does more."""

    def test(pattern: ast.pattern) -> ast.expr | None:
        match pattern:
            case ast.MatchValue(value):
                return ast.Compare(load(subject), [ast.Eq()], [value])
            case ast.MatchSingleton(constant):
                return ast.Compare(load(subject), [ast.Is()], [ast.Constant(constant)])
            case ast.MatchOr(patterns):
                tests = [each for each in map(test, patterns) if each is not None]
                return ast.BoolOp(ast.Or(), tests) if len(tests) == len(patterns) else None
            case ast.MatchAs(None, None):
                return ast.Constant(True)
        return None

    result: list[ast.stmt] = []
    for case in reversed(cases):
        name = case.pattern.name if isinstance(case.pattern, ast.MatchAs) and not case.pattern.pattern else None
        condition = ast.Constant(True) if name else test(case.pattern)
        if condition is None:
            return None
        condition = ast.BoolOp(ast.And(), [condition, case.guard]) if case.guard else condition
        result = [*([assign(name, load(subject))] if name else []), ast.If(condition, case.body, result)]
        for each in result:
            place(each, case.pattern)
    return result
