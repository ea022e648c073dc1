"""The schedule of one pipelined loop: its guards, its order, and the places of its early loads."""

from __future__ import annotations

from collections.abc import Sequence

from glasstile import ir
from glasstile.analysis.products import is_async_mma
from glasstile.diagnostics import remark
from glasstile.isa.nvidia.copies import CpAsyncCommit, CpAsyncWait
from glasstile.passes.schedule.model.steps import LoopGuard, LoopSchedule, Phase, Step
from glasstile.passes.schedule.ordering.breaks import with_products_held_back
from glasstile.passes.schedule.ordering.orders import Order
from glasstile.passes.schedule.ordering.overlap import LoopBody, best_order, stays_in_flight
from glasstile.passes.schedule.ordering.ping_pong import PingPongBarriers, with_ping_pong
from glasstile.passes.schedule.ordering.pins import pinned_order, pins_of
from glasstile.passes.schedule.ordering.staggered import staggered_schedule


def split_guards(body: ir.Body) -> tuple[tuple[LoopGuard, ...], ir.Body]:
    """Return the branches that hold all of an iteration's tile operations, and what is inside the innermost."""
    guards: list[LoopGuard] = []
    while True:
        heavy = [at for at, stmt in enumerate(body) if any(isinstance(each, ir.TileOp) for each in ir.walk((stmt,)))]
        if len(heavy) != 1 or not isinstance(branch := body[heavy[0]], ir.If) or branch.otherwise:
            return tuple(guards), body
        guards.append(LoopGuard(body[: heavy[0]], branch, body[heavy[0] + 1 :]))
        body = branch.then


def _with_register_loads(steps: Sequence[Step], body: LoopBody) -> list[Step]:
    """Each starts a stage before the step that uses its fragment, and just after that step in the trip.

    A fence would wait for the load, so it starts after the releases that follow that step.
    """
    result = list(steps)
    for load in (each for each in body.early if not each.depth):
        user = next(step for step in reversed(steps) if load.into in ir.roots_read(step.stmt))
        later = (step for step in steps[steps.index(user) + 1 :] if isinstance(step.stmt, ir.TileOp) or step.phases)
        position = next(map(result.index, later), len(result))
        result.insert(position, Step(load.stmt, user.stage - 1, repeats=load.repeats and user.stage == 0))
    return result


def _with_cp_async(steps: list[Step], order: Order, body: LoopBody) -> list[Step]:
    """A trip waits for its own tiles, and starts the loads of a later trip while its first products run."""
    loop, loads = body.loop, [load for load in body.early if load.depth]
    lead = min(body.lead(ring, order) for ring in body.rings)
    started = [
        *(Step(each.stmt, min(body.stages_of_users(each.into, order)) - body.lead(each.into, order)) for each in loads),
        Step(ir.Call(CpAsyncCommit(), loc=loop.loc), phases=~Phase.DRAIN),
    ]
    wait = Step(ir.Call(CpAsyncWait(max(lead - 1, 0)), loc=loop.loc), phases=~Phase.FILL)
    if lead == 0:
        return [*started, wait, *steps]
    position = 0
    if loop.pins:
        latest = max((pin.order for pin in pins_of(tuple(load.stmt for load in loads), loop) if pin), default=-1)
        pins = pins_of(tuple(step.stmt for step in steps), loop)
        position = max((at + 1 for at, pin in enumerate(pins) if pin and pin.order < latest), default=0)
    elif body.products:
        last = body.steps[body.orders.first_burst(order)[-1]]
        position = next(at + 1 for at, step in enumerate(steps) if step.stmt is last)
    return [wait, *steps[:position], *started, *steps[position:]]


def _pinned_order(body: LoopBody) -> Order | None:
    waiting = [load.into for load in body.early if not load.depth and not load.repeats]
    order = pinned_order(body.orders, body.loop, waiting)
    if isinstance(order, Order) and (obstacle := body.obstacle(order)) is None:
        remark("pipeline", "pinned", "the loop runs as `order` and `stage` say", body.loop.loc)
        return order
    why = order if isinstance(order, str) else obstacle
    remark("pipeline", "not-pinned", f"`order` and `stage` are not followed: {why}", body.loop.loc, slow=True)
    return None


def _explain_hidden_products(body: LoopBody) -> None:
    """Products in a branch of the loop are waited for at its end."""
    for branch in (stmt for stmt in body.steps if isinstance(stmt, ir.If)):
        inside = list(ir.walk((branch,)))
        if any(map(is_async_mma, inside)) and not any(isinstance(each, ir.For) and each.stages for each in inside):
            fix = "give both arms the same loads and products, or put the whole iteration under one `if` with no `else`"
            message = f"no product runs on into the next iteration, since they end with their branch; {fix}"
            remark("overlap", "no-products-in-flight", message, branch.loc, slow=True)


def plan_loop(body: LoopBody, barriers: PingPongBarriers, reorders: bool, overlaps: bool) -> LoopSchedule:
    """Without `reorders` the steps keep their order. With `overlaps`, the compiler places the waits for products."""
    if overlaps and (staggered := staggered_schedule(body)) is not None:
        return staggered
    order = _pinned_order(body) if body.loop.pins and reorders else None
    if overlaps and not body.products:
        _explain_hidden_products(body)
    pinned, overlaps = order is not None, overlaps and bool(body.products)
    if order is None and overlaps and body.cycles.threads:
        order = best_order(body)
    graph = None if order is None else body.orders.graph
    order = order or Order(tuple(range(len(body.steps))))
    steps = body.in_order(order)
    in_flight = overlaps and not order.late and stays_in_flight(steps, body)
    if overlaps and order.late:
        steps = with_ping_pong(steps, order, body, barriers)
    elif overlaps and len(body.products) > 1:
        steps = with_products_held_back(steps, order, body)
    steps = _with_register_loads(steps, body)
    if body.rings:
        steps = _with_cp_async(steps, order, body)
    return LoopSchedule(body.dependences, tuple(steps), body.guards, body.before, in_flight, pinned, body.early, graph)
