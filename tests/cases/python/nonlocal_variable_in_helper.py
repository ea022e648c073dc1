"""`total += x` on a `T.alloc_var` in a plain nested function stores into it."""

import numpy as np

import glasstile as gt
import glasstile.language as T


def make():
    @T.prim_func
    def kernel(A: T.Tensor((32, 2), "float32"), B: T.Tensor((32, 2), "float32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            total = T.alloc_var("float32", 0)

            def add(x):
                nonlocal total
                total += x

            for _ in range(3):
                add(A[t, 0])
            B[t, 0] = total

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
    np.testing.assert_array_equal(b, a * [3, 0])
