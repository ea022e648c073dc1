"""A timeline, whether measured or predicted."""

from __future__ import annotations

import json
import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from glasstile.tools.timeline.lanes import Event, shares
from glasstile.tools.timeline.perfetto import trace_events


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
    """`device` is the card that it was measured on or predicted for.

    sizes   The call's dynamic sizes and scalars, by name.
    result  What a measured call returned.
    """

    measured: bool
    device: str
    launches: tuple[LaunchTimeline, ...]
    caveats: tuple[str, ...] = ()
    sizes: dict[str, Any] = field(default_factory=dict, repr=False)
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
        return f"{self.microseconds:,.1f} us, {'measured on' if self.measured else 'predicted for'} the {self.device}"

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
            rows.append(f"{launch.name}: {launch.microseconds:,.1f} us at {launch.gigahertz:.2f} GHz")
            for role, parts in shares(launch.events).items():
                rows += [f"  {role}", *(f"    {share:6.1%}  {_in_words(event)}" for event, share in parts)]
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


def _in_words(event: Event) -> str:
    where = f"line {event.line}{'+' if len(event.locations) > 1 else ' '}"
    if event.cause is None:
        return f"{event.kind:7}  {where} {event.locations[0].text}"
    return f"{event.kind:7}  {where} for line {event.cause.line}: {event.reason or event.cause.text}"
