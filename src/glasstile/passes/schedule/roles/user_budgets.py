"""Register budgets that the user sets are hints. One that the hardware could not grant would hang, so it is dropped."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.groups import Place, walk_places
from glasstile.diagnostics import remark
from glasstile.isa.chips import REGISTER_STEP, WARPGROUP
from glasstile.isa.nvidia.sync import SetMaxRegisters
from glasstile.passes.context import Context, kernel_pass


def _budget(stmt: ir.Stmt) -> SetMaxRegisters | None:
    return stmt.instruction if isinstance(stmt, ir.Call) and isinstance(stmt.instruction, SetMaxRegisters) else None


def _can_be_granted(kernel: ir.Kernel, context: Context) -> bool:
    if not context.chip.has("setmaxnreg") or kernel.threads % WARPGROUP:
        return False
    start = context.chip.register_limit(kernel.threads, kernel.min_blocks) // REGISTER_STEP * REGISTER_STEP
    counts: dict[int, int] = {}
    for stmt, place in walk_places(kernel.body, Place.of(kernel)):
        if (budget := _budget(stmt)) is not None:
            first, count = place.group
            groups = range(first // WARPGROUP, (first + count) // WARPGROUP)
            plain = all(isinstance(each, ir.Role) for each in place.parents) and not (
                first % WARPGROUP or count % WARPGROUP
            )
            legal = budget.count in range(24, 257, 8) and (
                budget.count >= start if budget.increase else budget.count <= start
            )
            if not plain or not legal or not counts.keys().isdisjoint(groups):
                return False
            counts.update(dict.fromkeys(groups, budget.count))
    return sum(counts.values()) <= start * len(counts)


@kernel_pass(needs={"find_roles"}, before={"schedule_loops"})
def check_register_budgets(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Drop the user's `setmaxnreg` requests where the hardware could not grant them, since the block would hang."""
    budgets = [stmt for stmt in ir.walk(kernel.body) if _budget(stmt)]
    if not budgets or _can_be_granted(kernel, context):
        return kernel
    remark(
        "registers",
        "register-budget-ignored",
        f"the register budgets are ignored: {context.chip} cannot grant them as written",
        *(s.loc for s in budgets),
    )
    return replace(kernel, body=ir.rewrite(kernel.body, lambda stmt: () if _budget(stmt) else stmt))
