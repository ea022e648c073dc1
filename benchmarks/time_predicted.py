"""Time the kernels in workloads/predicted on a GPU, and print a line of JSON for each. `predictions.py` reads those.

python benchmarks/time_predicted.py > times.jsonl
"""

import functools
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "workloads" / "predicted"))

from planted import GUIDE, PLANTED
from unseen import UNSEEN

import glasstile as gt
from glasstile import ir

ROWS = {**PLANTED, "guide": GUIDE, **UNSEEN}


def compiled(row, tiling, target="cuda:sm_90a"):
    options = {"tl.enable_fast_math": row in UNSEEN}
    return gt.compile(ROWS[row][tiling](), target=target, pass_configs=options)


def fill_cache(row, tiling):
    compiled(row, tiling)


def arguments(kernel):
    """Random, and the same for a slow kernel and its fix. The last is the result."""
    import torch

    torch.manual_seed(0)
    made = []
    for param in kernel.program.params:
        dtype = getattr(torch, str(param.dtype))
        values = torch.randn(param.dims, device="cuda") * (1 if dtype.is_floating_point else 40)
        made.append(
            torch.empty_strided(param.dims, [*map(ir.as_int, param.steps)], dtype=dtype, device="cuda").copy_(values)
        )
    made[-1].zero_()
    return made


def timed(row, kernels):
    """`spread` is how far the kernels' results are from the first one's."""
    import harness

    times, results = [], []
    for kernel in kernels:
        args = arguments(kernel)
        kernel(*args)
        results.append(args[-1].float().clone())
        times.append(round(harness.microseconds(functools.partial(kernel, *args), 20), 2))
    spread = max(((each - results[0]).norm() / results[0].norm()).item() for each in results)
    return {"row": row, "card": harness.card(), "us": times, "spread": spread}


def main():
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        jobs = {row: [pool.submit(fill_cache, row, at) for at in range(len(ROWS[row]))] for row in ROWS}
        for row, tilings in jobs.items():
            wait(tilings)
            print(json.dumps(timed(row, [compiled(row, at) for at in range(len(tilings))])), flush=True)


if __name__ == "__main__":
    main()
