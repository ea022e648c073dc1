"""An access as the race checker sees it: who made it, when, and to which bytes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from glasstile import ir
from glasstile.diagnostics import Location
from glasstile.isa.machine import Array
from glasstile.sim.state import threadsets
from glasstile.sim.state.arrays import greatest, least
from glasstile.sim.state.clocks import Clocks, Kind, Knowledge

if TYPE_CHECKING:
    from glasstile.sim.state.storage import BoundBuffer

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class ProgramPoint:
    """Where a step stands. `group` is a set of the block's threads, and `scope` what the strands hold there."""

    stmt: ir.Stmt
    loc: Location
    group: int
    scope: tuple[Any, ...]
    loops: tuple[str | None, ...]  # the enclosing serial loops' names, for those that the user wrote
    unordered: tuple[str, str] | None = None  # in a loop that gets no implicit barriers: why, and what to do


def describe_loops(site: ProgramPoint, path: tuple[int, ...]) -> list[str]:
    counts = [str(count) for name, count in zip(site.loops, path[1::2]) if name is not None]
    return [f"iteration {counts[0] if len(counts) == 1 else '(' + ', '.join(counts) + ')'}"] if counts else []


class Use(Enum):
    READ = "reads"
    WRITE = "writes"
    UPDATE = "updates atomically"
    PEEK = "reads atomically"

    __hash__ = object.__hash__  # an enum's own is written in Python, and these key the checker's tables

    @property
    def mode(self) -> ir.Mode:
        return {Use.READ: ir.Mode.READ, Use.WRITE: ir.Mode.WRITE}.get(self, ir.Mode.ATOMIC)


class Agent(NamedTuple):
    """Who accesses. An agent has `lanes`, which are threads, the iterations of a `Parallel`, or just one.

    column      Its clock column. If the lanes are threads, that of the first, and the others follow.
    bits        The threads whose knowledge it starts from.
    iterations  Set if the lanes are iterations: the tick at which the `Parallel` began, and its extents.
    engine      What does it, if it runs beside the threads.
    proxy       It is ordered after ordinary accesses only through a proxy fence.
    first_lane  If the lanes are threads, the first one's index in its block.
    team        If set, each aligned run of this many threads makes the access as one, once all have come to it.
    """

    column: int
    bits: int
    lanes: int = 1
    per_thread: bool = False
    iterations: tuple[int, tuple[int, ...]] | None = None
    engine: str = ""
    proxy: bool = False
    first_lane: int = 0
    team: int = 0


def describe_lane(agent: Agent, lane: int) -> str:
    """Return words for one lane of an agent whose lanes are threads or iterations."""
    if agent.iterations is None:
        return f"thread {agent.first_lane + lane}"
    index = ", ".join(map(str, ir.unravel(lane, agent.iterations[1])))
    return f"parallel index ({index})"


class Footprint:
    """`width` bytes from each of `starts`, and the agent's lane that touches each, if it has several."""

    __slots__ = ("_cells", "_granule", "alignment", "high", "lanes", "low", "starts", "width")

    def __init__(self, starts: Array, width: int, lanes: Array | None = None, alignment: int | None = None) -> None:
        self.starts, self.width, self.lanes = starts, width, lanes
        self.low, self.high = least(starts), greatest(starts) + width
        spread = alignment or int(np.bitwise_or.reduce(starts)) | width
        self.alignment = spread & -spread
        self._granule = 0

    @staticmethod
    def covering(starts: Array, width: int) -> Footprint:
        """Return the same bytes as `width` from each of `starts`, in pieces that are as wide as can be."""
        starts = np.unique(starts)
        breaks = np.flatnonzero(np.diff(starts) != width) + 1
        run = int(np.gcd.reduce(breaks, initial=len(starts)))
        return Footprint(starts[::run].copy(), width * run)

    def cells(self, granule: int) -> slice | Array:
        """Return its cells of `granule` bytes, entry by entry."""
        if granule != self._granule:
            self._granule, count = granule, self.width // granule
            if len(self.starts) == 1:
                self._cells: slice | Array = slice(self.low // granule, self.high // granule)
            else:
                first = self.starts >> granule.bit_length() - 1
                self._cells = first if count == 1 else (first[:, None] + np.arange(count)).ravel()
        return self._cells

    def lanes_at(self, entries: Array) -> Array:
        return np.zeros(len(entries), np.int64) if self.lanes is None else self.lanes[entries]

    def only(self, entries: Array) -> Footprint:
        lanes = None if self.lanes is None else self.lanes[entries]
        return Footprint(self.starts[entries], self.width, lanes, self.alignment)

    def distinct(self) -> Footprint:
        """Return it with each lane at each address only once."""
        lanes = self.lanes_at(np.arange(len(self.starts)))
        order = np.lexsort((self.starts, lanes))
        repeats = np.flatnonzero((np.diff(lanes[order]) == 0) & (np.diff(self.starts[order]) == 0))
        return self.only(np.delete(order, repeats))


class Event:
    """One access by all the lanes of an agent."""

    __slots__ = (
        "agent",
        "block",
        "cluster",
        "first_thread",
        "path",
        "place",
        "seen_by",
        "serial",
        "site",
        "time",
        "use",
    )

    def __init__(
        self,
        agent: Agent,
        use: Use,
        place: BoundBuffer,
        site: ProgramPoint,
        path: tuple[int, ...],
        block: tuple[int, int, int],
        first_thread: int,
        clocks: Clocks,
    ) -> None:
        self.agent, self.use, self.place = agent, use, place
        self.site, self.path, self.block, self.first_thread = site, path, block, first_thread
        self.cluster, self.time = clocks.cluster, clocks.tick()
        self.serial = next(_serials)  # `time` counts within one cluster only
        self.seen_by = -1  # the serial of the last row that was found to know all of it

    def _column(self, clocks: Clocks, proxy: bool) -> int:
        column = self.agent.column
        if not proxy or column >= Kind.FENCED * clocks.threads:
            return column
        is_global = self.place.buffer.scope is ir.Scope.GLOBAL
        return column + (Kind.FENCED_GLOBAL if is_global else Kind.FENCED) * clocks.threads

    def known(self, clocks: Clocks, row: Knowledge, proxy: bool = False) -> bool:
        """Whether `row` has all of this event in its past."""
        if self.seen_by == row.serial and not proxy:
            return True
        agent = self.agent
        column = self._column(clocks, proxy) if proxy else agent.column
        times = clocks.times_of(row, self.cluster)
        if agent.per_thread:
            latest = least(times[column:][threadsets.members(agent.bits >> column % clocks.threads)])
        else:
            latest = times.item(column)
        if latest < self.time:
            return False
        self.seen_by = row.serial
        return True

    def precedes(self, clocks: Clocks, lanes: Array, later: Event, later_lanes: Array, proxy: bool) -> Array:
        """Return, for each pair of lanes, whether this event's is ordered before that of `later`."""
        mine, theirs = self.agent, later.agent
        columns = self._column(clocks, proxy) + lanes * mine.per_thread
        if theirs.per_thread:
            threads = theirs.column % clocks.threads + later_lanes
            known = clocks.known_to(threads, self.cluster, columns)
            if (team := mine.team or theirs.team) and mine.per_thread and self.cluster == later.cluster:
                known[columns // team == threads // team] = self.time
        else:
            known = clocks.times_of(clocks.view(theirs.bits), self.cluster)[columns]
        if mine.iterations and mine.iterations == theirs.iterations and self.cluster == later.cluster:
            return lanes == later_lanes
        return known >= self.time
