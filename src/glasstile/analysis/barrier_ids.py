"""The hardware barriers of a block, shared out among the groups that need one."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.groups import Group
from glasstile.arith import Facts, walk_with_facts
from glasstile.diagnostics import CompileError, Location
from glasstile.isa.chips import Chip
from glasstile.isa.warp import SyncWarp


class BarrierIds:
    """Barrier 0 is the whole block's. Others are taken from the top, since users number theirs from the bottom."""

    def __init__(self, kernel: ir.Kernel, chip: Chip) -> None:
        self.chip, self.threads = chip, kernel.threads
        used = {0}
        for stmt, facts in walk_with_facts(kernel.body, Facts.of(kernel)):
            if isinstance(stmt, ir.Barrier):
                low, high = facts.bounds(stmt.id)
                used.update(range(max(low, 0), min(high + 1, chip.barriers)))
        self.free = [each for each in range(chip.barriers) if each not in used]
        self.taken: dict[Group, int] = {}

    def take(self, *locations: Location) -> int:
        if not self.free:
            message = f"these threads need a barrier of their own, and {self.chip} has none left"
            raise CompileError("barrier", message, *locations, fix="let the whole block run these lines")
        return self.free.pop()

    def barrier(self, group: Group, reason: str, *between: Location) -> ir.Body:
        """What makes the threads of `group` wait for each other, at the last of the locations."""
        loc, warp = between[-1], self.chip.warp_size
        if group.count == self.threads:
            return (ir.Barrier(reason=reason, between=between, loc=loc),)
        if group.count == 1:
            return ()
        if group.first // warp == (group.first + group.count - 1) // warp:
            lanes = ir.Const((1 << group.count) - 1 << group.first % warp, ir.unsigned(warp))
            return (ir.Call(SyncWarp(), (lanes,), loc=loc),)
        if group.first % warp or group.count % warp:
            message = (
                f"threads {group.first} to {group.first + group.count - 1} need a barrier, and are not whole warps"
            )
            raise CompileError("barrier", message, *between, fix=f"start and end the range at a multiple of {warp}")
        if group not in self.taken:
            self.taken[group] = self.take(*between)
        return (ir.Barrier(self.taken[group], group.count, reason=reason, between=between, loc=loc),)
