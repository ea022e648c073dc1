"""`kernel.explain` and `glasstile explain` name each planted slowness first, at its line."""

import subprocess
import sys

import planted
import pytest

import glasstile as gt

LINES = {
    "wasted-sectors": "Y[band * 32 + i, j] =",
    "bank-conflicts": "best = T.max(",
    "spills": "cells[j] =",
    "local-memory": "= table[T.cast(",
    "ragged-wave": "T.Kernel(",
    "too-few-blocks": "T.Kernel(",
    "too-few-stages": "T.Pipelined(",
    "narrow-access": "T.copy(A[",
    "small-tiles": "T.copy(",
    "contended-atomics": "T.atomic_add(Total[0], x[i])",
    "slow-math": "T.pow(",
}


@pytest.mark.parametrize("code", planted.PLANTED)
def test_a_planted_slowness_comes_first_and_its_fix_removes_it(code):
    slow, fixed = (gt.compile(each(), target="sim:sm_90a").explain() for each in planted.PLANTED[code])
    first = slow[0]
    assert first.code == code and first.fix and 0 < first.microseconds < slow.prediction.microseconds
    assert LINES[code] in first.locations[0].text and first.locations[0].file == planted.__file__
    assert str(slow).startswith("predicted for the H100, not measured") and f"slow[{code}]" in str(slow)
    assert code not in [each.code for each in fixed]
    assert fixed.prediction.microseconds < 0.8 * slow.prediction.microseconds


def command(*args):
    line = [sys.executable, "-m", "glasstile", "explain", f"{planted.__file__}:added", "-t", "sim:sm_90a", *args]
    return subprocess.run(line, capture_output=True, text=True)


def test_the_command_prints_the_same():
    done = command("blocks=16", "--device", "H200")
    expected = gt.compile(planted.added(16), target="sim:sm_90a").explain(device="H200")
    assert (done.returncode, done.stdout) == (0, f"{expected}\n")


def test_the_command_lists_the_cards():
    done = command("blocks=16", "--device", "H1000")
    assert done.returncode == 2 and "the cards are H100, H200" in done.stderr and "Traceback" not in done.stderr
