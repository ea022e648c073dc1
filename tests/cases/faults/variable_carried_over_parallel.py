"""A variable carried between the iterations of a `T.Parallel` is reported, or gives what "sim" gives."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(A: T.Tensor((1024,), "float32"), B: T.Tensor((1024,), "float32")):
    with T.Kernel(1, threads=32):
        total = T.alloc_var("float32", 0)
        for i in T.Parallel(1024):
            total += A[i]
            B[i] = total


def check(target):
    a = np.arange(1024, dtype=np.float32)
    meant, found = np.zeros_like(a), np.zeros_like(a)
    try:
        gt.compile(kernel, target="sim")(a, meant)
        gt.compile(kernel, target=target)(a, found)
    except gt.Error as error:
        assert error.kind != "internal" and error.locations
        return
    np.testing.assert_array_equal(found, meant)
