"""C = A @ B.T in fp8, with a scale for each 1 x 128 strip of A and each 128 x 128 block of B.

Each step's product is scaled and summed in float32, which also makes up for the short sums of fp8 tensor cores.
"""

import math

import ml_dtypes
import numpy as np

import glasstile as gt
import glasstile.language as T

BLOCK = 128


def scale_at(scales, column, width):
    """The scale of a column, where each of `scales` serves `width` columns."""
    first, *rest = scales
    return T.if_then_else(column < width, first, scale_at(rest, column - width, width)) if rest else first


def fp8_block_scaled(rows, cols, depth, tile=(128, 128), stages=4, threads=256, out="bfloat16"):
    tm, tn = tile
    unit = math.gcd(BLOCK, tn)  # columns that are sure to share a scale
    spanned = (BLOCK - unit + tn - 1) // BLOCK + 1  # the most blocks of B that a tile meets
    steps = T.ceildiv(depth, BLOCK)

    @T.prim_func
    def scaled_linear(
        A: T.Tensor((rows, depth), "float8_e4m3fn"),
        B: T.Tensor((cols, depth), "float8_e4m3fn"),
        ScaleA: T.Tensor((steps, rows), "float32"),  # so that a step's scales are adjacent
        ScaleB: T.Tensor((T.ceildiv(cols, BLOCK), steps), "float32"),
        C: T.Tensor((rows, cols), out),
    ):
        with T.Kernel(T.ceildiv(cols, tn), T.ceildiv(rows, tm), threads=threads) as (col, row):
            a = T.alloc_shared((tm, BLOCK), "float8_e4m3fn")
            b = T.alloc_shared((tn, BLOCK), "float8_e4m3fn")
            staged = T.alloc_shared((tm, tn), out)
            scales = [T.alloc_fragment((tm,), "float32") for _ in range(spanned)]
            part = T.alloc_fragment((tm, tn), "float32")
            total = T.alloc_fragment((tm, tn), "float32")
            T.use_swizzle(panel_size=8)
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=stages):
                T.copy(A[row * tm, step * BLOCK], a)
                T.copy(B[col * tn, step * BLOCK], b)
                for i in T.Parallel(tm):
                    for n, scale in enumerate(scales):
                        scale[i] = ScaleA[step, row * tm + i] * ScaleB[col * tn // BLOCK + n, step]
                T.gemm(a, b, part, transpose_B=True, policy=T.GemmWarpPolicy.FullRow, clear_accum=True)
                for i, j in T.Parallel(tm, tn):
                    column = col * tn % BLOCK // unit + j // unit
                    total[i, j] += part[i, j] * scale_at([scale[i] for scale in scales], column, BLOCK // unit)
            T.copy(total, staged)
            T.copy(staged, C[row * tm, col * tn])

    return scaled_linear


def check(target):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((count, 256)).astype(ml_dtypes.float8_e4m3fn) for count in (50, 136))
    scale_a, scale_b = (rng.uniform(0.5, 2, shape).astype(np.float32) for shape in ((2, 50), (2, 2)))
    c = np.full((50, 136), np.nan, ml_dtypes.bfloat16)
    gt.compile(fp8_block_scaled(50, 136, 256, (64, 64), 2, 128), target=target)(a, b, scale_a, scale_b, c)
    wide_a = a.astype(float) * scale_a.T.repeat(BLOCK, 1)
    wide_b = b.astype(float) * scale_b.repeat(BLOCK, 0).repeat(BLOCK, 1)[:136]
    np.testing.assert_allclose(c.astype(float), wide_a @ wide_b.T, rtol=1e-2, atol=0.1)


if __name__ == "__main__":
    check("auto")
    print("the results match the reference")
