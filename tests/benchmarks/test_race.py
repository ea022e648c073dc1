"""benchmarks/race.py and table.py without a GPU: simulated kernels, and a clock that counts their threads."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
WORKLOADS = """
import harness
import torch

import glasstile.language as T

harness.card = lambda: "no card"
harness.microseconds = lambda call, _: call.func.program.kernels[0].threads / 16 if call() is None else 6


def scale(factor, threads):
    @T.prim_func
    def main(X: T.Tensor((64,), "float32"), Y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(64):
                Y[i] = X[i] * factor

    return main


def data():
    x = torch.randn(64)
    return (x, torch.empty(64)), {"lacking": lambda: x @ x[:1], "PyTorch": lambda: 2 * x}


harness.workload("toy wrong")(lambda: harness.Case([lambda: scale(3, 64)], data))
harness.workload("toy right")(lambda: harness.Case([lambda n=n: scale(2, n) for n in (128, 5000, 64)], data))
"""


def test_a_race_checks_each_tiling_and_times_the_best(tmp_path):
    (tmp_path / "toys.py").write_text(WORKLOADS)
    options = ["toy", "--also", "toys.py", "--target", "sim", "--jobs", "1", "--json", "results.jsonl"]
    command = [sys.executable, ROOT / "benchmarks" / "race.py", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    header, wrong, right = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert header["card"] == "no card"
    assert "wrong result" in wrong["contenders"]["glasstile"]["error"]
    ours = right["contenders"]["glasstile"]
    assert (right["peers_us"], list(ours["refused"])) == ({"PyTorch": 6}, ["1"])
    assert (ours["tilings_us"], ours["us"], ours["ratio"]) == ([8, 4], 4, 1.5)

    table = runpy.run_path(str(ROOT / "benchmarks" / "table.py"))
    text = table["table"]("everyday", table["read"]([tmp_path / "results.jsonl"])["everyday"])
    assert text.splitlines()[2:] == [
        "| toy right | PyTorch | 6 | 1.50 |",
        "| **Geometric mean of all rows** |  |  | **1.50** |",
    ]


def test_the_readme_gives_the_ranges_of_the_manual():
    readme, manual = ((ROOT / each).read_text("utf-8") for each in ("README.md", "docs/performance.md"))
    assert runpy.run_path(str(ROOT / "benchmarks" / "table.py"))["with_ranges"](readme, manual) == readme


def test_every_workload_traces():
    script = (
        "from contender import Contender\n"
        "cases = [make() for make in Contender('glasstile', 'sim', ()).harness.WORKLOADS.values()]\n"
        "print(len([case.programs[0]() for case in cases]))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT / "benchmarks", capture_output=True, text=True)
    assert done.returncode == 0 and int(done.stdout) > 50, done.stderr
