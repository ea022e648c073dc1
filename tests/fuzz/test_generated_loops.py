"""A quick slice of `tools/fuzz_loops.py`, and proof that it notices a wrong schedule."""

import functools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from loop_fuzzer import CODES, check, generate

import glasstile as gt
from glasstile import ir
from glasstile.diagnostics import remark

TOOL = Path(__file__).parents[2] / "tools" / "fuzz_loops.py"
HOPPER = "sim:sm_90a"
SLICES = {HOPPER: tuple(range(26)), "sim:sm_80": range(26, 32), "sim:gfx942": range(32, 36), "sim": range(36, 46)}
SLICES[HOPPER] += (342,)  # of two tiles with the same first product, the later lives longer
SLICES["sim:sm_100a"] = (215, 239)  # in pairs of blocks


@functools.cache
def verdicts(target):
    return {seed: check(generate(seed), target) for seed in SLICES.get(target, SLICES[HOPPER])}


@pytest.mark.also_on("sim:gfx942", "sim:sm_100a")
def test_generated_loops_agree_with_numpy(target):
    failures = {seed: each.failure for seed, each in verdicts(target).items() if each.failure}
    assert not failures, f"python tools/fuzz_loops.py --target {target} --seeds {' '.join(map(str, failures))}"
    assert not any(each.too_large for each in verdicts(target).values())


def test_the_slice_meets_every_optimisation():
    met = set().union(*(each.codes for target in SLICES for each in verdicts(target).values()))
    assert set(CODES) - met == set()


def test_the_programs_cover_the_loop_forms():
    text = "".join(map(generate, range(600)))
    forms = ["in T.serial(T.ceildiv", "num_stages=0", "if Keep0[", "T.alloc_var", "T.sync_threads", "half in T.unroll"]
    forms += ["[Rows0[", "Pages0[", " or ", "T.exp(", "T.fma(", "T.tanh(", "1 - place", "prelude=", "T.thread_return"]
    forms += ["xbar", '"uint4"', "T.Persistent", "T.atomic_add", "Trips0[", "(16, 64)", '"""backward', '"""linear']
    forms += ["continue", "break", "stage=[", "else:", "step % 4", "Gain0[", "FullCol", "j // 16"]
    forms += ["+= part0[", "+= scaled0[", "scale0 = T.alloc_shared", "powers0[", "key0[j]", "mask0["]
    assert [each for each in forms if each not in text] == []


def drops_the_last_trip(program, context):
    def wrong(stmt):
        return replace(stmt, extent=stmt.extent - 1) if isinstance(stmt, ir.For) and stmt.stages else stmt

    return replace(program, kernels=tuple(replace(k, body=ir.rewrite(k.body, wrong)) for k in program.kernels))


def fails_its_check(program, context):
    remark("pipeline", "schedule-check-failed", "the schedule breaks a dependence")
    return program


@pytest.mark.parametrize(
    ("wrong_pass", "kind"), [(drops_the_last_trip, "wrong result"), (fails_its_check, "schedule-check-failed")]
)
def test_a_wrong_schedule_is_noticed(wrong_pass, kind):
    source = next(each for each in map(generate, range(100)) if "num_stages=2" in each and "T.exp" in each)
    with gt.insert_pass(wrong_pass, after="simplify"):
        assert check(source, "sim:sm_80").failure.kind == kind


def test_the_tool_runs_the_same_programs_in_other_processes():
    def run(*args):
        return subprocess.run([sys.executable, TOOL, *args], capture_output=True, text=True, check=True).stdout

    assert run("--show", "7") == generate(7)
    assert "agree 3 100.0%" in " ".join(run("--target", "sim", "--first", "7", "--count", "3").split())
