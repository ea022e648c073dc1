"""Compiling, checking and timing one candidate. This is what runs in a worker process."""

from __future__ import annotations

import pickle
import traceback
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glasstile.api import compiler
from glasstile.api.kernel import JITKernel
from glasstile.diagnostics import ArgumentError, CompileError, Error
from glasstile.isa.chips import CHIPS
from glasstile.kernels.call import calls, simulated
from glasstile.kernels.compile import hooks
from glasstile.profiler import compare, timing
from glasstile.profiler.resident import resident_times
from glasstile.profiler.snapshot import Snapshot
from glasstile.runtime import devices
from glasstile.runtime.launches import check_fits
from glasstile.runtime.targets import Target, parse_target
from glasstile.runtime.tensors import MemoryPlace
from glasstile.tools.predict.prediction import Prediction, predict

POISON_BYTE = 0xFF  # NaN in every floating-point type


@dataclass(frozen=True)
class Site:
    """Where candidates run. `name` tells one model of GPU from another, and is empty if there is none to run on."""

    target: str
    name: str
    ordinal: int = 0

    @property
    def is_simulator(self) -> bool:
        return self.target.startswith("sim")


def find_site(spelling: str, ordinal: int | None) -> Site:
    """What a target means on the machine that calls this."""
    target = parse_target(spelling)
    device = None if target.kind == "sim" else devices.current(target.kind if target.is_gpu else None)
    if device is None and target.is_gpu:
        return Site(str(Target(target.kind, target.default_chip)), "")
    if device is None:
        simulator = str(Target("sim", target.chip))
        return Site(simulator, simulator)
    if ordinal is not None:
        device = devices.device(MemoryPlace(device.place.platform, ordinal))
    chip = target.chip or device.chip
    if chip:
        check_fits(chip, device)
        device.trusted(chip)  # so that the probes run once, and not in each worker
    return Site(str(Target(device.place.platform, chip)), _model(device), device.ordinal)


def _model(device: devices.Device) -> str:
    return f"{device.driver.device_name(device.ordinal)} with {device.sm_count} multiprocessors"


def _target(site: Site) -> Target:
    """A chip that our tables lack has its limits from the device, as it will when the winner is compiled."""
    target = parse_target(site.target)
    if target.is_gpu and site.name and target.chip and target.chip.name not in CHIPS:
        chip = devices.device(MemoryPlace(target.kind, site.ordinal)).chip
        return replace(target, chip=chip) if chip and chip.name == target.chip.name else target
    return target


@dataclass(frozen=True)
class Bench:
    """The inputs, and the results expected of them.

    Without a `tolerance` those results are sent back instead, or all of them if none is expected.
    """

    inputs: Snapshot
    sizes_by_name: dict[str, int]
    expected: dict[str, NDArray[Any]]
    tolerance: compare.Tolerance | None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class Job:
    """`recipe` is a function, `gt.compile`'s options and the hooks, pickled unless the job stays in this process.

    With `predict_for`, the candidate is not run: its time is predicted for those arguments, or only for those sizes.
    """

    recipe: Any
    site: Site
    effort: timing.Effort
    predict_for: tuple[Snapshot | None, dict[str, Any]] | None = None


@dataclass(frozen=True)
class Outcome:
    """The fields of a `Trial` that running decides. The status `"unsent"` says that the recipe cannot be read here."""

    status: str = "ok"
    reason: str = ""
    latency_ms: float | None = None
    results: dict[str, NDArray[Any]] | None = None
    prediction: Prediction | None = None


def attempt(job: Job, bench: Bench | None) -> Outcome:
    """Without a bench it only compiles, which fills the disk cache."""
    try:
        func, options, active = pickle.loads(job.recipe) if isinstance(job.recipe, bytes) else job.recipe
    except Exception as error:
        return Outcome("unsent", f"{type(error).__name__}: {error}")
    try:
        with hooks.only(active):
            kernel = compiler.compile(func, **{**options, "target": _target(job.site)})
        if job.predict_for:
            return _predicted(kernel, *job.predict_for)
        return Outcome() if bench is None else _run(kernel, job, bench)
    except (CompileError, ArgumentError) as error:
        return Outcome("unfit", str(error))
    except Error as error:
        return Outcome("fault", str(error))
    except Exception as error:
        return Outcome("crashed", f"{type(error).__name__}: {error}\n{traceback.format_exc()}")


def _predicted(kernel: JITKernel, inputs: Snapshot | None, sizes: dict[str, Any]) -> Outcome:
    """A candidate that only the simulator can run, or whose sizes are not known, is kept without a prediction."""
    try:
        prediction = predict(kernel, inputs.arguments() if inputs else (), sizes)
    except Exception as error:  # whatever the model fails at is no fault of the candidate's
        return Outcome(reason=error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}")
    return Outcome(prediction=replace(prediction, launches=tuple(replace(x, events=[]) for x in prediction.launches)))


def _run(kernel: JITKernel, job: Job, bench: Bench) -> Outcome:
    args = bench.inputs.arguments()
    call = calls.prepare(kernel.variants, args, bench.sizes_by_name)
    signature = call.variant.signature
    for position in signature.outputs:  # or else an earlier candidate's results might still be in this memory
        output = call.allocate(position, None).array()
        output[...] = np.full(output.itemsize, POISON_BYTE, np.uint8).view(output.dtype)[0]
    if job.site.is_simulator:
        latency_ms = timing.host_time(lambda: simulated.run(call, kernel.target.chip))
    else:
        device = devices.device(MemoryPlace(kernel.target.kind, job.site.ordinal))
        if _model(device) != job.site.name:
            return Outcome("lost", f"it was sent to a {_model(device)}, and the search is for a {job.site.name}")
        latency_ms = float(np.median(resident_times(kernel, call, device, job.effort)))
    results = compare.results(signature, args, call.result())
    if bench.tolerance is None:
        return Outcome(latency_ms=latency_ms, results={name: results[name] for name in bench.expected or results})
    problem = bench.tolerance.first_problem(results, bench.expected)
    return Outcome("wrong", problem) if problem else Outcome(latency_ms=latency_ms)
