"""A fragment filled row by row in a serial loop, then reduced, needs no copy of itself in shared memory."""

import numpy as np

import glasstile as gt
import glasstile.language as T

WIDTH = 25600
SHARED_BYTES = 2 * WIDTH * 2


@T.prim_func
def kernel(X: T.Tensor((2, WIDTH), "float16"), Sums: T.Tensor((2,), "float32")):
    with T.Kernel(1, threads=128):
        narrow = T.alloc_shared((2, WIDTH), "float16")
        wide = T.alloc_fragment((2, WIDTH), "float32")
        sums = T.alloc_fragment((2,), "float32")
        T.copy(X, narrow)
        for row in T.serial(2):
            for column in T.Parallel(WIDTH):
                wide[row, column] = narrow[row, column]
        T.reduce_sum(wide, sums, dim=1)
        T.copy(sums, Sums)


def check(target):
    x = np.random.default_rng(4).integers(-4, 5, (2, WIDTH)).astype(np.float16)
    sums = np.full(2, np.nan, np.float32)
    gt.compile(kernel, target=target)(x, sums)
    np.testing.assert_array_equal(sums, x.astype(np.float32).sum(1))
