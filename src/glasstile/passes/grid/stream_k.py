"""Stream-K for the last wave: the persistent blocks that it would leave idle take the ends of the other blocks' sums.

With 5 tiles left for 8 blocks, each of the 3 helpers takes the last third of up to 2 tiles:

    block 0..4    tile 0..4, steps 0 to 2/3 n
    block 5..7    tile 0..2, steps 2/3 n to n;   then tile 3..4, likewise

So the owners stay in step with each other, and so do the helpers, and both find their loads in L2.

A tile has exactly two parts, and no block ever waits for another. One that ends its part stores its sums in scratch
memory and sets the tile's flag, unless the flag was set already: then it adds the other part's sums, and runs the
epilogue. `a + b` equals `b + a`, so the result does not depend on who comes first. The scratch belongs to one call,
and a small launch before this one clears the flags, so calls may overlap on any streams, and a graph may replay them.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from glasstile import ir
from glasstile.analysis.blocks import block_count
from glasstile.analysis.cost import total_cycles
from glasstile.analysis.dependence import bound_within, touches, writes
from glasstile.diagnostics import Location, remark
from glasstile.diagnostics.frozen import frozen_by_identity
from glasstile.isa.nvidia.ptx import Ptx
from glasstile.layout import blocked
from glasstile.passes.context import Context
from glasstile.passes.grid.partial_sums import (
    CannotSplit,
    around,
    load_cycles,
    longest_sum,
    over_places,
    split_totals,
    stretch,
)
from glasstile.passes.tile_opts.tiles import parallel

_FENCE = Ptx("fence.acq_rel.gpu;", "")
_FLAG_CYCLES, _CLEARING_CYCLES = 2000, 5500  # a round trip to a flag with its barriers, and the launch before
_HANDOVER_BYTES = 16  # of sums, in a cycle
_WORTHWHILE = 1.25  # times the cost of sharing a tile, which the steps that its owner is spared must take
_LEAST_PART = 32  # and they must be at least this fraction of all its steps
_PARTS = 2
_CLEARING_THREADS = 256
_HOST_OPS = {"add", "sub", "mul", "neg", "min", "max", "shr", "and", "or", "not", "select", "cast", *ir.COMPARISONS}
_REASON = "the whole block hands its sums over, or takes the other part's"


class Tail(NamedTuple):
    """The last wave, for `workers` blocks that work in groups, such as pairs that share loads.

    It has `tiles` from the number `first` on, and a block for each of them among the `owners`. Where it `is_shared`,
    helpers take the last `steps` of each.
    """

    first: ir.Expr
    tiles: ir.Expr
    owners: ir.Expr
    helpers: ir.Expr
    steps: ir.Expr
    is_shared: ir.Expr


@frozen_by_identity
class StreamK:
    """The loop over `step` runs `extent` times in all, and adds to the `totals`. Scratch has room for `most_tiles`.

    Without `any_wave`, only a grid of that size is shared.
    A helper loses `handover` steps of time for each tile, and takes part only if it can take `least_steps` of each.
    A call in which none does, so that `is_used` is false, has no scratch and clears no flags.
    """

    step: ir.Var
    extent: ir.Expr
    totals: tuple[ir.Buffer, ...]
    most_tiles: int
    any_wave: bool
    handover: int
    least_steps: int
    loc: Location
    is_used: ir.Expr = ir.TRUE

    @property
    def host_knows_extent(self) -> bool:
        """Whether every launcher computes `extent` as the device does, for any arguments."""

        def is_plain(node: ir.Expr) -> bool:
            if node.dtype not in (ir.INT32, ir.INT64, ir.BOOL):
                return False
            if not isinstance(node, ir.Op):
                return True
            return node.name in _HOST_OPS or (node.name in ir.DIVISIONS and bool(ir.as_int(node.args[1])))

        return all(map(is_plain, ir.subexpressions(self.extent)))

    @cached_property
    def _room(self) -> ir.Expr:
        return ir.select(self.is_used, self.most_tiles, 0)

    @cached_property
    def names(self) -> tuple[ir.Var, ir.Var, ir.Var]:
        """For the tile in hand: its place in the last wave if it is shared and else -1, and its stretch of steps."""
        return ir.Var("shared_tile"), ir.Var("first_step"), ir.Var("steps")

    @cached_property
    def _flags(self) -> ir.Buffer:
        return ir.Buffer("stream_k_flags", ir.INT32, (self._room,), ir.Scope.GLOBAL, aligned=True, loc=self.loc)

    @cached_property
    def _parts(self) -> dict[ir.Buffer, ir.Buffer]:
        shapes = {each: (self._room, _PARTS, math.prod(each.dims)) for each in self.totals}
        return {
            each: ir.Buffer(
                f"{each.name}_parts", each.dtype, shape, ir.Scope.GLOBAL, aligned=True, hands_over=True, loc=self.loc
            )
            for each, shape in shapes.items()
        }

    def tail(self, total: ir.Expr, workers: ir.Expr, group: int) -> Tail:
        tiles = total % workers
        owners = ir.ceildiv(tiles, group) * group
        helpers = ir.maximum(workers - owners, 1)
        each = ir.ceildiv(owners, helpers)  # the tiles of one helper
        steps = (self.extent - each * self.handover) // (each + 1)
        fits = (tiles if self.any_wave else total) <= self.most_tiles
        is_shared = (tiles > 0) & fits & (owners < workers) & (steps >= self.least_steps)
        if self.handover:
            is_shared &= steps // (total // workers + 1) >= self.extent // _LEAST_PART
        return Tail(total - tiles, tiles, owners, helpers, steps, is_shared)

    def named(self, number: ir.Expr, tail: Tail) -> ir.Body:
        """The values of `names` for the tile with this number."""
        (place, start, count), loc = self.names, self.loc
        is_shared = tail.is_shared & (number >= tail.first)
        helps, kept = tail.owners <= ir.BLOCK[0], self.extent - tail.steps
        return (
            ir.Let(place, ir.select(is_shared, number - tail.first, -1), loc=loc),
            ir.Let(start, ir.select((place >= 0) & helps, kept, 0), loc=loc),
            ir.Let(count, ir.select(place >= 0, ir.select(helps, tail.steps, kept), self.extent), loc=loc),
            ir.Assume((start >= 0) & (place < self.most_tiles) & (place < self._room), loc=loc),
        )

    def _flag(self, adds: int, seen: ir.Buffer, slot: int) -> ir.Body:
        """Add to the tile's flag, and show all threads what it was. The fences order the sums on both sides of it."""
        loc, old = self.loc, ir.Var("old")
        update = ir.Atomic("add", self._flags, (self.names[0],), ir.Const(adds), old, loc=loc)
        fences = [ir.Call(_FENCE, loc=loc) for _ in range(2)]
        by_one = (*fences[:adds], update, fences[1], ir.Store(seen, (ir.Const(slot),), old, loc=loc))
        before, after = (ir.Barrier(reason=_REASON, between=(loc, loc), loc=loc) for _ in range(2))
        return before, ir.If(ir.eq(ir.THREAD, 0), by_one, loc=loc), after

    def _handed_over(self, epilogue: ir.Body) -> ir.Body:
        (place, start, _), loc = self.names, self.loc
        seen, mine = ir.Buffer("stream_k_seen", ir.INT32, (2,), ir.Scope.SHARED, loc=loc), ir.cast(start > 0, ir.INT32)
        is_last = ir.Buffer("is_last", ir.BOOL, (), ir.Scope.LOCAL, loc=loc)

        def save(total: ir.Buffer) -> ir.Stmt:
            parts = self._parts[total]
            return over_places(
                total, lambda at, to: ir.Store(parts, (place, mine, to), ir.Load(total, at), loc=loc), loc
            )

        def add(total: ir.Buffer) -> ir.Stmt:
            def element(at: tuple[ir.Var, ...], to: ir.Expr) -> ir.Stmt:
                return ir.Store(
                    total, at, ir.Load(total, at) + ir.Load(self._parts[total], (place, 1 - mine, to)), loc=loc
                )

            return over_places(total, element, loc)

        def ask(adds: int) -> ir.Body:
            return *self._flag(adds, seen, adds), ir.Store(is_last, (), ir.Load(seen, (adds,)) > 0, loc=loc)

        exchange = (
            *ask(0),
            ir.If(~ir.Load(is_last), (*map(save, self.totals), *ask(1)), loc=loc),
            ir.If(ir.Load(is_last), tuple(map(add, self.totals)), loc=loc),
        )
        return (
            ir.Store(is_last, (), ir.TRUE, loc=loc),
            ir.If(place >= 0, exchange, loc=loc),
            ir.If(ir.Load(is_last), epilogue, loc=loc),
        )

    def parts_of(self, body: ir.Body) -> tuple[int, int]:
        """Return where the loop stands in a scheduled body, and where the epilogue starts."""
        loop = next(at for at, stmt in enumerate(body) if isinstance(stmt, ir.For) and stmt.var is self.step)

        def finishes(stmt: ir.Stmt) -> bool:
            stores = any(root.scope is ir.Scope.GLOBAL for root in writes(stmt))
            stores |= any(ir.is_call(each, Ptx) for each in ir.walk((stmt,)))
            return not isinstance(stmt, ir.WaitGemm) and (stores or not touches(stmt).isdisjoint(self.totals))

        return loop, next((at for at in range(loop + 1, len(body)) if finishes(body[at])), len(body))

    def applied(self, kernel: ir.Kernel) -> ir.Kernel:
        """Return a scheduled kernel as it runs one stretch of a tile, with `names` left free."""
        body, (_, start, count) = kernel.body, self.names
        at, end = self.parts_of(body)
        loop = body[at]
        assert isinstance(loop, ir.For)
        in_range = ir.Assume(loop.var < self.extent, loc=self.loc)
        mine = stretch(replace(loop, body=(in_range, *loop.body)), start, count, self.totals, start > 0, True)
        return replace(kernel, body=(*body[:at], *mine, *body[at + 1 : end], *self._handed_over(body[end:])))


def refuse_stream_k(why: object, loc: Location) -> None:
    remark("stream_k", "no-stream-k", f"the last wave's idle blocks take no share of its tiles: {why}", loc)


def plan_stream_k(kernel: ir.Kernel, blocks: int, context: Context) -> StreamK | None:
    """Return the plan for a kernel of which `blocks` share a multiprocessor, if its last wave may be worth sharing."""
    chip, always = context.chip, context.options.always_stream_k
    if not (context.options.stream_k or always) or not chip.has("wgmma") or not context.options.persistent:
        return None
    if (found := longest_sum(kernel)) is None:
        return None
    loop, _ = found
    try:
        before, after = around(loop, kernel.body)
        totals = tuple(split_totals(kernel, before, loop, after))
        varying = bound_within(kernel.body).union(ir.BLOCK)
        if loop.extent.buffers or loop.extent.dtype != ir.INT32 or not varying.isdisjoint(loop.extent.vars):
            raise CannotSplit("the loop's length may differ from tile to tile")
    except CannotSplit as why:
        refuse_stream_k(why, loop.loc)
        return None
    workers, work = chip.sm_count * blocks, total_cycles(loop.body, chip)
    trip = max(work.tensor, work.threads, load_cycles(loop, chip))
    handover = _FLAG_CYCLES + sum(each.size_bytes for each in totals) / _HANDOVER_BYTES
    # Half of the multiprocessors draw all that memory can give, and a block speeds up once its neighbours have ended.
    any_wave = always or (blocks == 1 and work.tensor == trip)
    most = workers if any_wave else chip.sm_count // _PARTS
    costs = (
        (0, 1)
        if always
        else (math.ceil(handover / trip), math.ceil(_WORTHWHILE * (handover + _CLEARING_CYCLES) / trip))
    )
    total = ir.as_int(block_count(kernel))
    plan = StreamK(loop.var, loop.extent, totals, min(total or most, most), any_wave, *costs, loop.loc)
    is_shared = plan.tail(ir.Const(total or 1), ir.Const(workers), 1).is_shared  # a single tile has the best chance
    if not always and not is_shared.vars and not ir.evaluate(is_shared, {}):
        return None
    return plan


def describe_stream_k(plan: StreamK) -> None:
    message = (
        "where the last wave leaves blocks idle, they take the ends of its sums; the result is the same on every run"
    )
    remark("stream_k", "stream-k", message, plan.loc)


def _clearing(flags: ir.Buffer, name: str) -> ir.Kernel:
    loc, count = flags.loc, ir.as_expr(flags.shape[0])

    def clear(at: tuple[ir.Var, ...]) -> ir.Stmt:
        place = ir.BLOCK[0] * _CLEARING_THREADS + at[0]
        return ir.If(place < count, (ir.Store(flags, (place,), ir.ZERO, loc=loc),), loc=loc)

    body = parallel((_CLEARING_THREADS,), clear, loc, blocked((_CLEARING_THREADS,), _CLEARING_THREADS))
    return ir.Kernel(name, (ir.ceildiv(count, _CLEARING_THREADS), ir.ONE, ir.ONE), _CLEARING_THREADS, (body,), loc=loc)


def with_scratch(program: ir.Program) -> ir.Program:
    """Add the scratch of each launch with Stream-K to the program, and a launch before it that clears its flags."""
    kernels, scratch = list[ir.Kernel](), list(program.scratch)
    for kernel in program.kernels:
        tensors = (each for each in kernel.buffers if each.scope is ir.Scope.GLOBAL and each.base is None)
        added = [each for each in tensors if each not in program.tensors]
        for flags in (each for each in added if len(each.shape) == 1):
            kernels.append(_clearing(flags, f"{kernel.name}_flags"))
        kernels.append(kernel)
        scratch += added
    return replace(program, kernels=tuple(kernels), scratch=tuple(scratch))
