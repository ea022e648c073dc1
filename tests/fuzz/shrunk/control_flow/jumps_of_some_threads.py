"""Jumps that only some threads take become flags, so that all reach the barriers of the loop."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]


@T.prim_func
def main(In: T.Tensor((128,), "int32"), Out: T.Tensor((128,), "int32")):
    with T.Kernel(1):
        tx, s = T.get_thread_binding(), T.alloc_shared(128, "int32")
        s[tx] = In[tx]
        for k in T.serial(4):
            if In[(tx + k) % 128] > 2:
                continue
            x = s[(tx + 40) % 128]
            if x == 1:
                break
            s[tx] = x + 1
        Out[tx] = s[tx]
