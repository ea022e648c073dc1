"""Persistent blocks stay on their multiprocessors and take up tile after tile, alone or in pairs that share loads."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import field, replace

from glasstile import ir
from glasstile.analysis.blocks import block_count, depends_on_block_order, observes_blocks, sloping_axis, uneven_axes
from glasstile.diagnostics import Location, remark
from glasstile.diagnostics.frozen import frozen
from glasstile.passes.context import Context
from glasstile.passes.grid.multicast import Multicast, best_pairing, describe_multicast, pairs_small_grid
from glasstile.passes.grid.order import TileOrder, cache_order, renumbered
from glasstile.passes.grid.stream_k import StreamK, Tail, describe_stream_k
from glasstile.passes.grid.uneven_tiles import UnevenTiles
from glasstile.passes.lower.tma import CLUSTER


@frozen
class Persistence:
    """How the tiles of `kernel`'s grid are shared out among `blocks` blocks on each multiprocessor.

    `shared` holds the tiles that the two blocks of a cluster load for each other. Along an axis of odd or unknown
    length, two tiles with consecutive numbers may not be neighbours, so `shares` and `paired` are then variables.
    A block that `alternates` has two consumer warpgroups, which take its tiles in turn.
    With a `stream`, the blocks that have no tile in the last wave share those of the others.
    Tiles that are `uneven` have an order of their own, and none of those choices but the warpgroups in turn.
    """

    kernel: ir.Kernel
    order: TileOrder
    blocks: int = 1
    shared: frozenset[ir.Buffer] = frozenset()
    alternates: bool = False
    stream: StreamK | None = None
    uneven: UnevenTiles | None = None
    _shares: ir.Var = field(default_factory=lambda: ir.Var("shares", ir.BOOL))
    _paired: ir.Var = field(default_factory=lambda: ir.Var("paired", ir.BOOL))

    def __post_init__(self) -> None:
        assert self.uneven is None or (self.blocks == 1 and not self.shared and self.stream is None)

    def _is_even(self, extent: ir.Expr) -> bool:
        return (ir.as_int(extent) or 1) % CLUSTER == 0

    @property
    def shares(self) -> ir.Expr:
        """Whether the other block of the cluster is on the neighbouring tile."""
        return ir.TRUE if not self.shared or self._is_even(self.kernel.grid[self.order.fast]) else self._shares

    @property
    def paired(self) -> ir.Expr:
        """Whether the other block of the cluster has a tile at all."""
        return ir.TRUE if not self.shared or any(map(self._is_even, self.kernel.grid)) else self._paired

    @property
    def multicast(self) -> Multicast:
        return Multicast(self.shared, self.shares, self.paired)

    @property
    def grid(self) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
        """The blocks to launch."""
        total, parts = block_count(self.kernel), 2 if self.stream else 1
        if self.shared:
            pairs = ir.minimum(ir.ceildiv(total, CLUSTER) * parts, ir.maximum(ir.SM_COUNT // CLUSTER, 1) * self.blocks)
            return pairs * CLUSTER, ir.ONE, ir.ONE
        return ir.minimum(total * parts, ir.SM_COUNT * self.blocks), ir.ONE, ir.ONE

    @property
    def trips(self) -> ir.Expr:
        """The number of tiles that this block takes."""
        if self.uneven is not None:
            return self.uneven.trips
        own = ir.ceildiv(block_count(self.kernel) - ir.BLOCK[0], self.grid[0])
        if (tail := self._tail) is None:
            return own
        helped = ir.ceildiv(tail.tiles - (ir.BLOCK[0] - tail.owners), tail.helpers)
        return own + ir.select(tail.is_shared & (tail.owners <= ir.BLOCK[0]), helped, 0)

    @property
    def _tail(self) -> Tail | None:
        if self.stream is None:
            return None
        return self.stream.tail(block_count(self.kernel), ir.maximum(self.grid[0], 1), CLUSTER if self.shared else 1)

    def with_stream(self, stream: StreamK) -> Persistence:
        tail = replace(self, stream=stream)._tail
        assert tail is not None
        return replace(self, stream=replace(stream, is_used=tail.is_shared if stream.host_knows_extent else ir.TRUE))

    def _number(self, trip: ir.Var) -> tuple[ir.Body, ir.Expr]:
        """Return the running number of the block's tile, with the statements that name it and its stretch, if any."""
        workers = self.grid[0]
        number = trip * workers + ir.BLOCK[0]
        if self.stream is None or (tail := self._tail) is None:
            return (), number
        helped, name = trip - tail.first // workers, ir.Var("number")
        helping = tail.first + helped * tail.helpers + ir.BLOCK[0] - tail.owners
        value = ir.select((helped >= 0) & (tail.owners <= ir.BLOCK[0]), helping, number)
        named = ir.Let(name, value, loc=self.kernel.loc), ir.Assume(name >= 0, loc=self.kernel.loc)
        return (*named, *self.stream.named(name, tail)), name

    def over_tiles(self, body: ir.Body, trip: ir.Var | None = None) -> ir.Body:
        """The loop in which one role of a block runs `body` for each of the block's tiles, which `trip` counts."""
        kernel, total, trip = self.kernel, block_count(self.kernel), ir.Var("tile") if trip is None else trip
        if self.uneven is not None:
            return self.uneven.over_tiles(body, trip)
        numbered, number = self._number(trip)
        partner = number + 1 - ir.BLOCK[0] % CLUSTER * 2
        mine, theirs = (self.order.coordinates(each, kernel.grid) for each in (number, partner))
        alike = ir.all_of([ir.eq(mine[var], theirs[var]) for var in ir.BLOCK if var is not ir.BLOCK[self.order.fast]])
        values = {self.paired: partner < total, self.shares: (partner < total) & alike}
        used = ir.free_vars(body)
        named = [
            ir.Let(var, value, loc=kernel.loc)
            for var, value in values.items()
            if isinstance(var, ir.Var) and var in used
        ]
        body = renumbered(kernel, body, mine)
        return (ir.For(trip, self.trips, (*numbered, *named, *body), over_blocks=True, loc=kernel.loc),)


def _refuse(why: str, loc: Location, slow: bool) -> None:
    remark("persistent", "not-persistent", f"blocks are not persistent: {why}", loc, slow=slow)


def plan_persistence(
    kernel: ir.Kernel,
    multi_buffered: Collection[ir.Buffer],
    blocks: int,
    computes: bool,
    context: Context,
    any_size: bool = False,
) -> Persistence | None:
    """Return the plan for a persistent grid, or leave a remark that says why there is none.

    `blocks` share a multiprocessor, and the producer loads the `multi_buffered` tiles more than one step ahead.
    A kernel that `computes` is limited by its arithmetic, and does not persist only for the sake of multicast.
    With `any_size`, a grid of one wave may persist too.
    """
    options, chip, total, loc = context.options, context.chip, ir.as_int(block_count(kernel)), kernel.loc
    uneven, pairing = uneven_axes(kernel), best_pairing(kernel, multi_buffered)
    for_pairs = pairing is not None and not (uneven or computes) and pairs_small_grid(kernel, context)
    least = 0 if any_size else 1 if for_pairs else chip.sm_count * (2 * blocks - 1)
    if not options.persistent:
        _refuse("it is switched off", loc, False)
    elif blocks > 1 and not any_size and (uneven or computes or not pairing):
        _refuse("several share a multiprocessor, and hide each other's start and end", loc, False)
    elif total is not None and not least < total < 1 << 31:
        _refuse(f"the grid has {total} blocks", loc, False)
    elif depends_on_block_order(kernel) or observes_blocks(kernel):
        _refuse("they wait for each other, print, or ask the hardware for their index; do without that", loc, True)
    elif not uneven:
        if options.multicast and pairing is not None:
            return Persistence(kernel, cache_order(kernel, chip, pairing.axis), blocks, pairing.roots)
        return Persistence(kernel, cache_order(kernel, chip), blocks)
    elif options.balance_tiles and (slope := sloping_axis(kernel)) is not None:
        tiles = UnevenTiles(kernel, slope, chip.sm_count, options.fill_last_round)
        return Persistence(kernel, TileOrder(slope.axis), uneven=tiles)
    else:
        _refuse("they differ in their amount of work, which the hardware balances better", loc, False)
    return None


def describe(persistence: Persistence, context: Context) -> None:
    loc, pairs = persistence.kernel.loc, ", long ones in turn with short ones" * bool(persistence.uneven)
    remark("persistent", "persistent", f"blocks stay on their multiprocessors and take up tile after tile{pairs}", loc)
    if persistence.uneven is not None and persistence.uneven.singles:
        remark("persistent", "filled-last-round", "the last tiles go singly and longest first, to end together", loc)
    if persistence.alternates:
        message = "two warpgroups take the tiles in turn, so that one's epilogue runs beside the other's products"
        remark("persistent", "alternate-tiles", message, loc)
    if persistence.stream is not None:
        describe_stream_k(persistence.stream)
    describe_multicast(persistence.shared, loc, context)
