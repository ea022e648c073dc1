"""Finishing a `T.Parallel`: nested loops become one, and updates that several iterations share become reductions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from glasstile import ir
from glasstile.diagnostics import CompileError, Location
from glasstile.language.tracer import limits
from glasstile.language.tracer.extents import Extent, expanded, sources
from glasstile.language.tracer.tracing import check_limit, current, emit, located

_REDUCTIONS = {op: name for name, op in ir.COMBINERS.items() if not name.startswith("abs")}


def serial_loops(
    variables: Sequence[ir.Var], extents: Sequence[Extent], body: ir.Body, last: ir.LoopKind = ir.LoopKind.SERIAL
) -> ir.Body:
    """Return nested serial loops around `body`. The innermost is of kind `last`."""
    for var, extent in reversed(list(zip(variables, extents))):
        kind = last if isinstance(extent, int) and extent <= limits.LOCAL_ELEMENTS else ir.LoopKind.SERIAL
        body, last = (ir.For(var, ir.as_expr(extent), body, kind),), ir.LoopKind.SERIAL
    return body


def counters(extents: Sequence[Extent]) -> tuple[ir.Var, ...]:
    return tuple(ir.Var(f"i{axis}", ir.as_expr(extent).dtype) for axis, extent in enumerate(extents))


def check_iterations(extents: Sequence[Extent]) -> None:
    count = math.prod(extent for extent in extents if isinstance(extent, int))
    check_limit(count, limits.PARALLEL_ITERATIONS, "iterations for one block", "split the work among more blocks")


def finish_parallel(loop: ir.Parallel) -> None:
    if _continues(loop.body):
        loop = replace(loop, body=(ir.For(ir.Var("once"), ir.ONE, loop.body, loc=loop.loc),))
    if current().in_parallel:
        return emit(loop)
    loop = _flattened(loop)
    check_iterations(loop.extents)
    for stmt in _with_reductions(loop):
        emit(stmt)


def _continues(body: ir.Body) -> bool:
    branches = (side for stmt in body if isinstance(stmt, ir.If) for side in ir.bodies(stmt))
    return any(isinstance(stmt, ir.Continue) for stmt in body) or any(map(_continues, branches))


def _flattened(loop: ir.Parallel) -> ir.Parallel:
    """Merge directly nested parallel loops into one, and make any other inner parallel loop serial."""
    while isinstance(inner := loop.body[-1], ir.Parallel):
        names = loop.body[:-1]
        own = {*loop.vars, *(var for stmt in names for var in stmt.defines())}
        sinks = all(isinstance(stmt, ir.Let) for stmt in names) and not ir.roots_read(*names) & ir.roots_written(inner)
        rectangular = not any(own & ir.as_expr(extent).vars for extent in inner.extents)
        if not sinks or not rectangular or loop.layout is not None:
            break
        variables, extents = loop.vars + inner.vars, loop.extents + inner.extents
        loop = ir.Parallel(variables, extents, names + inner.body, vector=inner.vector or loop.vector, loc=loop.loc)

    def serialise(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.Parallel):
            return stmt
        return located(serial_loops(stmt.vars, stmt.extents, stmt.body)[0], stmt.loc)

    return replace(loop, body=ir.rewrite(loop.body, serialise))


class _Update(NamedTuple):
    """`element = op(element, term)`, in the term's type."""

    op: str
    term: ir.Expr


def _as_update(store: ir.Store) -> _Update | None:
    old, value = ir.Load(store.buffer, store.indices), store.value
    if isinstance(value, ir.Op) and value.name == "cast" and value.dtype.is_float == value.args[0].dtype.is_float:
        value = value.args[0]
    if not isinstance(value, ir.Op):
        return None
    op = "add" if value.name == "sub" else value.name
    terms = list(_terms(value, op)) if op in _REDUCTIONS else []
    kept = ir.cast(old, value.dtype)
    others = [term for term in terms if term is not kept]
    if not others or len(others) != len(terms) - 1:
        return None
    total = others[0]
    for term in others[1:]:
        total = ir.op(op, total, term)
    # Narrowing the terms first gives the same integer sum or bits, but not the same order.
    keeps_type = not total.dtype.is_float and (op in ("min", "max") or store.buffer.dtype == ir.BOOL)
    return _Update(op, total if keeps_type else ir.cast(total, store.buffer.dtype))


def _terms(expr: ir.Expr, op: str) -> Iterator[ir.Expr]:
    if isinstance(expr, ir.Op) and expr.name == op:
        for arg in expr.args:
            yield from _terms(arg, op)
    elif isinstance(expr, ir.Op) and (expr.name, op) == ("sub", "add"):
        yield from (*_terms(expr.args[0], op), -expr.args[1])
    else:
        yield expr


def _fragment_stores(body: ir.Body, around: tuple[ir.Stmt, ...] = ()) -> Iterator[tuple[ir.Store, tuple[ir.Stmt, ...]]]:
    for stmt in body:
        if isinstance(stmt, ir.Store) and stmt.buffer.scope is ir.Scope.FRAGMENT:
            yield stmt, around
        for nested in ir.bodies(stmt):
            yield from _fragment_stores(nested, (*around, stmt))


def _with_reductions(loop: ir.Parallel) -> ir.Body:
    """Return the loop, with reductions around it for the fragment elements that several iterations update."""
    tracer = current()
    moving = {var for var, extent in zip(loop.vars, loop.extents) if extent != 1}
    only_updated = cache(lambda root, op: _only_updated(root, op, loop))
    shared: dict[ir.Store, tuple[_Update, tuple[ir.Stmt, ...]]] = {}
    for store, around in _fragment_stores(loop.body):
        used = {var for index in store.indices for var in sources(index, tracer.definitions)[0]}
        update = _as_update(store)
        if moving <= used and (update is None or not _may_collide(store, loop)):
            continue
        if update is not None and only_updated(store.buffer.root, update.op):
            shared[store] = update, around
        elif not moving <= used and not _index_reads_private(store):
            _check_harmless(store, moving - used, around)
    before: list[ir.Stmt] = []
    after: list[ir.Stmt] = []
    replacements: dict[ir.Stmt, ir.Stmt] = {}
    for store, (update, around) in shared.items():
        axes = _selected(store, loop)
        fits = axes is not None and math.prod(loop.extents) <= limits.TILE_ELEMENTS // 32  # type: ignore[arg-type]
        parts = _by_reduction(loop, store, update, around, axes or {}) if fits else _by_atomics(store, update)
        before += [located(stmt, store.loc) for stmt in parts[0]]
        replacements[store] = located(parts[1], store.loc)
        after += [located(stmt, store.loc) for stmt in parts[2]]
    body = ir.rewrite(loop.body, lambda stmt: replacements.get(stmt, stmt)) if shared else loop.body
    return (*before, replace(loop, body=body), *after)


def _where_inside(index: ir.Expr, size: int) -> ir.Expr:
    """See through an index that is `confined` to a slice. Outside that it names no element, so it shares none."""
    is_confined = isinstance(index, ir.Op) and index.name == "select" and ir.as_int(index.args[2]) == size
    return index.args[1] if is_confined else index


def _may_collide(store: ir.Store, loop: ir.Parallel) -> bool:
    """Whether two iterations may give one index that mentions every variable of the loop, as `m[i // 2]` does."""
    indices = [expanded(_where_inside(index, size)) for index, size in zip(store.indices, store.buffer.dims)]
    if all(var in indices or extent == 1 for var, extent in zip(loop.vars, loop.extents)):
        return False
    extents = [extent for extent in loop.extents if isinstance(extent, int)]
    if len(extents) < len(loop.vars) or math.prod(extents) > limits.TILE_ELEMENTS:
        return True
    variables = {var for index in indices for var in index.vars}
    named = (sources(var, current().definitions)[0] for var in variables.difference(loop.vars))
    if any(not each.isdisjoint(loop.vars) for each in named) or any(_scales(index, loop.vars) for index in indices):
        return True
    values = dict.fromkeys(variables, 0) | dict(zip(loop.vars, np.indices(extents).reshape(len(extents), -1)))
    try:
        table = np.stack(np.broadcast_arrays(*(ir.evaluate(index, values) for index in indices)))
    except (ir.NotAnIndex, ZeroDivisionError):
        return True
    return np.unique(table, axis=-1).shape[-1] < math.prod(extents)


def _scales(index: ir.Expr, variables: Sequence[ir.Var]) -> bool:
    """Whether a run-time value meets the loop's variables other than by being added to them."""
    if not isinstance(index, ir.Op) or index.vars.isdisjoint(variables) or index.vars <= set(variables):
        return False
    return index.name not in ("add", "sub") or any(_scales(arg, variables) for arg in index.args)


def _index_reads_private(store: ir.Store) -> bool:
    """Whether an index reads a local variable, and so may differ between iterations in ways unknown here."""
    roots = (root for index in store.indices for root in sources(index, current().definitions)[1])
    return any(root.scope is ir.Scope.LOCAL for root in roots)


def _only_updated(root: ir.Buffer, op: str, loop: ir.Parallel) -> bool:
    for stmt in ir.walk(loop.body):
        if any(effect.buffer.root is root for effect in ir.own_effects(stmt)):
            update = _as_update(stmt) if isinstance(stmt, ir.Store) and stmt.buffer.root is root else None
            if update is None or update.op != op or any(each.root is root for each in update.term.buffers):
                return False
    return True


def _check_harmless(store: ir.Store, missing: set[ir.Var], around: tuple[ir.Stmt, ...]) -> None:
    """Refuse a store of several iterations to one element, unless they store one value or a branch picks one."""
    known, root = current().definitions, store.buffer.root
    variables, roots = sources(store.value, known)
    guards = [stmt.condition for stmt in around if isinstance(stmt, ir.If)]
    guards = [each for each in guards if sources(each, known)[0] & missing and root not in sources(each, known)[1]]
    singles_out = any(getattr(part, "name", "") in ("eq", "ne") for part in ir.subexpressions(*map(expanded, guards)))
    if (root in roots and not singles_out) or (variables & missing and not guards):
        along = ", ".join(sorted(f"`{var.name}`" for var in missing))
        message = f"the iterations along {along} all write the same element of `{store.buffer.name}`, in no order"
        fix = "use `T.reduce_sum` or its kin, or make that loop `T.serial`; an update with +=, max or min also works"
        raise CompileError("race", message, store.loc, fix=fix + " if the loop uses the buffer for nothing else")


def _selected(store: ir.Store, loop: ir.Parallel) -> dict[int, int] | None:
    """Return the loop's axis for each dimension of the store, or `None` if an index is more than a variable."""
    inside = {var for stmt in ir.walk((loop,)) for var in (*stmt.defines(), *ir.loop_vars(stmt))}
    axes: dict[int, int] = {}
    for dim, index in enumerate(store.indices):
        seen = expanded(index)
        if seen in loop.vars and loop.vars.index(seen) not in axes.values():  # type: ignore[arg-type]
            axes[dim] = loop.vars.index(seen)  # type: ignore[arg-type]
        elif index.vars & inside or index.buffers:
            return None
    static = all(isinstance(extent, int) for extent in loop.extents)
    return axes if static and all(loop.extents[axis] <= store.buffer.dims[dim] for dim, axis in axes.items()) else None


def _temporary(name: str, dtype: ir.DType, shape: Sequence[Extent], scope: ir.Scope, where: Location) -> ir.Region:
    return ir.Region.whole(ir.Buffer(name, dtype, tuple(shape), scope, loc=where))


def _by_reduction(
    loop: ir.Parallel, store: ir.Store, update: _Update, around: tuple[ir.Stmt, ...], axes: dict[int, int]
) -> tuple[ir.Body, ir.Stmt, ir.Body]:
    """Keep each term in a fragment, and reduce that. Return what goes before the loop, in it and after it."""
    buffer, kept, dtype = store.buffer, iter(axes.values()), update.term.dtype
    order = [next(kept) if axis in axes.values() else axis for axis in range(len(loop.vars))]
    shape = [loop.extents[axis] for axis in order]
    terms = _temporary(f"{buffer.name}_terms", dtype, shape, ir.Scope.FRAGMENT, store.loc)
    at = tuple(loop.vars[axis] for axis in order)
    repeated = any(isinstance(each, ir.For | ir.While) for each in around)
    value = ir.op(update.op, ir.Load(terms.buffer, at), update.term) if repeated else update.term
    before = (ir.Fill(terms, ir.identity(update.op, dtype)),) if around else ()
    origin = tuple(ir.ZERO if dim in axes else index for dim, index in enumerate(store.indices))
    extents = tuple(loop.extents[axes[dim]] if dim in axes else 1 for dim in range(len(origin)))
    dims = [dim for dim, axis in enumerate(order) if axis not in axes.values() and shape[dim] != 1]
    after: list[ir.Stmt] = []
    source, target = terms, ir.Region(buffer, origin, extents)
    for dim in reversed(dims[1:]):
        del shape[dim]
        partial = _temporary(f"{buffer.name}_partial", dtype, shape, ir.Scope.FRAGMENT, store.loc)
        after.append(ir.Reduce(_REDUCTIONS[update.op], source, partial, dim))
        source = partial
    if dtype == buffer.dtype:
        after.append(ir.Reduce(_REDUCTIONS[update.op], source, target, dims[0], clear=False))
    else:
        totals = _temporary(f"{buffer.name}_totals", dtype, target.shape or (1,), ir.Scope.FRAGMENT, store.loc)
        after += ir.Reduce(_REDUCTIONS[update.op], source, totals, dims[0]), _joined(update, totals, target)
    return before, ir.Store(terms.buffer, at, value), tuple(after)


def _joined(update: _Update, totals: ir.Region, target: ir.Region) -> ir.Parallel:
    """Update each element of `target` by its total."""
    at = counters(target.shape)
    old, total = (ir.cast(ir.Load(each.buffer, each.at(at)), update.term.dtype) for each in (target, totals))
    store = ir.Store(target.buffer, target.at(at), ir.cast(ir.op(update.op, old, total), target.buffer.dtype))
    return ir.Parallel(at or counters((1,)), target.shape or (1,), (store,))


def _by_atomics(store: ir.Store, update: _Update) -> tuple[ir.Body, ir.Stmt, ir.Body]:
    """Combine the terms with shared atomics. Return what goes before the loop, in it and after it."""
    buffer = store.buffer
    own = update.term.dtype
    dtype = own if own.bits >= 32 else ir.FLOAT32 if own.is_float else ir.INT32
    totals = _temporary(f"{buffer.name}_totals", dtype, buffer.shape, ir.Scope.SHARED, store.loc)
    totals = ir.Region.whole(replace(totals.buffer, collects=buffer.name))
    return (
        (ir.Fill(totals, ir.cast(ir.identity(update.op, own), dtype)),),
        ir.Atomic(update.op, totals.buffer, store.indices, ir.cast(update.term, dtype)),
        (_joined(update, totals, ir.Region.whole(buffer)),),
    )
