"""Without barriers of the user, a branch on a range of threads follows the one before it."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]


@T.prim_func
def main(In: T.Tensor((32,), "int32"), Out: T.Tensor((2, 32), "int32")):
    with T.Kernel(1, threads=96):
        tx, s = T.get_thread_binding(), T.alloc_shared(32, "int32")
        if tx < 32:
            T.copy(In, s)
        if tx < 32:
            T.copy(s, Out[0, :])
        else:
            T.copy(s, Out[1, :])
