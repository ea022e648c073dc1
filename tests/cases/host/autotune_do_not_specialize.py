"""A parameter in `do_not_specialize` is tuned even when the call passes it."""

import numpy as np

import glasstile as gt
import glasstile.language as T


def doubling(width):
    @T.prim_func
    def kernel(X: T.Tensor((256,), "float32"), Y: T.Tensor((256,), "float32")):
        with T.Kernel(256 // width, threads=32) as block:
            for i in T.Parallel(width):
                Y[block * width + i] = 2 * X[block * width + i]

    return kernel


def check(target):
    configs = [{"width": 64}, {"width": 128}]
    tune = gt.autotune(configs=configs, do_not_specialize=["width"], workers=1)
    kernel = tune(gt.jit(doubling, out_idx=-1, target=target))(width=32)
    assert kernel.config in configs, kernel.config
    x = np.arange(256, dtype=np.float32)
    np.testing.assert_array_equal(kernel(x), 2 * x)
