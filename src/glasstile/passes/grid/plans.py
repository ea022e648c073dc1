"""The ways in which a kernel with a producer may take up its tiles, best first.

Each needs shared memory of its own, since a persistent block loads one tile while the last one's results leave. So the
scheduler, which divides that memory, takes the first plan that fits, and with none gives each tile a block.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from glasstile import ir
from glasstile.analysis.resources import Budget
from glasstile.diagnostics import collect_remarks, remark
from glasstile.passes.context import Context
from glasstile.passes.grid.alternate_tiles import alternating_budget, refuse_alternation, wants_alternation
from glasstile.passes.grid.persistent import Persistence, plan_persistence
from glasstile.passes.grid.stream_k import plan_stream_k, refuse_stream_k

Plans = Iterator[tuple[Persistence, Budget]]


class Scheduled(NamedTuple):
    """What the choice needs to know of a kernel whose loops are scheduled, as `kernel`, from those of `source`.

    multi_buffered  The tiles that TMA loads more than one step ahead.
    gathers         The producer is a warpgroup that gathers.
    is_rotated      Some work runs a step late, which is where arithmetic limits a loop.
    plain_loops     For each pipelined loop its variable, or `None` if its trips mix the work of several steps.
    ring_users      The statements of `kernel`'s own body that wait for the producer or release a slot.
    """

    source: ir.Kernel
    kernel: ir.Kernel
    multi_buffered: Collection[ir.Buffer]
    gathers: bool
    is_rotated: bool
    plain_loops: list[ir.Var | None]
    ring_users: set[ir.Stmt]

    def persistence(self, blocks: int, context: Context, any_size: bool = False) -> Persistence | None:
        return plan_persistence(self.source, self.multi_buffered, blocks, self.is_rotated, context, any_size)


def _alternating(work: Scheduled, usual: Budget, context: Context) -> Plans:
    if not wants_alternation(work.source, usual.blocks, context):
        return
    with collect_remarks():
        planned = work.persistence(1, context)
    if planned is None:
        refuse_alternation("the blocks are not persistent", work.source.loc, slow=False)  # that has its own remark
    elif (budget := alternating_budget(work.source, work.kernel, work.gathers, context)) is not None:
        yield replace(planned, alternates=True), budget
        why = "two tiles' results do not fit in shared memory; use fewer stages"
        refuse_alternation(why, work.source.loc, slow=True)


def _streamed(work: Scheduled, budget: Budget, context: Context) -> Plans:
    if (stream := plan_stream_k(work.source, budget.blocks, context)) is None:
        return
    with collect_remarks():
        planned = work.persistence(budget.blocks, context, any_size=True)
    stands_alone = any(isinstance(each, ir.For) and each.var is stream.step for each in work.kernel.body)
    if work.plain_loops != [stream.step] or not stands_alone:
        why = "the threads load ahead or run a step late, or another loop is pipelined"
    elif not work.ring_users.isdisjoint(work.kernel.body[stream.parts_of(work.kernel.body)[1] :]):
        why = "the producer loads a tile for the epilogue, and cannot know which block runs that"
    elif planned is None or planned.uneven:
        why = "tiles differ in their amount of work"
    else:
        yield planned.with_stream(stream), budget
        why = "shared memory is too full for persistent blocks; use fewer stages"
    refuse_stream_k(why, stream.loc)


def persistent_plans(work: Scheduled, budget: Budget, context: Context) -> Plans:
    """Yield each plan with its registers. To ask for the next is to say that it did not fit, which leaves a remark."""
    yield from _alternating(work, budget, context)
    yield from _streamed(work, budget, context)
    if (planned := work.persistence(budget.blocks, context)) is not None:
        yield planned, budget
        why = "the next tile's loads and this tile's results do not fit in shared memory together; use fewer stages"
        remark("persistent", "not-persistent", f"blocks are not persistent: {why}", work.source.loc, slow=True)
