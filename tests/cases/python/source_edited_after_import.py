"""A factory traces the code that was imported, or refuses, whatever the file holds by then."""

import runpy
import tempfile
from pathlib import Path

import numpy as np

import glasstile as gt

SOURCE = """import glasstile.language as T
def make(n):
    @T.prim_func
    def kernel(A: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(n):
                A[i] = A[i] + 1
    return kernel
"""


def check(target):
    a = np.zeros(64, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.py")
        path.write_text(SOURCE)
        make = runpy.run_path(str(path))["make"]
        path.write_text(SOURCE.replace("+ 1", "- 100"))  # an editor saves, or `git checkout`, while the job runs
        try:
            gt.compile(make(64), target=target)(a)
        except gt.CompileError as error:
            assert error.kind == "no_source"
            return
    np.testing.assert_array_equal(a, 1)
