"""What threads store to a tensor is fenced before TMA loads it."""

import glasstile.language as T

TARGETS = ["sim:sm_90a"]


@T.prim_func
def main(In: T.Tensor((32, 64), "float16"), Sum: T.Tensor((32, 64), "float16"), Out: T.Tensor((32, 64), "float32")):
    with T.Kernel(1):
        s, full = T.alloc_shared((32, 64), "float16"), T.alloc_barrier(128)
        T.copy(In, Sum)
        T.fence_proxy_async()
        T.tma_copy(Sum, s, barrier=full)
        T.barrier_arrive(full)
        T.barrier_wait(full, 0)
        T.copy(s, Out)
