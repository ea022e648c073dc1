"""Reads the clock wherever a thread turns to another kind of work.

    mbarrier.wait(&k_full[slot], phase)        stamp[0]; mbarrier.wait(&k_full[slot], phase)
    gemm(q, k[slot], score, wait=False)        stamp[1]; gemm(q, k[slot], score, wait=False)
    wait_gemm()                          ->    stamp[2]; wait_gemm()
    peak[i] = max(...)                         stamp[3]; peak[i] = max(...)
    score[i, j] = exp2(...)                    score[i, j] = exp2(...)

It runs once the schedule, the shared memory and the barriers are settled, so it changes none of them. Stamps go
straight to global memory. Adjacent lines of one kind share a span, since the assembler interleaves their
instructions, and a stamp between them would stop that.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.cost import cycles, total_cycles
from glasstile.analysis.groups import Place, walk_places
from glasstile.analysis.products import is_async_mma
from glasstile.diagnostics import CompileError, Location
from glasstile.isa.chips import REGISTER_STEP, WARPGROUP, Chip
from glasstile.isa.nvidia.stamps import (
    IDLE,
    LONGEST_RUN,
    MARK_WORDS,
    UNSAMPLED,
    Mark,
    MarkEnd,
    Sampling,
    Span,
    Stamp,
    Tracks,
    role_names,
)
from glasstile.isa.nvidia.sync import SetMaxRegisters
from glasstile.passes.context import Context, Pass
from glasstile.passes.timing.spans import Waits, is_slight, is_wait, kind_of, starts_copy

_UNSAMPLED, _IDLE = ir.Const(UNSAMPLED, ir.UINT32), ir.Const(IDLE, ir.UINT32)


def _loads_for_others(role: ir.Role) -> bool:
    return role.producer or (starts_copy(role) and kind_of(role) == "load")


def _recorders(kernel: ir.Kernel) -> dict[int, str]:
    """The first thread of each warpgroup and of each role, with the name of its track."""
    places = list(walk_places(kernel.body, Place.of(kernel)))
    roles = [stmt for stmt, _ in places if isinstance(stmt, ir.Role)]
    threads = sorted({*range(0, kernel.threads, WARPGROUP), *(role.first for role in roles)})
    all_multiply = any(isinstance(s, ir.Gemm) and place.group.count == kernel.threads for s, place in places)

    def job(thread: int) -> str:
        own = [role for role in roles if role.first <= thread < role.first + role.count]
        return "producer" if own and not all_multiply and all(map(_loads_for_others, own)) else "consumer"

    jobs = [job(thread) for thread in threads]
    return dict(zip(threads, role_names(jobs if "consumer" in jobs else ["consumer"] * len(jobs))))


def _is_divided(stmt: ir.Stmt) -> bool:
    """Whether stamps go inside it. A loop of one thread's own statements, or an unrolled one, stays in one piece."""
    if isinstance(stmt, ir.TileOp | ir.GridBarrier) or not ir.bodies(stmt):
        return False
    inside = list(ir.walk((stmt,)))
    if any(is_wait(each) or isinstance(each, ir.Role | ir.Gemm | ir.Copy) for each in inside):
        return True
    is_unrolled = isinstance(stmt, ir.For) and stmt.kind is not ir.LoopKind.SERIAL
    return not is_unrolled and len({kind_of(each) for each in inside if isinstance(each, ir.TileOp)}) > 1


def _main_line(stmt: ir.Stmt) -> Location:
    """For a loop, the line of its largest statement."""
    leaves = [each for each in ir.walk((stmt,)) if not ir.bodies(each) and each.loc.line] or [stmt]
    return max(leaves, key=lambda each: len(list(ir.subexpressions(*ir.expressions(each))))).loc


def _jumps(stmt: ir.Stmt) -> bool:
    return any(isinstance(each, ir.Break | ir.Continue | ir.Return) for each in ir.walk((stmt,)))


def _end_of(span: list[ir.Stmt] | None, body: list[ir.Stmt]) -> int:
    """Where in `body` its last span ends. The bookkeeping after a wait is left to interleave with the next work."""
    if not span or not is_wait(span[0]):
        return len(body)
    return next(at + 1 for at in reversed(range(len(body))) if body[at] is span[0] or _jumps(body[at]))


def _in_runs(body: list[ir.Stmt]) -> ir.Body:
    """Join stamps into runs. One ends before a statement that has stamps of its own, or that may jump."""
    runs: list[list[ir.Call]] = [[]]
    for stmt in body:
        if ir.is_call(stmt, Stamp):
            runs += [[]] * (len(runs[-1]) == LONGEST_RUN)
            runs[-1].append(stmt)
        elif _jumps(stmt) or any(ir.is_call(each, Stamp) for each in ir.walk((stmt,))):
            runs.append([])
    joined: dict[ir.Stmt, ir.Stmt] = {
        call: replace(call, instruction=replace(call.instruction, place=place, is_last=call is run[-1]))
        for run in runs
        for place, call in enumerate(run)
        if isinstance(call.instruction, Stamp)
    }
    return tuple(joined.get(stmt, stmt) for stmt in body)


class _Stamping:
    def __init__(self, kernel: ir.Kernel, number: int, sampling: Sampling, chip: Chip) -> None:
        self.kernel, self.chip, self.waits, self.recorders = kernel, chip, Waits(kernel), _recorders(kernel)
        self.tracks = Tracks(tuple(self.recorders.values()), sampling)
        self.buffer = ir.Buffer(f"timeline_{number}", ir.UINT32, (self.tracks.words,), ir.Scope.GLOBAL, loc=kernel.loc)
        self.cursor = ir.Buffer("timeline_cursor", ir.UINT32, (1,), ir.Scope.LOCAL, loc=kernel.loc)
        self.contents: list[list[ir.Stmt]] = []  # the statements of each span

    def at(self, word: ir.Expr | int) -> ir.Address:
        return ir.Address(self.buffer, (ir.cast(ir.as_expr(word), ir.INT32),))

    def stamp(self, stmt: ir.Stmt, ended: list[ir.Stmt] | None) -> ir.Stmt:
        """The stamp that opens a span with `stmt`."""
        self.contents.append([stmt])
        after_barrier = ended is not None and isinstance(ended[0], ir.Barrier)
        stamp = Stamp(len(self.contents) - 1, self.tracks.count, self.tracks.room, after_barrier=after_barrier)
        return ir.Call(stamp, (self.at(0),), (ir.Registers(self.cursor, 0, (0,)),), loc=stmt.loc)

    def joins(self, stmt: ir.Stmt, span: list[ir.Stmt]) -> bool:
        first, last = span[0], span[-1]
        if is_wait(stmt) or is_wait(first) or is_async_mma(last) or kind_of(stmt) != kind_of(first):
            return False
        by_line = self.tracks.sampling.each_line or kind_of(stmt) == "product" or starts_copy(stmt) or starts_copy(last)
        return stmt.loc == last.loc or not by_line

    def is_covered(self, wait: ir.Stmt, span: list[ir.Stmt], in_flight: list[ir.Stmt], later: ir.Body) -> bool:
        """Whether it waits for products between two stretches of arithmetic, of which the first outlasts them.

        The assembler puts such a wait wherever it likes, and interleaves the stretches, unless stamps pin it down.
        """
        if not isinstance(wait, ir.WaitGemm) or not in_flight or self.tracks.sampling.each_line:
            return False
        following = next((each for each in later if is_wait(each) or kind_of(each)), wait)
        if kind_of(span[0]) != "math" or _is_divided(following) or not self.joins(following, span):
            return False
        return total_cycles(tuple(span), self.chip).threads >= total_cycles(tuple(in_flight), self.chip).tensor

    def body(self, body: ir.Body) -> ir.Body:
        result: list[ir.Stmt] = []
        span: list[ir.Stmt] | None = None  # the statements of the open span, where it is known
        in_flight: list[ir.Stmt] = []  # the products of this body that no wait has covered
        for position, stmt in enumerate(body):
            if _is_divided(stmt):
                stmt, span = ir.map_bodies(stmt, self.body), None
            elif is_wait(stmt) or (kind_of(stmt) and not (span and is_slight(stmt))):
                if span and (self.joins(stmt, span) or self.is_covered(stmt, span, in_flight, body[position + 1 :])):
                    span.append(stmt)
                else:
                    result.insert(_end_of(span, result), self.stamp(stmt, span))
                    span = self.contents[-1]
            if isinstance(stmt, ir.WaitGemm):
                in_flight = in_flight[-stmt.pending :] if stmt.pending else []
            elif is_async_mma(stmt) and not stmt.wait:
                in_flight.append(stmt)
            result.append(stmt)
        return _in_runs(result)

    def span(self, statements: list[ir.Stmt]) -> Span:
        if is_wait(first := statements[0]):
            return self.waits.span(first)
        costs: Counter[Location] = Counter()
        for stmt in statements:
            costs[_main_line(stmt)] += math.ceil(cycles(stmt, self.chip).threads)
        others = (each.loc for each in ir.walk(statements) if each.loc.line)
        span = Span(kind_of(first) or "math", tuple(dict.fromkeys((*(loc for loc, _ in costs.most_common()), *others))))
        if not is_async_mma(first):
            return replace(
                span, pending=min((s.pending for s in statements if isinstance(s, ir.WaitGemm)), default=None)
            )
        return replace(span, pending=0) if first.wait else replace(span, in_flight=True)

    def block(self) -> tuple[ir.Expr, ir.Expr]:
        """This block's place in the order of the launch, and the number of blocks."""
        (x, y, z), (wide, high, deep) = (
            [ir.cast(ir.as_expr(each), ir.UINT32) for each in part] for part in (ir.BLOCK, self.kernel.grid)
        )
        return x + wide * (y + high * z), wide * high * deep

    def start(self) -> ir.Body:
        """Give a track to each recorder of a few blocks, which are spread evenly over the grid."""
        tracks, loc, (block, blocks) = self.tracks, self.kernel.loc, self.block()
        apart, cursor = ir.maximum(blocks // tracks.sampling.blocks, 1), ir.Load(self.cursor, (ir.ZERO,))
        chosen = ir.eq(block % apart, 0) & (block // apart < tracks.sampling.blocks)
        first = ir.select(chosen, block // apart * len(tracks.roles), _UNSAMPLED)
        track: ir.Expr = _IDLE
        for place, thread in enumerate(self.recorders):
            track = ir.select(ir.eq(ir.THREAD, thread), first + place, track)
        mark = ir.Call(Mark(tracks, False), (self.at(cursor * MARK_WORDS + tracks.starts), block + 1), loc=loc)
        return ir.Store(self.cursor, (ir.ZERO,), track, loc=loc), ir.If(cursor < _UNSAMPLED, (mark,), loc=loc)

    def stop(self) -> ir.Body:
        tracks, loc, cursor = self.tracks, self.kernel.loc, ir.Load(self.cursor, (ir.ZERO,))
        address = self.at(cursor % tracks.count * MARK_WORDS + tracks.stops)
        mark = ir.Call(Mark(tracks, True), (address, cursor), loc=loc)
        end = ir.Call(MarkEnd(), (self.at(tracks.ends),), loc=loc)
        return ir.If(cursor < _UNSAMPLED, (mark,), loc=loc), ir.If(cursor < _IDLE, (end,), loc=loc)

    def stamped(self) -> ir.Kernel:
        body = self.body(self.kernel.body)
        self.tracks = replace(self.tracks, spans=tuple(map(self.span, self.contents)))
        body = ir.rewrite(body, lambda stmt: (*self.stop(), stmt) if isinstance(stmt, ir.Return) else stmt)
        return replace(self.kernel, body=(*self.start(), *body, *self.stop()))


def _with_registers_lent(kernel: ir.Kernel, chip: Chip) -> ir.Kernel:
    """Move one step of registers from each consumer warpgroup to the producer that the compiler made, if any."""
    at_launch, lenders = chip.register_limit(kernel.threads, kernel.min_blocks), kernel.threads // WARPGROUP - 1

    def lend(stmt: ir.Stmt) -> ir.Stmt:
        match stmt:
            case ir.Call(SetMaxRegisters(count, increase)):
                change = -REGISTER_STEP if increase else REGISTER_STEP * lenders
                return replace(stmt, instruction=SetMaxRegisters(count + change, increase))
        return stmt

    body = ir.rewrite(kernel.body, lend)
    calls = (stmt.instruction for stmt in ir.walk(body) if isinstance(stmt, ir.Call))
    budgets = (each for each in calls if isinstance(each, SetMaxRegisters))
    in_order = all(each.count > at_launch if each.increase else each.count < at_launch for each in budgets)
    has_producer = any(isinstance(each, ir.Role) and each.producer for each in body)
    return replace(kernel, body=body) if has_producer and in_order else kernel


def stamp_time(sampling: Sampling) -> Pass:
    """The pass. It adds one scratch buffer for each launch, after the program's own."""

    def run(program: ir.Program, context: Context) -> ir.Program:
        if context.chip.vendor != "nvidia":
            message = f"a timeline is measured on NVIDIA's GPUs only, and this kernel is for {context.chip}"
            raise CompileError("unsupported", message, fix=f'for a predicted one, use target="sim:{context.chip}"')
        kernels, buffers = [], []
        for number, kernel in enumerate(program.kernels):
            if sampling.lends:
                kernel = _with_registers_lent(kernel, context.chip)
            if sampling.resident:
                kernel = replace(kernel, min_blocks=max(kernel.min_blocks, sampling.resident[number]))
            stamping = _Stamping(kernel, number, sampling, context.chip)
            kernels.append(stamping.stamped())
            buffers.append(stamping.buffer)
        return replace(program, kernels=tuple(kernels), scratch=(*program.scratch, *buffers))

    return Pass("stamp_time", run, frozenset({"place_fences"}), frozenset({"lower_to_threads"}))
