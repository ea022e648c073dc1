"""Where a timeline comes from: one call of a timed build on a GPU, or the prediction."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import c_size_t, c_void_p
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from glasstile.diagnostics import ArgumentError
from glasstile.diagnostics.notices import notice
from glasstile.isa.nvidia.stamps import Sampling, role_names, tracks_of
from glasstile.kernels.call import autograd, calls
from glasstile.kernels.compile.build import Build, Case
from glasstile.kernels.compile.variant import Variant
from glasstile.kernels.kernel import CompiledKernel
from glasstile.runtime.devices import Device
from glasstile.runtime.tensors import HOST, describe, is_tensor
from glasstile.tools.predict.estimate import LaunchPrediction
from glasstile.tools.predict.prediction import Prediction, predict
from glasstile.tools.timeline.builds import timed_build
from glasstile.tools.timeline.decode import decode
from glasstile.tools.timeline.events import LaunchTimeline, Timeline
from glasstile.tools.timeline.lanes import Event

_MOST_EVENTS = 1 << 22  # of one role, in all the timed blocks
_CLOCK_KILOHERTZ = 13  # CU_DEVICE_ATTRIBUTE_CLOCK_RATE
_FIRST_BLOCKS = "these events are predicted, and cover only the first work of one multiprocessor"
_SAID: WeakKeyDictionary[Build, set[str]] = WeakKeyDictionary()  # the notes that were printed, without their numbers
_NUMBERS = re.compile(r"\d+")


def sampling(blocks: Any, events: Any, each_line: Any) -> Sampling:
    for name, value in (("blocks", blocks), ("events", events)):
        if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
            raise ArgumentError("range", f"a timeline's `{name}` must be a whole number of 1 or more, not {value!r}")
    if int(blocks) * int(events) > _MOST_EVENTS:
        message = f"a timeline holds at most {_MOST_EVENTS} events of a role, not {events} in each of {blocks} blocks"
        raise ArgumentError("range", message, fix="lower `blocks` or `events`")
    return Sampling(int(blocks), int(events), bool(each_line))


class _Timer:
    """Clears the buffers of a timed build before its launches, and decodes them afterwards."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling

    def build(self, variant: Variant, case: Case) -> Build:
        self.chosen, self.caveats = timed_build(variant, case, self.sampling)
        return self.chosen

    @contextmanager
    def around(self, device: Device, stream: int, scratch: Sequence[int]) -> Iterator[None]:
        if device.driver.is_capturing(stream):
            raise ArgumentError("stream", "a timeline waits for its launches, so it cannot be captured in a graph")
        buffers = [np.empty(tracks_of(kernel).words, np.uint32) for kernel in self.chosen.program.kernels]
        addresses = scratch[-len(buffers) :]
        for address, words in zip(addresses, buffers):
            device.driver.call("MemsetD8Async", c_void_p(address), 0, c_size_t(words.nbytes), c_void_p(stream))
        yield
        device.wait(stream)
        for address, words in zip(addresses, buffers):
            device.download(words.ctypes.data, address, words.nbytes)
        usual_gigahertz = device.driver.attribute(_CLOCK_KILOHERTZ, device.place.ordinal) / 1e6
        self.launches = decode(self.chosen.program, buffers, usual_gigahertz)
        self.device = device.driver.device_name(device.place.ordinal)


def measured(kernel: CompiledKernel, call: calls.Call, sampling: Sampling) -> Timeline:
    """Make `call` once, with all its effects."""
    timer, recording = _Timer(sampling), autograd.Recording(call)
    kernel.launcher.run(call, timer=timer)
    recording.finish()
    timeline = Timeline(True, timer.device, timer.launches, timer.caveats, sizes_of(call), call.result())
    said = _SAID.setdefault(timer.chosen, set())
    for note in timeline.notes:
        if (gist := _NUMBERS.sub("", note)) not in said:
            said.add(gist)
            notice(note)
    return timeline


def _events(launch: LaunchPrediction, number: int) -> tuple[Event, ...]:
    """The model's events, with roles named as when measured, and the boxes of one copy as one event."""
    working = {each.role for each in launch.events if each.kind not in ("math", "wait")}
    lines = Counter(role for role, _ in {(each.role, each.location) for each in launch.events})
    busy = (role for role in lines if role in working or lines[role] > 1)  # not the idle warps beside a producer
    roles = sorted(busy, key=lambda role: (len(role), role))
    names = dict(zip(roles, role_names(["producer" if role == "producer" else "consumer" for role in roles])))
    events: list[Event] = []
    copying: dict[tuple[int, str], int] = {}  # the position of each role's last copy, until it next waits
    for block, role, where, kind, start, end, cause in sorted(launch.events, key=lambda each: each.start):
        if role not in names:
            continue
        event = Event(block, names[role], kind, round(start), round(end), (where,), launch=number)
        last = events[copying[block, role]] if (block, role) in copying else None
        if last and (last.kind, last.location) == (kind, where) and event.start < last.end:
            events[copying[block, role]] = last._replace(end=max(last.end, event.end))
        elif kind == "wait":
            copying.pop((block, role), None)
            events.append(event._replace(cause=cause if cause and cause.line else where))
        else:
            if kind in ("load", "store"):
                copying[block, role] = len(events)
            events.append(event._replace(beside=kind != "math"))
    return tuple(events)


def predicted(prediction: Prediction, sizes: Mapping[str, Any]) -> Timeline:
    """The model follows the first blocks of one multiprocessor, so its events may end before the launch does."""
    launches: list[LaunchTimeline] = []
    overlap = sum(each.microseconds for each in prediction.launches) - prediction.microseconds
    for number, launch in enumerate(prediction.launches):
        start = sum(each.microseconds for each in launches)
        microseconds = launch.microseconds - (overlap / (len(prediction.launches) - 1) if number else 0)
        launches.append(LaunchTimeline(launch.name, start, microseconds, launch.gigahertz, _events(launch, number)))
    return Timeline(False, str(prediction.card), (*launches,), (_FIRST_BLOCKS, *prediction.caveats), dict(sizes))


def sizes_of(call: calls.Call) -> dict[str, Any]:
    return {var.name: value for var, value in call.values.items()}


def timeline(
    kernel: CompiledKernel, args: Sequence[Any], named: Mapping[str, Any], device: Any, sampling: Sampling
) -> Timeline:
    """Measure wherever a call would run on a GPU, unless a `device` is named to predict for."""
    tensors = [describe(each) for each in (*args, *named.values()) if is_tensor(each)]
    on_gpu = kernel.target.is_gpu or (kernel.target.kind == "auto" and any(t and t.place != HOST for t in tensors))
    if on_gpu and device is None:
        return measured(kernel, calls.prepare(kernel.variants, args, named), sampling)
    prediction = predict(kernel, args, named, device)
    return predicted(prediction, sizes_of(calls.prepare(kernel.variants, args, named)) if args or tensors else named)
