"""Replicas of an iteration must not each add to their thread's own running sum."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]


@T.prim_func
def main(In: T.Tensor((16,), "int32"), Sum: T.Tensor((1,), "int32"), Out: T.Tensor((16,), "int32")):
    with T.Kernel(1):
        f, mine = T.alloc_fragment(16, "int32"), T.alloc_var("int32", 0)
        for i in T.Parallel(16):
            f[i] = In[i] * 2
            mine += In[i] + 9
        T.atomic_add(Sum[0], mine)
        T.copy(f, Out)
