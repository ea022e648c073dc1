"""A strided loop whose bound plus step passes 2^31 runs as often as in Python."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(B: T.Tensor((1,), "int32"), n: T.int32):
    with T.Kernel(1, threads=1):
        for _ in range(0, n, 2**29):
            B[0] += 1


def check(target):
    b = np.zeros(1, np.int32)
    gt.compile(kernel, target=target)(b, 2_000_000_000)
    assert b[0] == 4, b
