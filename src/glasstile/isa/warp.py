"""Warp operations that every chip has in some form. `lower_warp_ops` turns them into a chip's own instructions."""

from __future__ import annotations

from glasstile import ir
from glasstile.diagnostics.frozen import frozen


def _among(lanes: int | None) -> str:
    return f".among{lanes}" if lanes else ""


@frozen
class Shuffle(ir.Instruction):
    """`(value, lane[, mask]) -> value` of any type. Without a mask the whole warp takes part.

    `mode` is `index`, `up`, `down` or `xor`, within groups of `width` lanes, by default the whole warp.
    With `lanes`, each so many lanes of a wider warp act as a warp of their own, and a uint32 mask holds for each.
    """

    mode: str
    width: int | None = None
    lanes: int | None = None
    name = "shuffle"
    warp_wide = lane_exchange = True

    def __str__(self) -> str:
        return f"shuffle.{self.mode}" + (f".{self.width}" if self.width else "") + _among(self.lanes)


@frozen
class SyncWarp(ir.Instruction):
    """`([mask])`: a barrier among the lanes of a warp, which orders their memory accesses."""

    name = "sync_warp"
    warp_wide = orders = True


@frozen
class Vote(ir.Instruction):
    """`(predicate[, mask]) -> result`: a uint64 with a bit per lane for `ballot`, a bool for `any`, `all` and `uni`."""

    mode: str
    name = "vote"
    warp_wide = lane_exchange = True

    def __str__(self) -> str:
        return f"vote.{self.mode}"


@frozen
class Match(ir.Instruction):
    """`(value[, mask]) -> uint32`: the lanes whose value has the same bits; for `all`, 0 unless all have."""

    mode: str
    name = "match"
    warp_wide = lane_exchange = True

    def __str__(self) -> str:
        return f"match.{self.mode}"


@frozen
class ActiveMask(ir.Instruction):
    """`-> uint64`: the lanes that happen to execute it together."""

    name = "activemask"
    warp_wide = True


@frozen
class WarpReduce(ir.Instruction):
    """`(value[, mask]) -> value`: every lane gets the `add`, `min`, `max`, `and`, `or` or `xor` of all of them.

    `lanes` is as in `Shuffle`.
    """

    op: str
    lanes: int | None = None
    name = "warp_reduce"
    warp_wide = lane_exchange = True

    def __str__(self) -> str:
        return f"warp_reduce.{self.op}{_among(self.lanes)}"


@frozen
class DotBytes(ir.Instruction):
    """`(a, b, c) -> int32`: `c` plus the dot product of the four bytes of two uint32 words, within one lane."""

    a_signed: bool
    b_signed: bool
    name = "dot_bytes"
    pure = True

    def __str__(self) -> str:
        return f"dot_bytes.{'us'[self.a_signed]}8.{'us'[self.b_signed]}8"
