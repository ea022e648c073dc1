"""`m[i] = min(m[i], wide)` over a parallel loop compares in the wide type."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(A: T.Tensor((8, 24), "int64"), B: T.Tensor((8,), "int32")):
    with T.Kernel(1, threads=64):
        least = T.alloc_fragment(8, "int32")
        T.fill(least, 1000)
        for i, j in T.Parallel(8, 24):
            least[i] = T.min(least[i], A[i, j])
        T.copy(least, B)


def check(target):
    a = np.random.default_rng(0).integers(5, 50, (8, 24))
    a[:, 3] = np.iinfo(np.int64).max  # "no entry"
    b = np.zeros(8, np.int32)
    gt.compile(kernel, target=target)(a, b)
    np.testing.assert_array_equal(b, a.min(1))
