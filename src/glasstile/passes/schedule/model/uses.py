"""The loads of a body, and the statements that use what each brings."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from glasstile import ir
from glasstile.analysis.dependence import box_of, covers, touches
from glasstile.analysis.uniformity import is_static
from glasstile.arith import Facts
from glasstile.passes.normalize.simplify import without_names
from glasstile.passes.schedule.model.rings import fill_tile
from glasstile.passes.tile_opts.tiles import copy_loop


def _copied_root(stmt: ir.Stmt) -> ir.Buffer | None:
    """The shared tile that `stmt` fills, if it is a copy from global memory that the user has given to no engine."""
    if isinstance(stmt, ir.Copy) and stmt.engine is ir.Engine.THREADS and stmt.src.buffer.scope is ir.Scope.GLOBAL:
        return stmt.dst.buffer.root if stmt.dst.buffer.scope is ir.Scope.SHARED else None
    return None


def as_gather(stmt: ir.Stmt) -> ir.Parallel | None:
    """A statement that only brings global memory to shared memory, as a loop with one store."""
    loop = copy_loop(stmt) if isinstance(stmt, ir.Copy) and _copied_root(stmt) else stmt
    if not isinstance(loop, ir.Parallel) or loop.asynchronous or not is_static(loop):
        return None
    if any(root.scope is not ir.Scope.SHARED for root in ir.roots_written(loop)):
        return None
    body = without_names(loop)
    if len(body) != 1 or not isinstance(store := body[0], ir.Store) or store.buffer.root in ir.roots_read(loop):
        return None
    from_global = any(buffer.scope is ir.Scope.GLOBAL for buffer in store.value.buffers)
    reads_fragment = any(root.scope is ir.Scope.FRAGMENT for root in ir.roots_read(loop))
    return replace(loop, body=body) if from_global and not reads_fragment else None


def is_plain(gather: ir.Parallel) -> bool:
    """Whether the result of `as_gather` moves its elements as they are, so that `cp.async` can."""
    (store,) = gather.body
    assert isinstance(store, ir.Store)
    value = store.value
    return isinstance(value.args[1] if isinstance(value, ir.Op) and value.name == "select" else value, ir.Load)


def loaded_root(stmt: ir.Stmt) -> ir.Buffer | None:
    """The shared tile that a copy or a gather fills."""
    return _copied_root(stmt) or (next(iter(ir.roots_written(stmt))) if as_gather(stmt) else None)


def _loaded_part(stmt: ir.Stmt) -> ir.Region | None:
    if isinstance(stmt, ir.Copy):
        return stmt.dst
    loop = as_gather(stmt)
    assert loop is not None
    (store,) = loop.body
    assert isinstance(store, ir.Store)
    return ir.Region.whole(store.buffer) if covers(loop, store) else box_of(loop, store.buffer, store.indices, Facts())


@dataclass
class TileUse:
    """Positions in one body: the loads that bring one version of a tile, and the statements that then access it."""

    loads: list[int] = field(default_factory=list)
    users: list[int] = field(default_factory=list)
    whole: bool = False  # the loads fill the tile


def uses(body: ir.Body, root: ir.Buffer) -> list[TileUse]:
    """A use ends at the next load of the tile, even one nested in a later statement."""
    found: list[TileUse] = []
    current: TileUse | None = None
    for position, stmt in enumerate(body):
        if root not in touches(stmt):
            continue
        if loaded_root(stmt) is root:
            if current is None or current.whole or current.users:
                found.append(current := TileUse())
            current.loads.append(position)
            current.whole = fill_tile([_loaded_part(body[each]) for each in current.loads])
        elif any(loaded_root(each) is root for each in ir.walk((stmt,))):
            current = None
        elif current is not None:
            current.users.append(position)
    return found
