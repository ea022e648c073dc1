"""The pass: find the fragments that would spill, and choose a cut, a chunk size and a cache for them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import overwritten
from glasstile.analysis.groups import Place
from glasstile.analysis.products import has_products
from glasstile.analysis.resources import fragment_budget_bytes, free_shared_bytes
from glasstile.diagnostics import remark
from glasstile.passes.context import VECTOR_BYTES, Context, kernel_pass
from glasstile.passes.layouts.infer import fragments_of, units
from glasstile.passes.normalize.target import replace_kernel_buffers
from glasstile.passes.tile_opts.long_rows.cache import RowCache
from glasstile.passes.tile_opts.long_rows.cluster import CLUSTER_SIZES, Share, can_spread
from glasstile.passes.tile_opts.long_rows.cut import CannotStream, Cut
from glasstile.passes.tile_opts.long_rows.late_stores import with_late_stores
from glasstile.passes.tile_opts.long_rows.plan import SweepPlan
from glasstile.passes.tile_opts.tiles import as_element_loops, reading_before_writing

_AMPLE_BYTES = 256  # of a thread's fragments; with more than this, it takes two vectors of each chunk and not one
_RESERVED_BYTES = 4096  # of shared memory, for the partial results of reductions
_FEW_SWEEPS = 3  # are worth making just so that a second block fits on the multiprocessor
_LARGE_SHARE = 4  # a fragment is large if it takes more than one part in so many of the registers


def _bytes_per_thread(fragment: ir.Buffer, kernel: ir.Kernel) -> int:
    return ir.ceildiv(math.prod(fragment.dims), kernel.threads) * fragment.dtype.bytes


def _overflowing(kernel: ir.Kernel, context: Context) -> Iterator[ir.Buffer]:
    """Yield the large fragments that are live where the registers do not hold them all, the largest first.

    The operands of products keep their registers, and so do the fragments that are computed with them.
    """
    budget = fragment_budget_bytes(kernel, context.chip)
    sizes = {each: _bytes_per_thread(each, kernel) for each in kernel.buffers if each.scope is ir.Scope.FRAGMENT}
    large = {each for each, size in sizes.items() if each.base is None and size * _LARGE_SHARE > budget}
    if sum(sizes[each] for each in large) <= budget:
        return
    stmts = [stmt for stmt, _ in units(kernel.body, Place.of(kernel))]
    uses = [large.intersection(fragments_of(stmt)) for stmt in stmts]
    fixed = {each for each in large if each.layout is not None}
    fixed.update(*(used for stmt, used in zip(stmts, uses) if isinstance(stmt, ir.Gemm)))
    while tied := [used for used in uses if used & fixed and used - fixed]:
        fixed.update(*tied)
    found: set[ir.Buffer] = set()
    for position, stmt in enumerate(stmts[1:], 1):
        later = set().union(*uses[position + 1 :])
        live = (set().union(*uses[:position]) & (later | uses[position])) - fixed
        if isinstance(stmt, ir.Reduce) and len(live) > 1:  # terms that are only summed are never all held at once
            live -= {stmt.src.buffer} - later - set().union(*uses[: position - 1])
        if sum(sizes[each] for each in live) > budget:
            found |= live
    yield from sorted((each for each in kernel.buffers if each in found), key=lambda each: -sizes[each])


def _is_self_contained(body: ir.Body, cut: Cut) -> bool:
    """Whether a body starts by overwriting the fragments, so that it takes nothing from an earlier iteration."""
    first = {root: next(each for each in body if root in ir.buffers_in((each,))) for root in cut.axes}
    return all(root in overwritten(stmt) for root, stmt in first.items())


class _Streamer:
    def __init__(self, kernel: ir.Kernel, cut: Cut, context: Context) -> None:
        self.kernel, self.cut, self.context = kernel, cut, context
        self.sweeps, self.summary, self.is_read_again = 0, "", False
        self.share: Share | None = None

    def chunk_size(self, is_lean: bool = False) -> int:
        """Return the positions in a chunk: two vectors for each thread, or one where registers are scarce."""
        vectors = 2 if not is_lean and fragment_budget_bytes(self.kernel, self.context.chip) > _AMPLE_BYTES else 1
        size = max(self.kernel.threads * vectors * VECTOR_BYTES // 2 // self.cut.breadth, 1)
        is_contiguous = any(axis == len(each.shape) - 1 > 0 for each, axis in self.cut.axes.items())
        return ir.ceildiv(size, VECTOR_BYTES) * VECTOR_BYTES if is_contiguous or size > VECTOR_BYTES else size

    def body(self, body: ir.Body, place: Place) -> ir.Body:
        """Stream the innermost body that holds every use of the fragments."""
        users = [position for position, stmt in enumerate(body) if self.cut.effects(stmt)]
        stmt = body[users[0]]
        arms = [branch for branch, arm in enumerate(ir.bodies(stmt)) if any(map(self.cut.effects, arm))]
        is_alone = len(users) == len(arms) == 1 and not any(e.buffer in self.cut.axes for e in ir.own_effects(stmt))
        if is_alone and isinstance(stmt, ir.If | ir.For | ir.While):
            inner = ir.bodies(stmt)[arms[0]]
            repeats = any(isinstance(each, ir.For | ir.While) for each in (*place.parents, stmt))
            if not repeats or _is_self_contained(inner, self.cut):
                for earlier in body[: users[0]]:
                    place = place.after(earlier)
                nested = ir.bodies(stmt)
                nested[arms[0]] = self.body(inner, place.inside(stmt, arms[0]))
                return (*body[: users[0]], ir.with_bodies(stmt, nested), *body[users[0] + 1 :])
        for earlier in body[: users[0]]:
            place = place.after(earlier)
        before, rest = body[: users[0]], body[users[0] :]
        is_free = can_spread(self.kernel, rest, place.parents, self.context)
        try:
            return *before, *self.swept(SweepPlan(rest, self.cut, self.kernel), is_free, place)
        except CannotStream:
            late, cut = with_late_stores(rest, self.cut)
            if late == rest:
                raise
            return *before, *self.swept(SweepPlan(late, cut, self.kernel), is_free, place)

    def swept(self, plan: SweepPlan, is_free: bool, place: Place) -> ir.Body:
        """Write a plan, for a cluster if the kernel `is_free` to have one and needs it."""
        streamed, caches = (is_free and self.spread(plan, place)) or plan.write(
            self.chunk_size(), plan.cached_positions(self.cache_bytes(1)), None, place.facts, self.context
        )
        self.sweeps, blocks = len(plan.sweeps), self.share.blocks if self.share else 1
        self.summary = f"in {self.sweeps} sweep{'s' * (self.sweeps != 1)}" + f" by a cluster of {blocks}" * (blocks > 1)
        for cache in caches:
            percent = 100 * cache.length * blocks // self.cut.length
            self.is_read_again |= percent < 99
            part = f"{percent}% of " * (percent < 99)
            self.summary += f", with {part}its row of `{cache.load.buffer.name}` kept in shared memory"
        return streamed

    def spread(self, plan: SweepPlan, place: Place) -> tuple[ir.Body, list[RowCache]] | None:
        """Write the plan for the smallest cluster whose blocks leave shared memory for a second on the multiprocessor.

        Returns `None` if one block holds the whole row, or if the plan cannot be shared out.
        """
        cached = plan.cached_positions(self.cache_bytes(2))
        if not cached or plan.cached_positions(self.cache_bytes(1)) == self.cut.length:
            return None
        shares = [Share.of(blocks, self.cut.length, plan.is_misaligned(place.facts)) for blocks in CLUSTER_SIZES]
        share = next((each for each in shares if each.length + each.slack <= cached), None)
        if share is None:
            share, cached = shares[-1], plan.cached_positions(self.cache_bytes(1))
        if not share.length:
            return None
        try:
            written = plan.write(self.chunk_size(is_lean=True), cached, share, place.facts, self.context)
        except CannotStream:
            return None
        self.share = share
        return written

    def scans_too_much(self) -> bool:
        """Whether a scan, which goes through shared memory, would not find room there for a chunk."""
        scanned = (stmt.dst.buffer for stmt in ir.walk(self.kernel.body) if isinstance(stmt, ir.Scan))
        sizes = (each.size_bytes // self.cut.length * self.chunk_size() for each in scanned if each in self.cut.axes)
        return max(sizes, default=0) > max(free_shared_bytes(self.kernel, self.context.chip) - _RESERVED_BYTES, 0)

    def cache_bytes(self, blocks: int) -> int:
        """Return the shared memory that is free for caches, with so many blocks on a multiprocessor."""
        kernel = replace(self.kernel, min_blocks=max(self.kernel.min_blocks, blocks))
        has_scan = any(isinstance(stmt, ir.Scan) for stmt in ir.walk(self.kernel.body))
        staging_bytes = has_scan * 2 * self.chunk_size() * self.cut.breadth * max(e.dtype.bytes for e in self.cut.axes)
        return free_shared_bytes(kernel, self.context.chip) - _RESERVED_BYTES - staging_bytes


def _streamed(kernel: ir.Kernel, fragment: ir.Buffer, would_spill: bool, context: Context) -> ir.Kernel | None:
    """Cut across the rows if one row fits in registers, since that needs no second sweep, and else along them.

    Returns `None` for a fragment that fits, and would gain nothing.
    """
    row_limit_bytes = fragment_budget_bytes(kernel, context.chip) * kernel.threads // 2
    dims = fragment.dims
    axes = [axis for axis, extent in enumerate(dims) if extent > 1 and fragment.size_bytes // extent <= row_limit_bytes]
    refusal = CannotStream("it is large along more than one axis", fragment.loc) if would_spill else None
    for axis in axes:
        try:
            streamer = _Streamer(kernel, Cut.through(fragment, axis, kernel.body), context)
            if streamer.chunk_size() >= dims[axis]:
                continue
            if streamer.scans_too_much():
                raise CannotStream("shared memory cannot hold what it scans at a time", fragment.loc)
            body = streamer.body(kernel.body, Place.of(kernel))
            if streamer.sweeps > _FEW_SWEEPS and not would_spill:
                continue
        except CannotStream as error:
            refusal = error
            continue
        message = f"`{fragment.name}` takes too many registers, so it is computed a chunk at a time, {streamer.summary}"
        remark("layout", "streamed-fragment", message, fragment.loc)
        if streamer.is_read_again:
            message = (
                f"each sweep loads part of the source of `{fragment.name}` again; use a narrower type, or shorter rows"
            )
            remark("layout", "row-read-again", message, fragment.loc, slow=True)
        kernel = replace(kernel, body=body)
        return kernel if streamer.share is None else streamer.share.launched(kernel)
    if refusal is None:
        return None
    raise refusal


@kernel_pass(needs={"demote_fragments"}, before={"expand_scans", "plan_products"})
def stream_fragments(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Compute the fragments that are too large for registers a chunk at a time, once for each line that needs them.

        x = X[row, :]                     X_row = X[row, :]                           (shared memory)
        peak = max(x)             ->      for chunk: peak_so_far = max(peak_so_far, X_row[chunk])
        Y[row, :] = exp(x - peak)         peak = max(peak_so_far)
                                          for chunk: Y[row, chunk] = exp(X_row[chunk] - peak)

    So are those that would leave no registers for a second block, if a few sweeps do.
    A fragment that cannot be computed again, because a loop updates it between reductions, moves to shared memory.
    """
    if not context.options.stream_fragments or any(isinstance(stmt, ir.Role) for stmt in ir.walk(kernel.body)):
        return kernel
    tried: set[ir.Buffer] = set()
    streams, crowded = False, max(kernel.min_blocks, 2 if 2 * kernel.threads <= context.chip.threads_per_sm else 1)
    while found := [each for each in _overflowing(replace(kernel, min_blocks=crowded), context) if each not in tried]:
        fragment = found[0]
        would_spill = fragment in _overflowing(kernel, context)
        tried.add(fragment)
        try:
            if (streamed := _streamed(as_element_loops(kernel, fragment), fragment, would_spill, context)) is not None:
                kernel, streams = streamed, True
        except CannotStream as refusal:
            if would_spill:
                kernel = _without_streaming(kernel, fragment, refusal, context)
            elif not has_products(kernel):
                message = f"`{fragment.name}` leaves no registers for a second block, which would load while this one"
                message += f" computes. It cannot be computed in chunks: {refusal}; use smaller tiles"
                remark("layout", "not-streamed", message, fragment.loc, refusal.loc, slow=True)
    return _with_more_blocks(kernel, context) if streams else kernel


def _with_more_blocks(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Leave registers for a second block if its cache fits too, so that one block loads while the other computes.

    The blocks of a cluster also wait for each other, so they get a third.
    """
    chip, fragments = context.chip, (each for each in kernel.buffers if each.scope is ir.Scope.FRAGMENT)
    largest = max((_bytes_per_thread(each, kernel) for each in fragments), default=0)
    for blocks in () if has_products(kernel) else range(3 if kernel.cluster > 1 else 2, kernel.min_blocks, -1):
        more = replace(kernel, min_blocks=blocks)
        fits = blocks * kernel.threads <= chip.threads_per_sm and free_shared_bytes(more, chip) >= 0
        if fits and 2 * largest <= fragment_budget_bytes(more, chip):
            return more
    return kernel


def _without_streaming(kernel: ir.Kernel, fragment: ir.Buffer, refusal: CannotStream, context: Context) -> ir.Kernel:
    is_far_too_large = _bytes_per_thread(fragment, kernel) > fragment_budget_bytes(kernel, context.chip)
    moves = is_far_too_large and fragment.size_bytes <= free_shared_bytes(kernel, context.chip) - _RESERVED_BYTES
    outcome = "lives in shared memory" if moves else "may spill to local memory"
    message = f"`{fragment.name}` is too large for registers and {outcome}. It cannot be computed in chunks: {refusal}"
    code = "fragment-in-shared" if moves else "not-streamed"
    remark("layout", code, f"{message}; use smaller tiles", fragment.loc, refusal.loc, slow=True)
    if not moves:
        return kernel
    moved = {fragment: replace(fragment, scope=ir.Scope.SHARED)}
    kernel = replace_kernel_buffers(replace(kernel, body=reading_before_writing(kernel.body, moved)), moved)
    return as_element_loops(kernel, moved[fragment])
