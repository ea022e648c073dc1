"""A load under a condition may be started early, but not the shared load in its index."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]
SIZES = {"n": 5}


@T.prim_func
def main(
    InRows: T.Tensor((8,), "int32"), In: T.Tensor((4, 64), "float16"), n: T.int32, Out: T.Tensor((2, 16, 64), "float16")
):
    with T.Kernel(1, threads=32):
        rows = T.alloc_shared(8, "int32")
        T.copy(InRows, rows)
        for i, j in T.Parallel(16, 64):
            Out[0, i, j] = T.if_then_else(i < n, In[rows[i], j], 0)
        for i, j in T.Parallel(16, 64):
            if i < n:
                Out[1, i, j] = In[rows[i], j]
            else:
                Out[1, i, j] = 1
