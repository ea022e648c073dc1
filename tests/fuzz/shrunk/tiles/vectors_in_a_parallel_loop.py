"""A vectorized loop gets scratch registers, which the iterations around it share."""

import glasstile.language as T

TARGETS = ["sim:sm_90a"]


@T.prim_func
def main(In: T.Tensor((4, 128), "float32"), Out: T.Tensor((4, 128), "float32")):
    with T.Kernel(1, threads=32):
        for i, j in T.Parallel(4, 32):
            for v in T.vectorized(4):
                Out[i, j * 4 + v] = In[i, j * 4 + v]
