"""A parallel loop becomes, in each thread, one short loop for each slot digit of its layout."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from glasstile import ir
from glasstile.analysis.dependence import in_memory, is_pinned, leaves_loop, storage, writes, writes_fragment
from glasstile.analysis.groups import Group, Place
from glasstile.analysis.resources import fragment_budget_bytes
from glasstile.arith import Facts, rewrite_with_facts
from glasstile.layout import Digit, Layout
from glasstile.passes.context import VECTOR_BYTES, Context
from glasstile.passes.layouts.coalesce import coalesced, widest_run
from glasstile.passes.layouts.reorder import reordered
from glasstile.passes.lower.interchange import lower_slots, scalars_of_one_iteration
from glasstile.passes.lower.nest import Nest
from glasstile.passes.lower.row_branches import by_rows
from glasstile.passes.lower.short_loops import with_storing_loops_vectorized
from glasstile.passes.lower.unpack import with_word_loads
from glasstile.passes.normalize.simplify import inline_lets, simplify_body

Registers = Mapping[ir.Buffer, ir.Buffer]
_MAX_UNROLLED_SLOTS = 64  # of a loop that indexes no registers
_MIN_SPARE_BYTES, _MAX_SPARE_BYTES = 96, 448  # of registers, for what the iterations of one loop share


def _slot(fragment: ir.Buffer, indices: tuple[ir.Expr, ...], facts: Facts) -> ir.Expr:
    """Return the register of a fragment's element.

    Layout inference has shown that it is the same in every thread, so any one holder tells it.
    """
    layout: Layout = fragment.layout
    checked = []
    for dim, (index, digits) in enumerate(zip(indices, layout.dims)):
        index = ir.cast(index, ir.INT32)
        if any(digit.step for digit in digits):
            index = ir.substitute(index, {ir.THREAD: ir.Const(facts.bounds(ir.THREAD)[0])})
        elif not facts.prove((index >= 0) & (index < fragment.dims[dim])):
            index = ir.Bounded(index, fragment, dim)
        checked.append(index)
    return facts.simplify(ir.as_expr(layout.slot_of(checked)))


def in_registers(body: ir.Body, registers: Registers, facts: Facts) -> ir.Body:
    """Turn accesses to the elements of fragments into accesses to this thread's slots."""

    def rule(stmt: ir.Stmt, facts: Facts) -> ir.Stmt:
        def load(expr: ir.Expr) -> ir.Expr:
            if isinstance(expr, ir.Load) and expr.buffer in registers:
                return ir.Load(registers[expr.buffer], (_slot(expr.buffer, expr.indices, facts),))
            return expr

        stmt = ir.map_operands(stmt, lambda expr: ir.rewrite_expr(expr, load, lambda each: each.buffers))
        if isinstance(stmt, ir.Store) and stmt.buffer in registers:
            return replace(stmt, buffer=registers[stmt.buffer], indices=(_slot(stmt.buffer, stmt.indices, facts),))
        return stmt

    touched = any(effect.buffer in registers for stmt in body for effect in ir.all_effects(stmt))
    return rewrite_with_facts(body, facts, rule) if touched else body


def _only_if(condition: ir.Expr, body: ir.Body) -> ir.Body:
    """Guard what changes memory, and the updates of each thread's own totals, which nothing else in the loop reads."""
    reads = [(s, e.buffer.root) for s in ir.walk(body) for e in ir.own_effects(s) if e.mode is ir.Mode.READ]
    used = {root for stmt, root in reads if not (isinstance(stmt, ir.Store) and stmt.buffer.root is root)}
    totals = {root for _, root in reads if root.scope is ir.Scope.LOCAL} - used

    def guard(stmt: ir.Stmt) -> ir.Stmt:
        changes = isinstance(stmt, ir.Store | ir.Atomic | ir.Assert) or (
            isinstance(stmt, ir.Call) and not stmt.outputs and not stmt.instruction.warp_wide
        )
        local = isinstance(stmt, ir.Store) and not in_memory(stmt.buffer) and stmt.buffer.root not in totals
        return ir.If(condition, (stmt,), loc=stmt.loc) if changes and not local and not stmt.defines() else stmt

    return ir.rewrite(body, guard)


def _in_runs(
    loop: ir.Parallel, body: ir.Body, changing: set[ir.Buffer], place: Place, context: Context
) -> ir.Body | None:
    """Lower a loop of a run-time extent so that each thread takes runs as long as a wide access, or return `None`."""
    extents, threads = [ir.as_expr(each) for each in loop.extents], place.group.count
    run = widest_run((loop,), context, {loop: place.facts})
    is_light = not is_pinned(loop) and not any(isinstance(each, ir.For | ir.While) for each in ir.walk(body))
    if run is None or not is_light or any(each.dtype != ir.INT32 or each.buffers for each in (*extents, *loop.vars)):
        return None
    axis, width = run
    most = math.prod(place.facts.bounds(each)[1] for each in extents)
    width = math.gcd(width, ir.as_int(extents[axis]) or 0, VECTOR_BYTES)
    while width > 1 and most < width * threads:
        width //= 2
    if width == 1:
        return None
    order = [*(each for each in range(len(extents)) if each != axis), axis]
    counts = [ir.ceildiv(extents[each], width if each == axis else 1) for each in order]
    counts = [place.facts.simplify(ir.maximum(each, 0)) for each in counts]
    total, trip, element = ir.Var("runs"), ir.Var("trip"), ir.Var("element")
    index = trip * threads + (ir.THREAD - place.group.first)
    named = [
        ir.Let(ir.Var(loop.vars[at].name), value, loc=loop.loc) for at, value in zip(order, ir.unravel(index, counts))
    ]
    values: dict[ir.Var, ir.Expr] = {loop.vars[at]: each.var for at, each in zip(order, named)}
    values[loop.vars[axis]] = named[-1].var * width + element
    facts = place.facts.ranging(*((each.var, count) for each, count in zip(named, counts)), (element, width))
    body = (ir.If(loop.vars[axis] < extents[axis], body, loc=loop.loc),)
    nest = Nest(((element, width),), simplify_body(ir.substitute(body, values), facts), loop.loc, changing)
    nest = replace(nest, spare_bytes=_MIN_SPARE_BYTES)
    guarded = ir.If(index < total, (*named, *lower_slots(nest, None, facts, context)), loc=loop.loc)
    trips = ir.For(trip, ir.ceildiv(total, threads), (guarded,), loc=loop.loc)
    return ir.Let(total, ir.as_expr(math.prod(counts)), loc=loop.loc), trips


def _flat(loop: ir.Parallel, body: ir.Body, place: Place) -> ir.Body:
    """Lower a loop of a run-time extent so that the threads take its iterations one by one, round robin."""
    extents = [ir.maximum(ir.as_expr(each), 0) for each in loop.extents]
    product = ir.as_expr(math.prod(extents))
    total, trip = ir.Var("iterations", product.dtype), ir.Var("trip")
    index = trip * place.group.count + (ir.THREAD - place.group.first)
    named = [
        ir.Let(var, ir.cast(value, var.dtype), loc=loop.loc)
        for var, value in zip(loop.vars, ir.unravel(index, extents))
    ]
    guarded = ir.If(index < total, (*named, *body), loc=loop.loc)
    trips = ir.cast(ir.ceildiv(total, place.group.count), ir.INT32)
    return ir.Let(total, product, loc=loop.loc), ir.For(trip, trips, (guarded,), loc=loop.loc)


def _digit_loops(loop: ir.Parallel) -> tuple[list[tuple[ir.Var, int]], list[ir.Expr]]:
    """Return avariable for each slot digit, the one that walks along memory last, and each coordinate in
    terms of them.
    """
    layout: Layout = loop.layout
    loops, coordinates = [], []
    for var, digits, size, below in zip(loop.vars, layout.dims, layout.shape, layout.padded_shape):
        index: ir.Expr = ir.ZERO
        for position, (extent, step) in enumerate(digits):
            value = ir.Var(f"{var.name}{position}") if step is None else (ir.THREAD - layout.first) // step % extent
            below //= extent
            if isinstance(value, ir.Var) and step is None:
                trips = min(extent, ir.ceildiv(size, below))  # the slots beyond hold padding in every thread
                loops.append((position == len(digits) - 1, value, trips))
            index = index * extent + value
        coordinates.append(ir.cast(index, var.dtype))
    return [(var, extent) for _, var, extent in sorted(loops, key=lambda each: each[0])], coordinates


def _is_inside(index: ir.Expr, digits: Sequence[Digit], extent: int, facts: Facts) -> ir.Expr:
    """Return the test that an iteration is not padding: one for a whole run of slots, if the edge never cuts one."""
    run = digits[-1].extent if digits and digits[-1].step is None and extent % digits[-1].extent == 0 else 1
    return facts.simplify(index // run * run) < extent - run + 1


def _spare_bytes(kernel: ir.Kernel, registers: Registers, context: Context) -> int:
    free_bytes = fragment_budget_bytes(kernel, context.chip) - sum(each.size_bytes for each in registers.values())
    return min(max(free_bytes, _MIN_SPARE_BYTES), _MAX_SPARE_BYTES)


def lower_parallel(
    loop: ir.Parallel, registers: Registers, changing: set[ir.Buffer], kernel: ir.Kernel, place: Place, context: Context
) -> ir.Body:
    """Return what each thread executes for a parallel loop. `changing` holds what the kernel writes."""
    if parts := reordered(loop, place.facts, context):
        layouts = (coalesced(each, place.group, context, facts={each: place.facts}) for each in parts)
        laid_out = (replace(each, layout=layout) for each, layout in zip(parts, layouts))
        return sum((lower_parallel(each, registers, changing, kernel, place, context) for each in laid_out), ())
    written = writes(loop)
    constant = frozenset(root for root in ir.roots_read(loop) if storage(root) not in written)
    body = inline_lets(loop.body, constant)
    if context.options.vectorize:
        body = with_storing_loops_vectorized(body, place.facts.inside(loop))
    if leaves_loop(body):  # `continue` ends one iteration
        body = (ir.For(ir.Var("once"), ir.ONE, body, ir.LoopKind.UNROLLED, loc=loop.loc),)
    layout: Layout | None = loop.layout
    if layout is None:
        body = in_registers(body, registers, place.facts.inside(loop))
        return _in_runs(loop, body, changing, place, context) or _flat(loop, body, place)
    loops, coordinates = _digit_loops(loop)
    takes_part, leads = Group(layout.first, layout.threads).membership, ir.eq(layout.replica_offset(ir.THREAD), 0)
    if not writes_fragment(loop):
        takes_part &= leads
    elif layout.copies > 1:
        body = _only_if(leads, body)
    takes_part = place.facts.simplify(takes_part)
    facts = place.facts.given(takes_part).ranging(*loops)
    inside = ir.all_of([_is_inside(*each, facts) for each in zip(coordinates, layout.dims, layout.shape)])
    body = (ir.If(inside, ir.substitute(body, dict(zip(loop.vars, coordinates))), loc=loop.loc),)
    uses_registers = any(effect.buffer.scope is ir.Scope.FRAGMENT for effect in ir.all_effects(loop))
    body = simplify_body(in_registers(body, registers, facts), facts)

    rolled = []
    while not uses_registers and math.prod(extent for _, extent in loops) > _MAX_UNROLLED_SLOTS:
        var, extent = loops.pop(0)
        most = _MAX_UNROLLED_SLOTS // math.prod(each for _, each in loops)
        inner = max(each for each in range(1, max(most, 1) + 1) if extent % each == 0)
        outer = ir.Var(f"{var.name}_outer")
        rolled.append((outer, extent // inner))
        facts, loops = facts.ranging(rolled[-1], (var, inner)), [(var, inner), *loops][inner == 1 :]
        body = simplify_body(ir.substitute(body, {var: outer * inner + (var if inner > 1 else 0)}), facts)
    nest = Nest(tuple(loops), body, loop.loc, changing, loop.asynchronous, _spare_bytes(kernel, registers, context))
    nest = with_word_loads(nest, kernel, facts, context)
    lower = partial(lower_slots, scalars=scalars_of_one_iteration(loop, kernel), facts=facts, context=context)
    body = (by_rows(nest, lower) if context.options.skip_rows else None) or lower(nest)
    for var, extent in reversed(rolled):
        body = (ir.For(var, ir.Const(extent), body, loc=loop.loc),)
    return body if takes_part is ir.TRUE else (ir.If(takes_part, body, loc=loop.loc),)
