"""The copies that no engine took become loops, and each loop still without a layout gets a coalesced one."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.barrier_ids import BarrierIds
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.analysis.uniformity import is_static
from glasstile.diagnostics import CompileError, remark
from glasstile.isa.nvidia.sync import FenceProxyAsync
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.layouts.coalesce import coalesced
from glasstile.passes.layouts.joined_rows import with_joined_rows
from glasstile.passes.layouts.peel import remark_misaligned
from glasstile.passes.layouts.reorder import reordered
from glasstile.passes.lower.tma import why_not_tma
from glasstile.passes.tile_opts.tiles import copy_loop


def in_place_of_tma(copy: ir.Copy, obstacle: str, place: Place, ids: BarrierIds) -> ir.Body:
    """Return what follows the loop in which the threads make a TMA copy of the user's. Not every one may be so made."""
    if copy.paired:
        fix = "complete it on a `T.alloc_barrier`, and then arrive on the first block's barrier"
        raise CompileError("unsupported", f"TMA cannot load this for a pair: {obstacle}", copy.loc, fix=fix)
    if copy.expected:
        raise CompileError("unsupported", f"TMA cannot do this load: {obstacle}", copy.loc, fix="use `T.copy`")
    remark("tma", "no-tma-copy", f"the threads make this copy themselves: {obstacle}", copy.loc, slow=True)
    # Whoever signals the barrier must know that the whole tile has landed.
    return ir.Call(FenceProxyAsync(), loc=copy.loc), *ids.barrier(place.group, "the copy ends", copy.loc)


@kernel_pass(needs={"infer_layouts"})
def expand_copies(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Turn each copy that TMA does not make into a parallel loop, and give a coalesced layout to each loop without one.

    A loop that will be reordered for wider accesses gets none, so barriers assume nothing about its threads.
    """
    ids = BarrierIds(kernel, context.chip)

    def expand(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        after: ir.Body = ()
        if isinstance(stmt, ir.Copy):
            if stmt.engine is ir.Engine.TMA:
                obstacle = why_not_tma(stmt, place.facts, context)
                if obstacle is None:
                    return None
                after = in_place_of_tma(stmt, obstacle, place, ids)
            stmt = copy_loop(stmt)
        if not isinstance(stmt, ir.Parallel):
            return None
        parts = reordered(stmt, place.facts, context)
        is_peeled = parts is not None and len(parts) > 1
        remark_misaligned(with_joined_rows(stmt, place.facts) if parts else stmt, is_peeled, place.facts, context)
        if parts is None and stmt.layout is None and is_static(stmt):
            stmt = replace(stmt, layout=coalesced(stmt, place.group, context, facts={stmt: place.facts}))
        return (stmt, *after)

    return rewrite_kernel(kernel, expand)
