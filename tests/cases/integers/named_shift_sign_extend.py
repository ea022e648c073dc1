"""Shifting a named int32 left drops its top bits, as in unpacking signed 4-bit weights."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(W: T.Tensor((64,), "int32"), B: T.Tensor((64, 8), "int32")):
    with T.Kernel(1, threads=64):
        for i in T.Parallel(64):
            word = W[i]
            for k in list(range(8)):
                B[i, k] = (word << (28 - 4 * k)) >> 28


def check(target):
    w = np.random.default_rng(0).integers(-(2**31), 2**31, 64).astype(np.int32)
    b = np.full((64, 8), -999, np.int32)
    gt.compile(kernel, target=target)(w, b)
    np.testing.assert_array_equal(b, (w[:, None] << (28 - 4 * np.arange(8, dtype=np.int32))) >> 28)
