"""When a global that a jit function reads has changed, the next call uses the new value or is refused."""

import numpy as np

import glasstile as gt
import glasstile.language as T

GAIN = 2


def scaled(X):
    n = T.const("n")
    X: T.Tensor((n,), T.float32)
    Y = T.empty(n, dtype=T.float32)
    with T.Kernel(1, threads=32):
        for i in T.Parallel(n):
            Y[i] = X[i] * GAIN
    return Y


def check(target):
    kernel, x = gt.jit(scaled, target=target), np.ones(8, np.float32)
    assert (kernel(x) == 2).all()
    scaled.__globals__["GAIN"] = 3
    try:
        found = kernel(x)
    except gt.Error:
        return
    assert (found == 3).all()
