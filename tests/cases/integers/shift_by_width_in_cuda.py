"""A rotation by 0 shifts by 32, which C leaves undefined. Here it gives 0."""

import re

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(A: T.Tensor((2,), "uint32"), B: T.Tensor((2,), "uint32")):
    with T.Kernel(1, threads=1):
        for j in T.unroll(2):
            B[j] = (A[j] << 8 * j) | (A[j] >> (32 - 8 * j))


def check(target):
    a, b = np.array([5, 5], np.uint32), np.zeros(2, np.uint32)
    try:
        gt.compile(kernel, target=target)(a, b)
    except gt.Error as error:  # naming the shift is a fix too
        assert error.kind != "internal" and "shift" in error.message
        return
    np.testing.assert_array_equal(b, [5, 5 << 8])
    ptx = gt.compile(kernel, target="cuda:sm_90a").stages["ptx"]
    assert not re.search(r"mov\.[ub]32\s+(%r\d+), -1;.*st\.global[^;]*, \1;", ptx, re.S), (
        "B[0] is stored without reading A[0]"
    )
