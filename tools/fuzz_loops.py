"""Compare generated loops of products with NumPy, and count how often each optimisation applies.

    python tools/fuzz_loops.py --target sim:sm_90a --target sim:sm_80 --target sim:gfx942 --count 3000 --jobs 16
    python tools/fuzz_loops.py --target cuda --count 500 --jobs 16    a real GPU, with larger grids
    python tools/fuzz_loops.py --show 17                              print one program

Every program runs on every target. The exit status is 1 if any fails.
"""

import os
import sys
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "fuzz"))

from fuzzer.campaign import main
from loop_fuzzer import CODES, Verdict, check, generate

import glasstile as gt

ROWS = {
    "agree": lambda verdict: not verdict.failure and not verdict.too_large,
    "too large for the chip": lambda verdict: verdict.too_large,
    **{code: lambda verdict, code=code: code in verdict.codes for code in CODES},
}


def prepare(targets):
    gt.disable_cache()
    return lambda seed: {target: check(generate(seed), target) for target in targets}


if __name__ == "__main__":
    sys.exit(main(__doc__, generate, prepare, Verdict, ROWS, "sim:sm_90a"))
