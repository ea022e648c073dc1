"""Stencils and filters: loops in which several iterations read one element, each through another tap."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from glasstile import ir
from glasstile.analysis.dependence import in_memory, is_pinned, leaves_loop
from glasstile.analysis.products import has_products
from glasstile.analysis.uniformity import is_static
from glasstile.arith import Facts, Poly
from glasstile.arith.normal import SIGNED
from glasstile.diagnostics.frozen import frozen
from glasstile.passes.context import Context, kernel_pass

_MAX_TAPS = 64  # trips of a nest of serial loops
_LONG_FILTER, _GROUP = 32, 16  # more taps than the first are taken so many at a time
_MAX_HALO = 16  # iterations between two that read the same element


def tap_count(stmt: ir.Stmt) -> int | None:
    """Return the trips of a loop that is short enough to unroll and always runs to its end, or else `None`."""
    if not isinstance(stmt, ir.For) or stmt.var.dtype != ir.INT32 or leaves_loop(stmt.body):
        return None
    trips = ir.as_int(stmt.extent)
    inner = max(map(_all_taps, stmt.body), default=1)
    return trips if trips is not None and 0 < trips * inner <= _MAX_TAPS else None


def _all_taps(stmt: ir.Stmt) -> int:
    trips = (ir.as_int(stmt.extent) or 1) if isinstance(stmt, ir.For) else 1
    return trips * max((_all_taps(each) for body in ir.bodies(stmt) for each in body), default=1)


def loads_with_taps(body: ir.Body, taps: Mapping[ir.Var, int]) -> Iterator[tuple[ir.Load, Mapping[ir.Var, int]]]:
    """Yield each load from memory, with the variables and the trips of the short loops around it."""
    for stmt in body:
        yield from ((load, taps) for load in ir.loads(*ir.expressions(stmt)) if in_memory(load.buffer))
        inner = taps
        if isinstance(stmt, ir.For) and (trips := tap_count(stmt)):
            inner = {**taps, stmt.var: trips}
        for nested in ir.bodies(stmt):
            yield from loads_with_taps(nested, inner)


POSITION = ir.Var("position")  # what a `SplitIndex.wrapper` is a function of
_HASHED = ir.Op("wrapped", (POSITION,), ir.INT32)  # the same, where it may overflow


def _may_pass_through(wrapper: ir.Expr) -> bool:
    is_choice = isinstance(wrapper, ir.Op) and wrapper.name in ("select", "min", "max", "abs")
    return wrapper is POSITION or (is_choice and any(map(_may_pass_through, wrapper.args)))


@frozen
class SplitIndex:
    """An index as `wrapper(base + offset)`, where only `offset` depends on some chosen variables, and on no others.

    `wrapper` is `POSITION` itself, or a boundary rule around it: such as `max(POSITION, 0)` or `POSITION % n`.
    """

    wrapper: ir.Expr
    base: ir.Expr
    offset: Poly

    @property
    def is_plain(self) -> bool:
        return self.wrapper is POSITION

    @property
    def wraps(self) -> bool:
        is_remainder = isinstance(self.wrapper, ir.Op) and self.wrapper.name == "floormod"
        return is_remainder and self.wrapper.args[0] in (POSITION, _HASHED)

    @property
    def is_mostly_plain(self) -> bool:
        """Whether the wrapper is a rule for the edges, which leaves a run of adjacent positions adjacent elsewhere."""
        return self.wraps or _may_pass_through(self.wrapper)

    def at(self, offset: ir.Expr | int) -> ir.Expr:
        return self.base + offset if self.is_plain else ir.substitute(self.wrapper, {POSITION: self.base + offset})


def split_index(index: ir.Expr, chosen: frozenset[ir.Var], facts: Facts) -> SplitIndex | None:
    """Return `index` split into what depends on `chosen` and what does not, or `None` if the two are entangled."""
    if index.dtype not in SIGNED:
        return None
    return _as_sum(index, chosen, facts) or _within_rule(index, chosen, facts)


def _rising_sums(index: ir.Expr, chosen: frozenset[ir.Var], facts: Facts) -> Iterator[tuple[SplitIndex, ir.Var]]:
    """Yield the sums that the value of an index is made of, each with a variable that adds to it one for one."""
    if chosen.isdisjoint(index.vars) or index.dtype != ir.INT32 or not isinstance(index, ir.Op | ir.Var):
        return
    if (whole := _as_sum(index, chosen, facts)) is not None:
        yield from (
            (whole, var) for var in sorted(chosen, key=lambda each: each.serial) if whole.offset.terms.get((var,)) == 1
        )
    else:
        yield from (found for arg in index.args for found in _rising_sums(arg, chosen, facts))


def _within_rule(index: ir.Expr, chosen: frozenset[ir.Var], facts: Facts) -> SplitIndex | None:
    """Take a sum inside `index` for the position, and see whether the chosen variables matter only through it."""
    inner, var = next(_rising_sums(index, chosen, facts), (None, POSITION))
    if inner is None:
        return None
    rest = facts.poly(inner.base) + inner.offset - Poly.of(var)
    wrapper = Facts().simplify(ir.substitute(index, {var: POSITION - rest.to_expr()}))
    if any(
        isinstance(each, ir.Op) and each.name == "wrapped" and var in each.vars for each in ir.subexpressions(index)
    ):
        wrapper = ir.substitute(wrapper, {POSITION: _HASHED})
    return replace(inner, wrapper=wrapper) if chosen.isdisjoint(wrapper.vars) else None


def _as_sum(index: ir.Expr, chosen: frozenset[ir.Var], facts: Facts) -> SplitIndex | None:
    offset, base = facts.poly(index).split(lambda monomial, _: not monomial or _uses(monomial, chosen))
    is_small = all(abs(factor) < 1 << 24 for monomial, factor in offset.terms.items() if monomial)
    if not is_small or not offset.vars <= chosen or any(atom.buffers for monomial in offset.terms for atom in monomial):
        return None
    if abs(offset.constant) >= 1 << 24:
        base, offset = base + offset.constant, offset - offset.constant
    return SplitIndex(POSITION, base.to_expr(index.dtype), offset)


def _uses(monomial: tuple[ir.Expr, ...], variables: frozenset[ir.Var]) -> bool:
    return any(not variables.isdisjoint(atom.vars) for atom in monomial)


def tabulate(offsets: list[Poly], ranges: Mapping[ir.Var, int]) -> NDArray[np.int64] | None:
    """Return a row of the values of `offsets` for each combination of the variables that they use."""
    used = [var for var in ranges if any(var in offset.vars for offset in offsets)]
    shape = [ranges[var] for var in used]
    values = dict(zip(used, np.indices(shape, sparse=True)))
    try:
        columns = [np.broadcast_to(ir.evaluate(offset.to_expr(), values), shape).ravel() for offset in offsets]
    except ir.NotAnIndex:
        return None
    return np.stack(columns, axis=1).astype(np.int64)


def _tap_offsets(loop: ir.Parallel) -> Iterator[tuple[ir.Buffer, tuple[Poly, ...], NDArray[np.int64]]]:
    """Yield each set of loads that one iteration makes at constant distances from each other.

    A set is its buffer, how each of its indices moves with the loop's variables, and a table of its offsets.
    """
    facts, own = Facts(), frozenset(loop.vars)
    families: dict[tuple[object, ...], tuple[ir.Buffer, tuple[Poly, ...], list[NDArray[np.int64]]]] = {}
    for load, taps in loads_with_taps(loop.body, {}):
        parts = [part for index in load.indices if (part := split_index(index, own.union(taps), facts))]
        if not parts or len(parts) < len(load.indices):
            continue
        moving, fixed = zip(*(part.offset.split(lambda monomial, _: _uses(monomial, own)) for part in parts))
        if (table := tabulate(list(fixed), taps)) is not None:
            key = (load.buffer, *((part.base, each.to_expr()) for part, each in zip(parts, moving)))
            families.setdefault(key, (load.buffer, moving, []))[2].append(table)
    for buffer, moving, tables in families.values():
        if len(tables) > 1 or len(tables[0]) > 1:
            yield buffer, moving, np.unique(np.concatenate(tables), axis=0)


def _pairs_apart(table: NDArray[np.int64], step: list[int], most: int) -> int:
    """Count the pairs of rows of `table` that are 1 to `most` times `step` apart."""
    rows = set(map(tuple, table.tolist()))
    return sum(tuple(a + times * b for a, b in zip(row, step)) in rows for row in rows for times in range(1, most + 1))


def _overlaps(loop: ir.Parallel) -> Iterator[tuple[int | None, int]]:
    """Yield each axis along which iterations read the same elements, with the number of pairs of taps that do.

    The axis `None` stands for taps that are adjacent in a tensor, which one wide load can bring.
    """
    for buffer, moving, table in _tap_offsets(loop):
        for axis, (var, extent) in enumerate(zip(loop.vars, loop.dims)):
            step = [each.terms.get((var,), 0) for each in moving]
            if any(step):
                yield axis, _pairs_apart(table, step, min(extent - 1, _MAX_HALO))
        if buffer.scope is ir.Scope.GLOBAL and any(each.terms for each in moving):
            yield None, _pairs_apart(table, [*[0] * (len(moving) - 1), 1], 1)


def halo_axes(loop: ir.Parallel) -> set[int]:
    """Return the axes along which nearby iterations of a static loop read the same elements."""
    return {axis for axis, pairs in _overlaps(loop) if pairs and axis is not None}


def _sharing(loop: ir.Parallel) -> int:
    return sum(pairs for _, pairs in _overlaps(loop))


def _as_one_loop(stmts: ir.Body, model: ir.Parallel) -> ir.Body | None:
    """Return what one iteration of `model` would do if `stmts` were all inside it, or `None` if they cannot be."""
    result: list[ir.Stmt] = []
    for stmt in stmts:
        if isinstance(stmt, ir.Parallel):
            if (stmt.extents, stmt.layout, stmt.vector) != (model.extents, model.layout, model.vector):
                return None
            result += ir.substitute(stmt.body, dict(zip(stmt.vars, model.vars)))
        elif not all(in_memory(buffer) for expr in ir.expressions(stmt) for buffer in expr.buffers):
            return None
        elif isinstance(stmt, ir.Let) and ir.THREAD not in stmt.value.vars:
            result.append(stmt)
        elif isinstance(stmt, ir.If) or tap_count(stmt):
            nested = [_as_one_loop(inner, model) for inner in ir.bodies(stmt)]
            if None in nested:
                return None
            stmt = replace(stmt, stages=0) if isinstance(stmt, ir.For) else stmt
            result.append(ir.with_bodies(stmt, nested))  # type: ignore[arg-type]
        else:
            return None
    return tuple(result)


def _keeps_to_its_elements(loop: ir.Parallel) -> bool:
    """Whether all that is written is fragments, and an iteration touches one element of each that no other does."""
    moving = {var for var, extent in zip(loop.vars, loop.extents) if extent != 1}
    for root in ir.roots_written(loop):
        places = {(each.buffer, each.origin) for each in ir.all_effects(loop) if each.buffer.root is root}
        if root.scope is not ir.Scope.FRAGMENT or len(places) > 1 or not moving <= set(places.pop()[1] or ()):
            return False
    return not is_pinned(loop) and not any(isinstance(each, ir.Call) for each in ir.walk(loop.body))


def _loops_in(stmts: ir.Body) -> list[ir.Parallel]:
    return [stmt for stmt in ir.walk(stmts) if isinstance(stmt, ir.Parallel)]


def _fused(stmts: ir.Body) -> ir.Parallel | None:
    loops = _loops_in(stmts)
    if not loops or not is_static(loops[0]):
        return None
    if any(var.dtype != ir.INT32 for loop in loops for var in loop.vars):
        return None
    if (body := _as_one_loop(stmts, loops[0])) is None:
        return None
    loop = replace(loops[0], body=body)
    return loop if _keeps_to_its_elements(loop) else None


def _reads_memory(stmt: ir.Stmt) -> bool:
    return any(in_memory(root) for loop in _loops_in((stmt,)) for root in ir.roots_read(loop))


def _in_groups(stmt: ir.Stmt, around: ir.Parallel | None) -> ir.Body:
    """Cut each long filter into groups of taps, whose windows fit in registers and start at aligned addresses."""
    inner = stmt if isinstance(stmt, ir.Parallel) else around
    stmt = ir.map_bodies(stmt, lambda body: (new for each in body for new in _in_groups(each, inner)))
    trips = ir.as_int(stmt.extent) if isinstance(stmt, ir.For) and stmt.var.dtype == ir.INT32 else None
    if not isinstance(stmt, ir.For) or trips is None or trips <= _LONG_FILTER or leaves_loop(stmt.body):
        return (stmt,)
    group, taps = ir.Var("group"), ir.Var(stmt.var.name)

    def part(first: ir.Expr, count: int) -> ir.For:
        return ir.For(taps, ir.Const(count), ir.iteration(stmt, stmt.body, first + taps), loc=stmt.loc)

    def sharing(body: ir.Body) -> int:
        loop = _fused(body) if around is None else replace(around, body=body)
        return (
            0
            if loop is None or not is_static(loop)
            else sum(pairs for axis, pairs in _overlaps(loop) if axis is not None)
        )

    whole = part(group * _GROUP, _GROUP)
    if stmt.kind is not ir.LoopKind.SERIAL or sharing((whole,)) <= _GROUP * sharing(stmt.body):
        return (stmt,)
    rest = ir.with_fresh_vars((part(ir.Const(trips - trips % _GROUP), trips % _GROUP),)) if trips % _GROUP else ()
    return ir.For(group, ir.Const(trips // _GROUP), (whole,), loc=stmt.loc), *rest


def _fuse_body(body: ir.Body) -> Iterator[ir.Stmt]:
    start = 0
    while start < len(body):
        best: tuple[int, int, ir.Stmt] = 0, start + 1, body[start]
        for end in range(start + 1, len(body) + 1) if _reads_memory(body[start]) else ():
            stmts = body[start:end]
            if (loop := _fused(stmts)) is None:
                break
            escapes = not ir.free_vars(body[end:]).isdisjoint(itertools.chain(*(each.defines() for each in stmts)))
            if not escapes and _reads_memory(stmts[-1]) and (end > start + 1 or loop.body != _loops_in(stmts)[0].body):
                gain = _sharing(loop) - sum(map(_sharing, _loops_in(stmts)))
                best = max(best, (gain, end, loop), key=lambda each: each[0])
        _, start, stmt = best
        yield stmt if isinstance(stmt, ir.Parallel) else ir.map_bodies(stmt, _fuse_body)


@kernel_pass(needs={"split_live_ranges"}, before={"infer_layouts"})
def fuse_taps(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Bring the taps of a filter into one parallel loop, so that a thread can load what they share once.

        for tap in range(4):                        for i, j in parallel(32, 128):
          for i, j in parallel(32, 128):      ->      for tap in range(4):
            total[i, j] += X[i + tap, j]                total[i, j] += X[i + tap, j]

    Neighbouring loops, one for each tap, are fused in the same way. Each element is still updated in the same order.
    """
    if not context.options.vectorize:
        return kernel
    body = tuple(_fuse_body(tuple(new for each in kernel.body for new in _in_groups(each, None))))
    is_stencil = not has_products(kernel) and any(halo_axes(each) for each in _loops_in(body) if is_static(each))
    return replace(kernel, body=body, lean_registers=kernel.lean_registers or is_stencil)
