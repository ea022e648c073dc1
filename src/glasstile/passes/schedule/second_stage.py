"""With one stage nothing runs beside a product. A loop gets a second one where that costs no resident block."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.groups import rewrite_kernel
from glasstile.analysis.products import is_async_mma
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.memory.allocate import lifetimes, plan_shared
from glasstile.passes.schedule.budget import choose_budget
from glasstile.passes.schedule.channels import find_channels, loaded_within
from glasstile.passes.schedule.room import may_deepen

_BARRIER_BYTES = 1024  # ample for the mbarriers and the padding


@kernel_pass(needs={"expand_reductions"}, before={"overlap_products"})
def add_second_stage(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    loops = [
        s for s in ir.walk(kernel.body) if isinstance(s, ir.For) and s.stages == 1 and any(map(is_async_mma, s.body))
    ]
    if not loops or not may_deepen(kernel, context):
        return kernel
    channels = find_channels(kernel, context)
    if channels.refused or not channels.stages:
        return kernel
    doubled = {root for loop in loops for root in loaded_within(loop)}
    stages = {root: max(count, 1 + (root in doubled)) for root, count in channels.stages.items()}
    most_bytes = sum(root.size_bytes * stages.get(root, 1) for root in lifetimes(kernel)) + _BARRIER_BYTES
    if most_bytes > context.chip.shared_limit_bytes(
        choose_budget(kernel, plan_shared(kernel, context)[1], context.chip).blocks
    ):
        return kernel
    for loop in loops:
        remark("pipeline", "more-stages", "the loop has 2 stages, since no other block needs the room", loop.loc)
    return rewrite_kernel(kernel, lambda s, _: replace(s, stages=2) if isinstance(s, ir.For) and s in loops else None)
