"""Running past the array behind a `T.ptr` is a located fault in the simulator."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(P: T.ptr, n: T.int32):
    A = T.make_tensor(P, (n,), "float32")
    with T.Kernel(1, threads=64):
        for i in T.Parallel(n):
            A[i] = 1


def check(target):
    try:
        gt.compile(kernel, target=target if target.startswith("sim") else "sim")(np.zeros(64, np.float32), 100)
    except (gt.KernelFault, gt.ArgumentError):
        return
    raise AssertionError("no fault")
