"""What the scheduler chose for each pipelined loop, as `kernel.schedule` shows it."""

from __future__ import annotations

from glasstile.diagnostics import Location
from glasstile.diagnostics.frozen import frozen


@frozen
class ScheduledStep:
    """The work of one line.

    role   "producer" for a load that the producer warp makes, and "consumer" for what the block's own threads do.
    stage  In each trip of the steady state, a step of stage `s` works for the iteration `s` behind that of stage 0.
    order  Its place among the steps of one trip.
    """

    location: Location
    role: str
    stage: int
    order: int

    @property
    def line(self) -> int:
        return self.location.line


@frozen
class ScheduledLoop:
    """`steps` are in the order of the source. `traits` holds the remark codes of what else the schedule does."""

    location: Location
    steps: tuple[ScheduledStep, ...]
    traits: tuple[str, ...] = ()

    @property
    def line(self) -> int:
        return self.location.line

    def __str__(self) -> str:
        """One row for each step in the order of a trip, with a mark in the column of its stage."""
        stages = 1 + max((step.stage for step in self.steps), default=0)
        title = ", ".join((f"{stages} stage{'s' * (stages > 1)}", *self.traits))
        rows = [f"loop at {self.location}: {title}", f"  order  role      {'stage':{max(2 * stages, 6)}} line"]
        for step in sorted(self.steps, key=lambda each: each.order):
            marks = " ".join("#" if stage == step.stage else "." for stage in range(stages))
            where = f"{step.line:4}  {step.location.text}"
            rows.append(f"  {step.order:5}  {step.role:8}  {marks:{max(2 * stages, 6)}} {where}".rstrip())
        return "\n".join(rows)


class Schedule(tuple[ScheduledLoop, ...]):
    """The scheduled loops of a kernel's launches, in the order of the source."""

    def __str__(self) -> str:
        return "\n\n".join(map(str, self)) or "no loop is pipelined"
