"""What a launch takes of a multiprocessor."""

from __future__ import annotations

from dataclasses import dataclass

from glasstile.diagnostics import Remark
from glasstile.isa.chips import Chip
from glasstile.kernels.compile.build import Build

_SCHEDULERS = 4  # the register file is split among them, and a warp stays with one
_REGISTER_STEP = 8  # per thread
_SHARED_STEP_BYTES = {"nvidia": 128, "amd": 512}


@dataclass(frozen=True)
class Resources:
    """`registers` and `spill_bytes` are per thread, and `shared_bytes` is per block."""

    name: str
    threads: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    blocks_per_sm: int

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.threads} threads, {self.registers} registers, {self.spill_bytes} bytes spilled, "
            f"{self.shared_bytes} bytes shared, {self.blocks_per_sm} per multiprocessor"
        )


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def blocks_per_sm(chip: Chip, threads: int, registers: int, shared_bytes: int) -> int:
    """How many blocks are resident at once, by the rules of `cuda_occupancy.h`."""
    warps = _round_up(threads, chip.warp_size) // chip.warp_size
    registers_per_warp = _round_up(max(registers, 1), _REGISTER_STEP) * chip.warp_size
    block_bytes = _round_up(shared_bytes + chip.reserved_shared_bytes, _SHARED_STEP_BYTES[chip.vendor])
    return min(
        chip.blocks_per_sm,
        chip.threads_per_sm // chip.warp_size // warps,
        chip.registers_per_sm // _SCHEDULERS // registers_per_warp * _SCHEDULERS // warps,
        chip.shared_bytes_per_sm // max(block_bytes, 1),
    )


def resources_of(build: Build) -> list[Resources]:
    records = []
    for launch, entry in zip(build.lowered.plan.launches, build.lowered.entries):
        usage = build.binary.usage[entry]
        shared_bytes = launch.shared_bytes + usage.static_shared_bytes
        resident = blocks_per_sm(build.chip, launch.threads, usage.registers, shared_bytes)
        records.append(Resources(entry, launch.threads, usage.registers, usage.spill_bytes, shared_bytes, resident))
    return records


def assembler_remarks(build: Build) -> list[Remark]:
    """Where the vendor's assembler gave up some speed."""
    return [
        Remark("assembler", "assembler-note", f"{note.code}: {note.message}", (build.traced.loc,), True)
        for note in build.binary.notes
    ]
