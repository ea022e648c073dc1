"""One 32 KiB tile that a serial loop refills eight times fits in shared memory on every chip."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(A: T.Tensor((1024, 128), "float16"), B: T.Tensor((128, 128), "float32")):
    with T.Kernel(1, threads=128):
        tile = T.alloc_shared((128, 128), "float16")
        total = T.alloc_fragment((128, 128), "float32")
        T.clear(total)
        for _ in T.Pipelined(2, num_stages=0):
            for part in list(range(8)):
                T.copy(A[part * 128, 0], tile)
                T.gemm(tile, tile, total)
        T.copy(total, B)


def check(target):
    a = np.random.default_rng(0).integers(-2, 3, (1024, 128)).astype(np.float16)
    b = np.full((128, 128), np.nan, np.float32)
    gt.compile(kernel, target=target)(a, b)
    x = a.astype(np.float32).reshape(8, 128, 128)
    np.testing.assert_array_equal(b, 2 * (x @ x).sum(0))
