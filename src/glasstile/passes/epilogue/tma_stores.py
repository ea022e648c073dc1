"""Hand copies from shared to global memory to TMA, so that the threads go on while it writes."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeGuard

from glasstile import ir
from glasstile.analysis.dependence import bound_within, is_users_loop, storage
from glasstile.analysis.groups import Place, rewrite_kernel, walk_places
from glasstile.analysis.uniformity import Uniformity
from glasstile.diagnostics import collect_remarks, remark, repeat_remarks
from glasstile.isa.nvidia.copies import BulkWait
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.lower.tma import why_not_tma
from glasstile.passes.memory.allocate import plan_shared
from glasstile.passes.normalize.simplify import inline_lets


def is_store(stmt: ir.Stmt) -> TypeGuard[ir.Copy]:
    return isinstance(stmt, ir.Copy) and stmt.engine is ir.Engine.THREADS and stmt.src.buffer.scope is ir.Scope.SHARED


def box_of(loop: ir.Parallel, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], place: Place) -> ir.Region | None:
    """The region that `indices` cover, if each of the loop's variables counts along one dimension, in order."""
    origin, extents, order = [], [], []
    for index in indices:
        used = [var for var in loop.vars if var in index.vars]
        if len(used) > 1:
            return None
        origin.append(place.inside(loop).facts.simplify(index - sum(used)))
        extents.append(loop.extents[loop.vars.index(used[0])] if used else 1)
        order += used
    plain = tuple(order) == loop.vars and all(each.vars.isdisjoint(loop.vars) for each in origin)
    return ir.Region(buffer, tuple(origin), tuple(extents)) if plain else None


def only_write(loop: ir.Parallel) -> ir.Store | ir.Atomic | None:
    """The loop's one statement, if that stores a value, or adds it atomically to a tensor."""
    match inline_lets(loop.body, frozenset(ir.roots_read(loop))):
        case (ir.Store() as write,):
            return write
        case (ir.Atomic("add", result=None, order="relaxed") as write,) if write.buffer.scope is ir.Scope.GLOBAL:
            return write
    return None


def _as_sum(stmt: ir.Stmt, place: Place, uniformity: Uniformity) -> ir.Copy | None:
    """A loop that adds a shared tile to a tensor, as a copy."""
    if not isinstance(stmt, ir.Parallel) or not isinstance(add := only_write(stmt), ir.Atomic):
        return None
    if not isinstance(add.value, ir.Load) or add.value.buffer.scope is not ir.Scope.SHARED:
        return None
    src, dst = (box_of(stmt, each.buffer, each.indices, place) for each in (add.value, add))
    if not src or not dst or any(map(uniformity.varies, (*src.origin, *dst.origin))):
        return None
    return None if any(map(uniformity.diverges, place.parents)) else ir.Copy(src, dst, adds=True, loc=stmt.loc)


def _may_meet_itself(copy: ir.Copy, place: Place) -> bool:
    """Whether two of one block's stores from this line may write the same element."""
    match [] if copy.adds else list(filter(is_users_loop, place.parents)):
        case []:
            return False
        case [ir.For(var, body=body)]:
            changing = bound_within(body)
            return not any(
                place.facts.prove(ir.substitute(start, {var: var + 1}) - start >= extent)
                for start, extent in zip(copy.dst.origin, copy.dst.extents)
                if not start.buffers and changing.isdisjoint(start.vars)
            )
    return True


def _is_read_before(effect: ir.Effect, stmt: ir.Stmt, at: Place, copy: ir.Copy, place: Place) -> bool:
    """Whether an access that stands before a store is a read that the threads finish before any store meets it."""
    by_threads = not (isinstance(stmt, ir.Copy) and stmt.engine is not ir.Engine.THREADS)
    if effect.mode is not ir.Mode.READ or effect.buffer is not copy.dst.buffer or at.group != place.group:
        return False
    if not by_threads or (at.parallel is not None and at.parallel.asynchronous):
        return False
    if not any(is_users_loop(each) and each in at.parents for each in place.parents):
        return True
    if at.parallel is None or effect.origin is None or _may_meet_itself(replace(copy, adds=False), place):
        return False
    origin = tuple(map(place.facts.simplify, copy.dst.origin))
    return box_of(at.parallel, effect.buffer, effect.origin, place) == replace(copy.dst, origin=origin)


def why_threads_store(copy: ir.Copy, place: Place, kernel: ir.Kernel, context: Context) -> str | None:
    """Nothing orders a TMA store with the block's later accesses to its tensor, so there must be none."""
    tensor, tile = storage(copy.dst.buffer), copy.src.buffer.root
    accesses = [(s, e, p) for s, p in walk_places(kernel.body, Place.of(kernel)) for e in ir.own_effects(s)]
    own = next(position for position, (stmt, _, _) in enumerate(accesses) if stmt is copy)
    if any(
        storage(effect.buffer) is tensor
        and stmt is not copy
        and not (position < own and _is_read_before(effect, stmt, at, copy, place))
        for position, (stmt, effect, at) in enumerate(accesses)
    ):
        return f"other lines use `{copy.dst.buffer.name}` too"
    if any(
        isinstance(stmt, ir.Return | ir.GridBarrier) or (isinstance(stmt, ir.Atomic) and stmt.order != "relaxed")
        for stmt in ir.walk(kernel.body)
    ):
        return "threads end early, or other blocks may wait for the result"
    if any(
        effect.buffer.root is tile and effect.mode is not ir.Mode.READ and at.group != place.group
        for _, effect, at in accesses
    ):
        return f"another role writes `{tile.name}`"
    if loops := list(filter(is_users_loop, place.parents)):
        # The wait stands where the tile is written, so that must happen between any two of the stores.
        around = place.parents[place.parents.index(loops[-1]) :]
        bodies = (body for parent in around for body in ir.bodies(parent) if copy in ir.walk(body))
        if not any(tile in ir.roots_written(stmt) and copy not in ir.walk((stmt,)) for body in bodies for stmt in body):
            return "it may store one tile again and again"
    return why_not_tma(copy, place.facts, context)


def _handed_over(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """The group waits for a store only before it writes that tile again, and at its end."""
    chosen: dict[ir.Copy, Place] = {}
    for stmt, place in walk_places(kernel.body, Place.of(kernel)):
        if is_store(stmt) and stmt.allow_tma:
            if obstacle := why_threads_store(stmt, place, kernel, context):
                remark(
                    "tma", "no-tma-store", f"the threads make this store themselves: {obstacle}", stmt.loc, slow=True
                )
            else:
                remark("tma", "tma-store", "TMA makes this store", stmt.loc)
                chosen[stmt] = place
    order = {stmt: position for position, stmt in enumerate(ir.walk(kernel.body))}

    def may_follow(stmt: ir.Stmt, place: Place, store: ir.Copy) -> bool:
        loops = [each for each in chosen[store].parents if isinstance(each, ir.For | ir.While)]
        return order[stmt] > order[store] or any(each in place.parents for each in loops)

    def rule(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if is_store(stmt) and stmt in chosen:
            return (replace(stmt, engine=ir.Engine.TMA),)
        if any(each in chosen for each in ir.walk((stmt,))):
            return None
        written = ir.roots_written(stmt)
        stores = [s for s in chosen if not written.isdisjoint(ir.roots_read(s)) and may_follow(stmt, place, s)]
        if not stores or isinstance(stmt, ir.Role):
            return None
        # Nothing orders two stores to one place, unless the first is complete.
        meet = any(_may_meet_itself(store, chosen[store]) for store in stores)
        return ir.Call(BulkWait(read=not meet), loc=stmt.loc), stmt

    if not chosen:
        return kernel
    body = rewrite_kernel(kernel, rule).body
    final = ir.Call(BulkWait(), loc=next(reversed(chosen)).loc)
    return replace(kernel, body=(*body, final))


@kernel_pass(needs={"specialize_warps"}, before={"expand_copies"})
def store_with_tma(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    chip = context.chip
    if not (chip.has("tma") and context.options.tma and kernel.implicit_barriers):
        return kernel
    uniformity = Uniformity(kernel.body)

    def as_copy(stmt: ir.Stmt, place: Place) -> ir.Copy | None:
        copy = _as_sum(stmt, place, uniformity)
        return copy if copy and why_not_tma(copy, place.facts, context) is None else None

    with collect_remarks() as remarks:
        result = _handed_over(rewrite_kernel(kernel, as_copy), context)
    if result.body != kernel.body and plan_shared(result, context)[1] > chip.shared_bytes_per_block:
        why = "a tile that TMA reads cannot share its memory with later ones, and there is no room"
        remark("tma", "no-tma-store", f"the threads make the stores themselves: {why}", kernel.loc, slow=True)
        return kernel
    repeat_remarks(remarks)
    return result
