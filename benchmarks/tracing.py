"""What `kernel.timeline` adds to a launch, and whether its total is that launch's time. It needs a GPU and PyTorch.

    python benchmarks/tracing.py [FOLDER]      also saves each kernel's report there

Plain and traced launches take turns, each on an idle card, and PyTorch's profiler times both. Each kernel has a
process, in which it is compiled and reported beside the others, and timed alone.
"""

import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from contender import FAST_MATH
from harness import normal

import glasstile as gt

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from attention import attention
from matmul import matmul

ROUNDS = 7
PROGRAMS = {
    "matmul 4096^3": matmul(4096, 4096, 4096, (128, 256, 64), 3, 256),
    "attention 4096 d128": attention(4, 16, 4096, 128, False, (128, 128), 2, 256),
    "attention 4096 d128 causal": attention(4, 16, 4096, 128, True, (128, 128), 2, 256),
    "attention 4096 d64": attention(4, 32, 4096, 64, False, (192, 128), 2, 384),
}
PROCESSES = multiprocessing.get_context("fork")
EVERYONE, GPU = PROCESSES.Barrier(len(PROGRAMS), timeout=120), PROCESSES.Lock()


def profiled():
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])


def measure(name, folder):
    """The microseconds of a plain launch, of a traced one, and by the timeline's own account."""
    kernel = gt.compile(PROGRAMS[name], target="cuda", pass_configs=FAST_MATH)
    *inputs, plain = (normal(*param.dims, dtype="float16") for param in kernel.program.params)
    traced, totals = torch.full_like(plain, float("nan")), []
    timeline = kernel.timeline(*inputs, traced)
    with profiled():  # its first start is slow
        kernel(*inputs, plain)
        is_same = torch.equal(plain, traced)
    EVERYONE.wait()
    assert is_same, "tracing changed the result"
    with GPU, profiled() as profile:
        for _ in range(ROUNDS):
            time.sleep(0.02)
            kernel(*inputs, plain)
            time.sleep(0.02)
            timeline = kernel.timeline(*inputs, plain)
            totals.append(timeline.microseconds)
    launches = (each for each in profile.events() if kernel.program.kernels[0].name in each.name)
    times = [each.device_time for each in sorted(launches, key=lambda each: each.time_range.start)]
    assert len(times) == 2 * ROUNDS, f"the profiler saw {len(times)} launches"
    if folder:
        kernel.report(Path(folder, f"{name.replace(' ', '-')}.html"), timeline=timeline)
    return [statistics.median(each) for each in (times[::2], times[1::2], totals)]


def main(folder=None):
    print(
        "| Kernel | Plain, µs | Traced over plain | The timeline's total over traced |\n|---|---|---|---|", flush=True
    )
    with ProcessPoolExecutor(len(PROGRAMS), PROCESSES) as pool:
        for name, (plain, traced, total) in zip(PROGRAMS, pool.map(measure, PROGRAMS, [folder] * len(PROGRAMS))):
            print(f"| {name} | {plain:.0f} | {traced / plain:.3f} | {total / traced:.3f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
