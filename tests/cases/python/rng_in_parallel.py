"""Noise drawn in T.Parallel (Gumbel sampling, dropout) is the same on every target, or is refused or remarked on."""

import numpy as np

import glasstile as gt
import glasstile.language as T


def noise():
    @T.prim_func
    def kernel(Y: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=128):
            T.rng_init(1)
            for j in T.Parallel(1024):
                Y[j] = T.rng_rand_float()

    return kernel


def check(target):
    try:
        compiled = gt.compile(noise(), target=target)
    except gt.CompileError:
        return
    got, want = np.zeros((2, 1024), np.float32)
    compiled(got)
    gt.compile(noise(), target="sim")(want)
    assert compiled.remarks or (got == want).all(), f'{(got != want).sum()} of 1024 differ from "sim"'
