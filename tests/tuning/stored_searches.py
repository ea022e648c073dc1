"""Searches whose results are in the fixtures. Do not edit them: the fixtures cannot be written again.

`tuning_of_0.1.0.json` was written by release 0.1.0, and `tuning_by_source.json` by the first release with keys by
source, both under Python 3.11.
"""

import numpy as np

import glasstile as gt
import glasstile.language as T

QUICK = {"warmup": 0, "rep": 1, "workers": 1}


@T.macro
def scaled(value, factor):
    return value * factor


def scale(length, factor, tile):
    @T.prim_func
    def kernel(X: T.Tensor((length,), "float32"), Y: T.Tensor((length,), "float32")):
        with T.Kernel(T.ceildiv(length, tile), threads=32) as block:
            for i in T.Parallel(tile):
                Y[block * tile + i] = scaled(X[block * tile + i], factor)

    return kernel


def matmul(size, depth, stages):
    square = T.Tensor((size, size), "float16")

    @T.prim_func
    def kernel(A: square, B: square, C: square):
        with T.Kernel(size // 32, size // 32, threads=128) as (col, row):
            a, b = T.alloc_shared((32, depth), "float16"), T.alloc_shared((depth, 32), "float16")
            c = T.alloc_fragment((32, 32), "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(size, depth), num_stages=stages):
                T.copy(A[row * 32, k * depth], a)
                T.copy(B[k * depth, col * 32], b)
                T.gemm(a, b, c)
            T.copy(c, C[row * 32, col * 32])

    return kernel


def product(a, b):
    """In float32, whichever library the inputs are of."""
    return np.asarray(a, np.float32) @ np.asarray(b, np.float32)


def shift(X, bits: int, threads: int):
    n = T.const("n")
    X: T.Tensor((n,), "int32")
    Y = T.empty((n,), "int32")
    with T.Kernel(1, threads=threads):
        for i in T.Parallel(n):
            Y[i] = X[i] << bits
    return Y


def tuned(function, configs, out_idx=-1, target="sim", **options):
    return gt.autotune(gt.jit(function, out_idx=out_idx, target=target), configs=configs, **QUICK, **options)


TILES = {"tile": [32, 64, 128]}
SEARCHES = {
    "no reference": lambda: tuned(scale, TILES)(200, 2),
    "a lambda": lambda: tuned(scale, TILES, ref_prog=lambda x: 3 * x)(300, 3),
    "sizes": lambda: tuned(scale, TILES, sizes={"n": [40, 400]})(T.dynamic("n"), 2),
    "a function": lambda: tuned(matmul, {"depth": [16, 32], "stages": [2]}, -1, "sim:sm_80", ref_prog=product)(64),
    "eager": lambda: tuned(shift, {"threads": [32, 64]}, None).compile(np.arange(50, dtype=np.int32), 2),
}
