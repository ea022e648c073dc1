"""A `LoopSchedule` as code. With a load of stage -1, work `a` of stage 0 and work `b` of stage 1:

    load(0)                                FILL
    load(1); a(0)                          FIRST
    for k in range(n - 1):
        load(k + 2); a(k + 1); b(k)        STEADY
    b(n - 1)                               DRAIN

An early step is skipped past the last iteration. A step of stage 1 computes again the values that depend only on its
iteration's number, and finds the others, such as its slots, in local variables that the trip before has set.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from glasstile import ir
from glasstile.diagnostics import Location
from glasstile.isa.nvidia.sync import SchedulingBreak
from glasstile.passes.schedule.expansion.waits import Flight, Waits, with_waits
from glasstile.passes.schedule.model.steps import Acquire, LoopSchedule, Phase, Recall, Release, Step

_NONE = ir.Const(-1)  # in place of a slot or an iteration, before the first


def _local(name: str, dtype: ir.DType, loc: Location) -> ir.Buffer:
    return ir.Buffer(name, dtype, (), ir.Scope.LOCAL, loc=loc)


class _Expander:
    def __init__(self, schedule: LoopSchedule, versioned: Collection[ir.Buffer], overlaps: bool) -> None:
        self.schedule, self.loop, self.loc = schedule, schedule.loop, schedule.loop.loc
        self.versioned, self.overlaps = versioned, overlaps
        self.keep: list[ir.Stmt] = []  # at the end of a trip, what stage 1 needs of stage 0
        self.resume: list[ir.Stmt] = []  # at the start of the next, the same values under their names
        if schedule.is_rotated:
            self._carry_values()

    def _carry_values(self) -> None:
        steps, dependences = self.schedule.steps, self.schedule.dependences
        heads = (stmt for guard in self.schedule.guards for stmt in guard.head)
        earlier = (*heads, *(step.stmt for step in steps if step.stage == 0))
        needed = ir.free_vars(step.stmt for step in steps if step.stage > 0)
        for stmt in reversed(earlier):
            wanted = [var for var in stmt.defines() if var in needed]
            is_promise = isinstance(stmt, ir.Assume) and dependences.is_known(stmt.condition)
            if is_promise or (wanted and wanted[0] in dependences.values):
                self.resume.insert(0, stmt)
                needed |= ir.free_vars((stmt,))
                continue
            for var in wanted:
                kept = _local(f"{var.name}_kept", var.dtype, self.loc)
                self.keep.append(ir.Store(kept, (), var, loc=stmt.loc))
                if isinstance(stmt, Acquire):
                    self.resume.insert(0, Recall(stmt.channel, var, ir.Load(kept), loc=stmt.loc))
                else:
                    self.resume.insert(0, ir.Let(var, ir.Load(kept), loc=stmt.loc))

    def waited(self, body: Sequence[ir.Stmt]) -> ir.Body:
        return with_waits(tuple(body), self.versioned) if self.overlaps else tuple(body)

    def early(self, steps: Sequence[Step], index: ir.Expr) -> ir.Body:
        """Steps of one negative stage, for the iteration `index`, which may be past the last."""
        loop, body = self.loop, tuple(step.stmt for step in steps)
        if steps[0].repeats:
            return ir.iteration(loop, body, ir.minimum(index, loop.extent - 1))
        return (ir.If(index < loop.extent, ir.iteration(loop, body, index), loc=self.loc),)

    def trip(self, phase: Phase, current: ir.Expr | None, previous: ir.Expr | None) -> ir.Body:
        """The steps of one trip, in which stage 0 is at iteration `current` and stage 1 at `previous`."""
        steps = [step for step in self.schedule.steps if phase in (step.phases or phase)]
        copies: dict[int, list[ir.Stmt]] = {}
        for stage, index, before, after in ((0, current, (), self.keep), (1, previous, self.resume, ())):
            own = (step.stmt for step in steps if step.stage == stage and step.phases is None)
            copies[stage] = [] if index is None else list(ir.iteration(self.loop, (*before, *own, *after), index))
        body = [copies[1].pop(0) for _ in self.resume if previous is not None]
        for (stage, phases, _), group in itertools.groupby(steps, lambda each: (each.stage, each.phases, each.repeats)):
            run = list(group)
            if phases is not None:
                body += (replace(step.stmt) for step in run)
            elif stage >= 0:
                body += (copies[stage].pop(0) for _ in run if copies[stage])
            elif current is not None:
                body += self.early(run, current - stage)
        body += copies[0]
        return tuple(body) if phase is Phase.STEADY else ir.rewrite(body, replace)  # no statement may stand twice

    def fill(self) -> ir.Body:
        """The loads of the first iterations. Those with the longest lead start in the first of these trips."""
        lead = -min(step.stage for step in self.schedule.steps)
        trip = ir.Var("early", self.loop.var.dtype) if lead > 1 else ir.Const(0, self.loop.var.dtype)
        steps = [step for step in self.schedule.steps if step.stage < 0 or (step.phases and Phase.FILL in step.phases)]
        body: list[ir.Stmt] = []
        for stage, group in itertools.groupby(steps, lambda each: each.stage):
            if stage < 0:
                index = trip - (lead + stage)
                (start,) = self.early([replace(step, repeats=False) for step in group], index)
                body.append(start if stage == -lead else ir.If(index >= 0, (start,), loc=self.loc))
            else:
                body += (replace(step.stmt) for step in group)
        if isinstance(trip, ir.Var):
            return (ir.For(trip, ir.Const(lead, trip.dtype), tuple(body), ir.LoopKind.UNROLLED, loc=self.loc),)
        return tuple(body) if lead else ()

    def guarded(self, body: ir.Body) -> ir.For:
        for guard in reversed(self.schedule.guards):
            body = (*guard.head, replace(guard.branch, then=body), *guard.tail)
        return replace(self.loop, body=body, pins=())

    def plain(self) -> ir.Body:
        return (self.guarded(self.waited(self.trip(Phase.STEADY, self.loop.var, None))),)

    def rotated(self) -> ir.Body:
        loop, last = self.loop, self.loop.extent - 1
        steady = replace(loop, extent=last, body=self.waited(self.trip(Phase.STEADY, loop.var + 1, loop.var)), pins=())
        first, drain = self.trip(Phase.FIRST, ir.Const(0, loop.var.dtype), None), self.trip(Phase.DRAIN, None, last)
        # Waits count one warpgroup's products in a staggered loop, so a branch keeps the block's own out of flight.
        if self.schedule.dependences.place.facts.prove(loop.extent > 0) and not self.schedule.staggered:
            return (*first, steady, *drain)
        return (ir.If(loop.extent > 0, self.waited((*first, steady, *drain)), loc=self.loc),)

    def rotated_under_guards(self) -> ir.Body:
        """Stage 1 runs in the next iteration that passes the guards, so a variable tells which passed last."""
        loop, loc = self.loop, self.loc
        passed = _local(f"{loop.var.name}_passed", loop.var.dtype, loc)

        def after_one(then: Callable[[ir.Var], ir.Body], otherwise: ir.Body = ()) -> ir.Stmt:
            index = ir.Var(f"{loop.var.name}_before", loop.var.dtype)
            named = ir.Let(index, ir.Load(passed), loc=loc), ir.Assume((index >= 0) & (index < loop.extent), loc=loc)
            return ir.If(ir.Load(passed) >= 0, (*named, *self.waited(then(index))), otherwise, loc=loc)

        first = self.waited(self.trip(Phase.FIRST, loop.var, None))
        trip = after_one(lambda index: self.trip(Phase.STEADY, loop.var, index), first)
        return (
            ir.Store(passed, (), ir.cast(_NONE, passed.dtype), loc=loc),
            self.guarded((trip, ir.Store(passed, (), loop.var, loc=loc))),
            after_one(lambda index: self.trip(Phase.DRAIN, None, index)),
        )

    def _without_branches_between_products(self, body: list[ir.Stmt]) -> list[ir.Stmt]:
        """Move the releases and the early reads behind the trip's last product.

        ptxas serialises products whose registers are written again in a loop, if a branch lies between two of a trip.
        """
        first, *_, last = (at for at, stmt in enumerate(body) if isinstance(stmt, ir.Gemm))
        ahead = {load.into for load in self.schedule.early}

        def can_wait(stmt: ir.Stmt) -> bool:
            releases = isinstance(stmt.then[-1] if isinstance(stmt, ir.If) and stmt.then else stmt, Release)
            only_that = not any(isinstance(each, Acquire | ir.TileOp) for each in ir.walk((stmt,)))
            return (releases and only_that) or bool(ahead & ir.roots_written(stmt))

        moved = list(filter(can_wait, body[first:last]))
        return [*(stmt for stmt in body[: last + 1] if stmt not in moved), *moved, *body[last + 1 :]]

    def in_flight(self) -> ir.Body:
        """The last products of a trip are retired by the next, which also releases the slots that they read."""
        body, trial = self.trip(Phase.STEADY, self.loop.var, None), Waits(self.versioned)
        for stmt in body:
            trial.add(stmt)
        slots = [release for flight in trial.flights for _, release in flight.releases if isinstance(release, Release)]
        kept = {each: _local(f"{each.channel.name}_held", ir.INT32, self.loc) for each in slots}

        def late(release: ir.Stmt) -> ir.Stmt:
            assert isinstance(release, Release)
            slot, held = ir.Var("slot"), ir.Load(kept[release])
            named = Recall(release.channel, slot, held, loc=release.loc)
            return ir.If(held >= 0, (named, replace(release, slot=slot)), loc=release.loc)

        def left_over() -> list[Flight]:
            """Return the products still in flight, with new slot variables so that this trip's releases ignore them."""
            renamed: dict[ir.Var, ir.Expr] = {each.slot: ir.Var("slot") for each in slots}
            return [
                Flight(ir.substitute(each.product, renamed), [(channel, late(s)) for channel, s in each.releases])
                for each in trial.flights
            ]

        earlier = left_over()
        regions = (region for each in earlier for region in (each.product.a, each.product.b))
        operands = {each.buffer for each in regions if each.buffer.scope is ir.Scope.FRAGMENT}
        steady, end = Waits(self.versioned, earlier), Waits(self.versioned, left_over())
        for stmt in body:
            steady.add(stmt)
        steady.retire(sum(any(each is flight for each in earlier) for flight in steady.flights), self.loop)
        end.retire(len(end.flights), self.loop)
        if operands:
            steady.body = self._without_branches_between_products(steady.body)
            # Else ptxas may move conversions of the result above the last wait, and then serialise all the products.
            # It cannot bound the warp's index, which is broadcast.
            end.body.append(ir.Call(SchedulingBreak(), (ir.THREAD // 32,), loc=self.loc))
        whole = (
            *(ir.Store(each, (), _NONE, loc=self.loc) for each in kept.values()),
            self.guarded((*steady.body, *(ir.Store(kept[each], (), each.slot, loc=self.loc) for each in slots))),
            *end.body,
        )
        if operands and not self.schedule.dependences.place.facts.prove(self.loop.extent > 0):
            # Nor may the path of no trips, which sets the accumulator, come to that wait.
            return (ir.If(self.loop.extent > 0, whole, loc=self.loc),)
        return whole


def expand(schedule: LoopSchedule, versioned: Collection[ir.Buffer], overlaps: bool) -> ir.Body:
    """Return the statements that replace the loop. With `overlaps`, all but the outermost body get waits."""
    expander = _Expander(schedule, versioned, overlaps)
    if schedule.in_flight:
        body = expander.in_flight()
    elif schedule.is_rotated:
        body = expander.rotated_under_guards() if schedule.guards else expander.rotated()
    else:
        body = expander.plain()
    return (*schedule.before, *expander.fill(), *body)
