"""An index that overflows int32 is a fault in the simulator, or has its exact value."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(X: T.Tensor((128,), "float32"), Row: T.Tensor((1,), "int32"), Y: T.Tensor((1,), "float32")):
    with T.Kernel(1, threads=32):
        Y[0] = X[Row[0] * 128256 // 128256 - 20000]  # X[0] in exact arithmetic


def check(target):
    try:
        y = gt.compile(kernel, out_idx=2, target=target)(np.ones(128, np.float32), np.array([20000], np.int32))
    except gt.KernelFault:
        return
    assert y[0] == 1, y
