"""A copy between overlapping slices of a local array moves the old values, as it does in shared memory."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(A: T.Tensor((16,), "float32"), B: T.Tensor((16,), "float32")):
    with T.Kernel(1, threads=1):
        window = T.alloc_local(16, "float32")
        T.copy(A, window)
        T.copy(window[0:12], window[4:16])
        T.copy(window, B)


def check(target):
    a, b = np.arange(16, dtype=np.float32), np.zeros(16, np.float32)
    gt.compile(kernel, target=target)(a, b)
    np.testing.assert_array_equal(b, np.r_[a[:4], a[:12]])
