"""Ping-pong: warpgroups issue their products one after another, so that one's arithmetic meets another's products."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.barrier_ids import BarrierIds
from glasstile.analysis.cost import cycles
from glasstile.analysis.dependence import in_memory, touches, writes
from glasstile.diagnostics import Location, remark
from glasstile.isa.chips import WARPGROUP, Chip
from glasstile.passes.schedule.model.steps import Acquire, Phase, Release, Step
from glasstile.passes.schedule.ordering.breaks import with_break
from glasstile.passes.schedule.ordering.orders import Order
from glasstile.passes.schedule.ordering.overlap import LoopBody

_REASON = "the warpgroups ping-pong at the tensor cores"
_ARITHMETIC_LIMITS = 0.75  # the time in special functions over that of the products, from which ping-pong loses
_LONG_STEP = 0.2  # of a trip's arithmetic. Less than that hides behind a turn's first product, and is best left there
_SPARE_IDS = 2  # left for the barriers that later passes place


class PingPong:
    """Each warpgroup waits at its own barrier to `take` the tensor cores, and the one before arrives there to `give`
    them. `start` lets the first warpgroup begin, and `finish` consumes the last arrival."""

    def __init__(self, threads: int, ids: BarrierIds, loc: Location) -> None:
        count, group = threads // WARPGROUP, ir.THREAD // WARPGROUP
        base = min(ids.take(loc) for _ in range(count))

        def barrier(of: ir.Expr | int, wait: bool) -> ir.Barrier:
            return ir.Barrier(base + of, 2 * WARPGROUP, wait, _REASON, ping_pong=True, loc=loc)

        self.take, self.give = barrier(group, True), barrier((group + 1) % count, False)
        self.start = ir.If(ir.eq(group, count - 1), (barrier(0, False),), loc=loc)
        self.finish = ir.If(ir.eq(group, 0), (barrier(0, True),), loc=loc)


class PingPongBarriers:
    """The one set of barriers that all of a kernel's loops share, taken when the first needs it."""

    def __init__(self, kernel: ir.Kernel, chip: Chip) -> None:
        self.kernel, self.chip = kernel, chip
        self.taken: PingPong | None = None

    def take(self, loc: Location) -> PingPong | None:
        """`None` unless each warpgroup can have a barrier, with their numbers in a row."""
        if self.taken is None:
            ids, count = BarrierIds(self.kernel, self.chip), self.kernel.threads // WARPGROUP
            if count <= len(ids.free) - _SPARE_IDS and ids.free[-1] - ids.free[-count] < count:
                self.taken = PingPong(self.kernel.threads, ids, loc)
        return self.taken


def _with_late_wait(steps: list[Step], order: Order, body: LoopBody) -> list[Step]:
    """Left alone, ptxas lifts the wait for the late product above the arithmetic that was to run beside it."""
    burst = body.orders.first_burst(order)
    if order.late.isdisjoint(burst):
        return steps
    after = range(order.sequence.index(burst[-1]) + 1, len(steps))
    position = next((at for at in after if body.orders.waits_for[order.sequence[at]] & order.late), len(steps))
    return with_break(steps, position, body)


def _with_wait_half_way(steps: list[Step], body: LoopBody) -> list[Step]:
    """In a trip with a branch, such as a mask, ptxas lifts that wait above all of the arithmetic. Under ping-pong, the
    best place for it is just before the special functions."""
    special = [cycles(step.stmt, body.context.chip).special for step in steps]
    branches = any(isinstance(step.stmt, ir.If) for step in steps)
    return with_break(steps, special.index(max(special)), body) if branches and max(special) else steps


def _needs_barrier(turn: list[Step]) -> ir.Stmt | None:
    """A step whose writes to memory may need a barrier within the turn, which the other warpgroups could not reach."""
    work = [step.stmt for step in turn if not isinstance(step.stmt, Acquire | Release)]
    for stmt in work:
        written = set(filter(in_memory, writes(stmt)))
        others = (each for each in work if each is not stmt or isinstance(each, ir.If | ir.For | ir.While))
        if not written.isdisjoint(touches(*others)):
            return stmt
    return None


def _decline(why: str, loc: Location, slow: bool) -> None:
    remark("overlap", "no-ping-pong", f"the warpgroups do not ping-pong: {why}", loc, slow=slow)


def _ahead_of_the_turn(turn: list[Step], positions: tuple[int, ...], order: Order, body: LoopBody) -> list[Step]:
    """Return the arithmetic of a turn that can precede it. Between its products, the tensor cores may run dry."""
    before, costs = body.orders.predecessors(order.late), body.orders.costs
    staying, moved, spared = set[int](), [], 0.0
    for step, at in zip(turn, positions):
        if costs[at].threads and not costs[at].tensor and staying.isdisjoint(before[at]):
            moved.append(step)
            spared += costs[at].threads
        else:
            staying.add(at)
    if not body.context.options.short_turns or spared <= _LONG_STEP * body.cycles.threads:
        return []
    message = "this runs before the warpgroup's turn, so that its products follow each other at once"
    remark("overlap", "short-turns", message, moved[0].stmt.loc)
    return moved


def with_ping_pong(steps: list[Step], order: Order, body: LoopBody, barriers: PingPongBarriers) -> list[Step]:
    """Add the barriers of ping-pong to a rotated trip that issues all of its products in one burst."""
    loc, threads, burst = body.loop.loc, body.dependences.kernel.threads, body.orders.first_burst(order)
    if not body.orders.is_one_burst(order):
        return steps
    several = threads > WARPGROUP and threads % WARPGROUP == 0 and body.dependences.place.group.count == threads
    # With a third warpgroup, one's products fit beside the arithmetic of the other two.
    if threads <= 2 * WARPGROUP and body.cycles.special >= _ARITHMETIC_LIMITS * body.cycles.tensor:
        if several:
            _decline("their arithmetic is longer than their products", loc, slow=False)
        return _with_late_wait(steps, order, body)
    if not several or not body.context.options.take_turns:
        return steps
    stored = [
        stmt.buffer
        for stmt in ir.walk(s for s in body.steps if not isinstance(s, Acquire))
        if isinstance(stmt, ir.Store)
    ]
    if shared := [each for each in (*stored, *body.rings) if each.scope is ir.Scope.SHARED]:
        why = f"they wait for each other to write `{shared[0].name}`; keep it in a fragment, or let TMA load it"
        _decline(why, loc, slow=True)
        return steps
    start, end = order.sequence.index(burst[0]), order.sequence.index(burst[-1]) + 1
    if (step := _needs_barrier(steps[start:end])) is not None:
        why = f"they wait for each other between two products, after line {step.loc.line}; keep that in a fragment"
        _decline(why, loc, slow=True)
        return steps
    if (turns := barriers.take(loc)) is None:
        _decline("too few barriers are free; number your own from 1 upwards", loc, slow=True)
        return steps
    remark("overlap", "ping-pong", "the warpgroups ping-pong: they take turns at the tensor cores", loc)
    take, give = (Step(each, phases=Phase.FIRST | Phase.STEADY) for each in (turns.take, turns.give))
    ahead = _ahead_of_the_turn(steps[start:end], order.sequence[start:end], order, body)
    turn = (step for step in steps[start:end] if step not in ahead)
    return _with_wait_half_way([*steps[:start], *ahead, take, *turn, give, *steps[end:]], body)
