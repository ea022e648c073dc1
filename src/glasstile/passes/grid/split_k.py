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
from glasstile.analysis.blocks import block_count
from glasstile.diagnostics import CompileError, collect_remarks, remark, repeat_remarks
from glasstile.isa.nvidia.cluster import SumAcrossCluster
from glasstile.isa.nvidia.sync import ClusterBarrier
from glasstile.layout import Layout, thread
from glasstile.passes.context import VECTOR_BYTES, Context
from glasstile.passes.grid.partial_sums import (
    CannotSplit,
    around,
    longest_sum,
    over_places,
    split_totals,
    stretch,
    trip_cycles,
)
from glasstile.passes.memory.allocate import plan_shared
from glasstile.passes.tile_opts.tiles import parallel, temporary

_CLUSTER_SIZES = (2, 4)
_STRANDED = 16  # multiprocessors that clusters of 4 may leave idle: a pair in each of 8 GPCs
_LONG_CYCLES = 50_000  # of a loop for which Stream-K is faster than a pair
_EXCHANGE_CYCLES, _EXCHANGE_BYTES = 3000, 16  # its fixed cost, and the bytes of accumulators for each further cycle
_WORTHWHILE = 0.8  # of the time without a split
_WORDS = VECTOR_BYTES // 4


def _best_size(kernel: ir.Kernel, loop: ir.For, trips: float, context: Context) -> int:
    """Return the blocks of a cluster that are predicted to finish soonest. All clusters must run at once.

    A long loop with room only for pairs is left to Stream-K, whose parts also share their loads with a neighbour.
    """
    chip, tiles, stmts = context.chip, ir.as_int(block_count(kernel)), list(ir.walk(loop.body))
    if tiles is None or tiles * min(_CLUSTER_SIZES) > chip.sm_count:
        return 1
    trip = trip_cycles(loop, chip)
    totals_bytes = sum(each.size_bytes for each in {stmt.c.buffer for stmt in stmts if isinstance(stmt, ir.Gemm)})
    cycles = {1: _WORTHWHILE * trips * trip}
    for size in _CLUSTER_SIZES:
        if tiles * size <= chip.sm_count - _STRANDED * (size > 2):
            cycles[size] = math.ceil(trips / size) * trip + _EXCHANGE_CYCLES + totals_bytes / _EXCHANGE_BYTES
    best = min(cycles, key=cycles.__getitem__)
    return 1 if best == 2 and context.options.stream_k and trips * trip > _LONG_CYCLES else best


class _Split:
    """The loop's iterations in `size` consecutive stretches, one for each block of a cluster."""

    def __init__(self, kernel: ir.Kernel, before: ir.Body, loop: ir.For, after: ir.Body, size: int) -> None:
        self.source, self.before, self.loop, self.after, self.size = kernel, before, loop, after, size
        self.rank, self.loc = ir.Var("rank"), loop.loc
        self.partials = {
            total: temporary(total, "partial", ir.Scope.SHARED, (math.prod(total.dims),))
            for total in split_totals(kernel, before, loop, after)
        }

    def _save(self, total: ir.Buffer) -> ir.Stmt:
        partial, loc = self.partials[total], self.loc
        return over_places(total, lambda at, to: ir.Store(partial, (to,), ir.Load(total, at), loc=loc), loc)

    def _restore(self, total: ir.Buffer) -> ir.Stmt:
        partial, loc = self.partials[total], self.loc
        return over_places(total, lambda at, to: ir.Store(total, at, ir.Load(partial, (to,)), loc=loc), loc)

    def _stretch(self) -> ir.Body:
        """This block's iterations. Only the first block starts from the accumulators' old values."""
        loop, size, loc, known = self.loop, self.size, self.loc, ir.as_int(self.loop.extent)
        trips = loop.extent if known is not None else ir.Var("trips", loop.extent.dtype)
        named = (ir.Let(trips, ir.maximum(loop.extent, 0), loc=loc),) if isinstance(trips, ir.Var) else ()
        share = (trips + size - 1) // size
        start = self.rank * share
        extent = share if known is not None and known % size == 0 else ir.minimum(share, trips - start)
        all_run = known is not None and known > (size - 1) * -(-known // size)
        return *named, *stretch(loop, start, extent, self.partials, self.rank > 0, all_run)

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
    if not (chip.has("wgmma") and (context.options.split_k or asked)) or (found := longest_sum(kernel)) is None:
        return schedule(kernel, context)
    loop, trips = found
    if (size := int(asked) or _best_size(kernel, loop, trips, context)) == 1:
        return schedule(kernel, context)
    try:
        before, after = around(loop, kernel.body)
        if any(isinstance(each, ir.For) and each.stages for each in ir.walk(after)):
            raise CannotSplit("another pipelined loop follows")
        split = _Split(kernel, before, loop, after, size)
        one_tile_each = replace(context, options=replace(context.options, persistent=False))
        with collect_remarks() as remarks:
            fits = plan_shared(trial := split.kernel(), context)[1] <= chip.shared_bytes_per_block
            result = split.with_exchange(schedule(trial, one_tile_each)) if fits else trial
        if plan_shared(result, context)[1] > chip.shared_bytes_per_block:
            raise CannotSplit("its accumulators do not fit in shared memory")
    except CannotSplit as why:
        message = f"multiprocessors stay idle, and this loop is not split among them: {why}; use smaller tiles"
        remark("split_k", "no-split-k", message, loop.loc)
        return schedule(kernel, context)
    repeat_remarks([each for each in remarks if each.code != "not-persistent"])
    remark("split_k", "split-k", f"{size} blocks share this loop, and add up their sums in a fixed order", loop.loc)
    return result
