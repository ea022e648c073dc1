"""A fragment that the block writes and two roles read."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]


@T.prim_func
def main(In: T.Tensor((16, 16), "float32"), Out: T.Tensor((2, 16, 16), "float32")):
    with T.Kernel(1, threads=256):
        f = T.alloc_fragment((16, 16), "float32")
        T.copy(In, f)
        with T.ws(0):
            T.copy(f, Out[0, :, :])
        with T.ws(1):
            T.copy(f, Out[1, :, :])
