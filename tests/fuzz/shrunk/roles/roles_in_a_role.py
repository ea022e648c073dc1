"""Roles within a role run side by side too, so their tiles cannot share bytes."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]


@T.prim_func
def main(In: T.Tensor((2, 512), "int32"), Out: T.Tensor((2, 512), "int32")):
    with T.Kernel(1, threads=256):
        tx, a, b = T.get_thread_binding(), T.alloc_shared(512, "int32"), T.alloc_shared(512, "int32")
        if tx < 128:
            if tx < 64:
                T.copy(In[0, :], a)
                T.copy(a, Out[0, :])
            else:
                T.copy(In[1, :], b)
                T.copy(b, Out[1, :])
