"""T.While is a run-time loop, as T.If is a run-time branch."""

import numpy as np

import glasstile as gt
import glasstile.language as T


def make():
    @T.prim_func
    def kernel(A: T.Tensor((32,), "int32"), B: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            power = T.alloc_local((1,), "int32")
            power[0] = 1
            with T.While(power[0] < A[lane]):
                power[0] = power[0] * 2
            B[lane] = power[0]

    return kernel


def check(target):
    a = np.arange(1, 97, 3, dtype=np.int32)
    np.testing.assert_array_equal(gt.compile(make(), out_idx=-1, target=target)(a), 2 ** np.ceil(np.log2(a)))
