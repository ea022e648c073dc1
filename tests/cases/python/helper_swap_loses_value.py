"""A compare-and-swap in a plain nested function reads both elements before it stores either."""

import numpy as np

import glasstile as gt
import glasstile.language as T


def make():
    @T.prim_func
    def kernel(A: T.Tensor((32, 2), "float32"), B: T.Tensor((32, 2), "float32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            v = T.alloc_local(2, "float32")

            def order(i, j):
                v[i], v[j] = T.min(v[i], v[j]), T.max(v[i], v[j])

            T.copy(A[t, :], v)
            order(0, 1)
            T.copy(v, B[t, :])

    return kernel


def check(target):
    a = np.random.default_rng(0).permutation(64).reshape(32, 2).astype(np.float32) + 1
    b = np.zeros_like(a)
    try:
        kernel = gt.compile(make(), target=target)
    except gt.CompileError as error:  # a located refusal is a fix too
        assert error.kind != "internal" and error.locations
        return
    kernel(a, b)
    np.testing.assert_array_equal(b, np.sort(a))
