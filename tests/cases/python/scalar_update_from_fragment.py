"""`tile[c] += total[0]`, outside any parallel loop and with `total` a fragment, adds once."""

import numpy as np

import glasstile as gt
import glasstile.language as T


def check(target):
    blocks, steps = (2, 2) if target.startswith("sim") else (512, 64)

    @T.prim_func
    def kernel(X: T.Tensor((blocks, steps, 512), "float32"), Y: T.Tensor((blocks, 4), "float32")):
        with T.Kernel(blocks, threads=512) as block:
            running = T.alloc_shared((4,), "float32")
            row = T.alloc_fragment((512,), "float32")
            total = T.alloc_fragment((1,), "float32")
            T.clear(running)
            for step in T.serial(steps):
                T.copy(X[block, step, :], row)
                T.reduce_sum(row, total, dim=0)
                running[3] += total[0]
            T.copy(running, Y[block, :])

    x = np.random.default_rng(7).integers(0, 4, (blocks, steps, 512)).astype(np.float32)
    y = np.full((blocks, 4), np.nan, np.float32)
    gt.compile(kernel, target=target)(x, y)
    np.testing.assert_array_equal(y[:, 3], x.sum((1, 2)))
