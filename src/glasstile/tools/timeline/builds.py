"""Chooses a timed build. A stamp takes a few registers, which must cost no spill and no resident block."""

from __future__ import annotations

from dataclasses import replace

from glasstile.diagnostics import CompileError
from glasstile.isa.nvidia.stamps import Sampling
from glasstile.kernels.compile.build import Build, Case
from glasstile.kernels.compile.resources import resources_of
from glasstile.kernels.compile.variant import Variant


def _losses(timed: Build, plain: Build) -> tuple[str, ...]:
    """Where the stamps have made the assembler's code worse."""
    found = []
    for ours, theirs in zip(resources_of(timed), resources_of(plain)):
        if ours.spill_bytes > theirs.spill_bytes:
            found.append(f"`{ours.name}` spills {ours.spill_bytes} bytes and not {theirs.spill_bytes}")
        if ours.blocks_per_sm < theirs.blocks_per_sm:
            blocks = f"{ours.blocks_per_sm} blocks to a multiprocessor and not {theirs.blocks_per_sm}"
            found.append(f"`{ours.name}` has {blocks}")
    known = {note.code for note in plain.binary.notes}
    found += [f"the assembler says: {note.message}" for note in timed.binary.notes if note.code not in known]
    return tuple(f"with the clock being read, {each}, so it is slower than in a plain call" for each in found)


def timed_build(variant: Variant, case: Case, sampling: Sampling) -> tuple[Build, tuple[str, ...]]:
    """The first build that loses nothing against the one for `case`, or else the best, with what that loses."""
    plain = variant.build_for(case)
    if not plain.passes:
        raise CompileError("unsupported", "a program that is already per-thread code has no timeline")
    resident = tuple(each.blocks_per_sm for each in resources_of(plain))
    tried = []
    for attempt in (sampling, sampling._replace(lends=True), sampling._replace(resident=resident)):
        build = variant.build_for(replace(case, timed=attempt))
        tried.append((build, losses := _losses(build, plain)))
        if not losses:
            break
    return min(tried, key=lambda each: (len(each[1]), sum(one.spill_bytes for one in resources_of(each[0]))))
