"""Walking and rewriting. Everything here works from the nodes' fields, so a new node needs no new case."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from glasstile.ir.buffer import Buffer
from glasstile.ir.expr import Bounded, Element, Expr, Load, Registers, Var
from glasstile.ir.stmt import Body, Effect, For, Mode, Stmt, element_effect
from glasstile.ir.tile import Parallel, Region

_Tree = TypeVar("_Tree")
_BODY_FIELDS = ("body", "then", "otherwise")
_OTHER_FIELDS = ("loc", "between", "layout", "plan")
_MAPPED = (Expr, Buffer, Region, tuple)
_buffers_under = attrgetter("buffers")


class _Fields(NamedTuple):
    """The names of a statement's fields."""

    operands: tuple[str, ...]
    bodies: tuple[str, ...]
    every: tuple[str, ...]


def _find_fields(kind: type[Stmt]) -> _Fields:
    names = tuple(each.name for each in fields(kind))
    operands = tuple(name for name in names if name not in _BODY_FIELDS + _OTHER_FIELDS)
    return _Fields(operands, tuple(name for name in names if name in _BODY_FIELDS), names)


_fields_of: Callable[[Any], _Fields] = cache(_find_fields)  # mypy takes a dataclass's type to be unhashable


def _memoised(compute: Callable[[Stmt], _Tree]) -> Callable[[Stmt], _Tree]:
    """Keep a fact about an immutable statement on the statement."""
    key = f"_{compute.__name__}"

    def lookup(stmt: Stmt) -> _Tree:
        if (found := stmt.__dict__.get(key)) is None:
            found = stmt.__dict__[key] = compute(stmt)
        return found

    lookup.__doc__ = compute.__doc__
    return lookup


def bodies(stmt: Stmt) -> list[Body]:
    names = _fields_of(type(stmt)).bodies
    return [getattr(stmt, name) for name in names] if names else []


@_memoised
def _nested(stmt: Stmt) -> Body:
    return tuple(each for body in bodies(stmt) for each in walk(body))


def walk(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement in program order, each before those nested in it."""
    for stmt in body:
        yield stmt
        if _fields_of(type(stmt)).bodies:
            yield from _nested(stmt)


def _leaves(values: Iterable[Any], found: list[Expr | Buffer]) -> None:
    for value in values:
        if isinstance(value, (Expr, Buffer)):
            found.append(value)
        elif isinstance(value, tuple):
            _leaves(value, found)
        elif isinstance(value, Region):
            _leaves((value.buffer, value.origin, value.extents), found)


@_memoised
def operands(stmt: Stmt) -> list[Expr | Buffer]:
    """The expressions and buffers in a statement's own fields, the variables that it binds included."""
    found: list[Expr | Buffer] = []
    _leaves([getattr(stmt, name) for name in _fields_of(type(stmt)).operands], found)
    return found


def expressions(stmt: Stmt) -> list[Expr]:
    return [each for each in operands(stmt) if isinstance(each, Expr)]


def subexpressions(*roots: Expr, within: Callable[[Expr], Any] = lambda _: True) -> list[Expr]:
    """Each distinct node once, operands before their users. Nodes that fail `within` are skipped whole."""
    seen: dict[Expr, None] = {}
    stack: list[Any] = [*roots[::-1]]
    while stack:
        expr = stack.pop()
        if expr is None:  # the operands of the node below are done
            seen[stack.pop()] = None
        elif expr not in seen and within(expr):
            if expr.args:
                stack += expr, None
                stack += expr.args[::-1]
            else:
                seen[expr] = None
    return list(seen)


def loads(*roots: Expr) -> list[Load]:
    if not any(map(_buffers_under, roots)):
        return []
    return [each for each in subexpressions(*roots, within=_buffers_under) if isinstance(each, Load)]


@_memoised
def own_effects(stmt: Stmt) -> tuple[Effect, ...]:
    """The accesses of one statement, with the loads in its expressions but without its nested statements."""
    read = (element_effect(Mode.READ, each.buffer, each.indices) for each in loads(*expressions(stmt)))
    return (*read, *stmt.effects())


@_memoised
def all_effects(stmt: Stmt) -> tuple[Effect, ...]:
    """The accesses of a statement and of all that is nested in it."""
    return (*own_effects(stmt), *(effect for body in bodies(stmt) for each in body for effect in all_effects(each)))


@_memoised
def _read(stmt: Stmt) -> set[Buffer]:
    return {effect.buffer.root for effect in all_effects(stmt) if effect.mode is not Mode.WRITE}


@_memoised
def _written(stmt: Stmt) -> set[Buffer]:
    return {effect.buffer.root for effect in all_effects(stmt) if effect.mode is not Mode.READ}


def roots_read(*body: Stmt) -> set[Buffer]:
    return set().union(*map(_read, body))


def roots_written(*body: Stmt) -> set[Buffer]:
    return set().union(*map(_written, body))


@_memoised
def _own_buffers(stmt: Stmt) -> list[Buffer]:
    named = [each for each in operands(stmt) if isinstance(each, Buffer)]
    inner = subexpressions(*expressions(stmt), within=_buffers_under)
    return [*named, *(each.buffer for each in inner if isinstance(each, Element | Registers))]


def buffers_in(body: Iterable[Stmt]) -> list[Buffer]:
    """Every buffer mentioned, and the root of each, in order of first appearance."""
    found: dict[Buffer, None] = {}
    for stmt in walk(body):
        for buffer in _own_buffers(stmt):
            found[buffer.root] = found[buffer] = None
    return list(found)


def loop_vars(stmt: Stmt) -> tuple[Var, ...]:
    """The variables that a statement binds for its own body."""
    return (stmt.var,) if isinstance(stmt, For) else stmt.vars if isinstance(stmt, Parallel) else ()


def free_vars(body: Iterable[Stmt]) -> set[Var]:
    """The variables that `body` uses and does not bind, those in the shapes of its buffers included."""
    used: set[Var] = set()
    bound: set[Var] = set()
    for stmt in walk(body):
        bound.update(stmt.defines(), loop_vars(stmt))
        for expr in expressions(stmt):
            used |= expr.vars
        for buffer in _own_buffers(stmt):
            for extent in (*buffer.shape, *(buffer.strides or ()), buffer.safe_value):
                if isinstance(extent, Expr):
                    used |= extent.vars
    return used - bound


def rewrite_expr(
    expr: Expr,
    rule: Callable[[Expr], Expr],
    within: Callable[[Expr], Any] = lambda _: True,
    done: dict[Expr, Expr] | None = None,
) -> Expr:
    """Apply `rule` to each node after its operands. Nodes that fail `within` stay whole; `done` is a shared memo."""
    done = {} if done is None else done
    if expr in done or not within(expr):
        return done.get(expr, expr)
    for each in subexpressions(expr, within=lambda node: node not in done and within(node)):
        args = tuple(map(done.get, each.args, each.args))
        done[each] = rule(each if args == each.args else each.with_args(args))
    return done.get(expr, expr)


def _map_value(value: Any, on_expr: Callable[[Expr], Expr], on_buffer: Callable[[Buffer], Buffer] | None) -> Any:
    if isinstance(value, Expr):
        return on_expr(value)
    if isinstance(value, Buffer):
        return on_buffer(value) if on_buffer else value
    if isinstance(value, Region):
        return Region(*_map_value((value.buffer, value.origin, value.extents), on_expr, on_buffer))
    if type(value) is tuple:
        return tuple([_map_value(each, on_expr, on_buffer) for each in value])
    return value


def _updated(stmt: Stmt, values: Iterable[tuple[str, Any]]) -> Stmt:
    """As `dataclasses.replace`, in a fraction of its time. Without a change it returns `stmt` itself."""
    result, old = stmt, stmt.__dict__
    for name, value in values:
        if value != old[name]:
            if result is stmt:
                result = object.__new__(type(stmt))
                new = result.__dict__
                for each in _fields_of(type(stmt)).every:
                    new[each] = old[each]
            new[name] = value
    return result


def map_operands(
    stmt: Stmt, on_expr: Callable[[Expr], Expr], on_buffer: Callable[[Buffer], Buffer] | None = None
) -> Stmt:
    """Map a statement's own expressions and buffers, not those of nested statements."""
    changes = []
    for name in _fields_of(type(stmt)).operands:
        old = getattr(stmt, name)
        if isinstance(old, _MAPPED) and (new := _map_value(old, on_expr, on_buffer)) != old:
            changes.append((name, new))
    return _updated(stmt, changes) if changes else stmt


def with_bodies(stmt: Stmt, nested: Iterable[Iterable[Stmt]]) -> Stmt:
    """The statement with other bodies, given in the order of `bodies`."""
    names = _fields_of(type(stmt)).bodies
    return _updated(stmt, zip(names, map(tuple, nested))) if names else stmt


def map_bodies(stmt: Stmt, on_body: Callable[[Body], Iterable[Stmt]]) -> Stmt:
    return with_bodies(stmt, map(on_body, nested)) if (nested := bodies(stmt)) else stmt


def as_body(result: Stmt | Iterable[Stmt]) -> Body:
    return (result,) if isinstance(result, Stmt) else tuple(result)


def rewrite(body: Iterable[Stmt], rule: Callable[[Stmt], Stmt | Iterable[Stmt]]) -> Body:
    """Apply `rule` to each statement after those nested in it. It returns any number of statements."""
    result: list[Stmt] = []
    for stmt in body:
        if _fields_of(type(stmt)).bodies:
            stmt = with_bodies(stmt, [rewrite(inner, rule) for inner in bodies(stmt)])
        result += as_body(rule(stmt))
    return tuple(result)


def _map_tree(tree: Any, on_expr: Callable[[Expr], Expr], on_buffer: Callable[[Buffer], Buffer] | None = None) -> Any:
    if isinstance(tree, Stmt):
        return rewrite((tree,), lambda stmt: map_operands(stmt, on_expr, on_buffer))[0]
    if isinstance(tree, tuple | list):
        return tuple(_map_tree(each, on_expr, on_buffer) for each in tree)
    return _map_value(tree, on_expr, on_buffer)


def map_exprs(tree: _Tree, rule: Callable[[Expr], Expr], within: Callable[[Expr], Any] = lambda _: True) -> _Tree:
    """`rewrite_expr` on every expression of an expression, a region, a statement or a tuple of those."""
    done: dict[Expr, Expr] = {}
    return _map_tree(tree, lambda expr: rewrite_expr(expr, rule, within, done))


def substitute(tree: _Tree, values: Mapping[Var, Expr]) -> _Tree:
    """Replace variables. One that the tree binds may only be replaced by another variable."""
    wanted = values.keys()
    if isinstance(tree, Expr) and wanted.isdisjoint(tree.vars):
        return tree
    return map_exprs(
        tree,
        lambda expr: values.get(expr, expr) if isinstance(expr, Var) else expr,
        lambda expr: not wanted.isdisjoint(expr.vars),
    )


def with_fresh_vars(body: Iterable[Stmt]) -> Body:
    """A copy that binds new variables, so that it can stand beside the original."""
    body = tuple(body)
    bound = [var for stmt in walk(body) for var in (*stmt.defines(), *loop_vars(stmt))]
    return substitute(body, {var: Var(var.name, var.dtype) for var in bound})


def iteration(loop: For, body: Body, index: Expr) -> Body:
    """A copy of some of a loop's statements, as the iteration numbered `index` would run them."""
    return with_fresh_vars(substitute(body, {loop.var: index}))


def replace_buffers(tree: _Tree, buffers: Mapping[Buffer, Buffer]) -> _Tree:
    """Replace buffers by others of the same rank. The views of a replaced root move to the new root."""
    known = dict(buffers)

    def on_buffer(buffer: Buffer) -> Buffer:
        if buffer not in known and buffer.base in known:
            base = known[buffer.base]
            known[buffer] = replace(buffer, base=base.root, scope=base.scope)
        return known.get(buffer, buffer)

    def rule(expr: Expr) -> Expr:
        match expr:
            case Element(buffer, indices):
                return type(expr)(on_buffer(buffer), indices)
            case Registers(buffer, base, offsets):
                return Registers(on_buffer(buffer), base, offsets)
            case Bounded(index, buffer, dim):
                return Bounded(index, on_buffer(buffer), dim)
        return expr

    done: dict[Expr, Expr] = {}
    return _map_tree(tree, lambda expr: rewrite_expr(expr, rule, _buffers_under, done), on_buffer)
