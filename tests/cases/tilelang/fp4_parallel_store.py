"""A parallel loop may store into a global 4-bit tensor."""

import numpy as np

import glasstile as gt
import glasstile.language as T


def check(target):
    @T.prim_func
    def kernel(X: T.Tensor((32, 64), "float32"), Y: T.Tensor((32, 64), "float4_e2m1fn")):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(32, 64):
                Y[i, j] = X[i, j]

    codes = np.random.default_rng(6).integers(0, 8, (32, 64))
    x = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)[codes]
    y = np.zeros((32, 32), np.int8)
    gt.compile(kernel, target=target)(x, y)
    np.testing.assert_array_equal(y, codes[:, ::2] + 16 * codes[:, 1::2])
