"""A zero fill cannot be left to a product that a `break` may skip."""

import glasstile.language as T

TARGETS = ["sim:sm_90a"]
SIZES = {"n": 1}


@T.prim_func
def main(In: T.Tensor((64, 16), "float16"), n: T.int32, Out: T.Tensor((64, 64), "float32")):
    with T.Kernel(1):
        s, c = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
        T.copy(In, s)
        for k in T.serial(3):
            T.clear(c)
            if k == n:
                break
            T.gemm(s, s, c, transpose_B=True)
        T.copy(c, Out)
