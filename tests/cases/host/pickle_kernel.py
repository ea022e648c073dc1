"""Pickling a compiled kernel, as saving a whole model does, works or says that kernels cannot be pickled."""

import pickle

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(A: T.Tensor((32,), "float32"), B: T.Tensor((32,), "float32")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(32):
            B[i] = A[i] + 1


def check(target):
    a = np.arange(32, dtype=np.float32)
    run = gt.compile(kernel, out_idx=-1, target=target)
    run(a)
    try:
        stored = pickle.dumps(run)
    except Exception as error:
        assert "<locals>" not in str(error) and "kernel" in str(error), error
        return
    np.testing.assert_array_equal(pickle.loads(stored)(a), a + 1)
