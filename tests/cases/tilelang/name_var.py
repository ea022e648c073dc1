"""A macro whose parameters are annotated `T.Var`, TileLang's older `T.Ref`, assigns to the caller's variables."""

import numpy as np

import glasstile as gt
import glasstile.language as T


def make():
    @T.macro
    def order(low: T.Var, high: T.Var):
        smaller = T.min(low, high)
        high = T.max(low, high)
        low = smaller

    @T.prim_func
    def kernel(A: T.Tensor((32, 2), "int32"), B: T.Tensor((32, 2), "int32")):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            first, second = T.alloc_var("int32", A[lane, 0]), T.alloc_var("int32", A[lane, 1])
            order(first, second)
            B[lane, 0], B[lane, 1] = first, second

    return kernel


def check(target):
    a = np.random.default_rng(4).integers(0, 99, (32, 2)).astype(np.int32)
    np.testing.assert_array_equal(gt.compile(make(), out_idx=-1, target=target)(a), np.sort(a, axis=1))
