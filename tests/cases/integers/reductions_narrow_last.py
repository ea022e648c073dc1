"""A reducer's `min`, and a magnitude for an unsigned result, are taken before a term is cast to the result's type."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(A: T.Tensor((4, 24), "int64"), B: T.Tensor((4, 24), "int8"), Y: T.Tensor((3, 4), "int32")):
    with T.Kernel(1, threads=64):
        least, small = T.alloc_reducer(4, "int32", op="min"), T.alloc_fragment((4, 24), "int8")
        peak, total = T.alloc_fragment(4, "uint8"), T.alloc_fragment(4, "uint32")
        T.reducer_init(least)
        for i, j in T.Parallel(4, 24):
            T.reducer_update(least[i], A[i, j])
        T.finalize_reducer(least)
        T.copy(B, small)
        T.reduce_absmax(small, peak, dim=1)
        T.reduce_abssum(small, total, dim=1)
        for row, result in enumerate((least, peak, total)):
            T.copy(result, Y[row, :])


def check(target):
    rng = np.random.default_rng(0)
    a, b = rng.integers(5, 50, (4, 24)), rng.integers(-99, 99, (4, 24)).astype(np.int8)
    a[:, 3], b[0, 0] = np.iinfo(np.int64).max, -128
    y, sizes = np.full((3, 4), -7, np.int32), abs(b.astype(int))
    gt.compile(kernel, target=target)(a, b, y)
    np.testing.assert_array_equal(y, [a.min(1), sizes.max(1), sizes.sum(1)])
