"""A loop of run-time length may go on past a fragment that it touches only under a condition."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]
SIZES = {"n": 100}


@T.prim_func
def main(In: T.Tensor((128,), "int32"), n: T.int32, Out: T.Tensor((128,), "int32")):
    with T.Kernel(1):
        f = T.alloc_fragment(64, "int32")
        T.copy(In[0], f)
        for i in T.Parallel(n):
            Out[i] = T.if_then_else(i < 64, f[i], 5)
