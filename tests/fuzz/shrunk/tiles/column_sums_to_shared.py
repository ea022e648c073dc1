"""Where only the first replicas run a loop, their warp is not whole, as stmatrix and ldmatrix need."""

import glasstile.language as T

TARGETS = ["sim:sm_90a"]


@T.prim_func
def main(In: T.Tensor((64, 16), "float16"), Out: T.Tensor((64,), "float16")):
    with T.Kernel(1):
        s, c = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
        peaks, staged = T.alloc_fragment(64, "float32"), T.alloc_shared(64, "float16")
        T.copy(In, s)
        T.gemm(s, s, c, transpose_B=True, clear_accum=True)
        T.reduce_max(c, peaks, dim=0)
        T.copy(peaks, staged)
        T.copy(staged, Out)
