"""The last statement of a branch that one thread takes is ordered before a later role."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]


@T.prim_func
def main(In: T.Tensor((2, 32), "int32"), Out: T.Tensor((33,), "int32")):
    with T.Kernel(1, threads=32):
        tx, s = T.get_thread_binding(), T.alloc_shared(32, "int32")
        T.copy(In[0, :], s)
        if tx == 18:
            Out[32] = s[0]
        if tx < 9:
            T.copy(In[1, :], s)
        T.copy(s, Out[0])
