"""Compare generated programs of integer arithmetic with a reference that runs them on Python's own integers.

    python tools/fuzz_integers.py --target sim --target sim:sm_90a --target sim:gfx942 --count 3000 --jobs 16
    python tools/fuzz_integers.py --target cuda --count 500 --jobs 16    a real GPU
    python tools/fuzz_integers.py --target host --count 500              the printed HIP, under clang's sanitizer
    python tools/fuzz_integers.py --show 17                              print one program

Every program runs on every target. The exit status is 1 if any fails.
"""

import os
import sys
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "fuzz"))

from fuzzer.campaign import main
from integer_fuzzer import Verdict, check, generate

import glasstile as gt

ROWS = {
    "agree": lambda verdict: not verdict.failure and not verdict.is_refused,
    "refused at a line": lambda verdict: verdict.is_refused,
}


def prepare(targets):
    gt.disable_cache()
    return lambda seed: {target: check(generate(seed), target) for target in targets}


if __name__ == "__main__":
    sys.exit(main(__doc__, generate, prepare, Verdict, ROWS, "sim:sm_90a"))
