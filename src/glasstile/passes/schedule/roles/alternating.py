"""The code of two consumer warpgroups that take a persistent block's tiles in turn, from one set of rings.

    for tile in blocks(count):
        if tile % 2 == me: take; (wait(full); product; release)...; give; epilogue
        else:              count the slots that the other warpgroup uses

A wait on an mbarrier sees only the parity of its phase, so a warpgroup must not look at a slot while the other has yet
to wait for an earlier use of it. The turn therefore passes only after a tile's last wait, and at once.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.barrier_ids import BarrierIds
from glasstile.analysis.groups import Group
from glasstile.isa.chips import WARPGROUP, Chip
from glasstile.layout import Layout
from glasstile.passes.gemm.plan import MmaPlan
from glasstile.passes.grid.alternate_tiles import CONSUMERS
from glasstile.passes.grid.persistent import Persistence
from glasstile.passes.schedule.model.steps import Acquire

_REASON = "the warpgroups take the block's tiles in turn"


def _acquires(stmt: ir.Stmt) -> bool:
    return any(isinstance(each, Acquire) for each in ir.walk((stmt,)))


def _after_last_wait(body: ir.Body, give: ir.Barrier) -> ir.Body:
    """`body` with `give` once on every path, as early as no `Acquire` can follow it."""
    end = max((at + 1 for at, stmt in enumerate(body) if _acquires(stmt)), default=0)
    if end and isinstance(last := body[end - 1], ir.If):
        return (*body[: end - 1], ir.map_bodies(last, lambda arm: _after_last_wait(arm, give)), *body[end:])
    return (*body[:end], replace(give), *body[end:])


def _moved(layout: Layout | None) -> Layout | None:
    return layout and Layout(layout.shape, layout.dims, layout.threads, layout.first + WARPGROUP)


def _moved_plan(plan: MmaPlan) -> MmaPlan:
    tiling = plan.tiling and replace(plan.tiling, group=Group(WARPGROUP, WARPGROUP))
    return MmaPlan(plan.kind, _moved(plan.c) or plan.c, _moved(plan.a), _moved(plan.b), tiling)


def _on_second_warpgroup(body: ir.Body, common: Collection[ir.Buffer], ids: BarrierIds) -> ir.Body:
    """A copy of the first warpgroup's work, with barriers, fragments and all but the `common` tiles of its own."""
    barriers: dict[int | None, int] = {}

    def rule(stmt: ir.Stmt) -> ir.Stmt:
        match stmt:
            case ir.Parallel():
                return replace(stmt, layout=_moved(stmt.layout))
            case ir.Gemm():
                return replace(stmt, plan=_moved_plan(stmt.plan))
            case ir.Barrier(ping_pong=False):
                if (number := ir.as_int(stmt.id)) not in barriers:
                    barriers[number] = ids.take(stmt.loc)
                return replace(stmt, id=barriers[number])
        return replace(stmt)

    own = {
        each: replace(each, layout=_moved(each.layout) if each.scope is ir.Scope.FRAGMENT else each.layout)
        for each in ir.buffers_in(body)
        if each.base is None and each.scope in (ir.Scope.FRAGMENT, ir.Scope.SHARED) and each not in common
    }
    moved = ir.substitute(ir.rewrite(body, rule), {ir.THREAD: ir.THREAD - WARPGROUP})
    return ir.with_fresh_vars(ir.replace_buffers(moved, own))


def alternating_work(
    kernel: ir.Kernel,
    body: ir.Body,
    lower: Callable[[ir.Body], ir.Body],
    skip: ir.Body,
    common: Collection[ir.Buffer],
    persistence: Persistence,
    chip: Chip,
) -> list[ir.Body]:
    """Return all the work of each warpgroup. Each waits for its turn at a barrier of its own, where the other arrives.

    `body` is one tile's work, which `lower` puts on mbarriers. `skip` only counts that tile's slots.
    """
    ids, loc = BarrierIds(kernel, chip), kernel.loc
    numbers = [ids.take(loc) for _ in range(CONSUMERS)]

    def turn(of: int, wait: bool) -> ir.Barrier:
        return ir.Barrier(numbers[of % CONSUMERS], CONSUMERS * WARPGROUP, wait, _REASON, ping_pong=True, loc=loc)

    def work(me: int) -> ir.Body:
        mine = lower((turn(me, True), *_after_last_wait(body, turn(me + 1, False))))
        mine = _on_second_warpgroup(mine, common, ids) if me else mine
        trip = ir.Var("tile")
        either = ir.If(ir.eq(trip % CONSUMERS, me), mine, ir.with_fresh_vars(ir.rewrite(skip, replace)), loc=loc)
        start = (turn(0, False),) if me else ()
        last_turn = ir.If(ir.eq(persistence.trips % CONSUMERS, me), (turn(me, True),), loc=loc)
        return (*start, *persistence.over_tiles((either,), trip), last_turn)

    return [work(me) for me in range(CONSUMERS)]
