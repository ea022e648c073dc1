"""A quick slice of `tools/fuzz_integers.py`, and proof that it notices arithmetic that has lost its overflow."""

import subprocess
import sys
from pathlib import Path

import pytest
from integer_fuzzer import check, generate

from glasstile.passes.legalize import overflow

TOOL = Path(__file__).parents[2] / "tools" / "fuzz_integers.py"
PAST_FAULTS = (63, 107)
SLICES = {"sim": range(8), "sim:sm_80": range(8, 14), "sim:sm_90a": range(14, 22), "sim:gfx942": range(22, 26)}


@pytest.mark.also_on("sim:gfx942")
def test_generated_integer_programs_agree_with_python(target):
    verdicts = {seed: check(generate(seed), target) for seed in (*SLICES.get(target, range(24)), *PAST_FAULTS)}
    failures = {seed: each.failure for seed, each in verdicts.items() if each.failure}
    assert not failures, f"python tools/fuzz_integers.py --target {target} --seeds {' '.join(map(str, failures))}"
    assert sum(each.is_refused for each in verdicts.values()) < 2


@pytest.mark.clang
def test_the_printed_source_has_no_undefined_behaviour():
    done = subprocess.run([sys.executable, TOOL, "--target", "host", "--count", "5"], capture_output=True, text=True)
    assert done.returncode == 0 and "5 programs" in done.stdout, done.stdout + done.stderr


def test_the_slice_fails_if_data_is_taken_not_to_overflow(monkeypatch):
    monkeypatch.setattr(overflow._Marker, "_data", lambda self, expr: self._expr(expr, False))
    failures = (check(generate(seed), "sim:sm_90a").failure for seed in SLICES["sim:sm_90a"])
    assert any(each and each.kind == "wrong result" for each in failures)
