"""Runs a call in the simulator."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from numpy.typing import NDArray

from glasstile import ir
from glasstile.diagnostics import KernelFault
from glasstile.isa.chips import Chip
from glasstile.isa.nvidia.stamps import Sampling
from glasstile.isa.records import LogFormat
from glasstile.kernels.call.as_written import look_first
from glasstile.kernels.call.calls import Call
from glasstile.kernels.compile.build import Build, Case
from glasstile.runtime import staging
from glasstile.runtime.prints.capture import Output
from glasstile.runtime.prints.stops import open_debugger
from glasstile.runtime.tensors import HOST
from glasstile.sim.instructions.printing import Listener, Stop, listening
from glasstile.sim.state.host_memory import HostMemory

_POISON_LIMIT_BYTES = 2**28  # larger outputs stay untouched, since a kernel may write only a few of their pages

finished_runs = 0  # by this, whoever times a function can tell that the simulator was in it


def _poison(array: NDArray[Any], dtype: ir.DType) -> None:
    """Fresh host memory is often zero where a GPU's is not, which would hide an output that nobody wrote."""
    if dtype.is_float and array.nbytes <= _POISON_LIMIT_BYTES:
        array[...] = math.nan


@contextmanager
def host_arguments(
    call: Call, chip: Chip | None, timed: Sampling | None = None
) -> Iterator[tuple[Build, list[NDArray[Any]]]]:
    """The build that suits `call` (at tile level without a chip), and an array for each of its program's tensors."""
    variant, signature = call.variant, call.variant.signature
    leader, fresh = call.leader, call.missing_outputs
    for position in fresh:
        call.allocate(position, leader)
    tensors = call.given
    if chip is None:
        build = variant.build_for(Case(variant.chip, sharing=call.sharing, tile_level=True))
    else:
        unaligned = signature.unaligned(call.irregular, [tensor.address for tensor in tensors])
        build = variant.build_for(Case(chip, unaligned, call.sharing, timed=timed))
    on_gpu = {position: tensor for position, tensor in enumerate(tensors) if tensor.place != HOST}
    with staging.on_host(on_gpu, {*signature.written, *fresh}) as copies:
        arrays = [copies[position] if position in copies else each.array() for position, each in enumerate(tensors)]
        for position in fresh:
            _poison(arrays[position], tensors[position].dtype)
        scratch = call.host_scratch(build.program, build.simulator.settings.sm_count)
        for array, buffer in zip(scratch, build.program.scratch):
            _poison(array, buffer.dtype)
        yield build, arrays + scratch


@contextmanager
def _listening(log: LogFormat | None) -> Iterator[Callable[[], None]]:
    """What was printed before a fault still arrives. A failed assertion is raised in place of what came of it."""

    def deliver() -> None:
        output.deliver(listener.take())

    def stop(at: Stop) -> None:
        deliver()
        open_debugger(at)

    log = log or LogFormat((), 0)
    with Output(log) as output, listening(listener := Listener(log.width, output.room, stop)):
        try:
            yield deliver
        finally:
            deliver()


def _simulate(build: Build, arrays: list[NDArray[Any]], call: Call) -> None:
    with _listening(build.plan.log) as deliver:
        build.simulator.run(arrays, call.values, after_launch=deliver, host_memory=HostMemory())


def run(call: Call, chip: Chip | None) -> Any:
    global finished_runs
    with host_arguments(call, chip) as (build, arrays):
        for launch in build.plan.launches:
            launch.blocks({**call.values, ir.SM_COUNT: 1}, build.chip)  # refuses what the chip would refuse
        try:
            if chip is not None:
                look_first(call, chip)
        except KernelFault:
            if build.plan.log and build.plan.log.has_prints:  # that look prints nothing
                with suppress(KernelFault):
                    _simulate(build, arrays, call)
            raise
        _simulate(build, arrays, call)
    finished_runs += 1
    return call.result()
