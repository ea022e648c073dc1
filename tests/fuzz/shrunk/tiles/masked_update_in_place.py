"""What another block or thread writes is not loaded early, even if the value would go unused."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]
SIZES = {"n": 41}


@T.prim_func
def main(Sum: T.Tensor((2, 512), "int32"), n: T.int32, Out: T.Tensor((2, 256), "int32")):
    with T.Kernel(2, threads=32) as bx:
        s = T.alloc_shared(260, "int32")
        for i in T.Parallel(128):
            if i < n:
                Sum[0, bx * n + i] *= 3
        for i in T.Parallel(256):
            s[i] = T.if_then_else(i < n, Sum[1, bx * 64 + i], i)
        for i in T.Parallel(64):
            Sum[1, bx * 64 + i] = 9
        for i in T.Parallel(256):
            if i % 8 < 4:
                s[i] += s[i + 4]
        T.copy(s[0:256], Out[bx, :])
