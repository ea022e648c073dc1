"""Tell ptxas what is the same across a warp.

TMA and wgmma take their operands from uniform registers. ptxas knows a value to be uniform if it comes from a
broadcast, and knows that one thread runs a branch if that thread was elected. Otherwise it tests and loops at each use.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.isa.nvidia.copies import TmaLoad, TmaStore
from glasstile.isa.nvidia.ptx import Ptx
from glasstile.isa.nvidia.tcgen05 import Commit, Mma
from glasstile.isa.nvidia.wgmma import Wgmma
from glasstile.passes.context import Context, kernel_pass

_BROADCAST = Ptx("shfl.sync.idx.b32 %0, %1, 0, 31, 0xffffffff;", "=r,r")
_ELECT = Ptx("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }", "=r")


def _has(body: ir.Body, *instructions: type[ir.Instruction]) -> bool:
    return any(ir.is_call(stmt, *instructions) for stmt in ir.walk(body))


@kernel_pass(needs={"clean_up"})
def mark_uniform_warps(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """In a kernel with TMA or wgmma, broadcast the warp's index, and elect the thread that starts a TMA load.

    Likewise with `tcgen05` products, which every thread reaches. A warp elects the same thread each time.
    """
    size = context.chip.warp_size
    if not _has(kernel.body, Wgmma, Mma, TmaLoad, TmaStore) or kernel.threads % size:
        return kernel
    warp = ir.Var("warp")
    # A commit follows only its own thread's products, so one that stands apart from them must find the same thread.
    branches = (stmt.then for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.If))
    elects_issuer = all(_has(body, Mma) for body in branches if any(ir.is_call(each, Commit) for each in body))

    def by_warp(expr: ir.Expr) -> ir.Expr:
        match expr:
            case ir.Op("floordiv" | "truncdiv" as name, (ir.THREAD, ir.Const(divisor))) if divisor % size == 0:
                return ir.op(name, warp, divisor // size)
            case ir.Op("lt", (ir.THREAD, ir.Const(bound))) if bound % size == 0:
                return warp < bound // size
            case ir.Op("le", (ir.Const(bound), ir.THREAD)) if bound % size == 0:
                return warp >= bound // size
        return expr

    def elected(body: ir.Body, whole_warps: bool) -> ir.Body:
        result: list[ir.Stmt] = []
        for stmt in body:
            match stmt:
                case ir.If(ir.Op("eq", (ir.THREAD, ir.Const(first))), then, ()) if first % size == 0 and (
                    (whole_warps and _has(then, TmaLoad)) or (elects_issuer and _has(then, Mma))
                ):
                    chosen = ir.Var("elected")
                    election = ir.Call(_ELECT, (), (chosen,), loc=stmt.loc), ir.If(ir.ne(chosen, 0), then, loc=stmt.loc)
                    stmt = ir.If(ir.eq(warp, first // size), election, loc=stmt.loc)
                case ir.While():
                    stmt = ir.map_bodies(stmt, lambda nested: elected(nested, False))
                case ir.If(condition) | ir.For(extent=condition):
                    inside = whole_warps and condition.vars <= {warp, *ir.BLOCK} and not condition.buffers
                    stmt = ir.map_bodies(stmt, lambda nested, inside=inside: elected(nested, inside))  # type: ignore[misc]
            result.append(stmt)
        return tuple(result)

    body = elected(ir.map_exprs(kernel.body, by_warp, lambda expr: ir.THREAD in expr.vars), True)
    return replace(kernel, body=(ir.Call(_BROADCAST, (ir.THREAD // size,), (warp,), loc=kernel.loc), *body))
