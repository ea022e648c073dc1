"""A loop over a few columns does not reach every thread that has a copy of the value of a row."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]


@T.prim_func
def main(In: T.Tensor((16, 32), "int32"), Out: T.Tensor((16, 32), "int32")):
    with T.Kernel(1):
        f, rows = T.alloc_fragment((16, 32), "int32"), T.alloc_fragment(16, "int32")
        T.copy(In, f)
        for i, j in T.Parallel(16, 2):
            f[i, j] = 1
            rows[i] = i + 3
        for i, j in T.Parallel(16, 32):
            Out[i, j] = f[i, j] + rows[i]
