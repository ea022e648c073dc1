"""Where each fragment of a `tcgen05` product is up to date: in registers, in tensor memory, or in both.

The scheduler has placed its waits as for any product in flight. A fragment moves only when a statement needs it on the
other side, so a sum that nothing but products touch stays in tensor memory for its whole loop:

    for k in range(n):                        for k in range(n):
        gemm(a, b, c, clear=k == 0)               issue(a, b, c); retire(age=1)
        wait_gemm(pending=1)          ->      retire(age=0)
    wait_gemm(pending=0)                      load(c)
    out[i, j] = c[i, j]                       out[i, j] = c[i, j]

Where paths meet and disagree, the fragment is stored. Unlike a load, that can never meet a product in flight.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from enum import Flag
from typing import NamedTuple, Protocol

from glasstile import ir
from glasstile.analysis.dependence import overwritten, storage_of, touches, writes
from glasstile.analysis.groups import Place
from glasstile.analysis.products import MOST_COMMITS, is_in_tensor_memory
from glasstile.arith import Facts
from glasstile.diagnostics import Location

Live = frozenset[ir.Buffer]


class Side(Flag):
    REGISTERS, TENSOR_MEMORY, BOTH = 1, 2, 3


class State(NamedTuple):
    """`flying` is at least the number of products in flight."""

    sides: Mapping[ir.Buffer, Side]
    flying: int = 0

    def having(self, fragments: Collection[ir.Buffer], side: Side) -> State:
        return State({**self.sides, **dict.fromkeys(fragments, side)}, self.flying)

    def lacking(self, fragments: Collection[ir.Buffer], side: Side) -> list[ir.Buffer]:
        return [each for each, sides in self.sides.items() if each in fragments and side not in sides]

    def meeting(self, other: State) -> State:
        sides = {each: side & other.sides[each] or Side.TENSOR_MEMORY for each, side in self.sides.items()}
        return State(sides, max(self.flying, other.flying))


class Emitter(Protocol):
    def load(self, fragments: list[ir.Buffer], loc: Location) -> ir.Body: ...

    def store(self, fragments: list[ir.Buffer], loc: Location) -> ir.Body: ...

    def issue(self, gemm: ir.Gemm, facts: Facts) -> ir.Body: ...

    def retire(self, age: int, loc: Location) -> ir.Body:
        """Wait for the product that was issued `age` products before the latest."""


def _has_products(stmt: ir.Stmt) -> bool:
    """Only then is a branch or a loop entered. Any other may part a warp's threads, which must move a tile together."""
    return any(isinstance(each, ir.WaitGemm) or is_in_tensor_memory(each) for each in ir.walk((stmt,)))


def _header(stmt: ir.Stmt) -> set[ir.Buffer]:
    """The roots that a product or a compound statement reads for its own scalars."""
    return set(storage_of(ir.expressions(stmt)))


class Residency:
    def __init__(self, fragments: Collection[ir.Buffer], emitter: Emitter) -> None:
        self.fragments, self.emitter = frozenset(fragments), emitter
        self.start = State(dict.fromkeys(fragments, Side.BOTH))  # what was never written need not move

    def live_before(self, body: ir.Body, live: Live, facts: Facts, zeros: Mapping[ir.Var, ir.Expr]) -> Live:
        """Return the fragments whose values may still be read. `zeros` has the loops that are in their first trip."""
        for stmt in reversed(body):
            if is_in_tensor_memory(stmt):
                live = live | {stmt.a.buffer, stmt.c.buffer}
                live -= {stmt.c.buffer} if ir.substitute(stmt.clear, zeros) is ir.TRUE else set()
            elif isinstance(stmt, ir.If) and _has_products(stmt):
                live = frozenset().union(*(self.live_before(arm, live, facts, zeros) for arm in ir.bodies(stmt)))
            elif isinstance(stmt, ir.For | ir.While) and _has_products(stmt):
                live = live | self.live_before(stmt.body, frozenset(), facts, zeros)
                if isinstance(stmt, ir.For) and facts.prove(stmt.extent > 0):
                    live = self.live_before(stmt.body, live, facts, {**zeros, stmt.var: ir.Const(0, stmt.var.dtype)})
            elif not isinstance(stmt, ir.WaitGemm):
                live = (live | touches(stmt)) - overwritten(stmt)
            live = (live | _header(stmt)) & self.fragments
        return live

    def _loaded(self, wanted: Collection[ir.Buffer], state: State, loc: Location) -> tuple[ir.Body, State]:
        missing = state.lacking(wanted, Side.REGISTERS)
        return self.emitter.load(missing, loc), state.having(missing, Side.BOTH)

    def _stored(self, wanted: Collection[ir.Buffer], state: State, loc: Location) -> tuple[ir.Body, State]:
        missing = state.lacking(wanted, Side.TENSOR_MEMORY)
        return self.emitter.store(missing, loc), state.having(missing, Side.BOTH)

    def _towards(self, target: State, state: State, live: Live, loc: Location) -> ir.Body:
        return self._stored({each for each in live if Side.TENSOR_MEMORY in target.sides[each]}, state, loc)[0]

    def _retired(self, pending: int, state: State, loc: Location) -> tuple[ir.Body, State]:
        waits = (wait for age in reversed(range(pending, state.flying)) for wait in self.emitter.retire(age, loc))
        return tuple(waits), State(state.sides, min(state.flying, pending))

    def _product(self, gemm: ir.Gemm, state: State, facts: Facts) -> tuple[ir.Body, State]:
        c, loc = gemm.c.buffer, gemm.loc
        room, state = self._retired(MOST_COMMITS - 1, state, loc)
        stores, state = self._stored({gemm.a.buffer, *[c] * (gemm.clear is ir.FALSE)}, state, loc)
        if gemm.clear is not ir.TRUE and (kept := self._stored({c}, state, loc)[0]):
            stores += (ir.If(~gemm.clear, kept, loc=loc),)
        state = State(state.having([c], Side.TENSOR_MEMORY).sides, state.flying + 1)
        waits, state = self._retired(0, state, loc) if gemm.wait else ((), state)
        return (*room, *stores, *self.emitter.issue(gemm, facts), *waits), state

    def _branch(self, stmt: ir.If, state: State, live: Live, place: Place) -> tuple[ir.Body, State]:
        arms = [self.body(arm, state, live, place.inside(stmt, n)) for n, arm in enumerate(ir.bodies(stmt))]
        end = arms[0][1].meeting(arms[1][1])
        return (ir.with_bodies(stmt, [(*arm, *self._towards(end, own, live, stmt.loc)) for arm, own in arms]),), end

    def _loop(self, stmt: ir.For | ir.While, state: State, live: Live, place: Place) -> tuple[ir.Body, State]:
        facts, loc, inside = place.facts, stmt.loc, list(ir.walk(stmt.body))
        at_entry, again = self.live_before((stmt,), live, facts, {}), self.live_before(stmt.body, live, facts, {})
        carried = live | again
        operands = {each.a.buffer for each in inside if is_in_tensor_memory(each)}
        head = state.having(state.lacking(operands - writes(*stmt.body), Side.TENSOR_MEMORY), Side.BOTH)
        while True:
            body, end = self.body(stmt.body, head, carried, place.inside(stmt))
            if head.meeting(end) == head:
                break
            head = head.meeting(end)
        loop = replace(stmt, body=(*body, *self._towards(head, end, carried, loc)))
        return (*self._towards(head, state, at_entry, loc), loop), head

    def body(self, body: ir.Body, state: State, live: Live, place: Place) -> tuple[ir.Body, State]:
        """Return `body` with its products issued and its fragments moved, and the state at its end."""
        result: list[ir.Stmt] = []
        for position, stmt in enumerate(body):
            is_plain = not _has_products(stmt)
            loads, state = self._loaded(
                touches(stmt) - overwritten(stmt) if is_plain else _header(stmt), state, stmt.loc
            )
            made: ir.Body = (stmt,)
            if is_plain:
                state = state.having(writes(stmt) & self.fragments, Side.REGISTERS)
            elif isinstance(stmt, ir.Gemm):
                made, state = self._product(stmt, state, place.facts)
            elif isinstance(stmt, ir.WaitGemm):
                made, state = self._retired(stmt.pending, state, stmt.loc)
            else:
                assert isinstance(stmt, ir.If | ir.For | ir.While)
                after = self.live_before(body[position + 1 :], live, place.facts, {})
                if isinstance(stmt, ir.If):
                    made, state = self._branch(stmt, state, after, place)
                else:
                    made, state = self._loop(stmt, state, after, place)
            result += (*loads, *made)
            place = place.after(stmt)
        return tuple(result), state
