"""A variable that only one role changes differs between the block's threads."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]


@T.prim_func
def main(In: T.Tensor((128,), "int32"), Out: T.Tensor((128,), "int32")):
    with T.Kernel(1):
        tx, chosen = T.get_thread_binding(), T.alloc_var("int32", 0)
        s, other = T.alloc_shared(128, "int32"), T.alloc_shared(128, "int32")
        if tx < 64:
            T.copy(In, other)
            chosen = 1
        if chosen == 1:
            s[tx] = In[tx]
            Out[tx] = s[63 - tx]
        Out[tx] += other[tx]
