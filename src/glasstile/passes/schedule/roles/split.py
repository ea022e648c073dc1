"""Warp specialisation: one more warp runs the TMA loads ahead, and the block's own threads become its consumers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.repeatable import Repeatable
from glasstile.analysis.resources import Budget
from glasstile.isa.chips import Chip
from glasstile.isa.nvidia.copies import CpAsyncCommit, CpAsyncWait
from glasstile.isa.nvidia.sync import ClusterBarrier, SetMaxRegisters
from glasstile.passes.grid.alternate_tiles import CONSUMERS
from glasstile.passes.grid.multicast import Multicast
from glasstile.passes.grid.persistent import Persistence
from glasstile.passes.lower.tma import CLUSTER
from glasstile.passes.normalize.target import split_promises
from glasstile.passes.schedule.model.steps import Channel
from glasstile.passes.schedule.ordering.ping_pong import PingPong
from glasstile.passes.schedule.roles.alternating import alternating_work
from glasstile.passes.schedule.roles.handshake import Handshakes


def _producer_slice(body: ir.Body, keep: set[ir.Stmt], repeatable: Repeatable) -> ir.Body:
    """The statements in `keep`, with the control flow around them and the values that they need."""
    needed_vars: set[ir.Var] = set()
    needed_locals: set[ir.Buffer] = set()

    def visit(body: ir.Body, followed: bool = True) -> ir.Body:
        """A promise is kept only where it is `followed`: on a path that the producer can find for itself."""
        kept = []
        for stmt in reversed(body):
            if stmt not in keep and not isinstance(stmt, ir.Assume):
                if isinstance(stmt, ir.If | ir.For | ir.While):
                    inside = followed and repeatable.controls(stmt)
                    stmt = ir.with_bodies(stmt, [visit(inner, inside) for inner in ir.bodies(stmt)])
                    if not any(ir.bodies(stmt)):
                        continue
                elif needed_vars.isdisjoint(stmt.defines()) and not (
                    isinstance(stmt, ir.Store) and stmt.buffer.root in needed_locals
                ):
                    continue
            elif isinstance(stmt, ir.Assume) and not (followed and repeatable.holds(stmt.condition)):
                continue
            kept.append(stmt)
            for expr in (expr for each in ir.walk((stmt,)) for expr in ir.expressions(each)):
                needed_vars.update(expr.vars)
                needed_locals.update(each.root for each in expr.buffers if each.scope is ir.Scope.LOCAL)
        return tuple(reversed(kept))

    known = -1
    while known != len(needed_locals):
        known, sliced = len(needed_locals), visit(body)
    return sliced


def with_producer(
    kernel: ir.Kernel,
    depths: Mapping[Channel, int],
    ping_pong: PingPong | None,
    persistence: Persistence | None,
    budget: Budget,
    chip: Chip,
) -> ir.Kernel:
    """Split an expanded kernel into its two roles. `depths` may give a channel more slots than it was planned with."""
    alternates = persistence is not None and persistence.alternates
    loc, threads = kernel.loc, kernel.threads * (CONSUMERS if alternates else 1)
    multicast = persistence.multicast if persistence else Multicast()
    handshakes, repeatable = Handshakes(kernel, threads, depths, multicast, chip), Repeatable(kernel)
    promises, body = split_promises(kernel.body)
    loads = ir.with_fresh_vars(_producer_slice(handshakes.producer(body), handshakes.issued, repeatable))

    def consumed(body: ir.Body) -> ir.Body:
        return ir.rewrite(
            handshakes.consumer(body),
            lambda s: replace(s, count=kernel.threads) if isinstance(s, ir.Barrier) and s.count is None else s,
        )

    if persistence is None:
        loads, work = handshakes.without_idle_ends(loads, consumed(body))
        works = [work]
    elif alternates:
        skip = _producer_slice(*handshakes.skipping(body), repeatable)
        works = alternating_work(kernel, body, consumed, skip, set(ir.buffers_in(loads)), persistence, chip)
    else:
        works = [persistence.over_tiles(consumed(body))]
    loads, grid = (persistence.over_tiles(loads), persistence.grid) if persistence else (loads, kernel.grid)
    if ping_pong is not None:
        works = [(ping_pong.start, *work, ping_pong.finish) for work in works]
    ending = (ir.Call(ClusterBarrier(), loc=loc),) * bool(multicast.roots)  # a peer may still signal this block

    def registers(count: int, increase: bool) -> ir.Body:
        return (ir.Call(SetMaxRegisters(count, increase), loc=loc),) * budget.handed_over

    loads = (*handshakes.start(loc), *loads)
    if handshakes.gathers:  # a thread must not end before its copies do
        loads += ir.Call(CpAsyncCommit(), loc=loc), ir.Call(CpAsyncWait(0), loc=loc)
    else:
        loads = (ir.Role(threads, 1, loads, producer=True, loc=loc),)
    producer = ir.Role(
        threads, budget.producer_threads, (*registers(budget.producer_registers, False), *loads), producer=True, loc=loc
    )
    consumers = (
        ir.Role(
            at * kernel.threads,
            kernel.threads,
            (*registers(budget.registers, True), *handshakes.start(loc), *work),
            loc=loc,
        )
        for at, work in enumerate(works)
    )
    body = (*promises, producer, *consumers, *ending)
    deepened = [(ring, depth) for channel, depth in depths.items() if depth != channel.depth for ring in channel.rings]
    resized = {old: new for ring, depth in deepened for old, new in ring.resized(depth).items()}
    return replace(
        kernel,
        body=ir.replace_buffers(body, resized) if resized else body,
        threads=threads + budget.producer_threads,
        grid=grid,
        cluster=CLUSTER if ending else 1,
        min_blocks=budget.blocks,
    )
