"""On Hopper, one more warp runs the TMA loads ahead of the rest, and blocks stay to take up tile after tile."""

from __future__ import annotations

from dataclasses import dataclass, replace

from glasstile import ir
from glasstile.analysis.blocks import block_count, depends_on_block_order, growing_axis, observes_blocks, uneven_axes
from glasstile.analysis.repeatable import Repeatable
from glasstile.diagnostics import Location, collect_remarks, remark
from glasstile.isa.nvidia.sync import ClusterBarrier, SetMaxRegisters
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.grid.order import Order, cache_order, load_bytes, renumbered
from glasstile.passes.lower.tma import CLUSTER, can_multicast
from glasstile.passes.memory.allocate import plan_shared
from glasstile.passes.normalize.target import split_promises
from glasstile.passes.schedule.budget import Budget, choose_budget
from glasstile.passes.schedule.channels import find_channels, loaded_root, producer_slice
from glasstile.passes.schedule.idle import without_idle_ends
from glasstile.passes.schedule.prefetch import with_all_stages
from glasstile.passes.schedule.protocol import Protocol
from glasstile.passes.schedule.room import Room, Rooms, Stages
from glasstile.passes.schedule.turns import is_turn


@dataclass(frozen=True)
class _Persistence:
    """`shared` holds the roots that the two blocks of a cluster load for each other."""

    order: Order
    shared: frozenset[ir.Buffer] = frozenset()
    blocks: int = 1  # on each multiprocessor


def _pairing(kernel: ir.Kernel, stages: Stages) -> tuple[int, frozenset[ir.Buffer]] | None:
    """The axis along which two neighbours have the most bytes to load in common, and the roots that they fill."""
    options = []
    for axis, loads in load_bytes(kernel).items():
        apart = {
            loaded_root(s)
            for s in ir.walk(kernel.body)
            if isinstance(s, ir.Copy) and (s not in loads or not can_multicast(s))
        }
        roots = frozenset(copy.dst.buffer.root for copy in loads if stages.get(copy.dst.buffer.root, 0) > 1) - apart
        if roots and (ir.as_int(kernel.grid[axis]) or 1) % CLUSTER == 0:
            options.append((sum(root.size_bytes for root in roots), axis, roots))
    return max(options, key=lambda option: option[:2])[1:] if options else None


def _plan_persistence(kernel: ir.Kernel, stages: Stages, blocks: int, context: Context) -> _Persistence | str:
    options, total = context.options, ir.as_int(block_count(kernel))
    if not options.persistent:
        return "it is switched off"
    if blocks > 1 and (uneven_axes(kernel) or not _pairing(kernel, stages)):
        return "several share a multiprocessor"
    if total is not None and not context.chip.sm_count * (2 * blocks - 1) < total < 1 << 31:
        return f"the grid has {total} blocks"
    if depends_on_block_order(kernel) or observes_blocks(kernel):
        return "its blocks wait for each other, print, or tell which they are"
    if uneven_axes(kernel):
        axis = growing_axis(kernel) if options.balance_tiles else None
        if axis is None or (ir.as_int(kernel.grid[axis]) or 1) % 2:
            return "its blocks differ in their amount of work, which the hardware balances better"
        return _Persistence(Order(axis, folded=True))
    if options.multicast and (pairing := _pairing(kernel, stages)) is not None:
        return _Persistence(cache_order(kernel, context.chip, pairing[0]), pairing[1], blocks)
    return _Persistence(cache_order(kernel, context.chip), blocks=blocks)


def _workers(kernel: ir.Kernel, persistence: _Persistence) -> ir.Expr:
    """The blocks to launch. Each takes one tile at a time, or a long one and a short one."""
    available = ir.maximum(ir.SM_COUNT // CLUSTER, 1) * CLUSTER if persistence.shared else ir.SM_COUNT
    return ir.minimum(block_count(kernel) // (1 + persistence.order.folded), available * persistence.blocks)


def _over_tiles(kernel: ir.Kernel, body: ir.Body, persistence: _Persistence) -> ir.Stmt:
    workers, together, trip = _workers(kernel, persistence), 1 + persistence.order.folded, ir.Var("tile")
    number = (trip // together * workers + ir.BLOCK[0]) * together + trip % together
    trips = ir.ceildiv(block_count(kernel) // together - ir.BLOCK[0], workers) * together
    return ir.For(trip, trips, renumbered(kernel, body, number, persistence.order), over_blocks=True, loc=kernel.loc)


def _specialized(room: Room, persistence: _Persistence | None, budget: Budget, context: Context) -> ir.Kernel:
    kernel, loc, threads = room.kernel, room.kernel.loc, room.kernel.threads
    protocol = Protocol(kernel, room.stages, set(persistence.shared if persistence else ()), context)
    promises, body = split_promises(kernel.body)
    opening, body, closing = (body[:1], body[1:-1], body[-1:]) if is_turn(body[0]) else ((), body, ())
    loads = protocol.producer(body)
    loads = ir.with_fresh_vars(producer_slice(loads, protocol.issued, Repeatable(kernel)))
    work = ir.rewrite(
        protocol.consumer(body),
        lambda s: replace(s, count=threads) if isinstance(s, ir.Barrier) and s.count is None else s,
    )
    grid = kernel.grid
    ending: ir.Body = ()
    if persistence is None:
        for channel in protocol.channels:
            loads, work = without_idle_ends(loads, work, channel.full, channel.empty)
    else:
        loads, work = ((_over_tiles(kernel, each, persistence),) for each in (loads, work))
        grid = (_workers(kernel, persistence), ir.ONE, ir.ONE)
        ending = (ir.Call(ClusterBarrier(), loc=loc),) * bool(persistence.shared)  # a peer may still signal this block

    def registers(count: int, increase: bool) -> ir.Body:
        return (ir.Call(SetMaxRegisters(count, increase), loc=loc),) * budget.handed_over

    issuer = ir.Role(threads, 1, (*protocol.start(loc), *loads), producer=True, loc=loc)
    producer = ir.Role(
        threads, budget.producer_threads, (*registers(budget.producer_registers, False), issuer), producer=True, loc=loc
    )
    work = (*registers(budget.registers, True), *protocol.start(loc), *opening, *work, *closing)
    return replace(
        kernel,
        body=(*promises, producer, ir.Role(0, threads, work, loc=loc), *ending),
        threads=threads + budget.producer_threads,
        grid=grid,
        cluster=CLUSTER if ending else 1,
        min_blocks=budget.blocks,
    )


def _shared_bytes(room: Room, persistence: _Persistence | None, context: Context, other_rings: bool = True) -> int:
    """What a block would need, or some amount that is too much. `other_rings` are those that `cp.async` will fill."""
    rings_bytes = sum(root.size_bytes * count for root, count in room.stages.items())
    if rings_bytes > context.chip.shared_bytes_per_block:  # the producer may fill them all at once
        return rings_bytes
    with collect_remarks():
        trial = _specialized(room, persistence, Budget(1, 32, 0, False), context)
        return plan_shared(with_all_stages(trial, context) if other_rings else trial, context)[1]


def _fitting_stages(kernel: ir.Kernel, stages: Stages, context: Context) -> Stages | None:
    # A rotated loop holds two slots of a ring at once, so it cannot do with fewer.
    least = 2 if any(isinstance(stmt, ir.WaitGemm) for stmt in ir.walk(kernel.body)) else 1
    while _shared_bytes(Room(kernel, stages), None, context, other_rings=False) > context.chip.shared_bytes_per_block:
        if (deepest := max(stages.values())) <= least:
            return None
        stages = {root: min(count, deepest - 1) for root, count in stages.items()}
    return stages


def _choose_room(rooms: Rooms, budget: Budget, context: Context) -> tuple[Room, _Persistence | str]:
    """With the plan for persistent blocks, or why there is none."""
    share = context.chip.shared_limit_bytes(budget.blocks)

    def best(plan: _Persistence | None) -> Room | None:
        return rooms.best(lambda room: _shared_bytes(room, plan, context) <= share)

    persistence = _plan_persistence(rooms.written.kernel, rooms.written.stages, budget.blocks, context)
    if not isinstance(persistence, str):
        if room := best(persistence):
            return room, persistence
        persistence = "the next tile's loads and this tile's results do not fit in shared memory together"
    return best(None) or rooms.written, persistence


def _describe(persistence: _Persistence | str, loc: Location) -> None:
    if isinstance(persistence, str):
        remark("persistent", "not-persistent", f"blocks are not persistent: {persistence}", loc)
        return
    pairs = ", each long one paired with a short one" * persistence.order.folded
    remark("persistent", "persistent", f"blocks stay on their multiprocessors and take up tile after tile{pairs}", loc)
    if persistence.shared:
        names = ", ".join(sorted(f"`{root.name}`" for root in persistence.shared))
        remark("multicast", "multicast", f"pairs of blocks share the loads of {names}", loc)
    else:
        remark(
            "multicast",
            "no-multicast",
            "no load is multicast: no even number of blocks with equal work has one in common",
            loc,
        )


@kernel_pass(needs={"overlap_products"}, before={"allocate_shared"})
def specialize_warps(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    channels, loc = find_channels(kernel, context), kernel.loc
    for stmt, obstacle in channels.refused:
        remark("producer", "no-producer", f"no producer warp makes this load: {obstacle}", stmt.loc, slow=True)
    if not channels.stages:
        return kernel
    stages: Stages | None = channels.stages
    size_bytes = _shared_bytes(Room(kernel, channels.stages), None, context)
    if size_bytes > context.chip.shared_bytes_per_block:
        stages = _fitting_stages(kernel, channels.stages, context)
    if stages is None:
        remark(
            "producer",
            "no-producer",
            "no producer warp is added: its rings do not fit in shared memory",
            loc,
            slow=True,
        )
        return replace(kernel, body=ir.rewrite(kernel.body, lambda stmt: () if is_turn(stmt) else stmt))
    if stages != channels.stages:
        remark("pipeline", "fewer-stages", f"only {max(stages.values())} stages fit in shared memory", loc, slow=True)
    budget, rooms = choose_budget(kernel, size_bytes, context.chip), Rooms(kernel, stages, context)
    room, persistence = _choose_room(rooms, budget, context)
    names = ", ".join(f"`{root.name}` in {count} stage{'s' * (count > 1)}" for root, count in room.stages.items())
    remark("producer", "producer", f"a producer warp loads {names} by TMA", loc)
    rooms.describe(room)
    _describe(persistence, loc)
    return _specialized(room, None if isinstance(persistence, str) else persistence, budget, context)
