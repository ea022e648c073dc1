"""`Acquire` and `Release` on mbarriers, for the producer and for the consumers.

Each channel has a `full` and an `empty` mbarrier for each slot, and each side counts the slots that it has handled. The
producer waits for `empty` and loads; the consumers wait for `full` before their first read, and arrive on `empty`
after their last. The counts run on from one loop, and one block's work, to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.products import is_async_mma
from glasstile.diagnostics import Location
from glasstile.isa.chips import WARPGROUP, Chip
from glasstile.isa.nvidia.copies import CpAsyncArrive
from glasstile.isa.nvidia.sync import FenceProxyAsync, MbarrierArrive, MbarrierArriveRemote, MbarrierWait
from glasstile.isa.warp import SyncWarp
from glasstile.passes.grid.multicast import Multicast
from glasstile.passes.lower.tma import CLUSTER
from glasstile.passes.schedule.model.steps import Acquire, Channel, Recall, Release
from glasstile.passes.schedule.model.uses import as_gather


def _only_products_use(channel: Channel, body: ir.Body) -> bool:
    rings = {ring.buffer for ring in channel.rings}
    loads = {load for stmt in ir.walk(body) if isinstance(stmt, Acquire) for load in ir.walk(stmt.body)}
    others = (s for s in ir.walk(body) if not (is_async_mma(s) or isinstance(s, ir.WaitGemm | Release) or s in loads))
    return not any(effect.buffer.root in rings for stmt in others for effect in ir.own_effects(stmt))


def _by_cp_async(load: ir.Stmt) -> ir.Parallel:
    loop = as_gather(load)
    assert loop is not None
    return replace(loop, asynchronous=True, layout=None)


class _Barriers:
    """The mbarriers of one channel. One thread of each `span` arrives on behalf of the others."""

    def __init__(self, channel: Channel, depth: int, span: int, threads: int, multicast: Multicast) -> None:
        self.depth, self.span, self.multicast = depth, span, multicast
        self.shared = {ring.buffer for ring in channel.rings if ring.root in multicast.roots}
        name, loc = channel.name, channel.rings[0].root.loc

        def barriers(suffix: str, arrivals: int) -> ir.Buffer:
            return ir.Buffer(
                f"{name}_{suffix}", ir.UINT64, (depth,), ir.Scope.SHARED, arrivals=(arrivals,) * depth, loc=loc
            )

        self.full, self.empty = (
            barriers("full", 2 * WARPGROUP if channel.gathered else 1),
            barriers("empty", threads // span * (CLUSTER if self.shared else 1)),
        )
        # The slot and the phase are kept apart, so that no division stands between a wait and the next product.
        self.slot, self.phase = (
            ir.Buffer(f"{name}_{each}", ir.INT32, (), ir.Scope.LOCAL, loc=loc) for each in ("slot", "phase")
        )

    def named(self, slot: ir.Var, value: ir.Expr, loc: Location) -> ir.Body:
        if self.depth == 1:
            return (ir.Let(slot, ir.ZERO, loc=loc),)
        return ir.Let(slot, value, loc=loc), ir.Assume((slot >= 0) & (slot < self.depth), loc=loc)

    def wait(self, barriers: ir.Buffer, stmt: Acquire, loc: Location) -> ir.Body:
        """Name the next slot, move on, and wait. Before its first use a slot counts as released, in phase 1."""
        slot, phase, wraps = stmt.slot, ir.Var("phase"), ir.eq(stmt.slot, self.depth - 1)
        parity = phase if barriers is self.full else phase ^ 1
        wait = ir.Call(MbarrierWait(), (ir.Address(barriers, (slot,)), parity), loc=loc)
        if barriers is self.empty and self.depth & (self.depth - 1) == 0:
            # A producer may have only 24 registers, so it keeps the phase in the bit above the slot.
            count = ir.Load(self.slot)
            return (
                *self.named(slot, count % self.depth, loc),
                ir.Let(phase, count // self.depth % 2, loc=loc),
                ir.Store(self.slot, (), (count + 1) % (2 * self.depth), loc=loc),
                wait,
            )
        return (
            *self.named(slot, ir.Load(self.slot), loc),
            ir.Let(phase, ir.Load(self.phase), loc=loc),
            ir.Store(self.slot, (), ir.select(wraps, 0, slot + 1), loc=loc),
            ir.Store(self.phase, (), ir.select(wraps, phase ^ 1, phase), loc=loc),
            wait,
        )

    def _by_tma(self, copy: ir.Stmt, full: ir.Address) -> ir.Stmt:
        assert isinstance(copy, ir.Copy)
        alone, shares = replace(copy, engine=ir.Engine.TMA, barrier=full), self.multicast.shares
        both = replace(alone, multicast=copy.dst.buffer.root in self.shared)
        return ir.If(shares, (both,), (alone,), loc=copy.loc) if both.multicast and shares is not ir.TRUE else both

    def produce(self, stmt: Acquire, alone: Callable[[ir.Body], ir.Body]) -> ir.Body:
        """`alone` gives statements to the producer's first thread.

        Each thread that gathers arrives twice: when its copies land, and at once, for any that it made by itself.
        """
        full, loc = ir.Address(self.full, (stmt.slot,)), stmt.body[-1].loc
        wait, arrive = self.wait(self.empty, stmt, loc), ir.Call(MbarrierArrive(), (full,), loc=loc)
        gathers = [each for each in stmt.body if ir.roots_written(each) <= stmt.channel.gathered]
        boxes = tuple(self._by_tma(each, full) for each in stmt.body if each not in gathers)
        if not gathers:
            return alone((*wait, *boxes, arrive))
        return (*wait, *alone(boxes), *map(_by_cp_async, gathers), ir.Call(CpAsyncArrive(), (full,), loc=loc), arrive)

    def release(self, stmt: Release) -> ir.Body:
        empty, lane, loc = ir.Address(self.empty, (stmt.slot,)), ir.THREAD % self.span, stmt.loc
        # An arrival can overtake the threads' own reads, and with it the load that it allows. The fence holds it back.
        needed = (SyncWarp(),) if stmt.fenced else (FenceProxyAsync(), SyncWarp())
        gather = tuple(ir.Call(each, loc=loc) for each in needed if self.span != WARPGROUP)
        if self.shared:
            rank = ir.select(self.multicast.paired, lane, ir.BLOCK[0] % CLUSTER)
            return (*gather, ir.If(lane < CLUSTER, (ir.Call(MbarrierArriveRemote(), (empty, rank), loc=loc),), loc=loc))
        return (*gather, ir.If(ir.eq(lane, 0), (ir.Call(MbarrierArrive(), (empty,), loc=loc),), loc=loc))


def _is_on(stmt: ir.Stmt, instruction: type[ir.Instruction], barriers: ir.Buffer) -> bool:
    return ir.is_call(stmt, instruction) and barriers in stmt.inputs[0].buffers


def _waits(stmt: ir.Stmt, barriers: ir.Buffer) -> bool:
    return any(_is_on(each, MbarrierWait, barriers) for each in ir.walk((stmt,)))


class Handshakes:
    """Lowers the channels of `kernel`, each with as many slots as `depths` gives it.

    The producer starts at the thread `first`.
    """

    def __init__(
        self, kernel: ir.Kernel, first: int, depths: Mapping[Channel, int], multicast: Multicast, chip: Chip
    ) -> None:
        self.barriers: dict[Channel, _Barriers] = {}
        for channel, depth in depths.items():
            by_products = kernel.threads % WARPGROUP == 0 and _only_products_use(channel, kernel.body)
            span = WARPGROUP if by_products else chip.warp_size
            self.barriers[channel] = _Barriers(channel, depth, span, kernel.threads, multicast)
        self.first, self.gathers = first, any(channel.gathered for channel in depths)
        self.issued: set[ir.Stmt] = set()  # the producer's own statements

    def start(self, loc: Location) -> ir.Body:
        counts = (count for each in self.barriers.values() for count in (each.slot, each.phase))
        return tuple(ir.Store(count, (), ir.ZERO, loc=loc) for count in counts)

    def producer(self, body: ir.Body) -> ir.Body:
        def alone(issued: ir.Body) -> ir.Body:
            return (
                (ir.Role(self.first, 1, issued, producer=True, loc=issued[-1].loc),)
                if self.gathers and issued
                else issued
            )

        def lower(stmt: ir.Stmt) -> ir.Body:
            if not isinstance(stmt, Acquire):
                return (stmt,)
            self.issued.update(loads := self.barriers[stmt.channel].produce(stmt, alone))
            return loads

        return ir.rewrite(body, lower)

    def consumer(self, body: ir.Body) -> ir.Body:
        def lower(stmt: ir.Stmt) -> ir.Body:
            match stmt:
                case Acquire(channel):
                    return self.barriers[channel].wait(self.barriers[channel].full, stmt, stmt.loc)
                case Recall(channel, slot, kept):
                    return self.barriers[channel].named(slot, kept, stmt.loc)
                case Release(channel):
                    return self.barriers[channel].release(stmt)
            return (stmt,)

        return ir.rewrite(body, lower)

    def skipping(self, body: ir.Body) -> tuple[ir.Body, set[ir.Stmt]]:
        """`body` for a consumer that only counts the slots that another uses, and the statements that count."""
        counting: set[ir.Stmt] = set()

        def lower(stmt: ir.Stmt) -> ir.Body:
            if not isinstance(stmt, Acquire):
                return (stmt,)
            *steps, _ = self.barriers[stmt.channel].wait(self.barriers[stmt.channel].full, stmt, stmt.loc)
            counting.update(steps)
            return tuple(steps)

        return ir.rewrite(body, lower), counting

    def without_idle_ends(self, loads: ir.Body, work: ir.Body) -> tuple[ir.Body, ir.Body]:
        """In a block that does one tile's work, a slot is free before its first load, and a release matters only to a
        load that has yet to be waited for."""
        for each in self.barriers.values():
            loads, work = _without_idle_ends(loads, work, each.full, each.empty)
        return loads, work


def _without_idle_ends(loads: ir.Body, work: ir.Body, full: ir.Buffer, empty: ir.Buffer) -> tuple[ir.Body, ir.Body]:
    waits = [stmt for stmt in loads if _waits(stmt, empty)]
    for stmt in waits[: empty.dims[0]]:
        if ir.bodies(stmt):
            break
        loads = tuple(each for each in loads if each is not stmt)
    end = 0
    if any(_waits(stmt, empty) for stmt in loads):
        end = max((position + 1 for position, stmt in enumerate(work) if _waits(stmt, full)), default=0)
    return loads, (*work[:end], *ir.rewrite(work[end:], lambda s: () if _is_on(s, MbarrierArrive, empty) else s))
