"""A scan becomes ordinary parallel loops, which get their layouts and barriers like any others.

With lines enough for every thread, each iteration walks one line. Otherwise the lines are cut into chunks: one loop
totals each chunk, the totals are scanned in the same way, and a last loop walks each chunk from the total before it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.barrier_ids import BarrierIds
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.diagnostics import Location
from glasstile.diagnostics.frozen import frozen
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.tile_opts.tiles import parallel

_SHORT_LINE = 16  # elements that one thread walks in less time than chunks and their two barriers take
_SHORT_CHUNK = 7


def combine(op: str, before: ir.Expr, term: ir.Expr) -> ir.Expr:
    """Return the running value after one more term."""
    return ir.op("or" if before.dtype == ir.BOOL else "add" if op == "sum" else op, before, term)


@frozen
class _Lines:
    """A scan between two shared regions, along `axis` of their `shape`."""

    op: str
    src: ir.Region
    dst: ir.Region
    axis: int
    reverse: bool
    loc: Location

    @property
    def length(self) -> int:
        return self.dst.shape[self.axis]

    def shape_with(self, extent: int) -> tuple[int, ...]:
        return (*self.dst.shape[: self.axis], extent, *self.dst.shape[self.axis + 1 :])

    def moved(self, at: tuple[ir.Expr, ...], position: ir.Expr) -> tuple[ir.Expr, ...]:
        return (*at[: self.axis], position, *at[self.axis + 1 :])

    def walk(self, at: tuple[ir.Expr, ...], chunk: int, start: ir.Expr, total_to: ir.Buffer | None) -> ir.Body:
        """Run along the chunk at `at`, and store either its total or, without `total_to`, every running total."""
        dtype, loc, step = self.dst.buffer.dtype, self.loc, ir.Var("step")
        running = ir.Buffer("running", dtype, (), ir.Scope.LOCAL, loc=loc)
        position = at[self.axis] * chunk + step
        element = self.moved(at, self.length - 1 - position if self.reverse else position)
        term = ir.cast(ir.Load(self.src.buffer, self.src.at(element)), dtype)
        body: ir.Body = (ir.Store(running, (), combine(self.op, ir.Load(running), term), loc=loc),)
        if total_to is None:
            body += (ir.Store(self.dst.buffer, self.dst.at(element), ir.Load(running), loc=loc),)
        if self.length % chunk:
            body = (ir.If(position < self.length, body, loc=loc),)
        after = () if total_to is None else (ir.Store(total_to, at, ir.Load(running), loc=loc),)
        return ir.Store(running, (), start, loc=loc), ir.For(step, ir.Const(chunk), body, loc=loc), *after

    def each_chunk(self, chunks: int, body: Callable[[tuple[ir.Expr, ...]], ir.Body]) -> ir.Parallel:
        return parallel(self.shape_with(chunks), body, self.loc)

    def statements(self, threads: int) -> ir.Body:
        start = ir.identity(self.op, self.dst.buffer.dtype, keeps_bits=True)
        threads_per_line = threads // math.prod(self.shape_with(1))
        if threads_per_line < 4 or self.length <= _SHORT_LINE:
            return (self.each_chunk(1, lambda at: self.walk(self.moved(at, ir.ZERO), self.length, start, None)),)
        chunk = max(ir.ceildiv(self.length, threads_per_line), _SHORT_CHUNK) | 1  # an odd stride meets every bank
        chunks = ir.ceildiv(self.length, chunk)
        name = f"{self.dst.buffer.name}_totals"
        totals = ir.Buffer(name, self.dst.buffer.dtype, self.shape_with(chunks), ir.Scope.SHARED, loc=self.loc)

        def finish(at: tuple[ir.Expr, ...]) -> ir.Body:
            before = ir.Load(totals, self.moved(at, at[self.axis] - 1))
            return self.walk(at, chunk, ir.select(at[self.axis] > 0, before, start), None)

        return (
            self.each_chunk(chunks, lambda at: self.walk(at, chunk, start, totals)),
            *replace(self, src=ir.Region.whole(totals), dst=ir.Region.whole(totals), reverse=False).statements(threads),
            self.each_chunk(chunks, finish),
        )


def _expanded(scan: ir.Scan, threads: int) -> ir.Body:
    src, dst, loc = scan.src, scan.dst, scan.loc
    if scan.dim not in src.axes:
        return (ir.Copy(src, dst, allow_tma=False, loc=loc),)
    axis, (*outer, last) = src.axes.index(scan.dim), dst.shape
    # Threads that walk rows side by side meet different banks if the rows are an odd number of elements apart.
    padded = (*outer, last | 1 if outer and axis == len(outer) else last)
    staging = ir.Buffer(f"{dst.buffer.name}_scanned", dst.buffer.dtype, padded, ir.Scope.SHARED, loc=loc)
    staged = ir.Region(staging, (ir.ZERO,) * len(padded), dst.shape)
    may_overlap = src.buffer.root is dst.buffer.root and src != dst
    source = src if src.buffer.scope is ir.Scope.SHARED and not may_overlap else staged
    target = dst if dst.buffer.scope is ir.Scope.SHARED else staged
    return (
        *[ir.Copy(src, staged, allow_tma=False, loc=loc)] * (source is staged),
        *_Lines(scan.op, source, target, axis, scan.reverse, loc).statements(threads),
        *[ir.Copy(staged, dst, allow_tma=False, loc=loc)] * (target is staged),
    )


@kernel_pass()
def expand_scans(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Replace each scan by copies and parallel loops."""
    barriers = BarrierIds(kernel, context.chip)

    def expand(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if not isinstance(stmt, ir.Scan):
            return None
        steps = _expanded(stmt, place.group.count)
        if kernel.implicit_barriers:
            return steps
        between = barriers.barrier(place.group, "the steps of a scan", stmt.loc)  # the user cannot place these
        return tuple(each for step in steps for each in (*(replace(part) for part in between), step))

    return rewrite_kernel(kernel, expand)
