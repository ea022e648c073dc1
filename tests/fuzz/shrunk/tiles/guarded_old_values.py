"""Guarded atomics that give their old values share a local, so their loop is not independent."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]
SIZES = {"n": 100}
n = T.dynamic("n")


@T.prim_func
def main(Sum: T.Tensor((n,), "int32"), Out: T.Tensor((128,), "int32")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(128):
            Out[i] = T.atomic_add(Sum[i], 1, return_prev=True)
