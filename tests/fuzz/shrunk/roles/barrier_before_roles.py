"""A barrier that the second role needs goes before the first, which waits for the second."""

import glasstile.language as T

TARGETS = ["sim:sm_90a"]


@T.prim_func
def main(In: T.Tensor((128,), "int32"), Out: T.Tensor((128,), "int32")):
    with T.Kernel(1, threads=256):
        s, free = T.alloc_shared(128, "int32"), T.alloc_barrier(128)
        T.copy(In, s)
        if T.get_thread_binding() >= 128:
            T.barrier_wait(free, 0)
        else:
            T.barrier_arrive(free)
            for i in T.Parallel(128):
                Out[i] = s[127 - i]
