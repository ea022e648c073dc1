"""All threads update one element of a fragment that a view of another width puts in shared memory."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]


@T.prim_func
def main(In: T.Tensor((8,), "int32"), Out: T.Tensor((16,), "int16")):
    with T.Kernel(1):
        f = T.alloc_fragment(8, "int32")
        T.copy(In, f)
        f[1] += 5
        T.copy(T.view(f, dtype="int16"), Out)
