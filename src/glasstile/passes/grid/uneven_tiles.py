"""How persistent blocks share out tiles whose work grows steadily along one axis, as under a causal mask.

A long tile and a short one make a pair, and all pairs take the same time. But a last round of pairs would leave blocks
idle for that long. So the tiles of the last few rounds go singly and longest first, to and fro over the blocks:

    block        0     1     2
    pairs      6+1   5+2   4+3
    singles      6     6     5      ->
                 4     4     5      <-
                 3     3     2      ->
                 1     1     2      <-

Only the last rounds are sorted, since that spreads a wave over more heads, which then share less in L2.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from glasstile import ir
from glasstile.analysis.blocks import Slope, block_count
from glasstile.diagnostics.frozen import frozen
from glasstile.passes.grid.order import renumbered


class _Share(NamedTuple):
    """The first `lines` along the slope go in pairs, of which this block takes `paired_trips` tiles.

    The first `ahead` blocks have one more pair than the others, in place of their first single.
    """

    lines: ir.Expr
    paired_trips: ir.Expr
    ahead: ir.Expr
    trips: ir.Expr


@frozen
class UnevenTiles:
    """The tiles of `kernel`, for a block on each multiprocessor. Without `singles` all go in pairs.

    In a constant grid, the chip's `usual_workers` decide how many go in pairs. Any number gives each tile once.
    """

    kernel: ir.Kernel
    slope: Slope
    usual_workers: int
    singles: bool

    @property
    def _extents(self) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
        """Along the slope, and then along the two other axes."""
        grid, axis = self.kernel.grid, self.slope.axis
        first, second = (extent for at, extent in enumerate(grid) if at != axis)
        return grid[axis], first, second

    def _place(self, turn: ir.Expr) -> ir.Expr:
        return ir.select(ir.eq(turn % 2, 0), ir.BLOCK[0], ir.SM_COUNT - 1 - ir.BLOCK[0])

    def _share(self, name: Callable[[str, ir.Expr], ir.Expr]) -> _Share:
        (length, height, depth), total, block = self._extents, block_count(self.kernel), ir.BLOCK[0]
        workers = ir.SM_COUNT
        per_round = 2 * (workers if total.vars else self.usual_workers)
        in_whole_rounds = ir.maximum(total // per_round - 1, 0) * per_round  # the last of them goes singly too
        lines = name("paired_lines", ir.ceildiv(in_whole_rounds, length) if self.singles else height * depth)
        firsts, seconds = (lines * length + 1) // 2, lines * length // 2
        paired_trips = name("paired_trips", ir.ceildiv(firsts - block, workers) + ir.ceildiv(seconds - block, workers))
        if not self.singles:
            return _Share(lines, paired_trips, ir.ZERO, paired_trips)
        ahead = name("ahead", firsts % workers)
        places = name("places", ahead + total - lines * length)
        turns = places // workers + ir.cast(self._place(places // workers) < places % workers, ir.INT32)
        return _Share(
            lines, paired_trips, ahead, name("tiles", paired_trips + turns - ir.cast(block < ahead, ir.INT32))
        )

    @property
    def trips(self) -> ir.Expr:
        """The number of tiles that this block takes."""
        return self._share(lambda _, value: value).trips

    def over_tiles(self, body: ir.Body, trip: ir.Var) -> ir.Body:
        """The loop in which one role of a block runs `body` for each of the block's tiles, which `trip` counts."""
        (length, height, depth), block, loc = self._extents, ir.BLOCK[0], self.kernel.loc
        named: list[ir.Stmt] = []

        def name(text: str, value: ir.Expr, least: int = 0) -> ir.Expr:
            if isinstance(value, ir.Const):
                return value
            var = ir.Var(text)
            named.extend((ir.Let(var, value, loc=loc), ir.Assume(var >= least, loc=loc)))
            return var

        share = self._share(name)
        once, is_paired = len(named), trip < share.paired_trips if self.singles else ir.TRUE
        turn = name("turn", ir.maximum(trip - share.paired_trips, 0) + ir.cast(block < share.ahead, ir.INT32))
        in_pair, single = (trip // 2 * ir.SM_COUNT + block) * 2 + trip % 2, turn * ir.SM_COUNT + self._place(turn)
        number = name("number", ir.select(is_paired, in_pair, single - share.ahead))
        # Both kinds share one division, which then leaves no reciprocal to be kept in the producer's few registers.
        divisor = name("divisor", ir.select(is_paired, length, height * depth - share.lines), 1)
        slow, fast = name("slow", number // divisor), name("fast", number % divisor)
        # In an odd length, the middle tile of one line pairs with that of the next.
        within = ir.select(ir.eq(slow * length % 2, 0), fast, length - 1 - fast)
        from_longest = ir.select(
            is_paired, ir.select(ir.eq(within % 2, 0), within // 2, length - 1 - within // 2), slow
        )
        line = name("line", ir.select(is_paired, slow, share.lines + fast))
        height = name("height", height, 1)  # so that its division is unsigned, which takes fewer registers
        along = length - 1 - from_longest if self.slope.grows else from_longest
        axes = sorted(ir.BLOCK, key=lambda var: var is not ir.BLOCK[self.slope.axis])
        body = renumbered(self.kernel, body, dict(zip(axes, (along, line % height, line // height))))
        return *named[:once], ir.For(trip, share.trips, (*named[once:], *body), over_blocks=True, loc=loc)
