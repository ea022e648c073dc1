"""A tile that the producer loads keeps its bytes until the load has landed, although nothing reads it."""

import glasstile.language as T

TARGETS = ["sim:sm_90a"]


@T.prim_func
def main(InA: T.Tensor((32, 66), "float16"), InB: T.Tensor((32, 192), "float16"), Out: T.Tensor((32, 64), "float16")):
    with T.Kernel(1):
        first, unread = T.alloc_shared((32, 64), "float16"), T.alloc_shared((32, 64), "float16")
        T.copy(InA[0, 2], first)
        T.copy(first, Out)
        for k in T.Pipelined(3, num_stages=2):
            T.copy(InB[0, k * 64], unread)
