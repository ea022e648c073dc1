"""Under "sim", the remarks are those of the chip whose code the kernel shows."""

import glasstile as gt
import glasstile.language as T

NEEDS = "ptx"  # the tiles do not fit AMD's shared memory


@T.prim_func
def kernel(
    X: T.Tensor((16, 4096), "bfloat16"), W: T.Tensor((256, 4096), "bfloat16"), Y: T.Tensor((16, 256), "float32")
):
    with T.Kernel(1, threads=128):
        x, w = T.alloc_shared((16, 256), "bfloat16"), T.alloc_shared((256, 256), "bfloat16")
        c = T.alloc_fragment((16, 256), "float32")
        T.clear(c)
        for k in T.Pipelined(16, num_stages=4):  # only one stage fits
            T.copy(X[0, k * 256], x)
            T.copy(W[0, k * 256], w)
            T.gemm(x, w, c, transpose_B=True)
        T.copy(c, Y)


def check(target):
    remarks = gt.compile(kernel, target=target).remarks
    assert any(r.slow and "stages" in r.message for r in remarks), remarks
