"""Threads add a product's elements into slots that they hold themselves, which takes no shared memory."""

import numpy as np

import glasstile as gt
import glasstile.language as T

SHARED_BYTES = 232448
SPARE = (SHARED_BYTES - 2 * 64 * 64 * 2 - 512) // 4  # leaves 512 bytes


@T.prim_func
def kernel(
    A: T.Tensor((64, 64), "float16"),
    X: T.Tensor((SPARE,), "float32"),
    Y: T.Tensor((SPARE,), "float32"),
    S: T.Tensor((128, 2), "float32"),
):
    with T.Kernel(1, threads=128):
        left = T.alloc_shared((64, 64), "float16")
        right = T.alloc_shared((64, 64), "float16")
        ballast = T.alloc_shared((SPARE,), "float32")
        acc = T.alloc_fragment((64, 64), "float32")
        slots = T.alloc_fragment((128, 2), "float32")
        T.copy(X, ballast)
        T.copy(A, left)
        T.copy(A, right)
        T.gemm(left, right, acc, clear_accum=True)
        T.clear(slots)
        for i, j in T.Parallel(64, 64):
            slots[i // 16 * 32 + i % 8 * 4 + j % 8 // 2, j % 2] += acc[i, j]
        T.copy(slots, S)
        for k in T.Parallel(SPARE):
            Y[k] = ballast[SPARE - 1 - k] + left[k % 64, 0] + right[0, k % 64]


def check(target):
    rng = np.random.default_rng(5)
    a, x = rng.integers(-3, 4, (64, 64)).astype(np.float16), rng.integers(-9, 9, SPARE).astype(np.float32)
    y, s, wanted = np.zeros_like(x), np.zeros((128, 2), np.float32), np.zeros((128, 2), np.float32)
    gt.compile(kernel, target=target)(a, x, y, s)
    i, j = np.indices((64, 64))
    np.add.at(wanted, (i // 16 * 32 + i % 8 * 4 + j % 8 // 2, j % 2), a.astype(np.float32) @ a.astype(np.float32))
    np.testing.assert_array_equal(s, wanted)
    k = np.arange(SPARE) % 64
    np.testing.assert_array_equal(y, x[::-1] + a[k, 0] + a[0, k])
