"""Copies under `T.attr(..., "async_scope", 1)` may be asynchronous; an arrival that follows them orders them."""

import numpy as np

import glasstile as gt
import glasstile.language as T

NEEDS = "cp.async"


@T.prim_func
def kernel(X: T.Tensor((128, 8), "float16"), Y: T.Tensor((128, 8), "float16")):
    with T.Kernel(1, threads=256):
        tile = T.alloc_shared((128, 8), "float16")
        landed = T.alloc_barrier(128)
        thread = T.get_thread_binding()
        if thread >= 128:
            with T.attr("default", "async_scope", 1):
                for v in T.vectorized(8):
                    tile[thread - 128, v] = X[thread - 128, v]
            T.cp_async_barrier_noinc(landed[0])
        else:
            T.barrier_wait(landed[0], 0)
            for v in T.serial(8):
                Y[thread, v] = tile[127 - thread, v]


def check(target):
    x = np.arange(1024, dtype=np.float16).reshape(128, 8)
    y = np.zeros_like(x)
    gt.compile(kernel, target=target)(x, y)
    np.testing.assert_array_equal(y, x[::-1])
