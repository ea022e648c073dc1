"""A matrix-vector product in a loop over tiles exports with its general build, for unaligned tensors, too."""

import contextlib
import io

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(W: T.Tensor((16, 256), "bfloat16"), X: T.Tensor((256,), "float32"), Y: T.Tensor((16,), "float32")):
    with T.Kernel(2, threads=128) as block:
        terms, total = T.alloc_fragment((4, 256), "float32"), T.alloc_fragment((4,), "float32")
        for tile in T.serial(block, 4, 2):
            for i, j in T.Parallel(4, 256):
                terms[i, j] = W[tile * 4 + i, j] * X[j]
            T.reduce_sum(terms, total, dim=1)
            T.copy(total, Y[tile * 4])


def check(target):
    notices = io.StringIO()
    with contextlib.redirect_stderr(notices):
        gt.compile(kernel, target="cuda:sm_90a").get_host_source()
    assert "fault in glasstile" not in notices.getvalue(), notices.getvalue()
