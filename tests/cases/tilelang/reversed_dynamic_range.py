"""reversed(range(n)) walks backwards for a dynamic n, as it does for a fixed one."""

import numpy as np

import glasstile as gt
import glasstile.language as T


def make(rows):
    @T.prim_func
    def kernel(A: T.Tensor((rows, 32), "int32"), B: T.Tensor((rows, 32), "int32")):
        with T.Kernel(1, threads=32):
            lane, total = T.get_thread_binding(), T.alloc_var("int32", 0)
            for row in reversed(range(rows)):
                total += A[row, lane]
                B[row, lane] = total

    return kernel


def check(target):
    a = np.random.default_rng(5).integers(0, 9, (5, 32)).astype(np.int32)
    for rows in (5, T.dynamic("rows")):
        np.testing.assert_array_equal(gt.compile(make(rows), out_idx=-1, target=target)(a), a[::-1].cumsum(0)[::-1])
