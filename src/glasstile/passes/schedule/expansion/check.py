"""Checks of the scheduler's own work. One that fails is a fault of the compiler, and the loops then run as written."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import touches
from glasstile.analysis.products import is_async_mma, needs_result
from glasstile.diagnostics import Location
from glasstile.diagnostics.frozen import frozen
from glasstile.passes.schedule.model.steps import Acquire, Channel, LoopSchedule, Recall, Release


class ScheduleError(Exception):
    def __init__(self, problem: str, *locations: Location) -> None:
        super().__init__(problem)
        self.locations = locations


def check_schedule(schedule: LoopSchedule) -> None:
    """Each step runs once, after those that it depends on, and no early load overwrites a slot that is still read."""
    times = {step.stmt: (step.stage, order) for order, step in enumerate(schedule.steps)}
    if (graph := schedule.graph) is not None:
        for stmt, within, across in zip(graph.steps, graph.within, graph.across):
            if stmt not in times:
                raise ScheduleError("a step is missing", stmt.loc)
            stage, order = times[stmt]
            for earlier, time in [
                *((at, (stage, order)) for at in within),
                *((at, (stage + 1, order)) for at in across),
            ]:
                if times[graph.steps[earlier]] > time:
                    raise ScheduleError("a step runs before one that it depends on", graph.steps[earlier].loc, stmt.loc)
    for load in schedule.early:
        stage, order = times[load.stmt]
        for user in (
            stmt
            for stmt in times
            if load.into in touches(stmt) and all(stmt is not each.stmt for each in schedule.early)
        ):
            # A ring's slot is overwritten no sooner than the trip after its last use, and a fragment right after it.
            overwritten = (stage + load.depth, -1) if load.depth else (stage + 1, order)
            if not (stage, order) < times[user] < overwritten:
                raise ScheduleError("a tile is used outside the trips in which it is held", load.stmt.loc, user.loc)


_Slot = tuple[Channel, int]  # with how many slots of the channel have been acquired since


@frozen
class _State:
    """What may hold at a point of the expanded code. `names` has the variables that name each held slot, and `unset`
    the local variables that hold -1 or, with `False`, that are known not to."""

    held: frozenset[_Slot] = frozenset()
    names: frozenset[tuple[object, _Slot]] = frozenset()
    flying: tuple[tuple[ir.Gemm, frozenset[_Slot]], ...] = ()
    unset: frozenset[tuple[ir.Buffer, bool]] = frozenset()

    def slot(self, name: object, stmt: ir.Stmt) -> _Slot:
        for known, slot in self.names:
            if known is name:
                return slot
        raise ScheduleError("a slot is used before its wait or after its release", stmt.loc)

    def naming(self, name: object, slots: Iterable[_Slot]) -> _State:
        kept = {each for each in self.names if each[0] is not name}
        return replace(self, names=frozenset(kept.union((name, slot) for slot in slots)))


class _Walker:
    """Follows every path through the expanded code, with the set of states that can arise at each point."""

    def __init__(self, channels: Iterable[Channel], body: ir.Body, follows_products: bool) -> None:
        self.rings = {ring.buffer: channel for channel in channels for ring in channel.rings}
        self.follows_products = follows_products
        self.flags = {
            s.buffer
            for s in ir.walk(body)
            if isinstance(s, ir.Store)
            and s.buffer.scope is ir.Scope.LOCAL
            and s.buffer.loc == s.loc
            and ir.as_int(s.value) == -1
        }

    def slots_used(self, stmt: ir.Stmt, state: _State, nested: bool) -> frozenset[_Slot]:
        effects = ir.all_effects(stmt) if nested else ir.own_effects(stmt)
        used = {
            (each.buffer.root, each.origin[0]) for each in effects if each.buffer.root in self.rings and each.origin
        }
        slots = frozenset(state.slot(name, stmt) for _, name in used)
        if {channel for channel, _ in slots} != {self.rings[root] for root, _ in used}:
            raise ScheduleError("a tile is used in the slot of another channel", stmt.loc)
        return slots

    def acquire(self, stmt: Acquire, state: _State) -> _State:
        def aged(slot: _Slot) -> _Slot:
            return slot[0], slot[1] + (slot[0] is stmt.channel)

        held = frozenset(map(aged, state.held))
        if (stmt.channel, stmt.channel.depth) in held:
            raise ScheduleError("the consumers wait for a slot that they still hold", stmt.loc)
        names = frozenset((name, aged(slot)) for name, slot in state.names)
        flying = tuple((product, frozenset(map(aged, slots))) for product, slots in state.flying)
        return _State(held | {(stmt.channel, 0)}, names, flying, state.unset).naming(stmt.slot, [(stmt.channel, 0)])

    def simple(self, stmt: ir.Stmt, state: _State) -> _State:
        match stmt:
            case Acquire():
                return self.acquire(stmt, state)
            case Recall():
                return state.naming(stmt.slot, [state.slot(stmt.kept.buffer, stmt)])
            case Release():
                slot = state.slot(stmt.slot, stmt)
                if any(slot in slots for _, slots in state.flying):
                    raise ScheduleError("a slot is released while a product reads it", stmt.loc)
                names = frozenset(each for each in state.names if each[1] != slot)
                return replace(state, held=state.held - {slot}, names=names)
            case ir.WaitGemm(pending):
                return replace(state, flying=state.flying[max(len(state.flying) - pending, 0) :])
            case ir.Store(buffer, (), value) if buffer.scope is ir.Scope.LOCAL:
                state = state.naming(buffer, (slot for name, slot in state.names if name is value))
                if buffer in self.flags:
                    others = {each for each in state.unset if each[0] is not buffer}
                    state = replace(state, unset=frozenset({*others, (buffer, ir.as_int(value) == -1)}))
        slots = self.slots_used(stmt, state, True)
        self.check_flights(stmt, state)
        if not is_async_mma(stmt) or not self.follows_products:
            return state
        if len(state.flying) > _MOST_IN_FLIGHT:
            raise ScheduleError("no wait ever retires this product", stmt.loc)
        return replace(state, flying=() if stmt.wait else (*state.flying, (stmt, slots)))

    def check_flights(self, stmt: ir.Stmt, state: _State) -> None:
        """The rings that `cp.async` fills are the business of `check_schedule`."""
        filled = ir.roots_written(stmt) if isinstance(stmt, ir.Parallel) and stmt.asynchronous else ()
        for product, _ in state.flying:
            if needs_result(stmt, product, filled):
                raise ScheduleError("a line uses the operands of a product in flight", product.loc, stmt.loc)

    def body(self, body: ir.Body, states: set[_State]) -> set[_State]:
        for stmt in body:
            if isinstance(stmt, Acquire | ir.TileOp) or not ir.bodies(stmt):
                states = {self.simple(stmt, state) for state in states}
                continue
            header = ir.with_bodies(stmt, [()] * len(ir.bodies(stmt)))
            states = {self.simple(header, state) for state in states}
            if isinstance(stmt, ir.If):
                tested = [
                    each
                    for each in stmt.condition.buffers
                    if each in self.flags and stmt.condition is (ir.Load(each) >= 0)
                ]
                arms = [
                    {s for s in states if not tested or (tested[0], not unset) not in s.unset}
                    for unset in (False, True)
                ]
                states = self.body(stmt.then, arms[0]) | self.body(stmt.otherwise, arms[1])
            elif isinstance(stmt, ir.Role):
                states = self.body(stmt.body, states)
            else:
                new = states
                while new := self.body(ir.bodies(stmt)[0], new) - states:
                    states = states | new
        return states


_MOST_IN_FLIGHT = 256


def check_expansion(body: ir.Body, channels: Iterable[Channel], follows_products: bool) -> None:
    """Each use of a ring names a slot, between its wait and its release, and no statement meets a product in flight.

    `follows_products` is false where the user places the waits, which the simulator checks instead.
    """
    for state in _Walker(channels, body, follows_products).body(body, {_State()}):
        if state.flying:
            raise ScheduleError("a product is still in flight at the end", state.flying[0][0].loc)
        if state.held:
            raise ScheduleError("a slot is never released", next(iter(state.held))[0].rings[0].root.loc)
