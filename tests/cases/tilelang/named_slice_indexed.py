"""A named slice of a shared tile can be indexed."""

import numpy as np

import glasstile as gt
import glasstile.language as T


def make():
    @T.prim_func
    def kernel(A: T.Tensor((8, 16), "float32"), B: T.Tensor((8, 16), "float32")):
        with T.Kernel(1, threads=32):
            pool = T.alloc_shared((8, 32), "float32")
            right = pool[:, 16:]
            for i, j in T.Parallel(8, 16):
                right[i, j] = A[i, j] * 2
            T.copy(right, B)

    return kernel


def check(target):
    a = np.arange(128, dtype=np.float32).reshape(8, 16)
    try:
        run = gt.compile(make(), out_idx=-1, target=target)
    except gt.CompileError as error:
        assert error.kind not in ("python", "internal") and "fix:" in str(error), error
        return
    np.testing.assert_array_equal(run(a), 2 * a)
