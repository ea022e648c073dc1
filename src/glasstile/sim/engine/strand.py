"""A strand: threads that are at the same point of the program, and so run as one array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from glasstile import ir
from glasstile.diagnostics import KernelFault, Location
from glasstile.isa.machine import Array
from glasstile.sim.state import threadsets
from glasstile.sim.state.arrays import expanded, greatest, least, spread
from glasstile.sim.state.clocks import Kind
from glasstile.sim.state.events import Agent, ProgramPoint, describe_lane, describe_loops

if TYPE_CHECKING:
    from glasstile.sim.engine.block import Block

Step = Callable[["Strand"], "bool | None"]  # true if the scheduler must choose who goes on
Value = Callable[["Strand"], Any]


class Stuck(NamedTuple):
    """Why a wait will never end. `related` are other lines to show, with their labels."""

    kind: str
    reason: str
    fix: str
    related: tuple[tuple[Location, str], ...] = ()


class Wait(NamedTuple):
    """A strand is blocked. `explain` is asked if it never wakes."""

    site: ProgramPoint
    explain: Callable[[], Stuck]
    spins_since: int | None = None  # for a loop that polls memory: the launch's `changes`, or -1 if it only yields


class Iterations(NamedTuple):
    """Inside a `Parallel`: its agent, and each lane's iteration and its distance from its lowest replica."""

    agent: Agent | None
    numbers: Any
    replica: Any = None


class Strand:
    """Values broadcast to `shape`, which is `[..., lane]` over `threads`, or a `Parallel`'s extents.

    bits     Its threads, as a set of the cluster's.
    mask     The lanes that are running, or `None` for all.
    path     The first step and the count of each enclosing serial loop. With `pc` it says how far the strand is.
    tainted  The variables that came from never-written values, each with its taint. They are not in `env`.
    taint    That of the expression being evaluated, for each lane: zero, or the number of the line that read it.
             If it is that of one load or variable, `taint_by_byte` may tell its bytes apart.
    gathers  Says whether a strand that is behind must get here before this one goes on.
    """

    __slots__ = (
        "bits", "block", "env", "first", "gathers", "iterations", "mask", "memo", "path", "pc", "shape", "suspect",
        "taint", "taint_by_byte", "tainted", "threads", "waiting", "waived", "window",
    )  # fmt: skip

    def __init__(self, block: Block, window: list[Strand], threads: Array, env: dict[Any, Any]) -> None:
        self.block, self.window, self.threads, self.first = block, window, threads, int(threads[0])
        self.env = env
        self.tainted: dict[Any, tuple[Any, Any, Any]] = {}
        self.pc = 0
        self.path: tuple[int, ...] = ()
        self.shape: tuple[int, ...] = threads.shape
        self.mask: Any = None
        self.bits = threadsets.span(block.first_thread + self.first, len(threads))
        self.taint: Any = None
        self.taint_by_byte: Any = None
        self.iterations: Iterations | None = None
        self.waiting: Wait | None = None
        self.gathers: Callable[[Strand, Strand], Any] | None = None
        self.waived = False  # it has been let past its gathering point
        self.suspect = False  # an idle lane's index is out of bounds, so the value must not be cached
        self.memo: dict[ir.Expr, Any] = {}

    @property
    def site(self) -> ProgramPoint:
        """The program point of the step that is running."""
        return self.block.sites[self.pc - 1]

    @property
    def progress(self) -> tuple[int, ...]:
        return (*self.path, self.pc)

    @property
    def group(self) -> int:
        return self.site.group << self.block.first_thread

    @property
    def active(self) -> Array:
        return expanded(np.True_ if self.mask is None else self.mask, self.shape)

    def first_lane(self, value: Any) -> Any:
        return np.broadcast_to(value, self.shape).flat[self.active.argmax()] if value.ndim else value

    def unified(self, value: Any) -> Any:
        """Return an integer that all running lanes agree on as a scalar, which is far cheaper to compute with."""
        if value.ndim != 1 or value.shape != self.shape:
            return value
        running = value if self.mask is None else spread(value, self.shape, self.mask)
        return running[0] if len(running) and least(running) == greatest(running) else value

    def narrowed(self, condition: Any) -> Any:
        return condition if self.mask is None else self.mask & condition

    def bits_of(self, mask: Any) -> int:
        """Return the threads that have a lane in `mask`."""
        lanes: Any = (
            np.broadcast_to(mask, self.shape).reshape(-1, len(self.threads)).any(0)
            if mask.shape != self.threads.shape
            else mask
        )
        return threadsets.from_mask(lanes) << self.block.first_thread + self.first

    def restrict(self, mask: Any, vector: bool = False) -> None:
        """Run only these lanes. Inside a `vector` loop, the strand still counts as all its threads."""
        self.mask = None if least(mask) else mask
        if not vector:
            self.bits = self.bits_of(mask)

    def fork(self, mask: Any, vector: bool = False) -> Strand:
        """Move some of the running lanes, not all, to a new strand."""
        other = Strand.__new__(Strand)
        for name in self.__slots__:
            setattr(other, name, getattr(self, name))
        other.env, other.tainted = self.env.copy(), self.tainted.copy()
        other.restrict(mask, vector)
        self.restrict(self.narrowed(~mask), vector)
        self.window.append(other)
        return other

    def split(self, *values: Any) -> list[tuple[Strand, list[int]]]:
        """Fork one strand for each combination of values among the running threads, and return each with its own."""
        parts: list[tuple[Strand, list[int]]] = []
        while True:
            mask, numbers = self.agreeing(values)
            if mask is None:
                return [*parts, (self, numbers)]
            parts.append((self.fork(mask), numbers))

    def agreeing(self, values: Sequence[Any], among: Any = None) -> tuple[Any, list[int]]:
        """Return the first running lane's values, and the lanes that share them, or `None` if all do."""
        numbers = [int(value) for value in values if not value.ndim]
        if len(numbers) == len(values):
            return None, numbers
        active = self.active if among is None else among
        first = int(active.argmax())
        numbers, same = [], active
        for value in values:
            if value.ndim:
                chosen = expanded(value, active.shape).flat[first]
                same = same & (value == chosen)
                value = chosen
            numbers.append(int(value))
        return None if (same == active).all() else same, numbers

    def cases(self, *values: Any) -> list[tuple[int, list[int]]]:
        """Return the threads and the values of each combination among the running threads."""
        found: list[tuple[int, list[int]]] = []
        rest, left = None, self.bits
        while True:
            mask, numbers = self.agreeing(values, rest)
            if mask is None:
                return [*found, (left, numbers)]
            found.append((self.bits_of(mask), numbers))
            rest, left = (self.active if rest is None else rest) & ~mask, left & ~found[-1][0]

    def absorb(self, other: Strand) -> None:
        """Take back the lanes of a strand that has come to the same point."""
        for key in self.block.sites[self.pc].scope:
            (mine, my_taint), (theirs, their_taint) = self.held(key), other.held(key)
            if mine is theirs and my_taint is their_taint:
                continue
            if mine.ndim or theirs.ndim or mine.tobytes() != theirs.tobytes():
                mine = np.where(other.mask, theirs, mine)
            if my_taint is not None or their_taint is not None:
                my_taint, their_taint = (np.uint8(0) if each is None else each for each in (my_taint, their_taint))
                my_taint = np.where(other.mask, their_taint, my_taint)
            self.bind(key, mine, my_taint)
        self.restrict(self.mask | other.mask, vector=True)
        self.bits |= other.bits
        self.gathers, self.waived = None, False
        self.window.remove(other)

    def held(self, key: Any) -> tuple[Any, Any]:
        return (self.env[key], None) if key in self.env else self.tainted[key][:2]

    def bind(self, key: Any, value: Any, taint: Any, by_byte: Any = None) -> None:
        if taint is None:
            self.env[key] = value
            if self.tainted:
                self.tainted.pop(key, None)
        else:
            self.env.pop(key, None)
            self.tainted[key] = value, taint, by_byte

    def add_taint(self, taint: Any, by_byte: Any = None) -> None:
        self.taint_by_byte = by_byte
        taint = taint if self.mask is None else taint * self.mask
        if taint.any():
            self.taint = taint if self.taint is None else np.maximum(self.taint, taint)

    def take_taint(self) -> Any:
        taint, self.taint = self.taint, None
        return taint

    def agent(self, kind: Kind = Kind.THREAD, engine: str = "") -> tuple[Agent, Any]:
        """Return who makes a per-lane access, and each lane's number within that agent."""
        if self.iterations is not None and self.iterations.agent is not None and not engine:
            return self.iterations.agent, self.iterations.numbers
        block, count = self.block, len(self.threads)
        column = kind * block.clocks.threads + block.first_thread + self.first
        return Agent(column, self.bits, count, True, engine=engine, first_lane=self.first), block.lane_numbers[:count]

    def group_agent(self, kind: Kind = Kind.THREAD, engine: str = "") -> Agent:
        """Return who makes a tile operation's accesses."""
        block = self.block
        group = block.sites[self.pc - 1].group << block.first_thread
        return _group_agent(block.clocks.group_column(group, kind), group, engine)

    def describe(self, lanes: Any = None) -> str:
        """Return words for who is running: all of the strand, or the first of `lanes`."""
        parts = describe_loops(self.site, self.path)
        if lanes is not None:
            at = int(np.broadcast_to(lanes, self.shape).argmax())
            agent, numbers = self.agent()
            parts.append(describe_lane(agent, int(np.broadcast_to(numbers, self.shape).flat[at])))
        elif self.iterations is None:
            parts.append(threadsets.describe(self.bits >> self.block.first_thread))
        return ", ".join(parts)

    def fault(
        self, kind: str, message: str, lanes: Any = None, fix: str = "", notes: Sequence[str] = ()
    ) -> KernelFault:
        """Return a fault at the running statement."""
        where = f"in block {self.block.index}"
        return KernelFault(kind, message, self.site.loc, labels=[self.describe(lanes)], notes=[where, *notes], fix=fix)


@lru_cache(maxsize=256)
def _group_agent(column: int, bits: int, engine: str) -> Agent:
    return Agent(column, bits, engine=engine)
