"""`traffic` tells apart the launches that share a macro, and the buffers of a line."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.macro
def gather(Src, Dst, stride, name):
    with T.Kernel(1, threads=128, name=name):
        t = T.get_thread_binding()
        Dst[t] = Src[t * stride]


Big, Small = T.Tensor((1024,), "float32"), T.Tensor((128,), "float32")


@T.prim_func
def kernel(A: Big, B: Big, Y: Small, Z: Small):
    gather(A, Y, 1, "good")
    gather(B, Z, 8, "bad")


def check(target):
    records = gt.compile(kernel, target="cuda:sm_90a").traffic(*np.zeros((2, 1024), "f"), *np.zeros((2, 128), "f"))
    assert not any({"A", "B"} <= set(each.buffers) for each in records), records
    assert [each.by_buffer[name].is_wasteful for each, name in zip(records, "AB")] == [False, True]
    assert [each.launch for each in records] == [0, 1] and not records[1].by_buffer["Z"].is_wasteful
