"""The halo before a tensor's first row reads as zero, however many blocks there are."""

import numpy as np

import glasstile as gt
import glasstile.language as T


def make(length):
    @T.prim_func
    def kernel(A: T.Tensor((length, 8), "float32"), B: T.Tensor((length, 8), "float32")):
        with T.Kernel(T.ceildiv(length, 16), threads=32) as block:
            window = T.alloc_shared((18, 8), "float32")
            for i, c in T.Parallel(2, 8):
                window[i, c] = A[block * 16 - 2 + i, c]
            T.copy(A[block * 16 : block * 16 + 16, :], window[2:, :])
            for i, c in T.Parallel(16, 8):
                B[block * 16 + i, c] = window[i, c] + window[i + 1, c] + window[i + 2, c]

    return kernel


def check(target):
    for length in (32, 17, 16):
        a = np.random.default_rng(2).integers(1, 9, (length, 8)).astype(np.float32)
        padded = np.pad(a, ((2, 0), (0, 0)))
        got = gt.compile(make(length), out_idx=-1, target=target)(a)
        np.testing.assert_array_equal(got, padded[:-2] + padded[1:-1] + padded[2:], err_msg=f"length {length}")
