"""The iterations of a loop are ordered where threads make different numbers of trips."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]


@T.prim_func
def main(In: T.Tensor((128,), "int32"), Out: T.Tensor((128,), "int32")):
    with T.Kernel(1):
        tx, s = T.get_thread_binding(), T.alloc_shared(128, "int32")
        s[tx] = In[tx]
        for k in T.serial(tx % 3 + 2):
            s[(tx + 40 * k) % 128] += k
        Out[tx] = s[tx]
