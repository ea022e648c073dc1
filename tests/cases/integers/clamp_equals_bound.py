"""A value clamped to 0..64 equals 64 only when it was 64 or more.

The assembler of CUDA 13.0 gets this wrong on a GPU, unless the PTX is repaired. The simulator cannot see that.
"""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(Left: T.Tensor((128,), "int32"), Whole: T.Tensor((128,), "int32"), Part: T.Tensor((128, 64), "int32")):
    with T.Kernel(128, threads=64) as block:
        lane = T.get_thread_binding()
        rows = T.max(0, T.min(64, Left[block]))
        if rows == 64:
            if lane == 0:
                Whole[block] = 1
        elif lane < rows:
            Part[block, lane] = 1


def check(target):
    left = np.arange(-20, 108, dtype=np.int32)
    whole, part = np.zeros(128, np.int32), np.zeros((128, 64), np.int32)
    gt.compile(kernel, target=target)(left, whole, part)
    np.testing.assert_array_equal(whole, left >= 64)
    np.testing.assert_array_equal(part, (left[:, None] < 64) & (np.arange(64) < left[:, None]))
