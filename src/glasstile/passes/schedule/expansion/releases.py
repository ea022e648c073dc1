"""A slot that the threads read is released behind a proxy fence that they need anyway.

Such a release takes a fence of its own, which stalls the warp in the middle of its arithmetic. Where the threads go on
to write a shared tile for a product, as in attention's backward pass, the fence for that tile serves both:

    score = exp2(score - lse[slot])           score = exp2(score - lse[slot])
    release(lse, slot)                ->      staged = score
    staged = score                            gemm(staged, k, dq)
    gemm(staged, k, dq)                       release(lse, slot, fenced=True)
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import leaves_loop
from glasstile.analysis.products import is_async_mma
from glasstile.diagnostics import remark
from glasstile.passes.schedule.model.steps import Acquire, Release


def _is_read_by_threads(release: Release, earlier: list[ir.Stmt]) -> bool:
    loops = (stmt for stmt in earlier if isinstance(stmt, ir.Parallel))
    return not ir.roots_read(*loops).isdisjoint(ring.buffer for ring in release.channel.rings)


def _after_next_fence(release: Release, later: ir.Body) -> int | None:
    """Return how many statements it takes until the threads have written a shared tile and issued products on it."""
    written: set[ir.Buffer] = set()
    for position, stmt in enumerate(later):
        inside = list(ir.walk((stmt,)))
        if any(isinstance(each, ir.For | ir.While) for each in inside) and not isinstance(stmt, ir.Parallel):
            break
        if leaves_loop((stmt,)) or any(
            isinstance(each, Acquire) and each.channel is release.channel for each in inside
        ):
            break
        if isinstance(stmt, ir.Parallel) and not stmt.asynchronous:
            written |= {root for root in ir.roots_written(stmt) if root.scope is ir.Scope.SHARED}
        elif is_async_mma(stmt) and not written.isdisjoint(ir.roots_read(stmt)):
            return position + 1
    return None


def with_shared_fences(body: ir.Body) -> ir.Body:
    """Move each release that would need a fence behind the next one, if its ring has another slot meanwhile."""
    result: list[ir.Stmt] = []
    moved: dict[int, list[ir.Stmt]] = {}  # by the position of the statement that they now follow
    for position, stmt in enumerate(body):
        if (
            isinstance(stmt, Release)
            and stmt.channel.depth > 1
            and _is_read_by_threads(stmt, result)
            and (distance := _after_next_fence(stmt, body[position + 1 :])) is not None
        ):
            moved.setdefault(position + distance, []).append(replace(stmt, fenced=True))
            message = f"`{stmt.channel.name}` is released later, behind the proxy fence of a product's operand"
            remark("pipeline", "shared-fence", message, stmt.loc)
            continue
        result.append(stmt if isinstance(stmt, ir.TileOp) else ir.map_bodies(stmt, with_shared_fences))
        result += moved.pop(position, ())
    return tuple(result)
