"""What split-K and Stream-K have in common: a loop of products that several blocks each run a stretch of."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.accumulation import accumulators
from glasstile.analysis.blocks import depends_on_block_order, observes_blocks
from glasstile.analysis.cost import total_cycles
from glasstile.analysis.dependence import is_pinned, touches, writes
from glasstile.analysis.groups import Place, walk_places
from glasstile.diagnostics import Location
from glasstile.isa.chips import WARPGROUP, Chip
from glasstile.isa.nvidia.ptx import Ptx
from glasstile.layout import Layout
from glasstile.passes.tile_opts.tiles import parallel

_TYPICAL_TRIPS = 128  # in place of a dynamic number


class CannotSplit(Exception):
    """Its argument says why."""


def _multiplies(*body: ir.Stmt) -> bool:
    return any(isinstance(each, ir.Gemm) for each in ir.walk(body))


def longest_sum(kernel: ir.Kernel) -> tuple[ir.For, float] | None:
    """Return the outermost loop of products with the most iterations, and their likely number."""
    loops = [
        (stmt, ir.as_int(stmt.extent) or min(place.facts.bounds(stmt.extent)[1], _TYPICAL_TRIPS))
        for stmt, place in walk_places(kernel.body, Place.of(kernel))
        if isinstance(stmt, ir.For) and all(isinstance(each, ir.If) for each in place.parents) and _multiplies(stmt)
    ]
    return max(loops, key=lambda each: each[1], default=None)


def around(loop: ir.For, body: ir.Body) -> tuple[ir.Body, ir.Body]:
    """Return what is before a loop and what is after it, if every block runs it and it has all the products."""
    if loop not in body:
        raise CannotSplit("the loop stands in a branch")
    before, after = body[: body.index(loop)], body[body.index(loop) + 1 :]
    if _multiplies(*before, *after):
        raise CannotSplit("there are other products outside the loop")
    return before, after


def trip_bytes(loop: ir.For) -> int:
    """The size of the tiles that one iteration loads."""
    return sum(root.size_bytes for root in writes(loop) if root.scope is ir.Scope.SHARED)


def load_cycles(loop: ir.For, chip: Chip) -> float:
    """The time that one iteration's tiles take to come from L2."""
    return trip_bytes(loop) / chip.rates.load_bytes


def trip_cycles(loop: ir.For, chip: Chip) -> float:
    """The time of one iteration: that of its work, or of its loads."""
    work = total_cycles(loop.body, chip)
    return max(work.tensor + work.threads, load_cycles(loop, chip))


def split_totals(kernel: ir.Kernel, before: ir.Body, loop: ir.For, after: ir.Body) -> list[ir.Buffer]:
    """Return the accumulators, if several blocks may each run `before` and a part of the loop."""
    run_once = (each for each in ir.walk(after) if not ir.is_call(each, Ptx))  # there, inline PTX may do what it likes
    stmts = (*ir.walk((*before, loop)), *run_once)
    leaves = (each for each in stmts if not ir.bodies(each) and not isinstance(each, ir.Assume))
    has_roles = any(isinstance(each, ir.Role) for each in ir.walk(kernel.body))
    if not kernel.implicit_barriers or kernel.cluster > 1 or has_roles or any(map(is_pinned, leaves)):
        raise CannotSplit("the kernel has barriers, roles, clusters or jumps of its own")
    if depends_on_block_order(kernel) or observes_blocks(kernel):
        raise CannotSplit("blocks wait for each other, print, or ask the hardware for their index")
    if any(root.scope is ir.Scope.GLOBAL for root in writes(*before)):
        raise CannotSplit("a tensor is written before the loop")
    if (totals := accumulators(loop, after)) is None:
        raise CannotSplit("the loop does more than add to its accumulators")
    totals = [each for each in totals if each in touches(*after)]
    for each in totals:
        layout: Layout = each.layout
        if each.dtype not in (ir.FLOAT32, ir.INT32):
            raise CannotSplit(f"`{each.name}` is neither float32 nor int32")
        if layout.slots * kernel.threads != math.prod(each.dims) or layout.copies > 1 or kernel.threads % WARPGROUP:
            raise CannotSplit(f"`{each.name}` is not spread evenly over whole warpgroups")
    if not totals:
        raise CannotSplit("the loop's result is not used")
    return totals


def _starts_afresh(total: ir.Buffer, loop: ir.For) -> bool:
    """Whether the first iteration overwrites the total before all else, and nowhere else."""
    clearing = [
        s for s in ir.walk(loop.body) if isinstance(s, ir.Gemm) and s.c.buffer is total and s.clear is not ir.FALSE
    ]
    first = next(stmt for stmt in loop.body if total in touches(stmt))
    return clearing == [first] and first.c.is_whole  # type: ignore[attr-defined]


def over_places(
    total: ir.Buffer, element: Callable[[tuple[ir.Var, ...], ir.Expr], ir.Stmt], loc: Location
) -> ir.Parallel:
    """A loop over a total and its places in memory, where the threads' pairs of slots are interleaved."""
    layout: Layout = total.layout
    run = math.gcd(layout.slots, 2)

    def body(at: tuple[ir.Var, ...]) -> ir.Stmt:
        slot = ir.as_expr(layout.slot_of(at))
        return element(at, (slot // run * layout.threads + layout.owner(at)) * run + slot % run)

    return parallel(total.shape, body, loc, layout)


def stretch(
    loop: ir.For, start: ir.Expr, extent: ir.Expr, totals: Collection[ir.Buffer], is_later: ir.Expr, always_runs: bool
) -> ir.Body:
    """So many of the loop's iterations from `start`. A stretch that `is_later` than the first starts from zeros.

    One that `always_runs` an iteration can leave that to its first product.
    """
    step, loc = ir.Var(loop.var.name, loop.var.dtype), loop.loc
    fresh = [each for each in totals if always_runs and _starts_afresh(each, loop)]

    def restart(stmt: ir.Stmt) -> ir.Stmt:
        clears = isinstance(stmt, ir.Gemm) and stmt.c.buffer in fresh and stmt.clear is not ir.FALSE
        return replace(stmt, clear=ir.eq(step, 0)) if clears else stmt  # type: ignore[call-arg]

    def zero(total: ir.Buffer) -> ir.Stmt:
        return over_places(total, lambda at, _: ir.Store(total, at, ir.Const(0, total.dtype), loc=loc), loc)

    body = ir.substitute(ir.rewrite(loop.body, restart), {loop.var: ir.cast(start + step, step.dtype)})
    zeros = tuple(zero(each) for each in totals if each not in fresh)
    return *(ir.If(is_later, zeros, loc=loc),) * bool(zeros), replace(loop, var=step, extent=extent, body=body)
