"""The facts of the view of time: a timeline, the findings, and the schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from glasstile.diagnostics import ArgumentError, Error
from glasstile.kernels.call import calls
from glasstile.kernels.compile.build import Build
from glasstile.kernels.kernel import CompiledKernel
from glasstile.tools.inspect.report.places import Places
from glasstile.tools.predict.findings import Explanation, explain
from glasstile.tools.timeline.events import LaunchTimeline, Timeline
from glasstile.tools.timeline.lanes import Event, lanes, shares
from glasstile.tools.timeline.sources import predicted, sizes_of


class Timing(NamedTuple):
    """`problem` says why there is no `explanation`."""

    timeline: Timeline | None
    explanation: Explanation | None
    problem: str = ""


Timings = Mapping[int, Timing]  # by variant


def _check_own(kernel: CompiledKernel, timeline: Any) -> None:
    fix = "pass what `kernel.timeline(*args)` returns"
    if not isinstance(timeline, Timeline):
        raise ArgumentError("type", f"`timeline` must be a timeline, not {type(timeline).__name__}", fix=fix)
    own = {launch.name for _, variant in kernel.variants for launch in variant.program.kernels}
    if other := [launch.name for launch in timeline.launches if launch.name not in own]:
        raise ArgumentError("type", f"the timeline is of `{other[0]}`, not of `{kernel.program.name}`", fix=fix)


def timing(kernel: CompiledKernel, args: Sequence[Any], named: Mapping[str, Any], timeline: Any = None) -> Timings:
    """Explain the call that the arguments or sizes describe, or else the one that `timeline` is of."""
    if timeline is not None:
        _check_own(kernel, timeline)
        named = named if args or named else timeline.sizes
    try:
        explanation = explain(kernel, args, named)
    except Error as problem:
        return dict.fromkeys(range(len(kernel.variants)), Timing(None, None, problem.message)) | (
            {kernel.variant_for(**timeline.sizes): Timing(timeline, None, problem.message)} if timeline else {}
        )
    has_tensors = args or named.keys() - {var.name for var in kernel.program.scalars}
    sizes = sizes_of(calls.prepare(kernel.variants, args, named)) if has_tensors else named
    timeline = timeline or predicted(explanation.prediction, sizes)
    return {kernel.variant_for(**timeline.sizes): Timing(timeline, explanation)}


class _Sorts:
    """Numbers the sorts of events, so that each event is stored as three numbers."""

    def __init__(self, places: Places) -> None:
        self.places, self.numbers = places, dict[tuple[Any, ...], int]()

    def number(self, event: Event) -> int:
        return self.numbers.setdefault((event.kind, event.locations, event.cause, event.reason), len(self.numbers))

    def facts(self) -> list[dict[str, Any]]:
        return [
            {"kind": kind, "places": self.places.numbers(lines), "cause": self.places.number(cause), "reason": reason}
            for kind, lines, cause, reason in self.numbers
        ]


def _launch(launch: LaunchTimeline, sorts: _Sorts) -> dict[str, Any]:
    def bars(events: Sequence[Event]) -> list[tuple[int, int, int]]:
        return [(each.start, each.end - each.start, sorts.number(each)) for each in events]

    blocks = [
        {
            "block": block,
            "lanes": [{"role": lane.role, "engine": lane.engine, "bars": bars(lane.events)} for lane in own],
            "dropped": [each._asdict() for each in launch.dropped if each.block == block],
        }
        for block, own in groupby(lanes(launch.events), key=lambda lane: lane.block)
    ]
    parts = {
        role: [(sorts.number(event), share) for event, share in own] for role, own in shares(launch.events).items()
    }
    return {"name": launch.name, "gigahertz": launch.gigahertz, "blocks": blocks, "shares": parts}


def time_facts(timing: Timing, places: Places) -> dict[str, Any]:
    timeline, explanation, problem = timing
    sorts = _Sorts(places)
    return {
        "title": timeline and timeline.title,
        "measured": timeline and timeline.measured,
        "notes": timeline.notes if timeline else (),
        "launches": [_launch(each, sorts) for each in timeline.launches] if timeline else [],
        "sorts": sorts.facts(),
        "problem": problem,
        "prediction": None if explanation is None else str(explanation.prediction),
        "findings": [
            {
                "code": each.code,
                "message": each.message,
                "fix": each.fix,
                "microseconds": each.microseconds,
                "places": places.numbers(each.locations),
            }
            for each in explanation or ()
        ],
    }


def schedule_facts(build: Build, places: Places) -> list[dict[str, Any]]:
    return [
        {
            "place": places.number(loop.location),
            "traits": loop.traits,
            "steps": [
                {"place": places.number(step.location), "role": step.role, "stage": step.stage, "order": step.order}
                for step in sorted(loop.steps, key=lambda each: each.order)
            ],
        }
        for kernel in build.program.kernels
        for loop in kernel.schedule
    ]
