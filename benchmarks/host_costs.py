"""What glasstile costs on the host: a call, a cold compile, a cache hit in a new process, and the import.

Run `python benchmarks/host_costs.py` on Linux with a GPU and PyTorch. It times ptxas and TileLang if they are there.
"""

import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import glasstile as gt

HERE = Path(__file__).resolve().parent
MATMUL = str(HERE.parent / "examples" / "matmul.py")
LARGE = (8192, 8192, 8192, (128, 256, 64), 3, 256)
CALLS = 500  # fewer than the driver's queue holds, so that no call waits for the GPU
ROUNDS = 40


def call_microseconds(function, *args, **keywords):
    best = float("inf")
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            function(*args, **keywords)
        best = min(best, time.perf_counter() - start)
    return best / CALLS * 1e6


def in_fresh_process(setup, statement, folder):
    """The statement's milliseconds, and the process's peak memory in MB. The compilers' caches are in `folder`."""
    timed = f"start = time.perf_counter(); {statement}; seconds = time.perf_counter() - start"
    script = f"import time; {setup}; {timed}; print(open('/proc/self/status').read(), seconds)"
    environment = os.environ | dict.fromkeys(("GLASSTILE_CACHE_DIR", "TILELANG_CACHE_DIR"), folder)
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=HERE, text=True)
    peak = re.search(r"VmHWM:\s*(\d+)", output) or re.search(r"VmRSS:\s*(\d+)", output)
    return float(output.split()[-1]) * 1e3, int(peak[1]) / 1e3


def steps_of_compiling(folder):
    """Each step's set-up and statement."""
    trace = f"import runpy, glasstile as gt; large = runpy.run_path({MATMUL!r})['matmul']{LARGE}"
    other = f"runpy.run_path({MATMUL!r})['matmul'](64, 64, 64)"
    first = f"{trace}; gt.compile({other}, target='cuda:sm_90a'); gt.disable_cache()"
    compile_ = "gt.compile(large, target='cuda:sm_90a')"
    steps = {
        "cold compile": (trace, compile_),
        "cache hit": (trace, compile_),
        "cold, after another": (first, compile_),
    }
    if shutil.which("ptxas"):
        ptx = Path(folder, "large.ptx")
        ptx.write_text(gt.compile(runpy.run_path(MATMUL)["matmul"](*LARGE), target="cuda:sm_90a").stages["ptx"])
        command = ["ptxas", "-arch=sm_90a", "-lineinfo", str(ptx), "-o", os.devnull]
        if subprocess.run(command).returncode == 0:  # one older than NVRTC says so
            steps["ptxas alone"] = ("import subprocess", f"subprocess.run({command})")
    if importlib.util.find_spec("tilelang"):
        steps["TileLang, cold"] = (f"import on_tilelang; {trace}", "gt.compile(large)")
    return steps | {statement: ("pass", statement) for statement in ("import glasstile.language", "import torch")}


def main():
    product = runpy.run_path(MATMUL)["matmul"](128, 128, 64)
    a, b, c = (torch.zeros(shape, dtype=torch.half, device="cuda") for shape in ((128, 64), (128, 64), (128, 128)))
    trained = a.clone().requires_grad_()
    calls = {
        "kernel(a, b, c)": call_microseconds(gt.compile(product), a, b, c),
        "torch.add(a, b, out=a)": call_microseconds(torch.add, a, b, out=a),
        "c = kernel(a, b)": call_microseconds(gt.compile(product, out_idx=2), a, b),
        "c = torch.add(a, b)": call_microseconds(torch.add, a, b),
        "c = kernel(trained, b)": call_microseconds(gt.compile(product, out_idx=2), trained, b),
        "c = torch.add(trained, b)": call_microseconds(torch.add, trained, b),
    }
    for name, microseconds in calls.items():
        print(f"{name:26} {microseconds:8.2f} us")
    with tempfile.TemporaryDirectory() as folder:
        for name, (setup, statement) in steps_of_compiling(folder).items():
            milliseconds, megabytes = in_fresh_process(setup, statement, folder)
            print(f"{name:26} {milliseconds:8.1f} ms {megabytes:6.0f} MB", flush=True)


if __name__ == "__main__":
    main()
