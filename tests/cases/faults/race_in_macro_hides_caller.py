"""A race inside a macro names the call that it came from."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.macro
def read_all(X, x):
    T.copy(X, x)


@T.prim_func
def kernel(X: T.Tensor((2,), "float32"), Y: T.Tensor((2,), "float32")):
    with T.Kernel(2, threads=32) as block:
        x = T.alloc_shared((2,), "float32")
        read_all(X, x)  # fine
        T.sync_grid()
        for _ in T.Parallel(1):
            X[block] = x[1 - block] + 1
        read_all(X, x)  # races
        for _ in T.Parallel(1):
            Y[block] = x[1 - block]


def check(target):
    try:
        gt.compile(kernel, target=target if target.startswith("sim") else "sim")(
            np.zeros(2, np.float32), np.zeros(2, np.float32)
        )
    except gt.KernelFault as fault:
        assert "# races" in str(fault) and "# fine" not in str(fault), str(fault)
    else:
        raise AssertionError("no race was reported")
