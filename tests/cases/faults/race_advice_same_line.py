"""The fix for a race inside one statement (in-place RoPE) can be followed."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(Q: T.Tensor((8, 128), "float16"), C: T.Tensor((128,), "float32")):
    with T.Kernel(1, threads=128):
        for h, d in T.Parallel(8, 128):
            Q[h, d] = Q[h, d] * C[d] + Q[h, (d + 64) % 128]


def check(target):
    rng = np.random.default_rng(0)
    try:
        gt.compile(kernel, target=target)(
            rng.standard_normal((8, 128)).astype(np.float16), rng.standard_normal(128).astype(np.float32)
        )
    except gt.KernelFault as fault:
        line = fault.locations[0].line
        assert f"between line {line} and line {line}" not in str(fault), str(fault)
