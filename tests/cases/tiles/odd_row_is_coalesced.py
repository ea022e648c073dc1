"""With rows of odd length (GPT-2's 50257), an elementwise loop stays coalesced."""

import numpy as np

import glasstile as gt
import glasstile.language as T

V, n = 50257, T.dynamic("n")


@T.prim_func
def kernel(X: T.Tensor((n, V), "float16"), Y: T.Tensor((n, V), "float16")):
    with T.Kernel(T.ceildiv(V, 4096), n, threads=256) as (c, r):
        for j in T.Parallel(4096):
            Y[r, c * 4096 + j] = X[r, c * 4096 + j] * 2


def check(target):
    compiled = gt.compile(kernel, out_idx=1, target=target)
    (line,) = compiled.traffic(np.ones((2, V), np.float16))
    assert line.global_sectors < 2 * line.ideal_sectors, (line.global_sectors, line.ideal_sectors, compiled.remarks)
