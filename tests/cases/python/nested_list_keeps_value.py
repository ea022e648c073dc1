"""Values named through a nested list, a dict or a named tuple are read where they are named, as in a flat list."""

from collections import namedtuple

import numpy as np

import glasstile as gt
import glasstile.language as T

Pair = namedtuple("Pair", "re im")


def make():
    @T.prim_func
    def kernel(A: T.Tensor((32, 2), "float32"), B: T.Tensor((32, 2), "float32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            v = T.alloc_local(2, "float32")
            T.copy(A[t, :], v)
            rows = [[v[0]], [v[1]]]
            saved = {"first": v[0]}
            pair = Pair(v[0], v[1])
            T.clear(v)
            B[t, 0] = rows[0][0] + saved["first"]
            B[t, 1] = pair.im

    return kernel


def check(target):
    a = np.random.default_rng(0).permutation(64).reshape(32, 2).astype(np.float32) + 1
    b = np.zeros_like(a)
    try:
        kernel = gt.compile(make(), target=target)
    except gt.CompileError as error:  # a located refusal is a fix too
        assert error.kind != "internal" and error.locations
        return
    kernel(a, b)
    np.testing.assert_array_equal(b, a * [2, 1])
