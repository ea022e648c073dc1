"""Warpgroups issue their products one after another, so that one's arithmetic meets another's products."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.barrier_ids import BarrierIds
from glasstile.diagnostics import Location
from glasstile.isa.chips import WARPGROUP


class Turns:
    """Each warpgroup waits at its own barrier to `take` its turn, and the one before arrives there to `give` it."""

    def __init__(self, threads: int, ids: BarrierIds, loc: Location) -> None:
        count, group = threads // WARPGROUP, ir.THREAD // WARPGROUP
        base = min(ids.take(loc) for _ in range(count))

        def barrier(of: ir.Expr | int, wait: bool) -> ir.Barrier:
            return ir.Barrier(
                base + of, 2 * WARPGROUP, wait, "the warpgroups ping-pong at the tensor cores", ping_pong=True, loc=loc
            )

        self.take, self.give = barrier(group, True), barrier((group + 1) % count, False)
        self.start = ir.If(ir.eq(group, count - 1), (barrier(0, False),), loc=loc)
        self.finish = ir.If(ir.eq(group, 0), (barrier(0, True),), loc=loc)


def is_turn(stmt: ir.Stmt) -> bool:
    """Whether it is one of the four statements of `Turns`."""
    inner = stmt.then[0] if isinstance(stmt, ir.If) and len(stmt.then) == 1 else stmt
    return isinstance(inner, ir.Barrier) and inner.ping_pong
