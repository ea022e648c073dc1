"""Barriers do not wait for threads that have returned, so a loop that they leave can have some."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]


@T.prim_func
def main(In: T.Tensor((128,), "int32"), Out: T.Tensor((128,), "int32")):
    with T.Kernel(1):
        tx, s = T.get_thread_binding(), T.alloc_shared(128, "int32")
        s[tx] = In[tx]
        for k in T.serial(4):
            if tx + k > 120:
                T.thread_return()
            x = s[(tx + 40) % 128]
            s[tx] = x + 1
        Out[tx] = s[tx]
