"""A tensor that a table of pointers may point into is not loaded through the non-coherent cache."""

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(Table: T.Tensor(1, T.ptr), A: T.Tensor((64,), "float32"), B: T.Tensor((64,), "float32")):
    with T.Kernel(1, threads=64):
        t = T.get_thread_binding()
        X = T.make_tensor(Table[0], (64,), "float32")  # the caller puts A's address here
        X[t] = A[t] + 1
        B[t] = A[t]


def check(target):
    ptx = gt.compile(kernel, target="cuda:sm_90a").stages["ptx"]
    assert "ld.global.nc.f32" not in ptx
