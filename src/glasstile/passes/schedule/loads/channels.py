"""Which loads a producer warp can make ahead of the rest of the block, and where the consumers take them over.

copy(A[k], a)                    acquire(a_b) as slot:
copy(B[k], b)            ->          copy(A[k], a[slot]); copy(B[k], b[slot])
gemm(a, b, c)                    gemm(a[slot], b[slot], c)
                                 release(a_b, slot)
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from glasstile import ir
from glasstile.analysis.dependence import reads, touches
from glasstile.analysis.groups import Place, walk_places
from glasstile.analysis.products import is_async_mma
from glasstile.analysis.repeatable import Repeatable
from glasstile.analysis.resources import PRODUCER_THREADS
from glasstile.passes.context import Context
from glasstile.passes.layouts.coalesce import misaligned_streams, widest_run
from glasstile.passes.lower.tma import why_not_tma
from glasstile.passes.schedule.model.rings import NO_RING, Ring, can_be_ring, keeps_alignment
from glasstile.passes.schedule.model.steps import Acquire, Channel, Release
from glasstile.passes.schedule.model.uses import as_gather, is_plain, loaded_root, uses

_NO_BOX = "TMA cannot make it, since it is no box of a tensor; copy whole rows or pages of 1 KiB or more"


@dataclass
class ProducerLoads:
    """`roots` are the tiles that a producer can fill. `refused` has the pipelined loads that it cannot, and why."""

    roots: list[ir.Buffer] = field(default_factory=list)
    gathered: set[ir.Buffer] = field(default_factory=set)  # those of the roots that TMA cannot load
    refused: list[tuple[ir.Stmt, str]] = field(default_factory=list)
    obstacles: dict[ir.Buffer, str | None] = field(default_factory=dict)  # for each tile that is loaded anywhere


def is_scheduled_by_hand(kernel: ir.Kernel) -> bool:
    """Whether the kernel has roles or a protocol of its own, which a further warp would upset."""
    return not kernel.implicit_barriers or any(
        isinstance(stmt, ir.GridBarrier)
        or (isinstance(stmt, ir.Role) and not stmt.implicit)
        or (isinstance(stmt, ir.Call) and stmt.instruction.synchronizes)
        for stmt in ir.walk(kernel.body)
    )


def governing_loop(parents: Sequence[ir.Stmt]) -> ir.For | None:
    """The innermost loop that is pipelined, or that the user has said is not."""
    return next((each for each in reversed(parents) if isinstance(each, ir.For) and (each.stages or each.asked)), None)


def _kernel_obstacle(kernel: ir.Kernel, context: Context) -> str | None:
    chip = context.chip
    if not (context.options.warp_specialize and context.options.tma):
        return "it is switched off"
    if kernel.threads % chip.warp_size or kernel.threads + min(PRODUCER_THREADS) > chip.threads_per_block:
        return f"no warp can be added to a block of {kernel.threads} threads; use fewer, in whole warps"
    if is_scheduled_by_hand(kernel):
        return "the kernel has roles, barriers or asynchronous copies of its own; leave those to the compiler"
    if any(isinstance(stmt, ir.Return) for stmt in ir.walk(kernel.body)):
        return "some threads may return early; put the rest of the kernel under an `if` that all threads agree on"
    return None


def _bodies(body: ir.Body) -> list[ir.Body]:
    outside_loops = (stmt for stmt in ir.walk(body) if not isinstance(stmt, ir.Parallel))
    return [body, *(inner for stmt in outside_loops for inner in ir.bodies(stmt))]


def _stray_accesses(body: ir.Body, filled: frozenset[ir.Buffer], roots: set[ir.Buffer]) -> Iterator[ir.Buffer]:
    """The roots that are accessed anywhere but after a load in the same body, or loaded again while in use."""
    here: set[ir.Buffer | None] = set()
    for stmt in body:
        if (root := loaded_root(stmt)) is not None and root in roots:
            yield from (reads(stmt) & roots) - filled - here
            yield from {root} & filled
            here.add(root)
        elif isinstance(stmt, ir.TileOp) or not ir.bodies(stmt):
            yield from (touches(stmt) & roots) - filled - here
        else:
            here -= set(map(loaded_root, ir.walk((stmt,))))
            yield from ({effect.buffer.root for effect in ir.own_effects(stmt)} & roots) - filled - here
            for inner in ir.bodies(stmt):
                yield from _stray_accesses(inner, filled.union(filter(None, here)), roots)


def _load_obstacle(load: ir.Stmt, root: ir.Buffer, place: Place, repeatable: Repeatable) -> str | None:
    if isinstance(load, ir.Copy) and not load.allow_tma:
        return "it asks for no TMA"
    if (loop := governing_loop(place.parents)) is not None and not loop.stages:
        return "the tile is also loaded in a loop with `num_stages=0`; give that loop a tile of its own"
    if not keeps_alignment(root):
        return "its tile is not a multiple of 128 bytes"
    if written := [each for each in reads(load) & repeatable.storage if each.scope is ir.Scope.GLOBAL]:
        return f"the kernel also writes `{written[0].name}`"
    follows = repeatable.vars.isdisjoint(ir.free_vars((load,))) and repeatable.storage.isdisjoint(reads(load))
    if not follows or not all(map(repeatable.controls, place.parents)):
        return "where or whether it loads depends on what the block computes, or on a `break`"
    return None


def _suits_a_warpgroup(load: ir.Stmt, place: Place, context: Context) -> bool:
    """Whether it is all `cp.async` of 16 bytes, in a loop whose products the consumers would have to interrupt."""
    loop, gather = governing_loop(place.parents), as_gather(load)
    if loop is None or gather is None or not context.options.async_copy or not is_plain(gather):
        return False
    if any(root.scope is ir.Scope.LOCAL and root.shape for root in ir.roots_read(load)):
        return False  # it could not move past a store to that array
    facts, run = place.facts.inside(gather), widest_run((gather,), context)
    wide = run is not None and run[0] == len(gather.vars) - 1 and not misaligned_streams(gather, run[0], facts)
    return wide and any(map(is_async_mma, ir.walk(loop.body)))


def find_producer_loads(kernel: ir.Kernel, gathers: bool, context: Context) -> ProducerLoads:
    """Empty unless the producer can make some load of a pipelined loop. With `gathers`, it may be a whole warpgroup."""
    if not context.chip.has("tma"):
        return ProducerLoads()
    repeatable, kernel_obstacle = Repeatable(kernel), _kernel_obstacle(kernel, context)
    obstacles: dict[ir.Buffer, str | None] = {}
    pipelined: list[tuple[ir.Stmt, ir.Buffer]] = []
    modified: set[ir.Buffer] = set()
    gathered: set[ir.Buffer] = set()
    for stmt, place in walk_places(kernel.body, Place.of(kernel)):
        if place.parallel is None and (root := loaded_root(stmt)) is not None:
            obstacle = obstacles.get(root) or kernel_obstacle or _load_obstacle(stmt, root, place, repeatable)
            if obstacle is None:
                obstacle = why_not_tma(stmt, place.facts, context) if isinstance(stmt, ir.Copy) else _NO_BOX
                if obstacle is not None and gathers and _suits_a_warpgroup(stmt, place, context):
                    obstacle = None
                    gathered.add(root)
            obstacles[root], loop = obstacle, governing_loop(place.parents)
            pipelined += [(stmt, root)] if loop is not None and loop.stages else []
        elif place.parallel is None and (isinstance(stmt, ir.Parallel) or not ir.bodies(stmt)):
            modified |= ir.roots_written(stmt)
    for root in _stray_accesses(kernel.body, frozenset(), set(obstacles)):
        obstacles[root] = obstacles[root] or f"`{root.name}` is also used outside the iteration that loads it"
    bodies, in_loops = _bodies(kernel.body), {root for _, root in pipelined}
    for root in [root for root, obstacle in obstacles.items() if obstacle is None]:
        if not all(use.whole for body in bodies for use in uses(body, root)):
            obstacles[root] = f"it fills only part of `{root.name}`; give each part a tile of its own"
        elif root in modified - in_loops:  # such as a tile that later stages a result, which TMA could then not store
            obstacles[root] = f"other lines write `{root.name}` too"
        elif not can_be_ring(root, kernel):
            obstacles[root] = NO_RING
    refused = [(load, obstacle) for load, root in pipelined if (obstacle := obstacles[root]) is not None]
    roots = [root for root, obstacle in obstacles.items() if obstacle is None]
    roots = roots if len(refused) < len(pipelined) else []
    return ProducerLoads(roots, gathered.intersection(roots), refused, obstacles)


def group_into_channels(
    kernel: ir.Kernel, depths: dict[ir.Buffer, int], gathered: Collection[ir.Buffer]
) -> list[Channel]:
    bodies = _bodies(kernel.body)
    alike: dict[object, list[Ring]] = {}
    for root, depth in depths.items():
        users = tuple(tuple(tuple(use.users) for use in uses(body, root)) for body in bodies)
        alike.setdefault((depth, users), []).append(Ring(root, depth))
    return [
        Channel(tuple(rings), frozenset(each.buffer for each in rings if each.root in gathered))
        for rings in alike.values()
    ]


def _with_variables_read(load: ir.Stmt, passed: ir.Body) -> tuple[ir.Body, ir.Stmt]:
    """For a load that moves past other statements: reads of the variables that they change, and the load with those."""
    changed, lets = ir.roots_written(*passed), []

    def read_now(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Load) or expr.buffer.root not in changed:
            return expr
        lets.append(ir.Let(ir.Var(expr.buffer.name, expr.dtype), expr, loc=load.loc))
        return lets[-1].var

    moved = ir.map_exprs(load, read_now)
    return tuple(lets), moved


def with_handshakes(body: ir.Body, channels: Sequence[Channel]) -> ir.Body:
    """Move the loads of `body` itself into an `Acquire` before their first user, and `Release` after their last."""
    loaded = set(map(loaded_root, body))
    before: list[ir.Body] = [()] * len(body)
    parts: list[ir.Body] = [(stmt,) for stmt in body]
    after: list[ir.Body] = [()] * len(body)
    for channel in (each for each in channels if each.rings[0].root in loaded):
        for together in zip(*(uses(body, ring.root) for ring in channel.rings), strict=True):
            users = [at for use in together for at in use.users] or [max(use.loads[-1] for use in together)]
            first, last, slot = min(users), max(users), ir.Var("slot")
            loads: list[ir.Stmt] = []
            for ring, use in zip(channel.rings, together):
                for position in use.loads:
                    parts[position], load = _with_variables_read(body[position], body[position + 1 : first])
                    loads += ring.at(slot, (load,))
                for position in use.users:
                    parts[position] = ring.at(slot, parts[position])
            # A warpgroup should not keep the tensor cores from the next while it waits for data.
            ahead = body[first - 1] if first else None
            first -= isinstance(ahead, ir.Barrier) and ahead.ping_pong and ahead.wait
            before[first] += (Acquire(channel, slot, tuple(loads), loc=body[min(users)].loc),)
            after[last] += (Release(channel, slot, loc=body[last].loc),)
    return tuple(stmt for each in zip(before, parts, after) for part in each for stmt in part)
