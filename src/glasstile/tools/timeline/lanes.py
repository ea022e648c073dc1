"""Events, and the two ways to arrange them: in lanes for a picture, and summed by line."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from glasstile.diagnostics import Location

_LEAST_SHARE = 0.005  # of a role's time, to be listed


class Event(NamedTuple):
    """What one role of one block did from `start` to `end`, in cycles since the start of its launch.

    block      The block's place in the order of its launch, in which x runs fastest.
    kind       `"load"`, `"store"`, `"product"`, `"math"` or `"wait"`.
    locations  The lines of the work, the dearest first.
    cause      For a wait, the place of the work that it waited for. `reason` has that in words.
    retired    For a product that stayed in flight after `end`, when the wait for it ended.
    beside     Set where the span is that of an engine, which works beside the role's threads. Only predictions know it.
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
    beside: bool = False

    @property
    def location(self) -> Location:
        return self.locations[0]

    @property
    def line(self) -> int:
        return self.location.line

    @property
    def lines(self) -> tuple[int, ...]:
        return tuple(each.line for each in self.locations)

    @property
    def waits_for(self) -> int | None:
        return None if self.cause is None else self.cause.line


class Lane(NamedTuple):
    """Events of one role of one block that do not overlap. `engine` is empty for those of its threads."""

    block: int
    role: str
    engine: str
    events: list[Event]


def _by_engine(events: Iterable[Event]) -> Iterator[tuple[str, Event]]:
    """A product that stayed in flight appears twice. A role's products run in order, so each starts after the last."""
    busy_until = 0
    for event in events:
        yield "" if not event.beside else "products" if event.kind == "product" else "copies", event
        if event.retired is not None:
            yield "products", event._replace(start=max(event.start, busy_until), end=event.retired, beside=True)
            busy_until = event.retired


def _grouped(events: Iterable[Event], *names: str) -> dict[tuple[Any, ...], list[Event]]:
    groups: dict[tuple[Any, ...], list[Event]] = defaultdict(list)
    for event in sorted(events, key=lambda each: each.start):
        groups[tuple(getattr(event, name) for name in names)].append(event)
    return groups


def lanes(events: Iterable[Event]) -> list[Lane]:
    """Copies that are in flight together get a lane each."""
    found: list[Lane] = []
    for (block, role), own in sorted(_grouped(events, "block", "role").items()):
        rows: list[Lane] = []
        for engine, event in _by_engine(own):
            row = next((row for row in rows if row.engine == engine and row.events[-1].end <= event.start), None)
            if row is None:
                rows.append(row := Lane(block, role, engine, []))
            row.events.append(event)
        found += sorted(rows, key=lambda each: each.engine)
    return found


def _covered(events: Sequence[Event]) -> int:
    """The cycles in which any of them runs, summed over their blocks."""
    total = 0
    for own in _grouped(events, "block").values():
        reached = own[0].start
        for event in own:
            total += max(event.end - max(event.start, reached), 0)
            reached = max(reached, event.end)
    return total


def shares(events: Iterable[Event]) -> dict[str, list[tuple[Event, float]]]:
    """For each role, one event of each sort with the share of the role's time that the sort takes, largest first."""
    found = {}
    for (role,), own in sorted(_grouped(events, "role").items()):
        total, sorts = _covered(own) or 1, _grouped(own, "kind", "location", "cause", "reason").values()
        parts = ((max(alike, key=lambda each: len(each.locations)), _covered(alike) / total) for alike in sorts)
        found[role] = sorted((part for part in parts if part[1] >= _LEAST_SHARE), key=lambda part: -part[1])
    return found
