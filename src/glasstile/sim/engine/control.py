"""Branches and loops. Where threads disagree a strand forks, and the one furthest back always runs first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from glasstile import ir
from glasstile.isa.machine import Immediate
from glasstile.isa.nvidia.copies import CpAsync
from glasstile.sim.engine import memory
from glasstile.sim.engine.code import Builder, Label, compiles
from glasstile.sim.engine.strand import Step, Strand, Stuck, Value, Wait
from glasstile.sim.state import threadsets
from glasstile.sim.state.arrays import greatest
from glasstile.sim.state.storage import NEVER, bits_differ

_DECIDES = "decides a branch"
_CHOSEN_REGISTERS = 1024  # a longer loop is no select on a row
_POLLS_BEFORE_YIELDING = 64
_WHILE_STEPS = 5  # only a `while` can be endless, and nobody should wait minutes to hear of it


def _branch(builder: Builder, condition: Value, otherwise: Label) -> Step:
    """Return a step that sends the lanes which fail `condition` to `otherwise`."""
    vector = builder.in_vector

    def branch(strand: Strand) -> bool:
        holds = condition(strand)
        if holds.ndim:
            failing = strand.narrowed(~holds)
            if not greatest(failing):
                return False
            if greatest(strand.narrowed(holds)):
                strand.fork(failing, vector).pc = otherwise.pc
                return False
        elif holds:
            return False
        strand.pc = otherwise.pc
        return len(strand.window) > 1

    return branch


def _jump(label: Label) -> Step:
    def jump(strand: Strand) -> bool:
        strand.pc = label.pc
        return len(strand.window) > 1

    return jump


class _Assignment(NamedTuple):
    """A store in an arm of a branch, with the counted loops between the two. `is_direct` if nothing lies between."""

    store: ir.Store
    loops: dict[ir.Var, int]
    is_direct: bool


def _assignments(body: ir.Body, loops: dict[ir.Var, int], is_direct: bool = True) -> list[_Assignment] | None:
    """Return the stores that `body` may make, or `None` if it does more, or their places depend on what it loads."""
    found: list[_Assignment] = []
    names: dict[ir.Var, ir.Expr] = {}
    for stmt in body:
        inner: list[_Assignment] | None = None
        if isinstance(stmt, ir.Let):
            names[stmt.var], inner, is_direct = ir.substitute(stmt.value, names), [], False
        elif isinstance(stmt, ir.Store):
            inner = [_Assignment(stmt, loops, is_direct)]
        elif isinstance(stmt, ir.If):
            inner = _assignments((*stmt.then, *stmt.otherwise), loops, False)
        elif isinstance(stmt, ir.For) and (count := ir.as_int(stmt.extent)) is not None:
            inner = _assignments(stmt.body, {**loops, stmt.var: count}, False)
        if inner is None:
            return None
        for each in inner:
            store = ir.map_operands(each.store, lambda expr: ir.substitute(expr, names)) if names else each.store
            assert isinstance(store, ir.Store)
            if ir.loads(*store.indices):
                return None
            found.append(each._replace(store=store))
    return found


def _choice_of(builder: Builder, stmt: ir.If) -> list[_Assignment] | None:
    """Return its stores, if all that it decides is what some elements of the block's own buffers hold.

    It then acts as a `select`. One on a value of a row becomes a branch around a loop over that row's registers.
    """
    if not builder.info.settings.check or builder.expressions.is_static(stmt.condition):
        return None
    found = _assignments((*stmt.then, *stmt.otherwise), {})
    for store, loops, is_direct in found or ():
        is_own = store.buffer.scope is ir.Scope.LOCAL or (is_direct and store.buffer.scope is not ir.Scope.GLOBAL)
        if not is_own or math.prod(loops.values()) > _CHOSEN_REGISTERS:
            return None
    return found


def _choice(builder: Builder, stmt: ir.If, assignments: list[_Assignment], key: object) -> Value:
    """Return its condition. A lane in which that is tainted takes neither arm, and taints what either would change."""
    expressions, compute = builder.expressions, builder.value(stmt.condition)
    expressions.static.difference_update(var for each in assignments for var in each.loops)
    targets = [
        (
            store.buffer,
            loops,
            expressions.locate(store.buffer, store.indices),
            builder.value(store.value) if is_direct and expressions.cannot_fault(store.value) else None,
        )
        for store, loops, is_direct in assignments
    ]

    def condition(strand: Strand) -> Any:
        holds, taint = compute(strand), strand.take_taint()
        strand.env[key] = np.True_ if taint is None else taint == 0
        if taint is None:
            return holds
        outer, strand.mask = strand.mask, strand.narrowed(taint != 0)
        for buffer, loops, locate, value in targets:
            place = strand.block.place(buffer)
            for iteration in itertools.product(*map(range, loops.values())):
                strand.env.update((var, var.dtype.numpy.type(at)) for var, at in zip(loops, iteration))
                index, changed = locate(strand, place).index, strand.mask
                if value is not None:
                    old = place.storage.typed(buffer.dtype.numpy)[0].take(index, mode="clip")
                    differs, value_taint = bits_differ(value(strand), old), strand.take_taint()
                    changed = changed & (differs if value_taint is None else differs | (value_taint != 0))
                memory.mark(strand, place, index, taint[..., None], buffer.dtype.bytes, changed)
        strand.mask = outer
        return holds & strand.env[key]

    return condition


@compiles(ir.If)
def _if(builder: Builder, stmt: ir.If) -> None:
    otherwise, end, key, choice = Label(), Label(), object(), _choice_of(builder, stmt)
    condition = builder.clean(stmt.condition, _DECIDES) if choice is None else _choice(builder, stmt, choice, key)
    builder.emit(_branch(builder, condition, otherwise if stmt.otherwise else end))
    builder.body(stmt.then)
    if stmt.otherwise:
        builder.emit(_jump(end))
        builder.place(otherwise)
        if choice is not None:
            builder.emit(_branch(builder, lambda strand: strand.env[key], end))
        builder.body(stmt.otherwise)
    builder.join(end)


@compiles(ir.Role)
def _role(builder: Builder, stmt: ir.Role) -> None:
    end = Label()
    member = (stmt.first <= ir.THREAD) & (stmt.first + stmt.count > ir.THREAD)
    builder.emit(_branch(builder, builder.value(member), end))
    with builder.nested(group=threadsets.span(stmt.first, stmt.count)):
        builder.body(stmt.body)
    builder.join(end)


def _renew_buffers(builder: Builder) -> None:
    """Make the buffers that the loop allocates never-written again.

    A shared one or a fragment keeps its contents while some of the group's threads are at another iteration.
    """
    roots = builder.info.allocated_in_loops.get(builder.stmt)
    if not roots or builder.in_vector:
        return
    if not builder.in_parallel and any(root.scope is not ir.Scope.LOCAL for root in roots):
        builder.gather_group()

    def renew(strand: Strand) -> None:
        for place in map(strand.block.place, roots):
            marks = place.storage.marks
            assert marks is not None
            if place.pitch_bytes:
                marks.reshape(-1, place.pitch_bytes)[strand.threads[strand.active]] = NEVER
            elif strand.iterations is None and strand.bits == strand.group & strand.block.clocks.live:
                marks[place.start : place.end] = NEVER
                place.storage.clean.discard(place.start)

    builder.emit(renew)


def serial_loop(
    builder: Builder, name: str | None, head: Callable[[], Value], body: Callable[[], None], again: Step | None = None
) -> None:
    """Emit a loop. `head` emits what precedes each test and returns the test. `again` runs between iterations."""
    top, next_iteration, end = Label(), Label(), Label()
    first_pc, limit = len(builder.steps), builder.info.settings.step_limit
    steps = _WHILE_STEPS if isinstance(builder.stmt, ir.While) else 1
    over_blocks = isinstance(builder.stmt, ir.For) and builder.stmt.over_blocks  # each of them gets the whole limit

    def enter(strand: Strand) -> None:
        strand.path = (*strand.path, first_pc, 0)

    def repeat(strand: Strand) -> bool:
        block = strand.block
        block.steps = 0 if over_blocks else block.steps + steps
        if block.steps > limit:
            raise strand.fault(
                "deadlock",
                f"a loop is still running after the block's step limit of {limit:,}",
                fix="make the loop end, or raise the limit with `sim=gt.SimOptions(step_limit=...)`",
            )
        paused = again is not None and again(strand)
        strand.path = (*strand.path[:-1], strand.path[-1] + 1)
        strand.pc = top.pc
        return paused or len(strand.window) > 1

    def leave(strand: Strand) -> None:
        strand.path = strand.path[:-2]

    builder.emit(enter)
    with builder.nested(loops=(*builder.loops, name), exits=(next_iteration, end)):
        builder.place(top)
        with builder.nested():
            builder.emit(_branch(builder, head(), end))
            _renew_buffers(builder)
            body()
        builder.join(next_iteration)
        builder.emit(repeat)
        builder.place(end)
        builder.emit(leave)
    builder.join(Label())


def counted_loop(builder: Builder, var: ir.Var, extent: ir.Expr, name: str | None, body: Callable[[], None]) -> None:
    count, typed = builder.clean(extent, "is a loop's extent"), var.dtype.numpy.type
    key = object()

    def evaluate_extent(strand: Strand) -> None:
        strand.env[key] = count(strand)

    def test(strand: Strand) -> Any:
        strand.env[var] = index = typed(strand.path[-1])
        return index < strand.env[key]

    def bound_body() -> None:
        builder.bind(var)
        body()

    with builder.nested():
        builder.emit(evaluate_extent)
        builder.bind(key)
        serial_loop(builder, name, lambda: test, bound_body)


def can_be_vector(body: ir.Body, in_loop: bool = False) -> bool:
    """Whether a loop's iterations can run as one array: nothing in `body` blocks, ends a thread or leaves the loop."""
    for stmt in body:
        if isinstance(stmt, ir.Call):
            fits = isinstance(stmt.instruction, Immediate | CpAsync)
        elif isinstance(stmt, ir.While):
            fits = not _polls(stmt)
        elif isinstance(stmt, ir.Break):
            fits = in_loop
        else:
            fits = isinstance(
                stmt, ir.Let | ir.Store | ir.Move | ir.Atomic | ir.If | ir.For | ir.Continue | ir.Assume | ir.Assert
            )
        inner = in_loop or isinstance(stmt, ir.For | ir.While)
        if not fits or not all(can_be_vector(nested, inner) for nested in ir.bodies(stmt)):
            return False
    return True


def vector_loop(builder: Builder, enter: Callable[[Strand], bool], body: Callable[[], None]) -> None:
    """Run all iterations at once. `enter` gives the strand its new shape and variables, or false if there are none."""
    end, after, key, first_pc = Label(), Label(), object(), len(builder.steps)

    def begin(strand: Strand) -> None:
        strand.env[key] = strand.shape, strand.mask, strand.iterations
        strand.path = (*strand.path, first_pc, threadsets.lowest(strand.bits))  # it merges only with its own forks
        if not enter(strand):
            strand.pc = after.pc

    def finish(strand: Strand) -> None:
        strand.shape, strand.mask, strand.iterations = strand.env[key]
        strand.path = strand.path[:-2]

    builder.emit(begin)
    with builder.nested(in_vector=True, loops=(*builder.loops, None), exits=(end, end)):
        with builder.nested():
            body()
        builder.join(end)
        builder.place(after)
        builder.emit(finish)


def independent_loop(builder: Builder, var: ir.Var, count: int, body: Callable[[], None]) -> None:
    """Emit a loop whose iterations run at once, as a new first axis."""
    indices = np.arange(count, dtype=var.dtype.numpy)

    def enter(strand: Strand) -> bool:
        strand.env[var] = indices.reshape(-1, *[1] * len(strand.shape))
        strand.shape = (count, *strand.shape)
        return count > 0

    def bound_body() -> None:
        builder.expressions.static.add(var)
        body()

    vector_loop(builder, enter, bound_body)


@compiles(ir.For)
def _for(builder: Builder, stmt: ir.For) -> None:
    count = ir.as_int(stmt.extent)
    if stmt.kind is ir.LoopKind.INDEPENDENT and count is not None and can_be_vector(stmt.body):
        if builder.info.kernel.implicit_barriers and not builder.in_parallel:
            builder.gather_group()
        elif any(isinstance(each, ir.Call) and each.instruction.warp_wide for each in ir.walk(stmt.body)):
            builder.gather_teams(builder.info.chip.warp_size)
        independent_loop(builder, stmt.var, max(count, 0), lambda: builder.body(stmt.body))
    else:
        name = None if stmt.kind is ir.LoopKind.INDEPENDENT else stmt.var.name
        counted_loop(builder, stmt.var, stmt.extent, name, lambda: builder.body(stmt.body))


def _polls(stmt: ir.While) -> bool:
    """Whether the loop may be waiting for another thread, through atomics."""
    return any(
        isinstance(each, ir.Atomic) or (isinstance(each, ir.Call) and not each.instruction.pure)
        for each in ir.walk(stmt.body)
    )


def _idle_check(stmt: ir.While) -> Step:
    """Put a strand to sleep if an iteration changed nothing, and let others run now and then if it polls."""
    polls, key = _polls(stmt), object()
    private = [each for each in ir.roots_written(stmt) if each.scope in (ir.Scope.LOCAL, ir.Scope.FRAGMENT)]

    def explain() -> Stuck:
        reason = "the loop is endless, since nothing that it reads will change"
        return Stuck("deadlock", reason, "make the loop, or the thread that it waits for, change its condition")

    def again(strand: Strand) -> bool:
        block, count = strand.block, strand.path[-1]
        changes = block.launch.changes
        if polls or count % _POLLS_BEFORE_YIELDING < 2:
            state = (
                strand.path[:-1],
                strand.bits,
                changes,
                [block.place(each).storage.bytes.tobytes() for each in private],
            )
            if strand.env.get(key) == (count - 1, state):
                strand.waiting = Wait(strand.site, explain, changes)
            elif polls and count % _POLLS_BEFORE_YIELDING == _POLLS_BEFORE_YIELDING - 1:
                strand.waiting = Wait(strand.site, explain, -1)
            strand.env[key] = count, state
        return strand.waiting is not None

    return again


@compiles(ir.While)
def _while(builder: Builder, stmt: ir.While) -> None:
    shared = any(each.scope in (ir.Scope.SHARED, ir.Scope.GLOBAL) for each in stmt.condition.buffers)

    def head() -> Value:
        if shared and builder.info.kernel.implicit_barriers and not (builder.in_parallel or builder.unordered):
            builder.implicit_barrier()
        return builder.clean(stmt.condition, _DECIDES)

    again = None if builder.in_vector else _idle_check(stmt)
    serial_loop(builder, "while", head, lambda: builder.body(stmt.body), again)


@compiles(ir.Continue, ir.Break)
def _leave_iteration(builder: Builder, stmt: ir.Continue | ir.Break) -> None:
    assert builder.exits is not None, f"{stmt!r} is outside any loop"
    builder.emit(_jump(builder.exits[isinstance(stmt, ir.Break)]))


@compiles(ir.Return)
def _return(builder: Builder, stmt: ir.Return) -> None:
    builder.emit(lambda strand: strand.block.end(strand, returned=True))
