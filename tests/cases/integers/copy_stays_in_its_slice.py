"""A copy writes nothing outside the slice that it names, also when the slice's length is a run-time value."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(X: T.Tensor((32,), "float32"), count: T.int32, Y: T.Tensor((64,), "float32")):
    with T.Kernel(1, threads=32):
        tile = T.alloc_fragment((32,), "float32")
        T.copy(X, tile)
        T.copy(tile, Y[0:count])


def check(target):
    y = np.zeros(64, np.float32)
    gt.compile(kernel, target=target)(np.ones(32, np.float32), 20, y)
    np.testing.assert_array_equal(y, np.arange(64) < 20)
