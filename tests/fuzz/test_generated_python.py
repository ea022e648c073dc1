"""A quick slice of `tools/fuzz_python.py`, and proof that it notices a difference from Python."""

import subprocess
import sys
from pathlib import Path

import pytest
from python_fuzzer import check, generate

from glasstile.language.tracer.moments import Moment
from glasstile.language.tracer.tracing import Block

TOOL = Path(__file__).parents[2] / "tools" / "fuzz_python.py"
SLICES = {"sim": range(30), "sim:sm_80": range(30, 34), "sim:sm_90a": range(34, 38), "sim:gfx942": range(38, 42)}


@pytest.mark.also_on("sim:gfx942")
def test_generated_programs_agree_with_python(target):
    failures = {
        seed: found for seed in SLICES.get(target, SLICES["sim"]) if (found := check(generate(seed), target)[0])
    }
    assert not failures, f"python tools/fuzz_python.py --target {target} --seeds {' '.join(map(str, failures))}"


@pytest.mark.parametrize(
    ("owner", "name", "wrong"),
    [(Moment, "value_of", lambda self, expr: expr), (Block, "refuse", lambda self, problem: None)],
    ids=["late loads", "state is not checked"],
)
def test_a_difference_from_python_is_noticed(owner, name, wrong, monkeypatch):
    monkeypatch.setattr(owner, name, wrong)
    failures = (check(generate(seed), "sim").failure for seed in SLICES["sim"])
    assert any(each and each.kind == "wrong result" for each in failures)


def test_the_tool_runs_in_other_processes():
    done = subprocess.run([sys.executable, TOOL, "--count", "2"], capture_output=True, text=True, check=True)
    assert "fail 0" in " ".join(done.stdout.split())
