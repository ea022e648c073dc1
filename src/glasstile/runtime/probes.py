"""Checks a GPU of a kind that our lowerings have never run on, before it runs a kernel of the user's.

Each probe is a few small kernels with known results (see `glasstile.selftest`). It runs in a process of its own with a
time limit, since a wrong instruction may hang or spoil the context. Outcomes are kept in the disk cache, for one model
of card, driver, compiler and glasstile.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from glasstile.diagnostics.notices import notice
from glasstile.isa.chips import Chip
from glasstile.runtime import cache

FIRST_UNPROVEN = 100  # the compute capability from which no lowering has run on hardware
TIME_LIMIT_SECONDS = 60.0
STARTED, PASSED = "started", "passed"  # the lines that a probe's process prints
_START = "import sys; sys.path[:] = sys.argv[4:]; from glasstile.selftest import serve; serve(*sys.argv[1:4])"
_QUIET = dict.fromkeys(("GLASSTILE_DUMP", "GLASSTILE_EDIT_DIR", "GLASSTILE_TARGET"), "")


class Probe(NamedTuple):
    """It vouches for the chip's `feature`, and itself uses the features in `needs`."""

    feature: str
    what: str
    needs: tuple[str, ...] = ()


BASELINE = Probe("mma", "cp.async and mma.sync")  # what is left when all others fail
PROBES = (
    Probe("tma", "TMA"),
    Probe("cluster", "clusters", ("tma",)),
    Probe("setmaxnreg", "a producer warp", ("tma",)),
    Probe("tcgen05", "tensor memory and tcgen05", ("tma", "setmaxnreg")),
    Probe("tcgen05_pairs", "products by pairs of blocks", ("tma", "cluster", "setmaxnreg", "tcgen05")),
    Probe("launch_control", "cluster launch control", ("tma", "cluster")),
    Probe("scaled_mma", "block-scaled mma.sync"),
    Probe("scaled_tcgen05", "block-scaled tcgen05", ("tma", "cluster", "setmaxnreg", "tcgen05", "tcgen05_pairs")),
)


class Outcome(NamedTuple):
    """`problem` is empty if it passed. One that is not `conclusive` never reached the GPU, and is not remembered."""

    probe: Probe
    problem: str = ""
    conclusive: bool = True


def _run(probe: Probe, target: str, ordinal: int) -> Outcome:
    command = [sys.executable, "-c", _START, probe.feature, target, str(ordinal), *map(str, sys.path)]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | _QUIET,
            timeout=TIME_LIMIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Outcome(probe, f"it did not end within {TIME_LIMIT_SECONDS:g} s")
    except OSError as error:
        return Outcome(probe, f"its process did not start: {error}", False)
    lines = done.stdout.splitlines()
    if lines[-1:] == [PASSED]:
        return Outcome(probe)
    said = [line for line in lines if line != STARTED] or done.stderr.splitlines()
    return Outcome(probe, said[-1] if said else f"its process ended with status {done.returncode}", STARTED in lines)


def run_all(chip: Chip, kind: str = "cuda", ordinal: int = 0, baseline: bool = False) -> Iterator[Outcome]:
    """Run the probes of the features that `chip` has, on a GPU or with the `kind` "sim" in the simulator."""
    outcomes: dict[str, Outcome] = {}
    for probe in (*[BASELINE] * baseline, *PROBES):
        if chip.has(probe.feature):
            if failed := next((outcomes[each] for each in probe.needs if outcomes[each].problem), None):
                outcome = Outcome(probe, f"it needs {failed.probe.what}", failed.conclusive)
            else:
                outcome = _run(probe, f"{kind}:{chip}", ordinal)
            yield outcomes.setdefault(probe.feature, outcome)


def remember(key: str, outcomes: list[Outcome]) -> None:
    if all(each.conclusive for each in outcomes):
        cache.write(key, {each.probe.feature: each.problem for each in outcomes})


def failed_features(chip: Chip, ordinal: int, key: str) -> frozenset[str]:
    """Return the features not to use on this GPU, and say so. The probes run unless the cache has `key`."""
    if entry := cache.read(key):
        outcomes = [Outcome(probe, entry[0][probe.feature]) for probe in PROBES if probe.feature in entry[0]]
    else:
        notice(f"glasstile's code for {chip} has never run on hardware, so it is checked on this GPU first")
        outcomes = list(run_all(chip, "cuda", ordinal))
        remember(key, outcomes)
    failed = [each for each in outcomes if each.problem]
    if failed:
        reasons = "; ".join(f"{each.probe.what} ({each.problem})" for each in failed)
        notice(
            f"kernels on cuda:{ordinal} use older instructions, since these failed their self-test: {reasons}."
            " `glasstile selftest` tries again"
        )
    return frozenset(each.probe.feature for each in failed)
