"""How long a call takes: by a GPU's events where there is one, and otherwise by the host's clock."""

from __future__ import annotations

import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import c_float, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from glasstile.diagnostics import ArgumentError
from glasstile.diagnostics.notices import notice
from glasstile.kernels.call import simulated
from glasstile.runtime import devices
from glasstile.runtime.devices import Device
from glasstile.runtime.tensors import MemoryPlace, current_stream

_BACKENDS = ("event", "cupti", "cudagraph", "wall")
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "min": min,
    "max": max,
}
_PILOT_RUNS = 3  # these estimate how many runs fit the time that is allowed
_MOST_RUNS = 2000
_MOST_HOST_RUNS = 3
_WARNINGS = {
    "simulator": "was taken in the simulator, and says nothing about a GPU",
    "host": "was taken on the CPU, since there is no GPU",
}


class Milliseconds(float):
    """A time that knows where it was taken: `clock` is `"gpu"`, `"simulator"` or `"host"`."""

    clock: str

    def __new__(cls, value: float, clock: str = "gpu") -> Milliseconds:
        made = super().__new__(cls, value)
        made.clock = clock
        return made

    def labelled(self) -> str:
        return f"{self:.4g} ms" + {"simulator": " in the simulator", "host": " on the CPU"}.get(self.clock, "")


@dataclass(frozen=True)
class Effort:
    """How long to warm up and to measure. A count of runs, unless it is zero, takes the place of its time."""

    warmup_ms: float = 25
    measure_ms: float = 100
    warmup_runs: int = 0
    measure_runs: int = 0
    flush_mib: int = 256  # several times any L2 cache
    give_up_above_ms: float | None = None

    def __post_init__(self) -> None:
        for value in (self.warmup_ms, self.measure_ms, self.warmup_runs, self.measure_runs, self.flush_mib):
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise ArgumentError("range", f"a time or a count for measuring must be zero or more, not {value!r}")


@dataclass(frozen=True)
class TimedOnGpu:
    """Stands in for the function that `do_bench` is given, for work that takes its own `times`."""

    times: Callable[[Effort], list[float]]


def device_times(
    run: Callable[[], Any], device: Device, stream: int, effort: Effort, reset: Callable[[], Any] | None = None
) -> list[float]:
    """The time of each run. Before each, and outside its time, `reset` is called and the L2 cache is overwritten.

    The overwriting also keeps the GPU busy while the host queues the run, so little of the host's time is counted.
    """
    driver, queue, flush_bytes = device.driver, c_void_p(stream), int(effort.flush_mib * 2**20)

    def batch(runs: int) -> list[float]:
        while len(events) < 2 * runs:
            events.append(c_void_p(driver.query("EventCreate", c_void_p, 0)))
            owned.callback(driver.function("EventDestroy"), events[-1])
        pairs = list(zip(events[: 2 * runs : 2], events[1::2]))
        for start, end in pairs:
            if reset:
                reset()
            if flush_bytes:
                driver.call("MemsetD8Async", c_void_p(flush), 0, c_size_t(flush_bytes), queue)
            driver.call("EventRecord", start, queue)
            run()
            driver.call("EventRecord", end, queue)
        device.wait(stream)
        return [driver.query("EventElapsedTime", c_float, start, end) for start, end in pairs]

    with device.using(), ExitStack() as owned:
        events: list[c_void_p] = []
        flush = owned.enter_context(device.memory(flush_bytes))
        began = time.perf_counter()
        pilot = batch(_PILOT_RUNS)
        if effort.give_up_above_ms is not None and min(pilot) > effort.give_up_above_ms:
            return pilot
        each_ms = (time.perf_counter() - began) * 1e3 / _PILOT_RUNS
        batch(int(effort.warmup_runs or min(effort.warmup_ms / each_ms, _MOST_RUNS)))
        return batch(int(effort.measure_runs or min(max(effort.measure_ms / each_ms, _PILOT_RUNS), _MOST_RUNS)))


def host_time(run: Callable[[], Any]) -> float:
    began = time.perf_counter()
    run()
    return (time.perf_counter() - began) * 1e3


def _device(chosen: Any) -> Device | None:
    current, ordinal = devices.current(), chosen if isinstance(chosen, int) else getattr(chosen, "index", None)
    return (
        devices.device(MemoryPlace(current.place.platform, ordinal))
        if current and isinstance(ordinal, int)
        else current
    )


def measure(run: Callable[[], Any] | TimedOnGpu, effort: Effort, device: Any = None) -> tuple[list[float], str]:
    """The times of some runs, and the clock that took them. Off a GPU the runs are few, since they are slow."""
    if isinstance(run, TimedOnGpu):
        return run.times(effort), "gpu"
    before = simulated.finished_runs
    first_ms = host_time(run)  # this one may compile
    is_simulated = simulated.finished_runs != before
    if not is_simulated and (gpu := _device(device)):
        stream = current_stream("numpy", gpu.place)
        if not stream and "cupy" in sys.modules:
            stream = current_stream("cupy", gpu.place)
        return device_times(run, gpu, stream, effort), "gpu"
    runs = int(min(effort.measure_ms / max(first_ms, 1e-6), _MOST_HOST_RUNS))
    return [host_time(run) for _ in range(runs)] or [first_ms], "simulator" if is_simulated else "host"


def do_bench(
    fn: Callable[[], Any] | TimedOnGpu,
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
    device: Any = None,
    cache_size: int = 256,
    early_stop_baseline: float | None = None,
) -> Any:
    """The `Milliseconds` that `fn()` takes, or a list of them for several `quantiles`.

    warmup, rep           The milliseconds to spend on warming up and on measuring; or give counts of runs.
    return_mode           `"mean"`, `"median"`, `"min"` or `"max"`.
    cache_size            The MiB that are overwritten before each run, to empty the L2 cache.
    early_stop_baseline   Measure only briefly if a run takes more milliseconds than this.
    backend, fast_flush   TileLang's. Whatever they say, a GPU is timed by events on the current stream.
    """
    for name, value, known in (("backend", backend, _BACKENDS), ("return_mode", return_mode, tuple(_SUMMARIES))):
        if value not in known:
            raise ArgumentError("option", f"`{name}` must be one of {', '.join(known)}, not {value!r}")
    if quantiles is not None and not (len(quantiles) and all(0 <= each <= 1 for each in quantiles)):
        raise ArgumentError("range", f"`quantiles` must be numbers from 0 to 1, not {quantiles!r}")
    times, clock = measure(fn, Effort(warmup, rep, _n_warmup, _n_repeat, cache_size, early_stop_baseline), device)
    found = [_SUMMARIES[return_mode](times)] if quantiles is None else np.quantile(times, quantiles)
    if clock in _WARNINGS:
        notice(f"the time of {found[0]:.4g} ms {_WARNINGS[clock]}")
    results = [Milliseconds(each, clock) for each in found]
    return results[0] if len(results) == 1 else results
