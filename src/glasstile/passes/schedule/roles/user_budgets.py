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


def _for_all_its_warps(stmt: ir.Stmt) -> ir.Stmt:
    """Where the roles that make up part of a warpgroup all begin with one budget, let the role around them set it."""
    if not isinstance(stmt, ir.Role) or stmt.count > WARPGROUP:
        return stmt
    parts = [each for each in stmt.body if isinstance(each, ir.Role) and each.body and _budget(each.body[0])]
    threads = sorted(thread for each in parts for thread in range(each.first, each.first + each.count))
    is_whole = len(parts) == len(stmt.body) and threads == list(range(stmt.first, stmt.first + stmt.count))
    if not is_whole or len({_budget(each.body[0]) for each in parts}) != 1:
        return stmt
    return replace(stmt, body=(parts[0].body[0], *(replace(each, body=each.body[1:]) for each in parts)))


@kernel_pass(needs={"find_roles"}, before={"schedule_loops"})
def check_register_budgets(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Drop the user's `setmaxnreg` requests where the hardware could not grant them, since the block would hang."""
    if context.chip.has("tcgen05"):  # where single warps load and multiply
        kernel = replace(kernel, body=ir.rewrite(kernel.body, _for_all_its_warps))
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
