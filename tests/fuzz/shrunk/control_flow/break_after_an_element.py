"""A fragment that went through shared memory comes back before a `break`."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]
SIZES = {"n": 1}


@T.prim_func
def main(In: T.Tensor((128,), "int32"), n: T.int32, Out: T.Tensor((128,), "int32")):
    with T.Kernel(1):
        f = T.alloc_fragment(128, "int32")
        for k in T.serial(3):
            T.copy(In, f)
            if k == n:
                f[70] = 9
                break
        T.copy(f, Out)
