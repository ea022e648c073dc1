"""The launch does not check the alignment of a tensor that no line uses, so nothing may be assumed of its sizes."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]
SIZES = {"n": 7}
n = T.dynamic("n")


@T.prim_func
def main(Unused: T.Tensor((2, n), "float32"), In: T.Tensor((n,), "float32"), Out: T.Tensor((n,), "float32")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(128):
            Out[i] = In[i]
