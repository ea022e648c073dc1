"""A loop with a barrier of the block is the same in all threads, so its iterations are ordered."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]


@T.prim_func
def main(In: T.Tensor((128,), "int32"), Out: T.Tensor((128,), "int32")):
    with T.Kernel(1):
        tx, s = T.get_thread_binding(), T.alloc_shared(128, "int32")
        s[tx] = In[tx]
        for _ in T.serial(T.shfl_sync(In[0] + 7, 0)):
            theirs = s[(tx + 40) % 128]
            T.sync_threads()
            s[tx] = theirs + 1
        Out[tx] = s[tx]
