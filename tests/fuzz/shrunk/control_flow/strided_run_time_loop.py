"""Threads that stride over a run-time length make equal trips if their statements need a barrier."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]
SIZES = {"n": 300}


@T.prim_func
def main(In: T.Tensor((512,), "int32"), n: T.int32, Out: T.Tensor((512,), "int32")):
    with T.Kernel(1):
        tx = T.get_thread_binding()
        s = T.alloc_shared(512, "int32")
        T.clear(s)
        for i in T.serial(tx, n, 128):
            s[i] = In[i]
            Out[i] = s[i // 2 * 2] + s[i]
