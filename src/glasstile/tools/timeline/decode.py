"""From the buffers that a timed build leaves to events. `isa/nvidia/stamps.py` has their layout."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from glasstile import ir
from glasstile.isa.machine import Array
from glasstile.isa.nvidia.stamps import MARK_WORDS, STAMP_WORDS, Span, Tracks, tracks_of
from glasstile.tools.timeline.events import Dropped, LaunchTimeline
from glasstile.tools.timeline.lanes import Event

_WRAP = 1 << 32
_LEAST_NANOSECONDS = 5000  # the time moves in ticks of up to 1000, so a shorter block says little of the clock's rate


class _Track(NamedTuple):
    """`clocks` has the start, each stamp that was kept, and the stop. `spans` has the numbers of those stamps."""

    block: int
    role: str
    start_ns: int
    stop_ns: int
    clocks: Array
    spans: list[int]
    stamps: int

    @property
    def cycles(self) -> Array:
        """Those since the start, at each of `clocks`."""
        return np.concatenate(([0], np.cumsum(np.diff(self.clocks), dtype=np.int64)))


def _tracks(words: Array, layout: Tracks) -> list[_Track]:
    starts, stops = words[layout.starts : layout.ends].reshape(2, -1, MARK_WORDS).tolist()
    stamps, found = words[: STAMP_WORDS * layout.room].reshape(-1, layout.count, STAMP_WORDS), []
    for number, ((first, block, *start), (last, cursor, *stop)) in enumerate(zip(starts, stops)):
        if block and any(stop):  # a thread that ends by inline PTX never stops its track
            count, role = cursor // layout.count, layout.roles[number % len(layout.roles)]
            clocks, tags = stamps[:count, number].T
            spans = [each - 1 for each in accumulate(tags.tolist(), lambda last, tag: tag or last + 1)]
            times = (low + high * _WRAP for low, high in (start, stop))
            clocks = np.concatenate(([first], clocks, [last])).astype(np.uint32)
            found.append(_Track(block - 1, role, next(times), next(times), clocks, spans, count))
    return found


def _events(track: _Track, spans: Sequence[Span], cycles: list[int], launch: int) -> list[Event]:
    """Products complete in order, so replaying the issues and the waits tells which product each wait was for."""
    causes = [span.waits_for for span in spans]
    retired: list[int | None] = [None] * len(spans)
    in_flight: deque[int] = deque()
    for at, span in enumerate(spans):
        while span.pending is not None and len(in_flight) > span.pending:
            product = in_flight.popleft()
            retired[product] = cycles[at + 1]
            causes[at] = spans[product].locations[0] if span.kind == "wait" else None
        if span.in_flight:
            in_flight.append(at)
    return [
        Event(track.block, track.role, span.kind, start, end, span.locations, cause, span.reason, done, launch)
        for span, start, end, cause, done in zip(spans, cycles, cycles[1:], causes, retired)
    ]


def _gigahertz(tracks: Sequence[_Track], usual: float) -> float:
    longest = max(tracks, key=lambda each: each.stop_ns - each.start_ns)
    nanoseconds = longest.stop_ns - longest.start_ns
    is_telling = nanoseconds >= _LEAST_NANOSECONDS and (len(longest.spans) == longest.stamps or nanoseconds < 1e9)
    return int(longest.cycles[-1]) / nanoseconds if is_telling else usual


def decode(program: ir.Program, buffers: Sequence[Array], usual_gigahertz: float) -> tuple[LaunchTimeline, ...]:
    """One record for each launch that had any blocks. `buffers` has the words of each launch of `program`."""
    launches: list[LaunchTimeline] = []
    origin_ns = None
    for number, (kernel, words) in enumerate(zip(program.kernels, buffers, strict=True)):
        layout = tracks_of(kernel)
        if not (tracks := _tracks(words, layout)):
            continue
        gigahertz, start_ns = _gigahertz(tracks, usual_gigahertz), min(each.start_ns for each in tracks)
        origin_ns = start_ns if origin_ns is None else origin_ns
        events: list[Event] = []
        dropped = []
        last_ns = max(int(words[layout.ends :].view(np.uint64).max()), *(each.stop_ns for each in tracks))
        nanoseconds = float(last_ns - start_ns)
        for track in tracks:
            # The roles of a block share a clock, which places them more finely than the time does.
            block = [each for each in tracks if each.block == track.block]
            after = [(int(each.clocks[0]) - int(track.clocks[0]) + _WRAP // 2) % _WRAP - _WRAP // 2 for each in block]
            offset = round((min(each.start_ns for each in block) - start_ns) * gigahertz) - min(after)
            cycles, kept = (track.cycles[1:] + offset).tolist(), min(track.stamps, layout.sampling.events)
            events += _events(track, [layout.spans[each] for each in track.spans[:kept]], cycles, number)
            if kept < track.stamps:
                dropped.append(Dropped(track.block, track.role, track.stamps - kept, cycles[kept], cycles[-1]))
            nanoseconds = max(nanoseconds, cycles[-1] / gigahertz)
        start = (start_ns - origin_ns) / 1000
        launches.append(LaunchTimeline(kernel.name, start, nanoseconds / 1000, gigahertz, (*events,), (*dropped,)))
    return tuple(launches)
