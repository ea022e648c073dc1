"""A branch is split around the barriers of a loop whose length comes from a tensor."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]


@T.prim_func
def main(In: T.Tensor((128,), "int32"), Out: T.Tensor((128,), "int32")):
    with T.Kernel(1):
        tx, s = T.get_thread_binding(), T.alloc_shared(128, "int32")
        s[tx] = In[tx]
        if tx < 100:
            for _ in T.serial(In[0] + 5):
                theirs = s[(tx + 7) % 128]
                s[tx] = theirs + 1
        Out[tx] = s[tx]
