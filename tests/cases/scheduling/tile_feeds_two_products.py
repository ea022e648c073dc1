"""A shared tile that feeds two products keeps its slot until both have read it, whatever is loaded between them."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(
    X: T.Tensor((64, 256), "float16"), W: T.Tensor((2, 64, 256), "float16"), Y: T.Tensor((2, 64, 64), "float32")
):
    with T.Kernel(1, threads=128):
        x, for_keys, for_values = (T.alloc_shared((64, 64), "float16") for _ in range(3))
        keys, values = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
        T.clear(keys)
        T.clear(values)
        for step in T.Pipelined(4, num_stages=2):
            T.copy(W[0, :, step * 64 : step * 64 + 64], for_keys)
            T.copy(X[0, step * 64], x)
            T.gemm(x, for_keys, keys, transpose_B=True)
            T.copy(W[1, :, step * 64 : step * 64 + 64], for_values)
            T.gemm(x, for_values, values, transpose_B=True)
        T.copy(keys, Y[0, :, :])
        T.copy(values, Y[1, :, :])


def check(target):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((64, 256), (2, 64, 256)))
    y = np.full((2, 64, 64), np.nan, np.float32)
    gt.compile(kernel, target=target)(x, w, y)
    np.testing.assert_array_equal(y, x.astype(np.float32) @ w.astype(np.float32).swapaxes(1, 2))
