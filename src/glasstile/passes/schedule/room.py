"""How a block's shared memory is shared out between the rings and the staging of results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from glasstile import ir
from glasstile.analysis.blocks import depends_on_block_order
from glasstile.diagnostics import remark
from glasstile.passes.context import Context
from glasstile.passes.epilogue.staging import Result, find_results, with_staging
from glasstile.passes.schedule.protocol import streams

Stages = dict[ir.Buffer, int]

_DEEPEST = 8
_DEEP_ENOUGH = 4  # stages that cover a miss in L2; to get them, a long loop accepts a result in pieces
_LONG_TRIPS = 16
_PIECES = (2, 4)


def may_deepen(kernel: ir.Kernel, context: Context) -> bool:
    """Blocks that wait for each other may need to fit on the chip all at once."""
    return context.options.deepen_rings and not depends_on_block_order(kernel)


@dataclass(frozen=True)
class Room:
    """`kernel` stages its results in `pieces`, or as the user wrote it if that is 0."""

    kernel: ir.Kernel
    stages: Stages
    pieces: int = 0


class Rooms:
    def __init__(self, kernel: ir.Kernel, stages: Stages, context: Context) -> None:
        self.written = Room(kernel, stages)
        self.results: list[Result] = find_results(kernel, context)
        rings = {root for root, count in stages.items() if count > 1}
        loops = [stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.For) and stmt.stages]
        self.trips = 0  # of the longest loop, if deeper rings may help
        if may_deepen(kernel, context) and all(streams(loop, rings, context) for loop in loops):
            self.trips = max((ir.as_int(loop.extent) or _LONG_TRIPS for loop in loops), default=0)

    def _options(self) -> Iterator[tuple[int, int]]:
        """Depths and pieces, best first."""
        asked = max(self.written.stages.values())
        pieces = [count for count in _PIECES if any(each.splits_into(count) for each in self.results)]
        for depth in range(max(min(self.trips // 2, _DEEPEST), asked), asked - 1, -1):
            yield depth, 1
            if depth == asked or (depth <= _DEEP_ENOUGH and self.trips >= _LONG_TRIPS):
                yield from ((depth, count) for count in pieces)

    def best(self, fits: Callable[[Room], bool]) -> Room | None:
        kernel, asked = self.written.kernel, self.written.stages
        deepest = max(asked.values())
        for depth, pieces in self._options():
            stages = {root: depth if count == deepest else count for root, count in asked.items()}
            if fits(room := Room(with_staging(kernel, self.results, pieces), stages, pieces)):
                return room
        return self.written if fits(self.written) else None

    def describe(self, room: Room) -> None:
        if room.stages != self.written.stages:
            message = f"the rings have {max(room.stages.values())} stages, since no other block needs the room"
            remark("pipeline", "more-stages", message, room.kernel.loc)
        for each in self.results:
            name, loc = each.dst.buffer.name, each.loop.loc
            if room.pieces > 1 and each.splits_into(room.pieces):
                remark(
                    "result",
                    "staged-result",
                    f"`{name}` passes through shared memory in {room.pieces} pieces, to save room",
                    loc,
                )
            elif each.copy is None and room.pieces:
                remark(
                    "result", "staged-result", f"`{name}` passes through shared memory, so that TMA can store it", loc
                )
            elif each.copy is None:
                remark(
                    "result",
                    "unstaged-result",
                    f"each lane stores its own part of `{name}`: no room to stage it",
                    loc,
                    slow=True,
                )
