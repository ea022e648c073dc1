"""The schedule as data, and the statements by which an expanded schedule hands tiles from producer to consumers."""

from __future__ import annotations

from enum import Flag, auto

from glasstile import ir
from glasstile.analysis.graph import Graph, LoopDependences
from glasstile.diagnostics.frozen import frozen, frozen_by_identity
from glasstile.passes.schedule.model.rings import Ring


@frozen_by_identity
class Channel:
    """Rings that the same statements read, and that therefore share their slots' barriers.

    The producer fills the `gathered` ones by `cp.async`, with all of its threads, and the others by TMA.
    """

    rings: tuple[Ring, ...]
    gathered: frozenset[ir.Buffer] = frozenset()

    @property
    def depth(self) -> int:
        return self.rings[0].depth

    @property
    def name(self) -> str:
        return "_".join(ring.root.name for ring in self.rings)


@ir.node
class Acquire(ir.Stmt):
    """The channel's next slot is filled by the loads in `body`, and is the consumers' from here on.

    The producer waits until the slot is free, issues the loads and commits them. The consumers wait until they land.
    """

    channel: Channel
    slot: ir.Var
    body: ir.Body

    def defines(self) -> tuple[ir.Var, ...]:
        return (self.slot,)


@ir.node
class Recall(ir.Stmt):
    """Name the slot that an earlier trip of the loop acquired and left in the local variable `kept`."""

    channel: Channel
    slot: ir.Var
    kept: ir.Load

    def defines(self) -> tuple[ir.Var, ...]:
        return (self.slot,)


@ir.node
class Release(ir.Stmt):
    """The consumers have read the slot for the last time. If it is `fenced`, a proxy fence has followed those reads."""

    channel: Channel
    slot: ir.Var
    fenced: bool = False

    def effects(self) -> tuple[ir.Effect, ...]:
        """The producer may overwrite it from here on."""
        return tuple(ir.Effect(ir.Mode.WRITE, ring.buffer) for ring in self.channel.rings)


class Phase(Flag):
    """The parts of an expanded loop. `FIRST` and `DRAIN` exist only where some step is of stage 1."""

    FILL = auto()  # the trips before the loop, in which only loads start
    FIRST = auto()  # the first iteration, with nothing left over from an earlier one
    STEADY = auto()
    DRAIN = auto()  # what is left of the last iteration


@frozen_by_identity
class Step:
    """In trip `t` of the steady state, `stmt` runs for iteration `t - stage`.

    Most work is of stage 0. Loads that start early have a negative stage, and work that is rotated has stage 1.

    repeats  An early step that may run again for the last iteration, where others are skipped past the end.
    phases   Set on a step that belongs to a trip and to no iteration, such as a `cp.async` wait: where it stands.
    """

    stmt: ir.Stmt
    stage: int = 0
    repeats: bool = False
    phases: Phase | None = None


@frozen
class EarlyLoad:
    """A load that the consumers start themselves, which needs nothing of its iteration but the number.

    It fills a ring of that `depth` by `cp.async`, or with no depth a fragment, which holds one iteration's values.
    """

    stmt: ir.Stmt
    into: ir.Buffer
    depth: int = 0
    repeats: bool = False


@frozen
class LoopGuard:
    """A branch around all of an iteration's tile operations, with the scalar statements before and after it."""

    head: ir.Body
    branch: ir.If
    tail: ir.Body


@frozen
class LoopSchedule:
    """`steps` are in the order of one trip. Under `guards`, outermost first, only the iterations that pass count.

    before     What runs once, ahead of the loop.
    in_flight  The products at the end of an iteration run on until the next has issued its own.
    pinned     The order is the one that the user gave.
    early      The steps that are early loads.
    graph      The dependences that the order keeps, unless it is that of the source.
    staggered  The warpgroups add their halves of the last product at different times.
    """

    dependences: LoopDependences
    steps: tuple[Step, ...]
    guards: tuple[LoopGuard, ...] = ()
    before: ir.Body = ()
    in_flight: bool = False
    pinned: bool = False
    early: tuple[EarlyLoad, ...] = ()
    graph: Graph | None = None
    staggered: bool = False

    @property
    def loop(self) -> ir.For:
        return self.dependences.loop

    @property
    def ping_pong(self) -> bool:
        return any(isinstance(step.stmt, ir.Barrier) and not step.stmt.wait for step in self.steps if step.phases)

    @property
    def is_rotated(self) -> bool:
        return any(step.stage > 0 for step in self.steps)
