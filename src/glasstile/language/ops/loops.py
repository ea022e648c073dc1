"""Loops. Each run-time loop counts from zero; its body is traced once, between `open` and `close`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from glasstile import ir
from glasstile.language.ops.branches import Not, decide
from glasstile.language.ops.hints import fragment_layout
from glasstile.language.ops.pins import PinnedSchedule
from glasstile.language.tracer import limits, moments
from glasstile.language.tracer.extents import Extent, distance, to_extent
from glasstile.language.tracer.sharing import finish_parallel
from glasstile.language.tracer.tracing import Block, Kind, check_limit, current, emit, error, in_kernel, let, settled
from glasstile.language.tracer.values import Value, select, to_index, to_int, wrap
from glasstile.language.tracer.variables import variable_at


class Loop(ABC):
    """What a `for` statement runs when the kernel does."""

    block: Block

    @abstractmethod
    def open(self, names: Sequence[str]) -> Any:
        """Start the body, and give what the `for` statement binds."""

    @abstractmethod
    def close(self) -> None: ...

    def __iter__(self) -> Iterator[Any]:
        raise misplaced_loop()


def misplaced_loop(prefix: str = "") -> Exception:
    message = "a run-time loop is not iterable by Python, and must stand directly in a `for` statement of a kernel"
    fix = "decorate a helper that has loops with `T.macro`; to loop at compile time, use `list(range(n))`"
    return error("control_flow", prefix + message, fix, TypeError)


def _counter(name: str, extent: Extent) -> ir.Var:
    var = ir.Var(name, ir.as_expr(extent).dtype)
    current().ranges[var] = 0, max(extent - 1, 0) if isinstance(extent, int) else ir.finite_range(var.dtype)[1]
    return var


def _names(names: Sequence[str], count: int) -> Sequence[str]:
    return names if len(names) == count else [f"{names[0] if names else 'i'}{axis}" for axis in range(count)]


class Range(Loop):
    def __init__(
        self,
        start: Any,
        stop: Any,
        step: Any,
        kind: ir.LoopKind = ir.LoopKind.SERIAL,
        stages: int | None = None,
        pinned: PinnedSchedule | None = None,
    ) -> None:
        start, stop = (0, start) if stop is None else (start, stop)
        bounds = (start, stop, 1 if step is None else step)
        self.start, self.stop, self.step = (to_index(each, "the bound of a loop") for each in bounds)
        self.kind, self.stages, self.pinned, self.moment = kind, stages, pinned, moments.now()
        if ir.as_int(self.step) == 0:
            raise error("value", "the step of a loop cannot be zero")

    def __reversed__(self) -> Range:
        start, stop, step = (Value(moments.at(self.moment, x)) for x in (self.start, self.stop, self.step))
        last = start + (stop - start - select(step > 0, 1, -1)) // step * step
        return Range(last, start - select(step > 0, 1, -1), -step, self.kind, self.stages)

    def at_compile_time(self) -> range:
        return range(*(to_int(each, "a loop outside a kernel") for each in (self.start, self.stop, self.step)))

    def open(self, names: Sequence[str]) -> Any:
        name = names[0] if names else "i"
        self.start, self.stop, self.step = (moments.at(self.moment, x) for x in (self.start, self.stop, self.step))
        start, step = settled(f"{name}_start", self.start), settled(f"{name}_step", self.step)
        span = ir.as_expr(distance(self.start, self.stop))
        extent = ir.op("ceildiv", span, step)
        trips = ir.as_int(extent)
        self.extent: Extent = extent if trips is None else max(trips, 0)
        direct = ir.as_int(start) == 0 and ir.as_int(step) == 1
        self.var = _counter(name if direct else f"{name}_trip", self.extent)
        self.block = current().open(Kind.LOOP, self.var)
        if trips is None and self.kind is ir.LoopKind.UNROLLED:
            self.kind = ir.LoopKind.SERIAL
        if trips is not None and self.kind is not ir.LoopKind.SERIAL:
            self.block.unrolled *= max(trips, 1)
            check_limit(self.block.unrolled, limits.UNROLLED_TRIPS, "unrolled iterations", "use `T.serial`")
        is_wide = ir.INT64 in (start.dtype, self.stop.dtype, step.dtype)
        trip = ir.cast(self.var, ir.INT64) if is_wide else self.var
        return Value(self.var if direct else let(name, start + trip * step))

    def close(self) -> None:
        body = current().close(self.block)
        if body and self.extent != 0:
            loc, extent, asked = self.block.loc, ir.as_expr(self.extent), self.stages is not None
            pins = self.pinned.pins(body, loc) if self.pinned else ()
            emit(ir.For(self.var, extent, body, self.kind, self.stages or 0, asked=asked, pins=pins, loc=loc))


def serial(start: Any, stop: Any = None, step: Any = None, *, annotations: Any = None) -> Range:
    """A loop that each thread runs in order."""
    return Range(start, stop, step)


def unroll(
    start: Any,
    stop: Any = None,
    step: Any = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Any = None,
) -> Range:
    """A serial loop that is unrolled. With `unroll_factor`, how far is left to the assembler."""
    return Range(start, stop, step, ir.LoopKind.UNROLLED if unroll_factor is None else ir.LoopKind.SERIAL)


def vectorized(start: Any, stop: Any = None, *, annotations: Any = None) -> Range:
    """A loop of one thread whose iterations are independent, to be done with vector accesses."""
    return Range(start, stop, None, ir.LoopKind.VECTORIZED)


def Pipelined(
    start: Any,
    stop: Any = None,
    num_stages: int | None = None,
    order: Any = None,
    stage: Any = None,
    sync: Any = None,
    group: Any = None,
    annotations: Any = None,
) -> Range:
    """A serial loop whose loads may run ahead, into `num_stages` versions of their tiles. 0 keeps it as written."""
    pinned = PinnedSchedule(order, stage, group) if order or stage else None
    stages = None if num_stages is None else to_int(num_stages, "`num_stages`", least=0)
    stages = (stages or pinned.stages) if pinned else stages
    check_limit(stages or 0, limits.STAGES, "stages")
    return Range(start, stop, None, stages=stages, pinned=pinned)


class Parallel(Loop):
    """Independent iterations, shared out among the threads."""

    def __init__(
        self,
        *extents: Any,
        coalesced_width: int | None = None,
        loop_layout: Any = None,
        prefer_async: bool | None = None,
        annotations: Any = None,
    ) -> None:
        if not extents:
            raise error("type", "`T.Parallel` needs at least one extent")
        check_limit(len(extents), limits.RANK, "dimensions")
        sizes = (to_extent(each, "the extent of a loop") for each in extents)
        self.extents = tuple(max(each, 0) if isinstance(each, int) else settled("extent", each) for each in sizes)
        self.vector = None if coalesced_width is None else to_int(coalesced_width, "`coalesced_width`", least=1)
        self.layout = None if loop_layout is None else fragment_layout(loop_layout, self.extents)

    def open(self, names: Sequence[str]) -> Any:
        if len(names) not in (1, len(self.extents)):
            raise error("rank", f"this loop has {len(self.extents)} extents, but {len(names)} variables")
        self.vars = tuple(map(_counter, _names(names, len(self.extents)), self.extents))
        self.block = current().open(Kind.PARALLEL, *self.vars)
        return Value(self.vars[0]) if len(self.vars) == 1 else tuple(map(Value, self.vars))

    def close(self) -> None:
        body = current().close(self.block)
        if body and 0 not in self.extents:
            finish_parallel(ir.Parallel(self.vars, self.extents, body, self.layout, self.vector, loc=self.block.loc))


class grid(Loop):
    """Serial loops inside one another, the last extent fastest."""

    def __init__(self, *extents: Any) -> None:
        self.loops = [serial(extent) for extent in extents]

    def open(self, names: Sequence[str]) -> Any:
        indices = [loop.open([name]) for loop, name in zip(self.loops, _names(names, len(self.loops)))]
        self.block = current().block
        return indices[0] if len(indices) == 1 else tuple(indices)

    def close(self) -> None:
        for loop in reversed(self.loops):
            loop.close()


class Persistent(Loop):
    """Worker `index` of `wave_size` visits its share of `domain`, in panels `group_size` wide along the last axis."""

    def __init__(
        self,
        domain: Sequence[Any],
        wave_size: Any,
        index: Any,
        group_size: Any = 8,
        num_stages: int = 0,
        annotations: Any = None,
    ) -> None:
        if not isinstance(domain, list | tuple) or not domain:
            raise error("type", "the domain of `T.Persistent` is a list of extents")
        self.domain = [settled("extent", to_index(each, "an extent")) for each in domain]
        self.workers, self.index, self.group = (settled("worker", to_index(x)) for x in (wave_size, index, group_size))
        if any(isinstance(each, ir.Const) and each.value < 1 for each in (self.workers, self.group)):
            raise error("value", "`wave_size` and `group_size` must be at least 1")
        self.total: Any = math.prod(self.domain)  # type: ignore[arg-type]
        self.waves = Pipelined(ir.ceildiv(self.total, self.workers), num_stages=num_stages)

    def open(self, names: Sequence[str]) -> Any:
        self.tile = let("tile", self.waves.open(["wave"]).expr * self.workers + self.index)
        self.block = current().open(Kind.BRANCH)
        *leading, last = self.domain
        columns, group = ir.as_int(last), ir.as_int(self.group)
        if not leading:
            return Value(self.tile)
        widest = ir.minimum(self.group, last)
        per_panel = math.prod(leading) * widest  # type: ignore[arg-type]
        first, within = self.tile // per_panel * widest, self.tile % per_panel
        even = columns is not None and group is not None and (columns <= group or columns % group == 0)
        width = widest if even else let("width", ir.minimum(widest, last - first))
        return tuple(map(wrap, (*ir.unravel(within // width, leading), first + within % width)))

    def close(self) -> None:
        emit(ir.If(self.tile < self.total, current().close(self.block), loc=self.block.loc))
        self.waves.close()


class _While(Loop):
    """A run-time `while`. Its block is open already, and holds the statements that its condition needs."""

    def __init__(self, start: moments.Moment, block: Block, condition: ir.Expr) -> None:
        self.start, self.block, self.condition = start, block, condition

    def open(self, names: Sequence[str]) -> None:
        if self.block.body:
            emit(ir.If(~self.condition, (ir.Break(),)))
            self.condition = ir.TRUE

    def close(self) -> None:
        emit(ir.While(self.condition, current().close(self.block), loc=self.block.loc))


def loop_break() -> None:
    """`break`, for where Python has no loop to leave."""
    _jump(ir.Break())


def continue_loop() -> None:
    """`continue`, for where Python has no loop to go on with."""
    _jump(ir.Continue())


def _jump(stmt: ir.Stmt) -> None:
    loop = next((block for block in current().block.outwards() if block.kind in (Kind.LOOP, Kind.PARALLEL)), None)
    if loop is None:
        raise error("control_flow", "there is no run-time loop to leave")
    if loop.kind is Kind.PARALLEL and isinstance(stmt, ir.Break):
        message = "the iterations of a `T.Parallel` loop have no order, so there is no rest to skip"
        raise error("control_flow", message, "use `continue`, or `T.serial`")
    if loop.broke is not None and isinstance(stmt, ir.Break):
        loop.broke.store(True)
    emit(stmt)


def check_no_cleanups(cleanups: Iterable[Any]) -> None:
    """Refuse a run-time jump out of a `finally` clause, or out of a `with` block whose end may emit statements."""
    if not all(type(each).__module__.startswith("glasstile.") or type(each) is nullcontext for each in cleanups):
        message = "a run-time jump would skip the `finally` clause or the end of the `with` block around it"
        raise error("control_flow", message, "put the rest of the body under the condition")


def expand(items: Iterable[Any]) -> Iterator[Any]:
    """Yield the items of a compile-time loop, counted against the limit."""
    tracer = current()
    for item in items:
        tracer.count_expansion()
        yield item


class Iteration:
    """One `for` or `while` statement. Python iterates over this: once for a run-time loop, else once for each item."""

    def __init__(self, items: Any, names: Sequence[str] = (), in_helper: bool = False) -> None:
        """A helper's loops over Python values are Python's own, `range` included."""
        if isinstance(items, range) and in_kernel() and not in_helper:
            items = serial(items.start, items.stop, items.step)
        elif isinstance(items, Range) and not in_kernel():
            items = items.at_compile_time()
        self.start = items.start if isinstance(items, _While) else moments.Moment(current())
        self.broke: Any = False
        self.loop = items if isinstance(items, Loop) else None
        self.items = (
            iter([self.loop.open(names)]) if self.loop is not None else iter(items) if in_helper else expand(items)
        )
        self.block = current().block

    def __iter__(self) -> Iterator[Any]:
        return self.items

    @property
    def is_run_time(self) -> bool:
        return self.loop is not None

    def leave(self, for_good: bool, *cleanups: Any) -> bool:
        """A `break` or a `continue`. Says whether Python is to jump too, since the rest of the body is dead.

        `cleanups` are the context managers and the `finally` clauses between it and the loop.
        """
        certain = current().block is self.block
        if isinstance(self.loop, grid) and for_good:
            raise error("control_flow", "`break` cannot leave a `T.grid`", "write the loops one by one")
        if self.loop is None and not certain:
            message = "this loop is expanded at compile time, so a run-time condition cannot leave it"
            raise error("control_flow", message, "loop over `range` or `T.unroll`, or put the rest under the condition")
        if self.loop is not None and (for_good or not certain):
            check_no_cleanups(cleanups)
            _jump(ir.Break() if for_good else ir.Continue())
        elif self.loop is None and for_good:
            self.broke = True
        return certain

    def note_breaks(self) -> None:
        """Prepare for an `else` clause, before the body is traced."""
        inside = (block for block in self.block.outwards() if block.opened > self.start.clock)
        if self.loop is not None and (loop := next((each for each in inside if each.kind is Kind.LOOP), None)):
            self.broke = loop.broke = variable_at(self.start, "broke", ir.FALSE)

    def is_unbroken(self) -> Any:
        """Return whether the `else` clause runs."""
        return Not(self.broke)

    def close(self) -> None:
        if self.loop is not None:
            self.loop.close()


def loop_forever(has_exit: bool) -> Iteration:
    """Start a `while True`, which in a kernel is a run-time loop."""
    if not in_kernel():
        return Iteration(iter(bool, None))
    if not has_exit:
        raise error("control_flow", "this `while True` has no `break`", "loop on a `T.alloc_var` that the body clears")
    return Iteration(_While(moments.Moment(current()), current().open(Kind.LOOP), ir.TRUE))


def loop_while(test: Callable[[], Any]) -> Iteration:
    """Start a `while`: a run-time loop if the condition is a run-time value, and otherwise one that Python runs."""
    if not in_kernel():
        return Iteration(iter(lambda: bool(test()), False))
    tracer = current()
    start, block = moments.Moment(tracer), tracer.open(Kind.LOOP)
    block.doubts = []
    condition = decide(test())
    doubts, block.doubts = block.doubts, None
    if not isinstance(condition, bool):
        for problem in doubts:
            raise problem
        return Iteration(_While(start, block, condition))
    block.certain = True
    for stmt in tracer.close(block):
        emit(stmt)
    return Iteration(_repeat(condition, test))


def _repeat(condition: bool | ir.Expr, test: Callable[[], Any]) -> Iterator[None]:
    while condition is True:
        yield
        condition = decide(test())
    if condition is not False:
        message = "this condition began as a Python value, and became a run-time one"
        raise error("scope", message, "declare the names in it with `T.alloc_var`")
