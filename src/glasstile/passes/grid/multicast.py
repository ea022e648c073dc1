"""Multicast: the two blocks of a cluster take neighbouring tiles, and each loads half of what they have in common."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from glasstile import ir
from glasstile.analysis.blocks import block_count
from glasstile.diagnostics import Location, remark
from glasstile.diagnostics.frozen import frozen
from glasstile.passes.context import Context
from glasstile.passes.grid.order import load_bytes
from glasstile.passes.grid.partial_sums import trip_bytes
from glasstile.passes.lower.tma import CLUSTER, can_multicast

_LONG_BYTES = 1 << 20  # that a loop must load to repay the start and the end of a cluster


@frozen
class Multicast:
    """The two blocks of a cluster load the `roots` for each other, for a tile where `shares` holds.

    Both release each slot to both producers, while `paired` holds: the last tile of an odd number has no partner.
    """

    roots: Collection[ir.Buffer] = ()
    shares: ir.Expr = ir.TRUE
    paired: ir.Expr = ir.TRUE


class Pairing(NamedTuple):
    """Neighbours along this `axis` of the grid load the same data into the `roots`."""

    axis: int
    roots: frozenset[ir.Buffer]


def best_pairing(kernel: ir.Kernel, multi_buffered: Collection[ir.Buffer]) -> Pairing | None:
    """Return the axis along which two neighbours have the most bytes to load in common, if they have any."""
    options = []
    for axis, loads in load_bytes(kernel).items():
        copies = [s for s in ir.walk(kernel.body) if isinstance(s, ir.Copy)]
        apart = {s.dst.buffer.root for s in copies if s not in loads or not can_multicast(s)}
        roots = frozenset(copy.dst.buffer.root for copy in loads).intersection(multi_buffered) - apart
        extent = ir.as_int(kernel.grid[axis])
        if roots and extent != 1:
            # Along an odd axis, some pairs share nothing. One of unknown length may be as short as 1.
            share = 0.49 if extent is None else 1 - extent % CLUSTER / extent
            options.append((share * sum(root.size_bytes for root in roots), axis, roots))
    return Pairing(*max(options, key=lambda option: option[:2])[1:]) if options else None


def pairs_small_grid(kernel: ir.Kernel, context: Context) -> bool:
    """Whether blocks that each have a single tile are to form pairs all the same."""
    loops = (each for each in ir.walk(kernel.body) if isinstance(each, ir.For) and each.stages)
    blocks = ir.as_int(block_count(kernel))
    is_crowded = blocks is None or 2 * blocks > context.chip.sm_count  # fewer do not strain L2
    wanted = context.options.multicast and context.options.multicast_small_grids and is_crowded
    loaded = ((ir.as_int(each.extent) or math.inf) * trip_bytes(each) for each in loops)
    return wanted and any(each >= _LONG_BYTES for each in loaded)


def describe_multicast(roots: Collection[ir.Buffer], loc: Location, context: Context) -> None:
    if roots:
        names = ", ".join(sorted(f"`{root.name}`" for root in roots))
        remark("multicast", "multicast", f"pairs of blocks share the loads of {names}", loc)
    else:
        why = "no neighbours with equal work have one in common" if context.options.multicast else "it is switched off"
        remark("multicast", "no-multicast", f"no load is multicast: {why}", loc)
