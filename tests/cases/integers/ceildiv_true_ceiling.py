"""`T.ceildiv` rounds up for a negative divisor too."""

import numpy as np

import glasstile as gt
import glasstile.language as T


def make():
    @T.prim_func
    def kernel(A: T.Tensor((32,), "int32"), B: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                B[i] = T.ceildiv(A[i], -4)

    return kernel


def check(target):
    a = np.arange(-16, 16, dtype=np.int32)
    try:
        run = gt.compile(make(), out_idx=-1, target=target)
    except gt.CompileError as error:
        assert error.kind not in ("internal", "python") and error.locations, error
        return
    np.testing.assert_array_equal(run(a), np.ceil(a / -4))
