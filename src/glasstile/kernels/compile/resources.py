"""What a launch takes of a multiprocessor."""

from __future__ import annotations

from collections.abc import Iterator

from glasstile.diagnostics import Remark
from glasstile.diagnostics.frozen import frozen
from glasstile.kernels.compile.build import Build

SPILLS = "spills"  # the code of the remark, and of the finding of `kernel.explain`
_FEW_SPILLED_BYTES = 16  # four registers, which even the producer of a fast kernel may spill between its tiles


@frozen
class Resources:
    """`shared_bytes` is per block, and the other sizes are per thread.

    registers    Those at launch. A warpgroup may then give some up, or take more.
    spill_bytes  What did not stay in registers: the assembler's spill stores, or `local_bytes` if that is more.
    local_bytes  The local memory that spills, and arrays that are too large or indexed at run time, take.
    """

    name: str
    threads: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    blocks_per_sm: int
    local_bytes: int = 0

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
        resident = min(build.chip.occupancy(launch.threads, usage.registers, shared_bytes), launch.most_resident)
        spill_bytes = max(usage.spill_bytes, usage.stack_bytes)
        records.append(
            Resources(entry, launch.threads, usage.registers, spill_bytes, shared_bytes, resident, usage.stack_bytes)
        )
    return records


def written_resources(build: Build) -> list[Resources]:
    """Those of the launches that the user wrote, without the one that clears the flags of Stream-K."""
    written = {kernel.name for kernel in build.traced.kernels}
    return [each for each, launch in zip(resources_of(build), build.lowered.plan.launches) if launch.name in written]


def _spill_remarks(build: Build) -> Iterator[Remark]:
    for launch, entry in zip(build.lowered.plan.launches, build.lowered.entries):
        usage = build.binary.usage[entry]
        # One slot may be stored to in several places, and the stack also holds arrays and the arguments of calls.
        if spilled_bytes := min(usage.spill_bytes, usage.stack_bytes):
            message = f"the registers are too few, so {spilled_bytes} bytes of a thread are kept in local memory"
            slow = spilled_bytes > _FEW_SPILLED_BYTES
            fix = "; use smaller tiles, more threads or fewer loads in a step (`kernel.explain` names the lines)"
            yield Remark("assembler", SPILLS, message + fix * slow, (launch.loc,), slow)


def assembler_remarks(build: Build) -> list[Remark]:
    """Where the vendor's assembler gave up some speed."""
    notes = (
        Remark("assembler", "assembler-note", f"{note.code}: {note.message}", (build.traced.loc,), True)
        for note in build.binary.notes
    )
    return [*notes, *_spill_remarks(build)]
