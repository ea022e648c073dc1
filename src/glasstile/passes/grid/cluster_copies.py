"""A load that several blocks of a cluster make alike becomes one multicast, behind a handshake of its own.

copy(A[...], tile, same_in=0b11)  ->  barrier                      this block has finished with the tile
                                      arrive(free, in block 0)     by one thread of each block of the mask
                                      wait(free)                   by one thread of block 0
                                      tma_copy(A[...], tile, full, mask=0b11)
                                      arrive(full), wait(full)
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.diagnostics import remark
from glasstile.isa.nvidia.sync import FenceProxyAsync, MbarrierArrive, MbarrierArriveRemote, MbarrierWait
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.lower.tma import why_not_tma


def _obstacle(copy: ir.Copy, place: Place, kernel: ir.Kernel, context: Context) -> str | None:
    if not context.options.multicast_copies:
        return '"gt.multicast_copies" is off'
    loops = [each for each in place.parents if isinstance(each, ir.For) and not each.stages]
    common = (kernel.free_vars - {ir.THREAD, *ir.BLOCK}) | {loop.var for loop in loops}
    shared = (*(loop.extent for loop in loops), *copy.dst.origin)
    leaves = any(isinstance(stmt, ir.Break | ir.Continue | ir.Return) for stmt in ir.walk(kernel.body))
    if leaves or len(loops) < len(place.parents) or any(each.buffers or not each.vars <= common for each in shared):
        return "it is pipelined, or the blocks may not all come to it equally often and with the same tile"
    return why_not_tma(copy, place.facts, context)


def _multicast(copy: ir.Copy, kernel: ir.Kernel, phase: ir.Buffer) -> ir.Body:
    mask, rank, loc = copy.same_in, ir.BLOCK[0] % kernel.cluster, copy.loc
    lowest = (mask & -mask).bit_length() - 1

    def barrier(name: str, arrivals: int) -> ir.Address:
        name = f"{copy.dst.buffer.name}_{name}"
        return ir.Address(ir.Buffer(name, ir.UINT64, (1,), ir.Scope.SHARED, arrivals=(arrivals,), loc=loc), (0,))

    def call(instruction: ir.Instruction, *inputs: ir.Expr) -> ir.Call:
        return ir.Call(instruction, inputs, loc=loc)

    free, full, parity = barrier("free", mask.bit_count()), barrier("full", 1), ir.Load(phase)
    is_member = ir.ne(ir.as_expr(mask) >> rank & 1, 0)
    by_one = (
        ir.If(is_member, (call(MbarrierArriveRemote(), free, ir.as_expr(lowest)),), loc=loc),
        ir.If(ir.eq(rank, lowest), (call(MbarrierWait(), free, parity),), loc=loc),
        replace(copy, engine=ir.Engine.TMA, barrier=full, mask=mask),
        call(MbarrierArrive(), full),
    )
    return (
        call(FenceProxyAsync()),
        ir.Barrier(reason="another block is about to load into the tile", between=(loc, loc), loc=loc),
        ir.Role(0, 1, by_one, loc=loc),
        call(MbarrierWait(), full, parity),
        ir.Store(phase, (), parity ^ 1, loc=loc),
    )


@kernel_pass(needs={"schedule_loops"}, before={"expand_copies"})
def multicast_copies(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Let one block load for all the blocks that `T.copy_cluster` names, where they are sure to come there together."""
    if not any(isinstance(stmt, ir.Copy) and stmt.same_in for stmt in ir.walk(kernel.body)):
        return kernel
    starts: list[ir.Stmt] = []

    def expand(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if not isinstance(stmt, ir.Copy) or stmt.same_in.bit_count() < 2:
            return None
        if obstacle := _obstacle(stmt, place, kernel, context):
            message = f"each block of the mask loads this box for itself: {obstacle}"
            remark("multicast", "no-multicast", message, stmt.loc, slow=True)
            return None
        remark("multicast", "multicast", f"one block loads `{stmt.dst.buffer.name}` for all in the mask", stmt.loc)
        phase = ir.Buffer(f"{stmt.dst.buffer.name}_phase", ir.INT32, (), ir.Scope.LOCAL, loc=stmt.loc)
        starts.append(ir.Store(phase, (), ir.ZERO, loc=stmt.loc))
        return _multicast(stmt, kernel, phase)

    body = rewrite_kernel(kernel, expand).body
    return replace(kernel, body=(*starts, *body))
