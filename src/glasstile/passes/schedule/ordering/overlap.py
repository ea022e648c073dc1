"""Keep the tensor cores busy: the best order that the slots and the registers allow, and products left in flight."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

from glasstile import ir
from glasstile.analysis.cost import Cycles, total_cycles
from glasstile.analysis.dependence import is_pinned, touches, writes
from glasstile.analysis.graph import Graph, LoopDependences
from glasstile.analysis.products import is_async_mma
from glasstile.analysis.registers import peak_registers
from glasstile.diagnostics import remark
from glasstile.diagnostics.frozen import frozen
from glasstile.passes.context import Context
from glasstile.passes.schedule.expansion.loop import expand
from glasstile.passes.schedule.expansion.waits import Waits, must_wait
from glasstile.passes.schedule.model.steps import Acquire, EarlyLoad, LoopGuard, LoopSchedule, Step
from glasstile.passes.schedule.ordering.orders import Order, Orders

_WORTHWHILE = 0.95  # of another order's time by the cost model, which one with more code must beat
_WORTH_MORE_WAITS = 0.75  # the same for a rotation that waits between its products: ptxas moves such waits up
_BUSY = 0.8  # the share of a trip for which the tensor cores work, above which no remark calls a loop slow
_TOO_FEW_SLOTS = "a tile has too few slots for that; raise `num_stages`"


@frozen
class LoopBody:
    """What is to be ordered: the `steps` inside a loop's `guards`, with handshakes, and without the `early` loads.

    `before` runs once, ahead of the loop. `most_registers` gives what each thread may use.
    """

    dependences: LoopDependences
    guards: tuple[LoopGuard, ...]
    steps: ir.Body
    early: tuple[EarlyLoad, ...]
    before: ir.Body
    most_registers: Callable[[], int]
    context: Context

    @property
    def loop(self) -> ir.For:
        return self.dependences.loop

    @cached_property
    def products(self) -> list[ir.Gemm]:
        return [stmt for stmt in self.steps if is_async_mma(stmt)]

    @cached_property
    def cycles(self) -> Cycles:
        return total_cycles(self.steps, self.context.chip)

    @cached_property
    def rings(self) -> dict[ir.Buffer, int]:
        """The rings that `cp.async` fills, with their depths."""
        return {load.into: load.depth for load in self.early if load.depth}

    @cached_property
    def outside(self) -> ir.Body:
        """What an iteration does even if it fails the guards."""
        return tuple(
            stmt for each in self.guards for stmt in (*each.head, ir.with_bodies(each.branch, [(), ()]), *each.tail)
        )

    @cached_property
    def orders(self) -> Orders:
        channels = [stmt.channel for stmt in ir.walk(self.steps) if isinstance(stmt, Acquire)]
        once = {ring.buffer for channel in channels if channels.count(channel) == 1 for ring in channel.rings}
        return Orders(Graph.of(self.steps, self.dependences, once | self.rings.keys()), self.rings, self.context.chip)

    def in_order(self, order: Order) -> list[Step]:
        return [Step(self.steps[at], int(at in order.late)) for at in order.sequence]

    def stages_of_users(self, buffer: ir.Buffer, order: Order) -> list[int]:
        return [int(at in order.late) for at, stmt in enumerate(self.steps) if buffer in touches(stmt)] or [0]

    def lead(self, ring: ir.Buffer, order: Order) -> int:
        """How many trips before its first use `cp.async` can fill a slot, with no step still reading it."""
        stages = self.stages_of_users(ring, order)
        return self.rings[ring] - 1 - (max(stages) - min(stages))

    def obstacle(self, order: Order) -> str | None:
        """Return why an order that keeps the dependences of the steps still cannot be had."""
        if not order.late:
            return None
        if self.orders.trip_cycles(order) == math.inf or any(self.lead(ring, order) < 1 for ring in self.rings):
            return _TOO_FEW_SLOTS
        for other in self.outside:
            late = ((self.steps[at], across) for at in order.late for across in (False, True))
            if is_pinned(other) or any(self.dependences.conflicts(step, other, across) for step, across in late):
                return f"line {other.loc.line}, outside the `if`, must follow it; move that line inside"
        return None

    def registers(self, order: Order) -> int:
        return peak_registers(expand(LoopSchedule(self.dependences, tuple(self.in_order(order))), self.rings, True))


def _lacks_registers(order: Order, body: LoopBody) -> str | None:
    needed, available = body.registers(order), body.most_registers()
    if needed <= available or (not order.late and needed <= body.registers(body.orders.as_written)):
        return None
    return f"that would need about {needed - available} registers more; use smaller tiles"


def _explain_no_rotation(body: LoopBody, times: dict[Order, float], spent: float, reasons: list[str]) -> None:
    in_halves = len({(each.loc, each.c) for each in body.products}) == 1  # or only one
    if in_halves or body.cycles.tensor >= _BUSY * spent:
        return
    rotations = [each for each in times if each.late]
    if not reasons and any(times[each] < spent * _WORTHWHILE for each in rotations):
        message = "no product runs on into the next iteration: by the cost model, that would gain too little"
        remark("overlap", "not-rotated", message, body.loop.loc)
        return
    if any(body.orders.trip_cycles(each, extra_slots=1) < spent * _WORTHWHILE for each in rotations):
        reasons.append(_TOO_FEW_SLOTS)
    reasons += [
        f"nothing may move across line {s.loc.line}; take it out of the loop" for s in body.steps if is_pinned(s)
    ]
    reasons.append("that needs its result or overwrites its operands at once; give such steps tiles of their own")
    message = f"no product runs on into the next iteration: {reasons[0]}"
    remark("overlap", "not-rotated", message, body.loop.loc, slow=True)


def best_order(body: LoopBody) -> Order:
    """Of the orders that fit and are about as quick as the best, take the one with the fewest steps of stage 1."""
    orders, loop = body.orders, body.loop
    if any(each.plan.a or each.plan.b for each in body.products) and _why_not_in_flight(body.steps, body) is None:
        return orders.as_written  # each operand is computed beside the product before
    repeats = body.dependences.place.facts.bounds(loop.extent)[1] > 1
    times = {each: orders.trip_cycles(each) for each in orders.candidates() if repeats or not each.late}
    best, spent, reasons = orders.as_written, orders.trip_cycles(orders.as_written), []
    least = min(times.values(), default=spent)
    unrotated = min([spent, *(times[each] for each in times if not each.late)])
    better = [
        each
        for each in times
        if times[each] < spent * _WORTHWHILE
        and (not each.late or orders.is_one_burst(each) or times[each] < unrotated * _WORTH_MORE_WAITS)
    ]
    for order in sorted(better, key=lambda each: (max(times[each] * _WORTHWHILE, least), len(each.late), times[each])):
        if (obstacle := body.obstacle(order) or _lacks_registers(order, body)) is None:
            best, spent = order, times[order]
            break
        reasons.append(obstacle)
    if best.late:
        moved = (body.steps[at].loc for at in sorted(best.late) if isinstance(body.steps[at], ir.TileOp))
        remark("overlap", "rotated", "this step runs beside the next iteration's work", next(moved, loop.loc), loop.loc)
        return best
    if best != orders.as_written:
        remark("overlap", "reordered", "products are issued early, so that arithmetic runs beside them", loop.loc)
    if repeats:
        _explain_no_rotation(body, times, spent, reasons)
    return best


def _are_slices(products: list[ir.Gemm], steps: ir.Body) -> bool:
    """Whether they add to one accumulator, with no wait for a load between them. Else ptxas would serialise them."""
    positions = [at for at, stmt in enumerate(steps) if is_async_mma(stmt)]
    branches = any(isinstance(stmt, Acquire | ir.If) for stmt in steps[positions[0] : positions[-1]])
    return len(products) > 1 and not branches and len({each.c for each in products}) == 1


def _why_not_in_flight(steps: ir.Body, body: LoopBody) -> str | None:
    """Return why the last products of an iteration cannot run on until the next iteration has issued its first."""
    waits = Waits(body.rings)
    for stmt in steps:
        waits.add(stmt)
    last = [flight.product for flight in waits.flights]
    if not last:
        return f"line {steps[-1].loc.line} must wait for them; take it out of the loop"
    held = any(product.plan.a or product.plan.b for product in last)
    if held and not (body.context.options.slice_operands and _are_slices(last, steps)):
        return "an operand is in registers; keep it in shared memory"
    first = next(at for at, stmt in enumerate(steps) if is_async_mma(stmt))
    sums = {product.c.buffer.root for product in last}
    kept = last[held:]  # these keep the tensor cores busy while the registers of the first are written again
    waiting = [s for s in (*body.outside, *steps[: first + 1]) if any(must_wait(s, each, body.rings) for each in kept)]
    if waiting := waiting + [stmt for stmt in steps if not is_async_mma(stmt) and sums & touches(stmt)]:
        return f"line {waiting[0].loc.line} must wait for them; take it out of the loop"
    depths = {ring.buffer: s.channel.depth for s in steps if isinstance(s, Acquire) for ring in s.channel.rings}
    tiles = {root for root in ir.roots_read(*last) if root.scope is not ir.Scope.FRAGMENT} - sums
    for root in sorted(tiles & (writes(*steps) | body.rings.keys()), key=lambda each: each.name):
        if depths.get(root, 0) < 2 or any(root in writes(s) for s in steps if isinstance(s, ir.TileOp)):
            return f"`{root.name}` has no producer warp; load it by a `T.copy` that TMA can make, in two stages"
    return None


def stays_in_flight(steps: Sequence[Step], body: LoopBody) -> bool:
    if (obstacle := _why_not_in_flight(tuple(step.stmt for step in steps), body)) is None:
        message = "the products stay in flight from one iteration into the next"
        remark("overlap", "products-in-flight", message, body.loop.loc)
    elif not body.cycles.threads:
        message = f"the tensor cores drain after each iteration: {obstacle}"
        remark("overlap", "no-products-in-flight", message, body.loop.loc, slow=True)
    return obstacle is None
