"""Schedules that the user pins with the `order` and `stage` of `T.Pipelined`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from glasstile import ir
from glasstile.analysis.dependence import overwritten, reads, touches, writes
from glasstile.analysis.graph import LoopDependences
from glasstile.analysis.groups import Place, walk_places
from glasstile.diagnostics import CompileError
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.schedule.model.steps import Acquire, Release
from glasstile.passes.schedule.model.uses import uses
from glasstile.passes.schedule.ordering.orders import Order, Orders


def pins_of(body: ir.Body, loop: ir.For) -> list[ir.Pin | None]:
    """The pin of each statement, found by its line. Passes keep the user's statements in order, so a line that
    several pins share, as in a macro, belongs to the first that has not yet had all its copies and products."""
    found: list[ir.Pin | None] = []
    current, operations = 0, Counter[int]()
    for stmt in body:
        holders = [number for number, pin in enumerate(loop.pins) if stmt.loc in pin.lines]
        if not holders or isinstance(stmt, ir.Let | ir.Assume | Acquire | Release):
            found.append(None)
            continue
        counts = isinstance(stmt, ir.Copy | ir.Gemm)
        onward = [n for n in holders if n >= current and not (counts and 0 < loop.pins[n].operations <= operations[n])]
        current = (onward or holders[::-1])[0]
        operations[current] += counts
        found.append(pin if min((pin := loop.pins[current]).stage, pin.order) >= 0 else None)
    return found


def pinned_depth(loop: ir.For, root: ir.Buffer) -> int | None:
    """The slots that a tile needs from its load's stage to its last user's, if those are pinned."""
    pins = pins_of(loop.body, loop)
    for use in uses(loop.body, root):
        loaded, used = ([pin.stage for at in part if (pin := pins[at])] for part in (use.loads, use.users))
        if loaded and used:
            return max(max(used) - min(loaded), 0) + 1
    return None


def pinned_order(orders: Orders, loop: ir.For, waiting: Collection[ir.Buffer]) -> Order | str:
    """Return the order that the pins give, or the reason why they cannot be followed.

    A tile that is `waiting` in a fragment is stored to shared memory when it is needed, whatever its load's pin.
    """
    found = enumerate(zip(orders.steps, pins_of(orders.steps, loop)))
    pins = {at: pin for at, (stmt, pin) in found if pin is not None and ir.roots_read(stmt).isdisjoint(waiting)}
    if not all(pin.lines for pin in loop.pins):
        return "`group` does not number the loop's statements from 0, each once; named values do not count"
    base = min((pin.stage for pin in pins.values()), default=0)
    if any(pin.stage > base + 1 for pin in pins.values()):
        return "apart from loads into shared tiles, its statements span more than two stages"
    late = orders.graph.with_successors([at for at, pin in pins.items() if pin.stage > base])
    wanted = sorted(pins, key=lambda at: pins[at].order)

    def next_step(sequence: list[int], ancestors: list[set[int]]) -> int:
        left = [at for at in (*wanted, *orders.positions) if at not in sequence]
        return left[0]

    order = orders.completed(orders.with_acquires(late) if late else late, next_step)
    kept = [at for at in order.sequence if at in pins] == wanted
    if not kept or any((at in late) != (pin.stage > base) for at, pin in pins.items()):
        return "it needs two versions of a fragment; let the later stage read it before the earlier one writes it"
    return order


def _broken(first: ir.Stmt, second: ir.Stmt, root: ir.Buffer, across: bool) -> CompileError:
    verbs = ["writes" if root in writes(stmt) else "reads" for stmt in (first, second)]
    if root in writes(first) and root in reads(second):
        verbs[1] = "reads"
    whose = "the next iteration's " * across
    return CompileError(
        "schedule",
        f"`order` and `stage` run {whose}line {second.loc.line}, which {verbs[1]} `{root.name}`, before line"
        f" {first.loc.line}, which {verbs[0]} it",
        first.loc,
        second.loc,
        labels=["this must run first", "but this is scheduled before it"],
        fix="give both lines one stage, in the order of the source, or leave out `order` and `stage`",
    )


def _check_loop(loop: ir.For, dependences: LoopDependences) -> None:
    pinned = [(stmt, pin) for stmt, pin in zip(loop.body, pins_of(loop.body, loop)) if pin is not None]
    # What each iteration writes before it reads it, even in a branch or a loop, may have a version for each iteration.
    versioned, seen = set[ir.Buffer](), set[ir.Buffer]()
    for stmt in loop.body:
        versioned |= (overwritten(stmt) | (writes(stmt) - reads(stmt))) - seen
        seen |= touches(stmt)
    for position, (first, a) in enumerate(pinned):
        for other, (second, b) in enumerate(pinned):
            if other > position and (b.stage, b.order) < (a.stage, a.order):
                for root in dependences.conflicts(first, second):
                    raise _broken(first, second, root, False)
            if (b.stage + 1, b.order) < (a.stage, a.order):
                for root in dependences.conflicts(first, second, across=True):
                    if root.scope is ir.Scope.GLOBAL or root not in versioned:
                        raise _broken(first, second, root, True)


@kernel_pass(before={"simplify"})
def check_pinned_schedules(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Refuse an `order` and `stage` that would run a statement before one that it depends on."""
    if any(isinstance(stmt, ir.For) and stmt.pins for stmt in ir.walk(kernel.body)):
        for stmt, place in walk_places(kernel.body, Place.of(kernel)):
            if isinstance(stmt, ir.For) and stmt.pins:
                _check_loop(stmt, LoopDependences(stmt, place, kernel))
    return kernel
