"""A 4-bit fragment takes a layout from `T.annotate_layout`, like any other."""

import numpy as np

import glasstile as gt
import glasstile.language as T


def check(target):
    @T.prim_func
    def kernel(X: T.Tensor((32, 64), "float4_e2m1fn"), Y: T.Tensor((32, 64), "float32")):
        with T.Kernel(1, threads=128):
            held = T.alloc_fragment((32, 64), "float4_e2m1fn")
            T.annotate_layout({held: T.Fragment((32, 64), forward_fn=lambda i, j: (i * 4 + j // 16, j % 16))})
            T.copy(X, held)
            for i, j in T.Parallel(32, 64):
                Y[i, j] = held[i, j]

    codes = np.random.default_rng(6).integers(0, 8, (32, 64))
    y = np.zeros((32, 64), np.float32)
    gt.compile(kernel, target=target)((codes[:, ::2] + 16 * codes[:, 1::2]).astype(np.int8), y)
    np.testing.assert_array_equal(y, np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)[codes])
