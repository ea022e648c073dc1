"""How a block's shared memory is divided between the rings and the staging of results, under each plan for the grid."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from glasstile import ir
from glasstile.analysis.blocks import depends_on_block_order
from glasstile.analysis.cost import total_cycles
from glasstile.analysis.resources import Budget, budget_with_gathers, choose_budget
from glasstile.diagnostics import collect_remarks, remark
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.chips import WARPGROUP
from glasstile.passes.context import Context
from glasstile.passes.epilogue.staging import Result, describe_staging, find_results, with_staging
from glasstile.passes.epilogue.tma_stores import with_tma_stores
from glasstile.passes.grid import persistent
from glasstile.passes.grid.alternate_tiles import CONSUMERS
from glasstile.passes.grid.plans import Scheduled, persistent_plans
from glasstile.passes.memory.allocate import plan_shared
from glasstile.passes.schedule.loads.channels import ProducerLoads
from glasstile.passes.schedule.model.steps import Acquire, Channel, LoopSchedule, Release
from glasstile.passes.schedule.ordering.ping_pong import PingPong
from glasstile.passes.schedule.roles.late_operands import describe_late_operands
from glasstile.passes.schedule.roles.split import with_producer

_DEEPEST = 8
_DEEP_ENOUGH = 4  # stages that cover a miss in L2; to get them, a long loop accepts a result in pieces
_LONG_TRIPS = 16
_PIECES = range(2, 6)
_ANY_BUDGET = Budget(1, WARPGROUP, 0, False)  # for a trial, whose shared memory does not depend on it


@frozen
class Expanded:
    """`source` with each pipelined loop replaced by the expansion of its schedule, as `kernel`."""

    source: ir.Kernel
    kernel: ir.Kernel
    channels: list[Channel]
    schedules: list[LoopSchedule]
    ping_pong: PingPong | None

    @property
    def depths(self) -> dict[Channel, int]:
        return {channel: channel.depth for channel in self.channels}

    def budget(self, shared_bytes: int, context: Context) -> Budget | None:
        """`None` if the producer is to gather, and the consumers cannot spare it the registers."""
        choose = budget_with_gathers if any(channel.gathered for channel in self.channels) else choose_budget
        return choose(self.kernel, shared_bytes, context.chip)

    def shared_bytes(self, context: Context) -> int:
        """What a block needs if it is not persistent and stages no result."""
        trial = (
            with_producer(self.kernel, self.depths, None, None, _ANY_BUDGET, context.chip)
            if self.channels
            else self.kernel
        )
        return plan_shared(trial, context)[1]


def may_deepen(kernel: ir.Kernel, context: Context) -> bool:
    """Blocks that wait for each other may need to fit on the chip all at once."""
    return context.options.deepen_rings and not depends_on_block_order(kernel)


def _depths_and_pieces(
    expanded: Expanded, splits: list[int], tiles: int, context: Context
) -> Iterator[tuple[int, int]]:
    """Best first. Only loops of nothing but loads and products are known to gain from more stages than they ask for.

    The rings serve so many `tiles` at a time.
    """
    asked, trips = max(expanded.depths.values()), 0
    if may_deepen(expanded.source, context) and all(
        each.in_flight and not each.pinned and not total_cycles(tuple(s.stmt for s in each.steps), context.chip).threads
        for each in expanded.schedules
    ):
        trips = max((ir.as_int(each.loop.extent) or _LONG_TRIPS for each in expanded.schedules), default=0)
    for depth in range(max(min(trips * tiles // 2, _DEEPEST), asked), asked - 1, -1):
        yield depth, 1
        if depth == asked or (depth <= _DEEP_ENOUGH and trips >= _LONG_TRIPS):
            yield from ((depth, count) for count in splits)
    yield asked, 0


class _Division(NamedTuple):
    """A kernel with its roles, and the choices that it was made with. With 0 `pieces`, no result is staged."""

    kernel: ir.Kernel
    depths: dict[Channel, int]
    pieces: int
    persistence: persistent.Persistence | None


def _held_by_loops(expanded: Expanded) -> list[Channel]:
    """Return the channels of one slot that are loaded ahead of a loop and read in it, such as attention's queries.

    With a second slot, a persistent block loads them for its next tile while that loop still runs.
    """
    single = [each for each in expanded.channels if each.depth == 1]
    loops = [each.loop for each in expanded.schedules] if single else []
    held = ir.roots_read(*loops) - ir.roots_written(*loops)
    return [each for each in single if any(ring.root in held for ring in each.rings)]


def _needed_bytes(result: ir.Kernel, expanded: Expanded, context: Context) -> int:
    """A tile that a loop stores by TMA cannot lend its memory to the results after the loop."""
    written = ir.roots_written(*(step.stmt for each in expanded.schedules for step in each.steps))
    if any(root.scope is ir.Scope.GLOBAL for root in written):
        with collect_remarks():
            result = with_tma_stores(result, context)
    return plan_shared(result, context)[1]


def _best_fit(
    expanded: Expanded,
    results: list[Result],
    persistence: persistent.Persistence | None,
    budget: Budget,
    context: Context,
) -> _Division | None:
    """Return the best division of shared memory that fits. Without `persistence`, the plainest is taken to."""
    chip, kernel, asked = context.chip, expanded.kernel, expanded.depths
    limit, deepest = chip.shared_limit_bytes(budget.blocks), max(asked.values())
    splits = [count for count in _PIECES if any(each.splits_into(count) for each in results)]
    tiles = CONSUMERS if persistence and persistence.alternates else 1
    ahead = dict.fromkeys(_held_by_loops(expanded), 2) if persistence and context.options.next_tile_early else {}
    for depth, pieces in _depths_and_pieces(expanded, splits, tiles, context):
        in_loops = {channel: depth if count == deepest else count for channel, count in asked.items()}
        # A persistent block's producer fills the rings while the last tile's results leave.
        by_line = {(each.loop.loc, each.dst.buffer): each for each in results}
        beside = sum(each.staged_bytes(pieces) * tiles for each in by_line.values()) if persistence else 0
        is_plainest = not pieces and not persistence
        for depths in (in_loops | ahead, in_loops) if ahead else (in_loops,):
            rings_bytes = sum(ring.root.size_bytes * depths[each] for each in depths for ring in each.rings)
            if rings_bytes + beside <= limit or is_plainest:
                staged = with_staging(kernel, results, pieces) if pieces else kernel
                staged = persistence.stream.applied(staged) if persistence and persistence.stream else staged
                result = with_producer(staged, depths, expanded.ping_pong, persistence, budget, chip)
                if is_plainest or _needed_bytes(result, expanded, context) <= limit:
                    return _Division(result, depths, pieces, persistence)
    return None


def _for_the_grid(expanded: Expanded) -> Scheduled:
    channels, schedules = expanded.channels, expanded.schedules
    return Scheduled(
        expanded.source,
        expanded.kernel,
        [ring.root for each in channels for ring in each.rings if each.depth > 1 and ring.buffer not in each.gathered],
        any(each.gathered for each in channels),
        any(each.is_rotated and not each.staggered for each in schedules),
        [None if each.early or each.is_rotated else each.loop.var for each in schedules],
        {stmt for stmt in expanded.kernel.body if any(isinstance(s, Acquire | Release) for s in ir.walk((stmt,)))},
    )


def with_roles(
    expanded: Expanded, budget: Budget, loads: ProducerLoads, context: Context
) -> tuple[ir.Kernel, dict[Channel, int]]:
    """Return the kernel with its producer, and the final depths."""
    kernel, asked, results = expanded.kernel, expanded.depths, find_results(expanded.kernel, context)
    plans = itertools.chain(persistent_plans(_for_the_grid(expanded), budget, context), [(None, budget)])
    divisions = (_best_fit(expanded, results, *plan, context) for plan in plans)
    result, depths, pieces, persistence = next(filter(None, divisions))
    names = ", ".join(
        f"`{ring.root.name}` in {n} stage{'s' * (n > 1)}" for channel, n in depths.items() for ring in channel.rings
    )
    if any(channel.gathered for channel in depths):
        remark("producer", "producer", f"a producer warpgroup loads {names}, with `cp.async` for gathers", kernel.loc)
    else:
        remark("producer", "producer", f"a producer warp loads {names} by TMA", kernel.loc)
    early = [each for each in _held_by_loops(expanded) if depths[each] > 1]
    for ring in (ring for channel in early for ring in channel.rings):
        message = f"`{ring.root.name}` has a second slot, so the next tile's is loaded while this tile's loop runs"
        remark("persistent", "next-tile-early", message, ring.root.loc)
    if any(depths[each] != asked[each] for each in asked if each not in early):
        message = f"the rings have {max(depths.values())} stages, since no other block needs the shared memory"
        remark("pipeline", "more-stages", message, kernel.loc)
    describe_staging(kernel, results, pieces, context)
    if persistence is not None:
        persistent.describe(persistence, context)
        if context.options.next_tile_early:
            cramped = [ring.root for each in _held_by_loops(expanded) if each not in early for ring in each.rings]
            describe_late_operands(persistence, loads, cramped, context.chip)
    return result, depths
