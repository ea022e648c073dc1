"""A `LoopSchedule` in the user's terms, for `kernel.schedule`: one step for each line."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from glasstile import ir
from glasstile.diagnostics import Location
from glasstile.passes.schedule.model.steps import Acquire, Channel, LoopSchedule, Release
from glasstile.passes.schedule.ordering.pins import pins_of

_Entry = tuple[Location, str, int]  # a line, its role and its stage


def _entries(body: ir.Body, stage: int, leads: Mapping[ir.Var, int]) -> Iterator[_Entry]:
    for stmt in body:
        if isinstance(stmt, Acquire):
            yield from ((load.loc, "producer", stage - leads[stmt.slot]) for load in stmt.body)
        elif isinstance(stmt, ir.TileOp | ir.Atomic) and not isinstance(stmt, ir.WaitGemm):
            yield stmt.loc, "consumer", stage
        else:
            for inner in ir.bodies(stmt):
                yield from _entries(inner, stage, leads)


def record(schedule: LoopSchedule, depths: Mapping[Channel, int]) -> ir.ScheduledLoop:
    """A producer's load is as many stages ahead of its first user as it has slots that the consumers do not hold."""
    loop, steps = schedule.loop, schedule.steps
    inside = [(stmt, step.stage) for step in steps for stmt in ir.walk((step.stmt,))]
    released = {stmt.slot: stage for stmt, stage in inside if isinstance(stmt, Release)}
    leads = {
        stmt.slot: depths[stmt.channel] - 1 - (released.get(stmt.slot, stage) - stage)
        for stmt, stage in inside
        if isinstance(stmt, Acquire)
    }
    # A tile that waits in registers is shown where its load starts, and a scale that does is shown where it is used.
    hidden = {load.stmt for load in schedule.early if load.repeats}
    waiting = {load.stmt.loc for load in schedule.early if not load.depth and not load.repeats}
    started = {load.stmt for load in schedule.early}
    entries = dict.fromkeys(
        entry
        for step in steps
        if step.phases is None and step.stmt not in hidden
        for entry in _entries((step.stmt,), step.stage, leads)
        if step.stmt in started or entry[0] not in waiting
    )
    orders = {entry: order for order, entry in enumerate(entries)}
    if schedule.pinned:
        given = {
            each.loc: pin.order
            for stmt, pin in zip(loop.body, pins_of(loop.body, loop))
            if pin
            for each in ir.walk((stmt,))
        }
        orders = (
            {entry: given[entry[0]] for entry in entries} if all(entry[0] in given for entry in entries) else orders
        )
    lines = list(dict.fromkeys(stmt.loc for stmt in ir.walk(loop.body)))
    first = min((stage for _, _, stage in entries), default=0)
    ranked = sorted(entries, key=lambda entry: lines.index(entry[0]) if entry[0] in lines else len(lines))
    shown = tuple(ir.ScheduledStep(loc, role, stage - first, orders[loc, role, stage]) for loc, role, stage in ranked)
    traits = {
        "pinned": schedule.pinned,
        "products-in-flight": schedule.in_flight,
        "rotated": schedule.is_rotated,
        "ping-pong": schedule.ping_pong,
    }
    return ir.ScheduledLoop(loop.loc, shown, tuple(code for code, holds in traits.items() if holds))
