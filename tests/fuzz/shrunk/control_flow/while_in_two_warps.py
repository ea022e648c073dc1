"""Where a branch cannot be split around a barrier, its range of threads gets a barrier of its own."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]


@T.prim_func
def main(In: T.Tensor((128,), "int32"), Out: T.Tensor((128,), "int32")):
    with T.Kernel(1):
        tx = T.get_thread_binding()
        s, k = T.alloc_shared(128, "int32"), T.alloc_var("int32", 0)
        s[tx] = In[tx]
        if tx < 64:
            while k < 3:
                x = s[(tx + 1) % 64]
                s[tx] = x + 1
                k += 1
        Out[tx] = s[tx]
