"""A timeline in the Trace Event Format: a process for each block, and a thread for each role."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from glasstile.tools.timeline.lanes import Event, lanes

if TYPE_CHECKING:
    from glasstile.tools.timeline.events import LaunchTimeline, Timeline

_NANOSECONDS = 1000  # in a microsecond, which is the format's unit


class _Threads:
    """Numbers the processes and threads, and keeps the records that name them."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[Any, ...], int] = {}
        self.names: list[dict[str, Any]] = []

    def of(self, process: str, thread: str, lane: int = 0) -> dict[str, int]:
        keys = (process,), (process, thread, lane)
        is_new = [key not in self.numbers for key in keys]
        pid, tid = (self.numbers.setdefault(key, len(self.numbers) + 1) for key in keys)
        for new, what, name in zip(is_new, ("process_name", "thread_name"), (process, thread)):
            if new:
                self.names.append({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}})
        return {"pid": pid, "tid": tid}


def _slice(launch: LaunchTimeline, name: str, kind: str, start: int, end: int) -> dict[str, Any]:
    """Both ends are rounded alike, since Perfetto hides a slice that overlaps the one before it."""
    first, last = (round(launch.start_microseconds * _NANOSECONDS + each / launch.gigahertz) for each in (start, end))
    return {"ph": "X", "name": name, "cat": kind, "ts": first / _NANOSECONDS, "dur": (last - first) / _NANOSECONDS}


def _described(event: Event) -> tuple[str, dict[str, Any]]:
    where = event.locations[0]
    details = {"line": where.line, "lines": ", ".join(map(str, event.locations)), "cycles": event.end - event.start}
    if event.cause is None:
        return f"{event.kind} {where.line}: {where.text}", details
    name = f"wait for {event.cause.line}: {event.reason or event.cause.text}"
    return name, details | {"waits_for": f"{event.cause}: {event.cause.text}"}


def trace_events(timeline: Timeline) -> Iterator[dict[str, Any]]:
    threads, label = _Threads(), "measured" if timeline.measured else "predicted"
    for number, launch in enumerate(timeline.launches):
        whole = _slice(launch, launch.name, "launch", 0, round(launch.microseconds * _NANOSECONDS * launch.gigahertz))
        yield whole | threads.of(timeline.title, f"launch {number}")
        prefix = f"{label}: {launch.name}{f' (launch {number})' * (len(timeline.launches) > 1)}, block"
        for row, lane in enumerate(lanes(launch.events)):
            thread = f"{lane.role}, {lane.engine} in flight" if lane.engine else lane.role
            where = threads.of(f"{prefix} {lane.block}", thread, row if lane.engine else 0)
            for event in lane.events:
                name, details = _described(event)
                kind = f"{event.kind} in flight" if lane.engine else event.kind
                yield _slice(launch, name, kind, event.start, event.end) | where | {"args": details}
        for lost in launch.dropped:
            gap = _slice(launch, f"{lost.events} events dropped", "dropped", lost.start, lost.end)
            yield gap | threads.of(f"{prefix} {lost.block}", lost.role)
    yield from threads.names
