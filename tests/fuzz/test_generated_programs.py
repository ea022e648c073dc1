"""A quick slice of `tools/fuzz.py`, and proof that it would notice a wrong compiler and shrink what it finds."""

import ast
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from fuzzer import compare, generate, shrink

import glasstile as gt
from glasstile import ir

TOOL = Path(__file__).parents[2] / "tools" / "fuzz.py"
SLICE = 7


@pytest.mark.also_on("sim:gfx942")
@pytest.mark.parametrize("number", range(SLICE))
def test_a_generated_program_agrees_with_sim(number, target):
    """Each target has seeds of its own, which covers more than the same ones on all."""
    seed = sum(target.encode()) * 10 + number
    outcome = compare(generate(seed), [target] * (target != "sim"))
    assert not outcome.failures, f"python tools/fuzz.py --seeds {seed} --targets {target}\n{outcome.failures[0].detail}"
    assert not outcome.too_large


def test_the_programs_cover_the_language():
    text = "".join(map(generate, range(400)))
    operations = ["T.gemm", "T.reduce_sum", "T.cumsum", "T.transpose", "T.atomic_add", "T.Pipelined(0,", "while "]
    settings = ["T.dynamic", "T.StridedTensor", "transpose_A=True", "threads=33", "T.annotate_layout", "break"]
    dtypes = [f'"{each}"' for each in ir.DTYPES if "fnu" not in each]  # those only convert, in software
    assert [each for each in (*operations, *settings, *dtypes) if each not in text] == []


def test_the_tool_runs_the_same_programs_in_another_process(tmp_path):
    def run(*args):
        return subprocess.run([sys.executable, TOOL, *args], capture_output=True, text=True, cwd=tmp_path)

    assert run("--show", "7").stdout == generate(7)
    (tmp_path / "good.py").write_text(generate(7))
    (tmp_path / "fatal.py").write_text("import os\nos._exit(3)\n")
    result = run("fatal.py", "good.py", "--targets", "sim:sm_80")
    assert result.returncode == 1
    assert "{'disagree': 1, 'agree': 1}" in result.stdout and "1 crash: fatal.py" in result.stdout


def adds_in_place_of_max(program, context):
    def wrong(stmt):
        return replace(stmt, op="sum") if isinstance(stmt, ir.Reduce) and stmt.op == "max" else stmt

    return replace(program, kernels=tuple(replace(k, body=ir.rewrite(k.body, wrong)) for k in program.kernels))


def statements_of(source):
    return [node for node in ast.walk(ast.parse(source).body[-1]) if isinstance(node, ast.stmt)]


def test_a_wrong_pass_is_noticed_and_its_program_shrinks():
    sources = (each for each in map(generate, range(300)) if "T.reduce_max" in each and "T.gemm" not in each)
    with gt.insert_pass(adds_in_place_of_max, after="simplify"):
        tried = (
            (each, compare(each, ["sim:sm_80"]).failures) for each in sources if 18 < len(statements_of(each)) < 26
        )
        source, (failure,) = next(pair for pair in tried if pair[1])
        small, same = shrink(source, failure)
    assert same.kind == failure.kind == "wrong result"
    assert "T.reduce_max" in small and len(statements_of(small)) <= 10, small
    assert compare(small, ["sim:sm_80"]).agreeing == ["sim:sm_80"]
