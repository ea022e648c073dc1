"""`Parallel`: all iterations as one array, or round-robin over the threads where the body can tell who runs it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.analysis.private_state import observed_in_loop
from glasstile.sim.checks.races import Shadow
from glasstile.sim.engine import control
from glasstile.sim.engine.code import Builder, compiles
from glasstile.sim.engine.regions import uniform
from glasstile.sim.engine.strand import Iterations, Strand
from glasstile.sim.instructions.carried_state import CarriedState
from glasstile.sim.instructions.tiles import once_per_group
from glasstile.sim.state import threadsets


def _needs_threads(builder: Builder, stmt: ir.Parallel) -> bool:
    bound = {var for each in ir.walk((stmt,)) for var in (*each.defines(), *ir.loop_vars(each))}
    return (
        not control.can_be_vector(stmt.body)
        or any(isinstance(each, ir.Call) for each in ir.walk(stmt.body))
        or any(buffer.scope is ir.Scope.LOCAL for buffer in ir.buffers_in((stmt,)))
        or any((expr.vars & builder.varying) - bound for each in ir.walk((stmt,)) for expr in ir.expressions(each))
    )


def _entangled_fragments(stmt: ir.Parallel) -> list[ir.Buffer]:
    """Return the fragments in which one iteration may touch what another writes."""
    elements: dict[ir.Buffer, set[tuple[ir.Buffer, tuple[ir.Expr, ...] | None]]] = {}
    for effect in ir.all_effects(stmt):
        elements.setdefault(effect.buffer.root, set()).add((effect.buffer, effect.origin))
    moving = {var for var, extent in zip(stmt.vars, stmt.extents) if extent != 1}
    return [
        root
        for root in ir.roots_written(stmt)
        if root.scope is ir.Scope.FRAGMENT
        and (len(elements[root]) > 1 or not moving <= set(next(iter(elements[root]))[1] or ()))
    ]


def _watching(builder: Builder, fragments: list[ir.Buffer], body: Callable[[], None]) -> None:
    """Look for races in `fragments` while `body` runs."""

    def watch(on: bool) -> None:
        def step(strand: Strand) -> None:
            for storage in (strand.block.place(each).storage for each in fragments):
                storage.shadow = Shadow(len(storage.bytes), lasting=False) if on else None

        if fragments and builder.info.settings.check:
            builder.emit(step)

    watch(True)
    body()
    watch(False)


def _begin(strand: Strand, extents: tuple[int, ...]) -> Iterations:
    began = strand.block.clocks.tick()
    agent = strand.group_agent()._replace(lanes=math.prod(extents), iterations=(began, extents))
    return Iterations(agent, None)


def _all_at_once(builder: Builder, stmt: ir.Parallel) -> None:
    extents = [builder.clean(extent, "is a loop's extent") for extent in stmt.extents]
    outside = ir.free_vars((stmt,)) & set(builder.scope)
    is_static = all(isinstance(extent, int) for extent in stmt.extents)

    def enter(strand: Strand) -> bool:
        sizes = tuple(uniform(strand, extents))
        if min(sizes, default=1) <= 0:
            return False
        for var in outside:
            value, taint = strand.held(var)
            strand.bind(var, strand.first_lane(value), None if taint is None else taint.max())
        for var, indices in zip(stmt.vars, np.indices(sizes, sparse=True)):
            strand.env[var] = indices.astype(var.dtype.numpy)
        strand.shape, strand.mask = sizes or (1,), None
        strand.iterations = _begin(strand, sizes)._replace(numbers=np.arange(math.prod(sizes)).reshape(strand.shape))
        return True

    def body() -> None:
        static = builder.expressions.static
        (static.update if is_static else static.difference_update)(stmt.vars)
        builder.varying.difference_update(stmt.vars)
        builder.body(stmt.body)

    with once_per_group(builder), builder.nested(in_parallel=True):
        _watching(builder, _entangled_fragments(stmt), lambda: control.vector_loop(builder, enter, body))


def _on_threads(builder: Builder, stmt: ir.Parallel) -> None:
    """Emit the loop in rounds, in each of which every thread of the group takes one iteration."""
    first, count = threadsets.lowest(builder.group), builder.group.bit_count()
    wave, layout = ir.Var("wave"), stmt.layout
    extents = [ir.maximum(ir.as_expr(extent), 0) for extent in stmt.extents]
    number: ir.Expr | int
    if layout is None:
        number, total = wave * count + (ir.THREAD - first), math.prod(extents, start=ir.ONE)
        waves, coordinates, valid, replica = ir.ceildiv(total, count), ir.unravel(number, extents), [total > number], 0
    else:
        waves, coordinates = ir.as_expr(layout.slots), layout.coordinates(ir.THREAD, wave)
        valid = [ir.as_expr(index) < extent for index, extent in zip(coordinates, extents)]
        valid += [layout.first <= ir.THREAD, layout.first + layout.threads > ir.THREAD]
        number = sum(index * step for index, step in zip(coordinates, ir.row_major(extents)))
        replica = layout.replica_offset(ir.THREAD)
    lets = [ir.Let(var, ir.cast(ir.as_expr(index), var.dtype)) for var, index in zip(stmt.vars, coordinates)]
    sizes = [builder.clean(extent, "is a loop's extent") for extent in extents]
    synchronises = any(
        isinstance(each, ir.Barrier)
        or (isinstance(each, ir.Call) and each.instruction.orders and each.instruction.warp_wide)
        for each in ir.walk(stmt.body)
    )

    watched = observed_in_loop(stmt) if builder.info.checks_source and not synchronises else set()
    builder.guards.update(dict.fromkeys(watched, CarriedState))

    def guards(strand: Strand) -> list[Any]:
        return [strand.block.place(root).storage.guard for root in watched]

    def begin(strand: Strand) -> None:
        longest = tuple(int(size(strand).max()) for size in sizes)
        strand.iterations = Iterations(None, None) if synchronises else _begin(strand, longest)
        for guard in guards(strand):
            guard.begin(strand.iterations.agent)

    def end(strand: Strand) -> None:
        for guard in guards(strand):
            guard.end(strand.iterations and strand.iterations.agent)
        strand.iterations = None

    def one_wave() -> None:
        numbers, replicas = builder.value(number), builder.value(replica)

        def assign(strand: Strand) -> None:
            assert strand.iterations is not None
            distance = replicas(strand) if isinstance(replica, ir.Expr) else None
            strand.iterations = Iterations(strand.iterations.agent, numbers(strand).astype(np.int64), distance)

        builder.emit(assign)
        builder.statement(ir.If(ir.all_of(valid), (*lets, *stmt.body), loc=stmt.loc))

    def all_waves() -> None:
        constant = ir.as_int(waves)
        private = any(root.scope is ir.Scope.LOCAL for root in ir.roots_written(stmt))
        if constant is not None and not private and control.can_be_vector(stmt.body):
            control.independent_loop(builder, wave, constant, one_wave)
        else:
            control.counted_loop(builder, wave, waves, None, one_wave)

    builder.gather_group()
    builder.emit(begin)
    with builder.nested(in_parallel=True):
        _watching(builder, [] if synchronises else _entangled_fragments(stmt), all_waves)
    builder.emit(end)


@compiles(ir.Parallel)
def _parallel(builder: Builder, stmt: ir.Parallel) -> None:
    stmt = replace(stmt, extents=tuple(each.value if isinstance(each, ir.Const) else each for each in stmt.extents))
    (_on_threads if _needs_threads(builder, stmt) else _all_at_once)(builder, stmt)
