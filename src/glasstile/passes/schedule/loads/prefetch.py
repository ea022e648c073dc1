"""The loads that the consumers start early themselves, where no producer warp makes them.

With `cp.async` they go straight into a ring of shared tiles. Without it, or where a load converts its elements, the
next tile waits in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import reads, users
from glasstile.analysis.graph import LoopDependences
from glasstile.analysis.registers import registers_of
from glasstile.diagnostics import remark
from glasstile.diagnostics.frozen import frozen
from glasstile.passes.context import Context
from glasstile.passes.layouts.coalesce import coalesced
from glasstile.passes.schedule.model.rings import NO_RING, Ring, can_be_ring
from glasstile.passes.schedule.model.steps import EarlyLoad
from glasstile.passes.schedule.model.uses import TileUse, as_gather, is_plain, loaded_root, uses
from glasstile.passes.tile_opts.tiles import temporary

MOST_WAITING_REGISTERS = 64


@frozen
class _Load:
    """`ahead` is `stmt` as a loop that needs nothing from its own iteration but the loop variable."""

    stmt: ir.Stmt
    ahead: ir.Parallel
    condition: ir.Expr

    @property
    def store(self) -> ir.Store:
        (store,) = self.ahead.body
        assert isinstance(store, ir.Store)
        return store

    def guarded(self, stmt: ir.Stmt) -> ir.Stmt:
        return stmt if self.condition is ir.TRUE else ir.If(self.condition, (stmt,), loc=stmt.loc)


def _refuse(stmt: ir.Stmt, why: str) -> None:
    remark("pipeline", "not-pipelined", f"this load is not started early: {why}", stmt.loc, slow=True)


def _reads_what_changes(load: _Load, dependences: LoopDependences) -> bool:
    """A tensor that the loop writes may still be loaded early from places that no earlier statement writes."""
    changing, ahead = dependences.changing & reads(load.ahead), load.ahead
    if not dependences.bound.isdisjoint(ir.free_vars((ahead,))) or changing & dependences.written_by_others:
        return True
    if not changing or any(root.scope is not ir.Scope.GLOBAL for root in changing):
        return bool(changing)
    earlier = True
    for stmt in dependences.loop.body:
        in_this_iteration = dependences.conflicts(stmt, ahead) if earlier else set()
        if changing & (in_this_iteration | dependences.conflicts(stmt, ahead, across=True)):
            return True
        earlier = earlier and load.stmt not in ir.walk((stmt,))
    return False


def _obstacle(
    root: ir.Buffer, use: TileUse, body: ir.Body, loads: list[_Load], dependences: LoopDependences
) -> str | None:
    if not use.whole:
        return f"it fills only part of `{root.name}`; give each part a tile of its own"
    if any(_reads_what_changes(load, dependences) for load in loads):
        return "it reads what the loop computes; compute its place from the loop's variable and from tensors alone"
    own = tuple(body[position] for position in (*use.loads, *use.users))
    if len(users(root, dependences.kernel.body)) != len(users(root, own)):
        return f"`{root.name}` is also used outside the iteration that loads it; give that use a tile of its own"
    return None if can_be_ring(root, dependences.kernel) else NO_RING


def _tiles(
    body: ir.Body, condition: ir.Expr, dependences: LoopDependences, taken: Collection[ir.Buffer]
) -> Iterator[tuple[ir.Buffer, list[_Load]]]:
    """Each tile that can be loaded early, with its loads. The others leave a remark."""
    for root in dict.fromkeys(filter(None, map(loaded_root, body))):
        for use in uses(body, root) if root not in taken else ():
            gathers = [(body[at], gather) for at in use.loads if (gather := as_gather(body[at])) is not None]
            loads = [_Load(stmt, ir.substitute(gather, dependences.values), condition) for stmt, gather in gathers]
            if len(loads) < len(use.loads):
                _refuse(body[use.loads[0]], "its size is a run-time value; copy a whole tile, whose edge is guarded")
            elif obstacle := _obstacle(root, use, body, loads, dependences):
                _refuse(loads[0].stmt, obstacle)
            else:
                yield root, loads
    for stmt in body:
        if isinstance(stmt, ir.If) and dependences.is_known(stmt.condition):
            known = ir.substitute(stmt.condition, dependences.values)
            yield from _tiles(stmt.then, condition & known, dependences, taken)
            yield from _tiles(stmt.otherwise, condition & ~known, dependences, taken)
        elif loaded_root(stmt) is None and not (isinstance(stmt, ir.For) and (stmt.stages or stmt.asked)):
            _refuse_nested(stmt, taken)


def _refuse_nested(stmt: ir.Stmt, taken: Collection[ir.Buffer]) -> None:
    """The loads that are hidden in another statement."""
    if isinstance(stmt, ir.Parallel):
        stores = (each for each in ir.walk(stmt.body) if isinstance(each, ir.Store))
        if not any(root.scope is ir.Scope.FRAGMENT for root in ir.roots_read(stmt)) and any(
            each.buffer.scope is ir.Scope.SHARED and any(b.scope is ir.Scope.GLOBAL for b in each.value.buffers)
            for each in stores
        ):
            _refuse(stmt, "its loop does more than load one tile; give the load a `T.Parallel` of its own")
        return
    for each in (each for body in ir.bodies(stmt) for each in body):
        if isinstance(each, ir.For) and (each.stages or each.asked):
            continue
        if (root := loaded_root(each)) is None:
            _refuse_nested(each, taken)
        elif root not in taken and isinstance(stmt, ir.If):
            _refuse(each, "whether it runs depends on what the loop computes; test only indices and tensors")
        elif root not in taken:
            _refuse(each, "it is in an inner loop; write that loop as `T.unroll` with a constant extent")


def _through_registers(
    load: _Load, share: int, dependences: LoopDependences, context: Context
) -> tuple[EarlyLoad, ir.Stmt]:
    """Return the load into a fragment, and the statement that stores that to the tile."""
    layout, at, value = coalesced(load.ahead, dependences.place.group, context), load.ahead.vars, load.store.value
    waiting = temporary(load.store.buffer, "next", ir.Scope.FRAGMENT, load.ahead.extents, layout)
    if isinstance(value, ir.Op) and value.name == "cast":  # to convert at once would be to wait for the load
        unconverted = replace(waiting, dtype=value.args[0].dtype)
        if registers_of(unconverted) <= share:
            value, waiting = value.args[0], unconverted
    fetch = replace(load.ahead, body=(ir.Store(waiting, at, value, loc=load.store.loc),), layout=layout)
    arrived = ir.cast(ir.Load(waiting, at), load.store.buffer.dtype)
    deliver = replace(load.ahead, body=(replace(load.store, value=arrived),), layout=layout)
    return EarlyLoad(load.guarded(fetch), waiting), deliver


def take_early_loads(
    dependences: LoopDependences, depth_of: Callable[[ir.Buffer], int], taken: Collection[ir.Buffer], context: Context
) -> tuple[ir.Body, list[EarlyLoad]]:
    """Return the loop's body as it reads the early loads' rings and fragments, and those loads.

    `taken` holds the tiles that the producer loads.
    """
    loop = dependences.loop
    tiles = dict(_tiles(loop.body, ir.TRUE, dependences, taken))
    asynchronous = context.chip.has("cp.async") and context.options.async_copy
    direct = [root for root, loads in tiles.items() if asynchronous and all(is_plain(load.ahead) for load in loads)]
    if any(depth_of(root) > 1 for root in direct):  # to wait for a load of this trip would be to wait for all
        direct = [root for root in direct if depth_of(root) > 1]
    rings = [Ring(root, depth_of(root)) for root in direct]
    early: list[EarlyLoad] = []
    new: dict[ir.Stmt, ir.Body] = {}
    for ring in rings:
        for load in tiles[ring.root]:
            (started,) = ring.at(loop.var % ring.depth, (replace(load.ahead, asynchronous=True, layout=None),))
            early.append(EarlyLoad(load.guarded(started), ring.buffer, ring.depth))
            new[load.stmt] = ()
    if rings:
        count, depth = len(rings), max(ring.depth for ring in rings)
        remark("pipeline", "pipelined", f"`cp.async` loads {count} tile{'s' * (count > 1)} in {depth} stages", loop.loc)
    others = [load for root, loads in tiles.items() if root not in direct and depth_of(root) > 1 for load in loads]
    budget = MOST_WAITING_REGISTERS
    for load in others:
        fetch, deliver = _through_registers(load, MOST_WAITING_REGISTERS // len(others), dependences, context)
        if registers_of(fetch.into) > budget:
            _refuse(load.stmt, "it is too large to wait in registers; use a smaller tile, or one of the tensor's type")
            continue
        budget -= registers_of(fetch.into)
        early.append(fetch)
        new[load.stmt] = (deliver,)
        remark("pipeline", "register-prefetch", "the next iteration's tiles wait in registers", loop.loc)
    body = _replaced(loop.body, new)
    for ring in rings:
        body = ring.at(loop.var % ring.depth, body)
    return body, early


def _replaced(body: ir.Body, new: dict[ir.Stmt, ir.Body]) -> ir.Body:
    return tuple(
        each for s in body for each in (new[s] if s in new else (ir.map_bodies(s, lambda b: _replaced(b, new)),))
    )
