"""Hand copies from shared to global memory to TMA, so that the threads go on while it writes."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeGuard

from glasstile import ir
from glasstile.analysis.blocks import signals_blocks, spins
from glasstile.analysis.dependence import bound_within, box_of, is_users_loop, storage
from glasstile.analysis.graph import LoopDependences
from glasstile.analysis.groups import Place, rewrite_kernel, walk_places
from glasstile.analysis.uniformity import Uniformity
from glasstile.diagnostics import collect_remarks, remark, repeat_remarks
from glasstile.isa.nvidia.copies import BulkWait
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.lower.tma import why_not_tma
from glasstile.passes.memory.allocate import plan_shared
from glasstile.passes.normalize.simplify import without_names


def is_store(stmt: ir.Stmt) -> TypeGuard[ir.Copy]:
    return isinstance(stmt, ir.Copy) and stmt.engine is ir.Engine.THREADS and stmt.src.buffer.scope is ir.Scope.SHARED


def only_write(loop: ir.Parallel) -> ir.Store | ir.Atomic | None:
    """The loop's one statement besides named values, if that stores a value, or adds it atomically to a tensor."""
    match without_names(loop):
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
    src, dst = (box_of(stmt, each.buffer, each.indices, place.facts) for each in (add.value, add))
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


def _are_one_line(stmt: ir.Stmt, copy: ir.Copy) -> bool:
    """Whether `stmt` is that store, or its twin in the prologue or the epilogue of a pipelined loop."""
    return is_store(stmt) and stmt.loc == copy.loc and stmt.adds == copy.adds and stmt.dst.buffer is copy.dst.buffer


def _persists(place: Place) -> bool:
    return any(isinstance(parent, ir.For) and parent.over_blocks for parent in place.parents)


def _is_for_other_tiles(at: Place, place: Place) -> bool:
    """Whether two consumers of a persistent block stand there. They work for different blocks of the user's grid."""

    def consumes_tiles(each: Place) -> bool:
        return _persists(each) and not any(isinstance(parent, ir.Role) and parent.producer for parent in each.parents)

    return not at.group.overlaps(place.group) and consumes_tiles(at) and consumes_tiles(place)


def _stays_before(read: ir.Stmt, at: Place, copy: ir.Copy, place: Place, kernel: ir.Kernel) -> bool:
    """Whether a read that stands before a store never sees what an earlier trip of their loops has stored."""
    reader, around = at.parallel or read, Place.of(kernel)
    if (isinstance(read, ir.Copy) and read.engine is not ir.Engine.THREADS) or (
        at.parallel and at.parallel.asynchronous
    ):
        return False
    for parent in place.parents:
        if is_users_loop(parent) and parent in at.parents:
            loop = LoopDependences(parent, around, kernel) if isinstance(parent, ir.For) else None
            if loop is None or storage(copy.dst.buffer) in loop.conflicts(copy, reader, across=True):
                return False
        around = around.inside(parent) if isinstance(parent, ir.For) else around
    return at.group == place.group


def why_threads_store(copy: ir.Copy, place: Place, kernel: ir.Kernel, context: Context) -> str | None:
    """Return why TMA cannot make a store. Nothing orders it with the block's later accesses to its tensor."""
    tensor, tile = storage(copy.dst.buffer), copy.src.buffer.root
    accesses = [(s, e, p) for s, p in walk_places(kernel.body, Place.of(kernel)) for e in ir.own_effects(s)]
    passed = False
    for stmt, effect, at in accesses:
        passed |= stmt is copy
        if storage(effect.buffer) is not tensor or (_are_one_line(stmt, copy) and at.group == place.group):
            continue
        if _is_for_other_tiles(at, place):
            continue
        if passed or effect.mode is not ir.Mode.READ or not _stays_before(stmt, at, copy, place, kernel):
            return f"line {stmt.loc.line} uses `{copy.dst.buffer.name}` too; read it only before this store"
    ends_or_waits = (isinstance(stmt, ir.Return | ir.GridBarrier) or spins(stmt) for stmt in ir.walk(kernel.body))
    # A persistent kernel has no signals of the user's, and those of Stream-K are not about results.
    if (signals_blocks(kernel) and not _persists(place)) or any(ends_or_waits):
        return "threads end early, or other blocks may wait for the result"
    if any(
        effect.buffer.root is tile and effect.mode is not ir.Mode.READ and at.group != place.group
        for _, effect, at in accesses
    ):
        return f"another role writes `{tile.name}`"
    if tile.by_hand and kernel.cluster > 1:
        return f"another block of the cluster may write `{tile.name}`"
    if loops := list(filter(is_users_loop, place.parents)):
        # The wait stands where the tile is written, so that must happen between any two of the stores.
        around = place.parents[place.parents.index(loops[-1]) :]
        bodies = (body for parent in around for body in ir.bodies(parent) if copy in ir.walk(body))
        if not any(tile in ir.roots_written(stmt) and copy not in ir.walk((stmt,)) for body in bodies for stmt in body):
            return "it may store one tile again and again"
    return why_not_tma(copy, place.facts, context)


def _handed_over(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """The group waits for a store only before it writes that tile again, and at its end."""
    places = walk_places(kernel.body, Place.of(kernel))
    candidates = {stmt: place for stmt, place in places if is_store(stmt) and stmt.allow_tma}
    obstacles = {stmt: why_threads_store(stmt, place, kernel, context) for stmt, place in candidates.items()}
    twins = {
        stmt: [
            each for each, at in candidates.items() if _are_one_line(each, stmt) and not _is_for_other_tiles(at, place)
        ]
        for stmt, place in candidates.items()
    }
    chosen: dict[ir.Copy, Place] = {}
    for stmt, place in candidates.items():
        if obstacle := next(filter(None, map(obstacles.get, twins[stmt])), None):
            remark("tma", "no-tma-store", f"the threads make this store themselves: {obstacle}", stmt.loc, slow=True)
        else:
            remark("tma", "tma-store", "TMA makes this store", stmt.loc)
            chosen[stmt] = place
    order = {stmt: position for position, stmt in enumerate(ir.walk(kernel.body))}

    def may_follow(stmt: ir.Stmt, place: Place, store: ir.Copy) -> bool:
        loops = [each for each in chosen[store].parents if isinstance(each, ir.For | ir.While)]
        return order[stmt] > order[store] or any(each in place.parents for each in loops)

    def rule(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if is_store(stmt) and stmt in chosen:
            after_twin = len(twins[stmt]) > 1 and not stmt.adds
            wait = ir.Call(BulkWait(read=False, implicit=True), loc=stmt.loc)
            return *(wait,) * after_twin, replace(stmt, engine=ir.Engine.TMA)
        if any(each in chosen for each in ir.walk((stmt,))):
            return None
        written = ir.roots_written(stmt)
        stores = [s for s in chosen if not written.isdisjoint(ir.roots_read(s)) and may_follow(stmt, place, s)]
        if not stores or isinstance(stmt, ir.Role):
            return None
        # Nothing orders two stores to one place, unless the first is complete.
        meet = any(_may_meet_itself(store, chosen[store]) for store in stores)
        return ir.Call(BulkWait(read=not meet, implicit=True), loc=stmt.loc), stmt

    if not chosen:
        return kernel
    body = rewrite_kernel(kernel, rule).body
    final = ir.Call(BulkWait(implicit=True), loc=next(reversed(chosen)).loc)
    return replace(kernel, body=(*body, final))


def with_tma_stores(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Return the kernel with every store that TMA can make handed to it, whatever shared memory that takes."""
    if not (context.chip.has("tma") and context.options.tma and kernel.implicit_barriers):
        return kernel
    uniformity = Uniformity(kernel.body)

    def as_copy(stmt: ir.Stmt, place: Place) -> ir.Copy | None:
        copy = _as_sum(stmt, place, uniformity)
        return copy if copy and why_not_tma(copy, place.facts, context) is None else None

    return _handed_over(rewrite_kernel(kernel, as_copy), context)


@kernel_pass(needs={"schedule_loops"}, before={"expand_copies"})
def store_with_tma(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Make a TMA store of each copy from shared to global memory, and of each atomic addition of a whole tile."""
    with collect_remarks() as remarks:
        result = with_tma_stores(kernel, context)
    if result.body != kernel.body and plan_shared(result, context)[1] > context.chip.shared_bytes_per_block:
        why = "a tile that TMA reads cannot share its memory with later ones, and there is no room"
        remark("tma", "no-tma-store", f"the threads make the stores themselves: {why}", kernel.loc, slow=True)
        return kernel
    repeat_remarks(remarks)
    return result
