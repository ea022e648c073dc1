"""What threads write to memory is visible to wgmma and TMA only after a proxy fence in each writer.

Likewise a TMA load may overtake the reads of the tile's old contents, unless a fence follows them.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import jumps, storage, writes
from glasstile.analysis.products import is_async_mma
from glasstile.isa.nvidia.copies import CpAsync, CpAsyncArrive, CpAsyncWait
from glasstile.isa.nvidia.sync import (
    ClusterArrive,
    ClusterBarrier,
    FenceProxyAsync,
    MbarrierArrive,
    MbarrierArriveRemote,
    MbarrierWait,
)
from glasstile.isa.nvidia.tcgen05 import Reads
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.memory.barriers.accesses import share_bytes


def _read_asynchronously(stmt: ir.Stmt) -> set[ir.Buffer]:
    if isinstance(stmt, ir.Copy):
        return {storage(stmt.src.buffer)}
    multiplies = is_async_mma(stmt) or ir.is_call(stmt, Reads)
    return {root for root in ir.roots_read(stmt) if root.scope is ir.Scope.SHARED} if multiplies else set()


def _refilled(kernel: ir.Kernel) -> set[ir.Buffer]:
    """Return the roots with bytes that the user's own TMA loads write. A producer's protocol has its own fences."""
    if any(isinstance(stmt, ir.Role) and stmt.producer for stmt in kernel.body):
        return set()
    loaded = {
        stmt.dst.buffer for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Copy) and stmt.barrier is not None
    }
    return {each.root for each in kernel.buffers if any(share_bytes(each, tile) for tile in loaded)}


def _is_cp_async(stmt: ir.Stmt) -> bool:
    return (isinstance(stmt, ir.Parallel) and stmt.asynchronous) or ir.is_call(stmt, CpAsync)


def _barriers_of(stmt: ir.Stmt) -> list[ir.Buffer]:
    return [each for each in ir.buffers_in((stmt,)) if each.arrivals]


def _signals(instruction: ir.Instruction) -> bool:
    arrives = isinstance(instruction, MbarrierArrive | MbarrierArriveRemote | ClusterArrive | ClusterBarrier)
    return arrives or (instruction.warp_wide and instruction.orders)


def _publishes(stmt: ir.Stmt) -> bool:
    """Whether other threads, or an engine, may see this thread's writes from here on.

    That includes a jump, which would pass over any later fence.
    """
    return jumps((stmt,)) or any(
        isinstance(each, ir.Return | ir.Barrier | ir.Copy | ir.Gemm | ir.GridBarrier)
        or (isinstance(each, ir.Call) and _signals(each.instruction))
        for each in ir.walk((stmt,))
    )


@kernel_pass(needs={"place_barriers"})
def place_fences(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Put a proxy fence between the threads' accesses to memory and the TMA copies or wgmmas that follow them.

    It goes as late as it can: before the next statement that publishes, or at the end of the body.
    """
    watched = {root for stmt in ir.walk(kernel.body) for root in _read_asynchronously(stmt)}
    refilled = _refilled(kernel)
    in_flight = [stmt for stmt in ir.walk(kernel.body) if _is_cp_async(stmt)]
    landing = not watched.isdisjoint(writes(*in_flight))
    signalled = {
        each for stmt in ir.walk(kernel.body) if ir.is_call(stmt, CpAsyncArrive) for each in _barriers_of(stmt)
    }
    by_threads = [stmt for stmt in ir.walk(kernel.body) if not ir.bodies(stmt) and not isinstance(stmt, ir.Copy)]
    fence = FenceProxyAsync(everywhere=any(root.scope is ir.Scope.GLOBAL for root in watched & writes(*by_threads)))

    def lands(stmt: ir.Stmt) -> bool:
        """Whether `cp.async` data arrive here.

        A thread that signals its copies before they land cannot fence them, so whoever waits does.
        """
        return ir.is_call(stmt, CpAsyncWait) or (
            ir.is_call(stmt, MbarrierWait) and not signalled.isdisjoint(_barriers_of(stmt))
        )

    def dirties(stmt: ir.Stmt) -> bool:
        return (landing and any(map(lands, ir.walk((stmt,))))) or any(
            effect.buffer.root in refilled or (effect.mode is not ir.Mode.READ and storage(effect.buffer) in watched)
            for each in _outside(stmt, in_flight)
            if not isinstance(each, ir.Copy | ir.WaitGemm) and not is_async_mma(each)
            for effect in ir.own_effects(each)
        )

    def visit(body: ir.Body) -> list[ir.Stmt]:
        result: list[ir.Stmt] = []
        writer = None
        for stmt in body:
            publishes = _publishes(stmt)
            if writer is not None and publishes:
                result.append(ir.Call(fence, loc=writer.loc))
            if publishes or (isinstance(stmt, ir.Call) and stmt.instruction == fence):
                writer = None
            result.append(ir.map_bodies(stmt, visit) if publishes else stmt)
            if not (publishes and ir.bodies(stmt)) and dirties(stmt):
                writer = stmt
        return result if writer is None else [*result, ir.Call(fence, loc=writer.loc)]

    return replace(kernel, body=tuple(visit(kernel.body))) if watched else kernel


def _outside(stmt: ir.Stmt, skipped: list[ir.Stmt]) -> list[ir.Stmt]:
    """Return what `ir.walk` yields, without the `skipped` statements and what is in them."""
    if stmt in skipped:
        return []
    return [stmt, *(each for body in ir.bodies(stmt) for inner in body for each in _outside(inner, skipped))]
