"""Memory traffic by source line, counted while the simulator runs a chip's final IR."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from glasstile import ir, sim
from glasstile.diagnostics import CompileError, Error, KernelFault, Location
from glasstile.isa.chips import Chip
from glasstile.isa.machine import Array
from glasstile.isa.nvidia.copies import CpAsync
from glasstile.kernels.call.calls import Call
from glasstile.kernels.call.simulated import host_arguments
from glasstile.kernels.compile.build import Build
from glasstile.runtime import staging
from glasstile.runtime.signature import Signature
from glasstile.runtime.tensors import describe, span
from glasstile.tools.inspect import banks

SAMPLE_SIZE = 256  # of a dynamic size or an integer parameter that nobody gave
_SAMPLE_STEPS = 20_000  # accesses, or loop iterations: a few seconds' worth
_SAMPLE_SM_COUNT = 2**14  # so many that a block which the compiler made persistent takes up only its first tile


@dataclass
class Traffic:
    """What one source line did to memory, over all the blocks of one launch.

    bank_conflicts  The passes over shared memory beyond one for each phase.
    shared_passes   All passes over shared memory that threads made. TMA and wgmma make none of their own.
    worst_conflict  The most passes that one phase took: 1 without conflicts, 32 for a 32-way conflict.
    global_sectors  The 32-byte sectors that each warp's request, or each TMA copy, touched.
    ideal_sectors   The fewest sectors that could hold the same bytes.
    buffers         The names of what it touched.
    launch          The launch's position in the program, from 0.
    by_buffer       The same counts for each of `buffers` alone.
    """

    file: str
    line: int
    bank_conflicts: int = 0
    shared_passes: int = 0
    worst_conflict: int = 0
    global_sectors: int = 0
    ideal_sectors: int = 0
    buffers: tuple[str, ...] = ()
    launch: int = 0
    by_buffer: dict[str, Traffic] = field(default_factory=dict, repr=False)

    @property
    def is_wasteful(self) -> bool:
        return self.bank_conflicts > 0 or self.global_sectors > self.ideal_sectors

    def __str__(self) -> str:
        where, parts = Location(self.file, self.line), []
        if self.shared_passes:
            ways = f", up to {self.worst_conflict}-way" * bool(self.bank_conflicts)
            parts.append(f"{self.bank_conflicts} bank conflicts in {self.shared_passes} passes{ways}")
        if self.global_sectors:
            parts.append(f"{self.global_sectors} sectors, ideally {self.ideal_sectors}")
        if len(self.buffers) > 1 and (wasting := [name for name, each in self.by_buffer.items() if each.is_wasteful]):
            parts.append(f"the waste is in {', '.join(wasting)}")
        return f"{where}   {where.text}    {'; '.join(parts) or 'no accesses by threads'}"


class Counted(NamedTuple):
    """Traffic, and words that say what was simulated. `stopped` is the error that ended it early, if one did."""

    records: list[Traffic]
    basis: str
    stopped: BaseException | None = None
    is_partial: bool = False


class _Enough(Exception):
    """Ends a sample."""


class _Counter:
    def __init__(self, chip: Chip, limit: float = math.inf) -> None:
        self._chip, self._left = chip, limit
        self._lines: dict[tuple[int, Location], Traffic] = {}

    @property
    def records(self) -> list[Traffic]:
        return [self._lines[where] for where in sorted(self._lines)]

    def __call__(self, access: sim.Access) -> None:
        self._left -= 1
        if self._left < 0:
            raise _Enough
        if not access.active.any():
            return
        line = self._lines.setdefault((access.launch, access.loc), Traffic(*access.loc, launch=access.launch))
        if (name := access.buffer.name) not in line.buffers:
            line.buffers += (name,)
            line.by_buffer[name] = Traffic(*access.loc, buffers=(name,), launch=access.launch)
        if access.buffer.scope is ir.Scope.GLOBAL:
            touched, ideal = self._sectors(access)
            for record in (line, line.by_buffer[name]):
                record.global_sectors += touched
                record.ideal_sectors += ideal
        elif access.threads is not None:
            by_rows = isinstance(access.stmt, ir.Call) and access.stmt.instruction.warp_wide
            requests = self._requests(access.addresses, access.active)
            passes = banks.phase_passes(*requests, access.width_bytes, access.mode, self._chip, by_rows)
            for record in (line, line.by_buffer[name]):
                record.shared_passes += int(passes.sum())
                record.bank_conflicts += int(passes.sum()) - len(passes)
                record.worst_conflict = max(record.worst_conflict, int(passes.max()))

    def _requests(self, addresses: Array, active: Array) -> tuple[Array, Array]:
        """Return one row for each warp and iteration that has an active lane."""
        size = self._chip.warp_size
        addresses, active = addresses.reshape(-1, size), active.reshape(-1, size)
        made = active.any(-1)
        return addresses[made].astype(np.int64), active[made]

    def _sectors(self, access: sim.Access) -> tuple[int, int]:
        addresses, active, width_bytes = access.addresses, access.active, access.width_bytes
        if access.threads is None:
            return banks.bulk_sectors(addresses[active], width_bytes)
        instruction = access.stmt.instruction if isinstance(access.stmt, ir.Call) else None
        if isinstance(instruction, CpAsync) and width_bytes < instruction.size_bytes:
            # The simulator reads a copy that a tensor's edge cuts short byte by byte, along a new first axis.
            addresses, active, width_bytes = addresses[0], active[0], instruction.size_bytes
        return banks.sectors(*self._requests(addresses, active), width_bytes)


def _run(build: Build, arrays: Sequence[Array], values: Mapping[ir.Var, Any], **changes: Any) -> None:
    settings = replace(build.config.sim or sim.Settings(), check=False, report_edges=False, find_nan=False, **changes)
    sim.Simulator(build.program, build.chip, settings).run(arrays, values)


def _run_on_copies(call: Call, counter: _Counter) -> None:
    for position in call.missing_outputs:
        call.allocate(position, None)
    call = replace(call, tensors=[describe(each) for each in staging.detached(call.given)])
    with host_arguments(call, call.variant.chip) as (build, arrays):
        _run(build, arrays, call.values, observer=counter)


def measure(call: Call) -> list[Traffic]:
    """Runs `call` on copies of its tensors."""
    counter = _Counter(call.variant.chip)
    _run_on_copies(call, counter)
    return counter.records


def _until(problem: BaseException, counter: _Counter, basis: str) -> Counted:
    return Counted(counter.records, f"{basis}, until it stopped: {getattr(problem, 'message', problem)}", problem, True)


def measure_until_stopped(call: Call) -> Counted:
    """Count the traffic of a kernel that may fault, or that the simulator cannot run."""
    counter, settings = _Counter(call.variant.chip), call.variant.config.sim or sim.Settings()
    blocks = f"the blocks {', '.join(map(str, settings.blocks))}" if settings.blocks else "all blocks"
    basis = f"{blocks} on the given arguments"
    try:
        _run_on_copies(call, counter)
    except (CompileError, KernelFault) as problem:
        return _until(problem, counter, basis)
    return Counted(counter.records, basis)


def _zeros(buffer: ir.Buffer, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """Return zeros that start on a sector. Pages that the sample does not touch cost nothing."""
    item = buffer.dtype.bytes
    storage = np.zeros(span(shape, strides) * item + banks.SECTOR_BYTES, np.uint8)
    first = -storage.ctypes.data % banks.SECTOR_BYTES
    return np.ndarray(shape, buffer.dtype.numpy, storage, first, [stride * item for stride in strides])


def _sample_values(program: ir.Program, sizes: Mapping[str, Any]) -> dict[ir.Var, Any]:
    """Make up the scalars that are not given. A dynamic stride gets that of a row-major tensor."""
    values: dict[ir.Var, Any] = {}
    for var in program.scalars:
        usual = min(SAMPLE_SIZE, ir.finite_range(var.dtype)[1]) if var.dtype.is_integer else 1
        values[var] = sizes.get(var.name, usual)
    extents = {each for buffer in program.tensors for each in buffer.shape if isinstance(each, ir.Var)}
    for buffer in program.tensors:
        for stride, dense in zip(buffer.strides or (), ir.row_major(buffer.shape)):
            if isinstance(stride, ir.Var) and stride not in extents and stride.name not in sizes:
                values[stride] = int(ir.evaluate(dense, values))
    return values


def sample(build: Build, sizes: Mapping[str, Any]) -> Counted:
    """Return the traffic of the first block on zeros, for when there are no arguments."""
    counter, values = _Counter(build.chip, _SAMPLE_STEPS), _sample_values(build.traced, sizes)
    basis = "block 0 on tensors of zeros" + "".join(f", {var.name}={value}" for var, value in values.items())
    try:
        known, signature = {**values, ir.SM_COUNT: _SAMPLE_SM_COUNT}, Signature(build.program)
        arrays = [_zeros(each, *signature.geometry(each, known)) for each in build.program.tensors]
        _run(build, arrays, values, observer=counter, blocks=[0], step_limit=_SAMPLE_STEPS, sm_count=_SAMPLE_SM_COUNT)
    except _Enough:
        return Counted(counter.records, f"{basis}, for its first {_SAMPLE_STEPS:,} accesses", is_partial=True)
    except (Error, MemoryError) as problem:  # made-up arguments need not suit the kernel
        if "step limit" not in getattr(problem, "message", ""):
            return _until(problem, counter, basis)
        return Counted(counter.records, f"{basis}, for its first {_SAMPLE_STEPS:,} loop iterations", is_partial=True)
    return Counted(counter.records, basis)


def listing(build: Build) -> str:
    """Return the dump `bank_conflict`."""
    records, basis, *_ = sample(build, {})
    lines = [f"  {each}" for each in records if each.shared_passes] or ["  no thread touched shared memory"]
    return "\n".join([f"{basis}:", *lines])
