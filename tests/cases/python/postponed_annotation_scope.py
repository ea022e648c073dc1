"""With postponed annotations, a size from an enclosing function is not replaced by a global of the same name."""

from __future__ import annotations

import numpy as np

import glasstile as gt
import glasstile.language as T

width = 8  # the script's own default, which `filler` hides


def filler(width, target):
    @gt.jit(out_idx=-1, target=target)
    def factory(value):
        @T.prim_func
        def kernel(B: T.Tensor((width,), "float32")):
            with T.Kernel(1, threads=32):
                T.fill(B, value)

        return kernel

    return factory


def check(target):
    np.testing.assert_array_equal(filler(20, target)(1.5)(), np.full(20, 1.5, np.float32))
