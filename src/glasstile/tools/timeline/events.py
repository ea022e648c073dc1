"""A timeline, whether measured or predicted."""

from __future__ import annotations

import json
import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from glasstile.diagnostics import Location
from glasstile.tools.timeline.perfetto import trace_events

_LEAST_SHARE = 0.005  # of a role's time, for a row of the summary


class Event(NamedTuple):
    """What one role of one block did from `start` to `end`, in cycles since the start of its launch.

    block      The block's place in the order of its launch, in which x runs fastest.
    kind       `"load"`, `"store"`, `"product"`, `"math"` or `"wait"`.
    locations  The lines of the work, the dearest first.
    cause      For a wait, the place of the work that it waited for. `reason` has that in words.
    retired    For a product that stayed in flight after `end`, when the wait for it ended.
    """

    block: int
    role: str
    kind: str
    start: int
    end: int
    locations: tuple[Location, ...]
    cause: Location | None = None
    reason: str = ""
    retired: int | None = None
    launch: int = 0

    @property
    def line(self) -> int:
        return self.locations[0].line

    @property
    def lines(self) -> tuple[int, ...]:
        return tuple(each.line for each in self.locations)

    @property
    def waits_for(self) -> int | None:
        return None if self.cause is None else self.cause.line


class Dropped(NamedTuple):
    """The last `events` of one role of one block, from `start` to `end`, for which there was no room."""

    block: int
    role: str
    events: int
    start: int
    end: int


@dataclass(frozen=True)
class LaunchTimeline:
    """One launch, which began `start_microseconds` after the first. Its `events` are those of a few of its blocks."""

    name: str
    start_microseconds: float
    microseconds: float
    gigahertz: float
    events: tuple[Event, ...] = field(repr=False)
    dropped: tuple[Dropped, ...] = ()


@dataclass(frozen=True)
class Timeline:
    """`device` is the card that it was measured on or predicted for. `result` is what a measured call returned."""

    measured: bool
    device: str
    launches: tuple[LaunchTimeline, ...]
    caveats: tuple[str, ...] = ()
    result: Any = field(default=None, repr=False, compare=False)

    @property
    def microseconds(self) -> float:
        """The time of all the launches, without the gaps between them."""
        return sum(each.microseconds for each in self.launches)

    @cached_property
    def events(self) -> tuple[Event, ...]:
        return tuple(event for launch in self.launches for event in launch.events)

    @property
    def dropped(self) -> int:
        """How many events found no room."""
        return sum(each.events for launch in self.launches for each in launch.dropped)

    @property
    def title(self) -> str:
        return f"{self.microseconds:.1f} us, {'measured on' if self.measured else 'predicted for'} {self.device}"

    @property
    def notes(self) -> tuple[str, ...]:
        """What to keep in mind while reading it."""
        return (*(_what_was_dropped(each) for each in self.launches if each.dropped), *self.caveats)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a trace in Chrome's JSON format, which https://ui.perfetto.dev opens."""
        about = {"title": self.title, "measured": self.measured, "notes": self.notes}
        trace = {"traceEvents": list(trace_events(self)), "displayTimeUnit": "ns", "otherData": about}
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(json.dumps(trace, separators=(",", ":")), "utf-8")
        return Path(path)

    def __str__(self) -> str:
        """For each role, the share of its time that each line takes."""
        rows = [self.title]
        for launch in self.launches:
            rows.append(f"{launch.name}: {launch.microseconds:.1f} us at {launch.gigahertz:.2f} GHz")
            for role in dict.fromkeys(event.role for event in launch.events):
                rows += [f"  {role}", *_shares([event for event in launch.events if event.role == role])]
        return "\n".join((*rows, *(f"note: {each}" for each in self.notes)))


def _what_was_dropped(launch: LaunchTimeline) -> str:
    parts = [
        f"{each.events} of {each.role} in block {each.block}, from cycle {each.start} to {each.end}"
        for each in launch.dropped
    ]
    kept = Counter((event.block, event.role) for event in launch.events)
    needed = max(kept[each.block, each.role] + each.events for each in launch.dropped)
    more = f"; and more in {len(parts) - 3} other tracks" * (len(parts) > 3)
    return f"`{launch.name}` dropped its last events: {'; '.join(parts[:3])}{more}. `events={needed}` keeps them all"


def _shares(events: list[Event]) -> list[str]:
    cycles: Counter[tuple[str, Location, bool, Location | None, str]] = Counter()
    for each in events:
        cycles[each.kind, each.locations[0], len(each.locations) > 1, each.cause, each.reason] += each.end - each.start
    total, rows = sum(cycles.values()) or 1, []
    for (kind, where, has_more, cause, reason), spent in cycles.most_common():
        what = where.text if cause is None else f"for line {cause.line}{f', {reason}' * bool(reason)}"
        if spent >= _LEAST_SHARE * total:
            rows.append(f"    {spent / total:6.1%}  {kind:7}  line {where.line}{'+' if has_more else ' '} {what}")
    return rows
