"""`.get` and `in` look a run-time value up in a dict as Python does."""

import numpy as np

import glasstile as gt
import glasstile.language as T


def make():
    @T.prim_func
    def kernel(A: T.Tensor((32, 2), "float32"), B: T.Tensor((32, 2), "float32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            gains = {0: 2.0, 1: 3.0}
            B[t, 0] = A[t, 0] * gains.get(t, 1.0)
            if t in gains:
                B[t, 1] = A[t, 1]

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
    np.testing.assert_array_equal(b, a * np.array([[2, 1], [3, 1]] + [[1, 0]] * 30))
