"""Split-K: where the grid leaves multiprocessors idle, the blocks of a cluster share one block's loop of products.

for k in range(n):                  for k in range(n // 2):
  gemm(A[k], B[k], c)        ->       gemm(A[rank * n // 2 + k], B[rank * n // 2 + k], c)
epilogue(c)                         c_partial = c; the first block's c_partial = the sum of all, in order of rank
                                    if rank == 0: c = c_partial; epilogue(c)

The exchange joins the kernel only once that is scheduled, since a kernel with barriers of its own gets no producer.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.accumulation import accumulators
from glasstile.analysis.blocks import block_count, depends_on_block_order, observes_blocks
from glasstile.analysis.cost import total_cycles
from glasstile.analysis.dependence import is_pinned, touches, writes
from glasstile.analysis.groups import Place
from glasstile.diagnostics import CompileError, collect_remarks, remark, repeat_remarks
from glasstile.isa.chips import WARPGROUP, Chip
from glasstile.isa.nvidia.cluster import SumAcrossCluster
from glasstile.isa.nvidia.sync import ClusterBarrier
from glasstile.layout import Layout, thread
from glasstile.passes.context import VECTOR_BYTES, Context
from glasstile.passes.memory.allocate import plan_shared
from glasstile.passes.normalize.target import split_promises
from glasstile.passes.tile_opts.tiles import parallel, temporary

_CLUSTER_SIZES = (2, 4)
_GPC = 16  # the multiprocessors that are sure to be close enough to form clusters with each other
_TYPICAL_TRIPS = 128  # in place of a dynamic number
_EXCHANGE_CYCLES, _EXCHANGE_BYTES = 3000, 16  # its fixed cost, and the bytes of accumulators for each further cycle
_WORTHWHILE = 0.8  # of the time without a split
_WORDS = VECTOR_BYTES // 4


class _CannotSplit(Exception):
    """Its argument says why."""


def _multiplies(stmt: ir.Stmt) -> bool:
    return any(isinstance(each, ir.Gemm) for each in ir.walk((stmt,)))


def _best_size(kernel: ir.Kernel, loop: ir.For, trips: float, chip: Chip) -> int:
    """Return the blocks of a cluster that are predicted to finish soonest. All clusters must run at once."""
    tiles, stmts = ir.as_int(block_count(kernel)), list(ir.walk(loop.body))
    if tiles is None or tiles * min(_CLUSTER_SIZES) > chip.sm_count:
        return 1
    work = total_cycles(loop.body, chip)
    loaded_bytes = sum(root.size_bytes for root in writes(loop) if root.scope is ir.Scope.SHARED)
    trip = max(work.tensor + work.threads, loaded_bytes / chip.rates.load_bytes)
    totals_bytes = sum(each.size_bytes for each in {stmt.c.buffer for stmt in stmts if isinstance(stmt, ir.Gemm)})
    cycles = {1: _WORTHWHILE * trips * trip}
    for size in _CLUSTER_SIZES:
        if tiles * size <= (chip.sm_count if size == 2 else chip.sm_count // _GPC * _GPC):
            cycles[size] = math.ceil(trips / size) * trip + _EXCHANGE_CYCLES + totals_bytes / _EXCHANGE_BYTES
    return min(cycles, key=cycles.__getitem__)


def _totals(kernel: ir.Kernel, before: ir.Body, loop: ir.For, after: ir.Body) -> list[ir.Buffer]:
    """Return the accumulators, if every block of a cluster may run `before` and a part of the loop."""
    leaves = (each for each in ir.walk(kernel.body) if not ir.bodies(each) and not isinstance(each, ir.Assume))
    has_roles = any(isinstance(each, ir.Role) for each in ir.walk(kernel.body))
    if not kernel.implicit_barriers or kernel.cluster > 1 or has_roles or any(map(is_pinned, leaves)):
        raise _CannotSplit("the kernel has barriers, roles, clusters or jumps of its own")
    if depends_on_block_order(kernel) or observes_blocks(kernel):
        raise _CannotSplit("blocks wait for each other, print, or ask the hardware for their index")
    if any(root.scope is ir.Scope.GLOBAL for root in writes(*before)):
        raise _CannotSplit("a tensor is written before the loop")
    if (totals := accumulators(loop, after)) is None:
        raise _CannotSplit("the loop does more than add to its accumulators")
    totals = [each for each in totals if each in touches(*after)]
    for each in totals:
        layout: Layout = each.layout
        if each.dtype not in (ir.FLOAT32, ir.INT32):
            raise _CannotSplit(f"`{each.name}` is neither float32 nor int32")
        if layout.slots * kernel.threads != math.prod(each.dims) or layout.copies > 1 or kernel.threads % WARPGROUP:
            raise _CannotSplit(f"`{each.name}` is not spread evenly over whole warpgroups")
    if not totals:
        raise _CannotSplit("the loop's result is not used")
    return totals


def _starts_afresh(total: ir.Buffer, loop: ir.For) -> bool:
    """Whether the first iteration overwrites the total before all else, and nowhere else."""
    clearing = [
        s for s in ir.walk(loop.body) if isinstance(s, ir.Gemm) and s.c.buffer is total and s.clear is not ir.FALSE
    ]
    first = next(stmt for stmt in loop.body if total in touches(stmt))
    return clearing == [first] and first.c.is_whole  # type: ignore[attr-defined]


class _Split:
    """The loop's iterations in `size` consecutive stretches, one for each block of a cluster."""

    def __init__(self, kernel: ir.Kernel, before: ir.Body, loop: ir.For, after: ir.Body, size: int) -> None:
        self.source, self.before, self.loop, self.after, self.size = kernel, before, loop, after, size
        self.rank, self.loc = ir.Var("rank"), loop.loc
        self.partials = {
            total: temporary(total, "partial", ir.Scope.SHARED, (math.prod(total.dims),))
            for total in _totals(kernel, before, loop, after)
        }

    def _over(self, total: ir.Buffer, element: Callable[[tuple[ir.Var, ...], tuple[ir.Expr]], ir.Stmt]) -> ir.Stmt:
        """A loop over a total and its places in shared memory, where the threads' pairs of slots are interleaved."""
        layout: Layout = total.layout
        run = math.gcd(layout.slots, 2)

        def body(at: tuple[ir.Var, ...]) -> ir.Stmt:
            slot = ir.as_expr(layout.slot_of(at))
            return element(at, ((slot // run * layout.threads + layout.owner(at)) * run + slot % run,))

        return parallel(total.shape, body, self.loc, layout)

    def _zero(self, total: ir.Buffer) -> ir.Stmt:
        return self._over(total, lambda at, _: ir.Store(total, at, ir.Const(0, total.dtype), loc=self.loc))

    def _save(self, total: ir.Buffer) -> ir.Stmt:
        return self._over(total, lambda at, to: ir.Store(self.partials[total], to, ir.Load(total, at), loc=self.loc))

    def _restore(self, total: ir.Buffer) -> ir.Stmt:
        return self._over(total, lambda at, to: ir.Store(total, at, ir.Load(self.partials[total], to), loc=self.loc))

    def _stretch(self) -> ir.Body:
        """This block's iterations. Only the first block starts from the accumulators' old values."""
        loop, size, loc, known = self.loop, self.size, self.loc, ir.as_int(self.loop.extent)
        trips = loop.extent if known is not None else ir.Var("trips", loop.extent.dtype)
        named = (ir.Let(trips, ir.maximum(loop.extent, 0), loc=loc),) if isinstance(trips, ir.Var) else ()
        share, step = (trips + size - 1) // size, ir.Var(loop.var.name, loop.var.dtype)
        start = self.rank * share
        extent = share if known is not None and known % size == 0 else ir.minimum(share, trips - start)
        all_run = known is not None and known > (size - 1) * -(-known // size)
        fresh = [each for each in self.partials if all_run and _starts_afresh(each, loop)]

        def restart(stmt: ir.Stmt) -> ir.Stmt:
            clears = isinstance(stmt, ir.Gemm) and stmt.c.buffer in fresh and stmt.clear is not ir.FALSE
            return replace(stmt, clear=ir.eq(step, 0)) if clears else stmt  # type: ignore[call-arg]

        body = ir.substitute(ir.rewrite(loop.body, restart), {loop.var: ir.cast(start + step, step.dtype)})
        zeros = tuple(self._zero(each) for each in self.partials if each not in fresh)
        cleared = (ir.If(self.rank > 0, zeros, loc=loc),) if zeros else ()
        return *named, *cleared, replace(loop, var=step, extent=extent, body=body)

    def kernel(self) -> ir.Kernel:
        """Return the kernel with a cluster in place of each block, but without the exchange."""

        def by_threads(stmt: ir.Stmt) -> ir.Stmt:
            """A producer that waited for the epilogue to free a tile would keep the cluster's barrier from opening."""
            loads = isinstance(stmt, ir.Copy) and stmt.src.buffer.scope is ir.Scope.GLOBAL
            return replace(stmt, allow_tma=False) if loads else stmt  # type: ignore[call-arg]

        finish = (*map(self._restore, self.partials), *ir.rewrite(self.after, by_threads))
        body = (
            *self.before,
            *self._stretch(),
            *map(self._save, self.partials),
            ir.If(ir.eq(self.rank, 0), finish, loc=self.loc),
        )
        block, (width, height, depth) = ir.BLOCK[0], self.source.grid
        body = ir.substitute(body, {block: block // self.size, self.rank: block % self.size})
        return replace(self.source, grid=(width * self.size, height, depth), body=body)

    def _sum(self, partial: ir.Buffer) -> ir.Stmt:
        """Each block adds up its own part of the tile."""
        threads, length = self.source.threads, partial.dims[0] // self.size
        rounds, rest = divmod(length // _WORDS, threads)

        def body(at: tuple[ir.Var, ...]) -> ir.Body:
            def call(first: int, count: int) -> ir.Stmt:
                place = ir.BLOCK[0] % self.size * length + (first * threads + at[0]) * _WORDS
                instruction = SumAcrossCluster(self.size, partial.dtype, count, threads * VECTOR_BYTES)
                return ir.Call(instruction, (ir.Address(partial, (place,)),), loc=self.loc)

            return (call(0, rounds),) * bool(rounds) + (ir.If(at[0] < rest, (call(rounds, 1),), loc=self.loc),) * bool(
                rest
            )

        return parallel((threads,), body, self.loc, Layout((threads,), [[thread(threads, 1)]]))

    def with_exchange(self, scheduled: ir.Kernel) -> ir.Kernel:
        *_, last = self.partials.values()

        def rule(stmt: ir.Stmt) -> ir.Body:
            if not isinstance(stmt, ir.Parallel) or last not in ir.roots_written(stmt):
                return (stmt,)
            stored, summed = (ir.Call(ClusterBarrier(), loc=self.loc) for _ in range(2))
            return stmt, stored, *map(self._sum, self.partials.values()), summed

        return replace(scheduled, body=ir.rewrite(scheduled.body, rule), cluster=self.size)


def with_split_k(kernel: ir.Kernel, schedule: Callable[[ir.Kernel, Context], ir.Kernel], context: Context) -> ir.Kernel:
    """Return what `schedule` makes of the kernel, with its loop of products split where that is predicted to pay."""
    chip, asked = context.chip, context.options.split_k_blocks
    if asked not in (0, *_CLUSTER_SIZES):
        raise CompileError("option", f"the option `gt.split_k_blocks` must be 0, 2 or 4, not {asked!r}")
    promises, body = split_promises(kernel.body)
    match [stmt for stmt in body if _multiplies(stmt)]:
        case [ir.For() as loop] if chip.has("wgmma") and (context.options.split_k or asked):
            before, after = (*promises, *body[: body.index(loop)]), body[body.index(loop) + 1 :]
        case _:
            return schedule(kernel, context)
    place = Place.of(kernel)
    for stmt in before:
        place = place.after(stmt)
    trips = ir.as_int(loop.extent) or min(place.facts.bounds(loop.extent)[1], _TYPICAL_TRIPS)
    if (size := int(asked) or _best_size(kernel, loop, trips, chip)) == 1:
        return schedule(kernel, context)
    try:
        if any(isinstance(each, ir.For) and each.stages for each in ir.walk(after)):
            raise _CannotSplit("another pipelined loop follows")
        split = _Split(kernel, before, loop, after, size)
        one_tile_each = replace(context, options=replace(context.options, persistent=False))
        with collect_remarks() as remarks:
            fits = plan_shared(trial := split.kernel(), context)[1] <= chip.shared_bytes_per_block
            result = split.with_exchange(schedule(trial, one_tile_each)) if fits else trial
        if plan_shared(result, context)[1] > chip.shared_bytes_per_block:
            raise _CannotSplit("its accumulators do not fit in shared memory")
    except _CannotSplit as why:
        message = f"multiprocessors stay idle, and this loop is not split among them: {why}; use smaller tiles"
        remark("split_k", "no-split-k", message, loop.loc)
        return schedule(kernel, context)
    repeat_remarks([each for each in remarks if each.code != "not-persistent"])
    remark("split_k", "split-k", f"{size} blocks share this loop, and add up their sums in a fixed order", loop.loc)
    return result
