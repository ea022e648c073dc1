"""What a launch takes of a multiprocessor."""

from __future__ import annotations

from dataclasses import dataclass

from glasstile.diagnostics import Remark
from glasstile.kernels.compile.build import Build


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


def resources_of(build: Build) -> list[Resources]:
    records = []
    for launch, entry in zip(build.lowered.plan.launches, build.lowered.entries):
        usage = build.binary.usage[entry]
        shared_bytes = launch.shared_bytes + usage.static_shared_bytes
        resident = build.chip.occupancy(launch.threads, usage.registers, shared_bytes)
        records.append(Resources(entry, launch.threads, usage.registers, usage.spill_bytes, shared_bytes, resident))
    return records


def assembler_remarks(build: Build) -> list[Remark]:
    """Where the vendor's assembler gave up some speed."""
    return [
        Remark("assembler", "assembler-note", f"{note.code}: {note.message}", (build.traced.loc,), True)
        for note in build.binary.notes
    ]
