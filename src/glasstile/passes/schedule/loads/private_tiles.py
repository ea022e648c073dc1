"""A tile that the program uses for several purposes is split, so that a loop can multi-buffer its own."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import overwritten, users
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.passes.schedule.model.rings import can_be_ring
from glasstile.passes.schedule.model.uses import loaded_root, uses


def _live_at_ends(kernel: ir.Kernel) -> dict[ir.Body, set[ir.Buffer]]:
    """For each body, the shared tiles whose contents at its end may still be read."""
    at_end: dict[ir.Body, set[ir.Buffer]] = {}

    def visit(body: ir.Body, live: set[ir.Buffer]) -> set[ir.Buffer]:
        at_end.setdefault(body, set()).update(live)
        for stmt in reversed(body):
            if isinstance(stmt, ir.TileOp) or not ir.bodies(stmt):
                live = (live - overwritten(stmt)) | ir.roots_read(stmt)
                continue
            live = live | {each.buffer.root for each in ir.own_effects(stmt)}
            if isinstance(stmt, ir.For | ir.While):
                live = live | visit(stmt.body, set())
            live = live.union(*(visit(inner, live) for inner in ir.bodies(stmt)))
        return live

    visit(kernel.body, set())
    return at_end


def with_private_tiles(kernel: ir.Kernel, kept: set[ir.Buffer]) -> ir.Kernel:
    """Give each use of a tile in a pipelined loop a tile of its own, where the program uses that tile for more.

    Only a tile that nothing else uses can become a ring. The allocator overlays the new tiles where they are not live
    together. The roots in `kept` are left as they are.
    """
    jumps = any(
        isinstance(stmt, ir.Break | ir.Continue) or (isinstance(stmt, ir.Role) and not stmt.implicit)
        for stmt in ir.walk(kernel.body)
    )
    if jumps or not kernel.implicit_barriers:
        return kernel
    live: dict[ir.Body, set[ir.Buffer]] = {}

    def split(body: ir.Body) -> ir.Body:
        result = [ir.map_bodies(stmt, split) if isinstance(stmt, ir.If) else stmt for stmt in body]
        for root in dict.fromkeys(filter(None, map(loaded_root, body))):
            if root in kept or any(root in map(loaded_root, ir.walk(sum(ir.bodies(s), ()))) for s in body):
                continue
            found = uses(body, root) if can_be_ring(root, kernel) else []  # a pointer would keep the old tile
            for use, following in zip(found, [*found[1:], None]):
                own = (*use.loads, *use.users)
                if not use.whole or len(users(root, tuple(body[at] for at in own))) == len(users(root, kernel.body)):
                    continue
                live.update({} if live else _live_at_ends(kernel))
                if following.whole if following else root not in live[body]:
                    renamed = ir.replace_buffers(tuple(result[at] for at in own), {root: replace(root)})
                    for position, stmt in zip(own, renamed):
                        result[position] = stmt
        return tuple(result)

    def rule(stmt: ir.Stmt, place: Place) -> ir.Stmt | None:
        if isinstance(stmt, ir.For) and stmt.stages and (body := split(stmt.body)) != stmt.body:
            return replace(stmt, body=body)
        return None

    return rewrite_kernel(kernel, rule)
