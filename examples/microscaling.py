"""C = A @ B.T in MXFP8, MXFP4 or NVFP4, where each 32 or 16 elements along k share a one-byte scale.

Blackwell's tensor cores apply the scales themselves. Other chips multiply the same values in bfloat16.
"""

import ml_dtypes
import numpy as np

import glasstile as gt
import glasstile.language as T

FORMATS = {  # the type of the elements, how many share a scale, and how many of k a tile takes
    "mxfp8": ("float8_e4m3fn", 32, 128),
    "mxfp4": ("float4_e2m1fn", 32, 256),
    "nvfp4": ("float4_e2m1fn", 16, 256),
}
ROWS = 128  # of a tile, and of a chunk of scales


def microscaling(rows, cols, depth, name="nvfp4", stages=3, tk=None):
    dtype, block, usual = FORMATS[name]
    tk = tk or usual
    words, steps = tk // (4 * block), T.ceildiv(depth, tk)
    how = {"sf_a_granularity_k": block, "sf_b_granularity_k": block, "sf_layout": "blockscaled_chunk_kmajor"}

    @T.prim_func
    def scaled_linear(
        A: T.Tensor((rows, depth), dtype),
        B: T.Tensor((cols, depth), dtype),
        ScaleA: T.Tensor((T.ceildiv(rows, ROWS), steps * words, ROWS), "uint32"),
        ScaleB: T.Tensor((T.ceildiv(cols, ROWS), steps * words, ROWS), "uint32"),
        C: T.Tensor((rows, cols), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(cols, ROWS), T.ceildiv(rows, ROWS), threads=256) as (col, row):
            a, b = T.alloc_shared((ROWS, tk), dtype), T.alloc_shared((ROWS, tk), dtype)
            scale_a, scale_b = T.alloc_shared((words, ROWS), "uint32"), T.alloc_shared((words, ROWS), "uint32")
            total = T.alloc_fragment((ROWS, ROWS), "float32")
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=stages):
                T.copy(A[row * ROWS, step * tk], a)
                T.copy(B[col * ROWS, step * tk], b)
                T.copy(ScaleA[row, step * words, 0], scale_a)
                T.copy(ScaleB[col, step * words, 0], scale_b)
                scales = T.reshape(scale_a, (ROWS, words)), T.reshape(scale_b, (ROWS, words))
                T.gemm_blockscaled(a, b, total, *scales, transpose_B=True, k_start=step * tk, **how)
            T.copy(total, C[row * ROWS, col * ROWS])

    return scaled_linear


def in_chunks(scales):
    """From a byte for each `[row, block]` to `[128 rows, word, row % 32 * 4 + row // 32]`. Rows are padded to 128."""
    words = np.pad(scales.view(np.uint32), ((0, -len(scales) % ROWS), (0, 0)))
    return words.reshape(-1, 4, 32, words.shape[1]).transpose(0, 3, 2, 1).reshape(-1, words.shape[1], ROWS).copy()


def quantized(x, name):
    """Return the elements, their scales, and the values that they stand for."""
    dtype, block, _ = FORMATS[name]
    element, blocks = getattr(ml_dtypes, dtype), x.reshape(len(x), -1, block)
    least = np.abs(blocks).max(-1) / float(ml_dtypes.finfo(element).max)
    if name == "nvfp4":
        scales = least.astype(ml_dtypes.float8_e4m3fn)
    else:
        scales = np.exp2(np.ceil(np.log2(least))).astype(ml_dtypes.float8_e8m0fnu)
    factors = scales.astype(float).repeat(block, 1)
    elements = (x / factors).astype(element)
    codes = elements.view(np.uint8)
    stored = elements if name == "mxfp8" else codes[:, ::2] | codes[:, 1::2] << 4
    return stored, in_chunks(scales), elements.astype(float) * factors


def check(target, name="nvfp4"):
    rng = np.random.default_rng(0)
    (a, scale_a, wide_a), (b, scale_b, wide_b) = (quantized(rng.standard_normal((n, 256)), name) for n in (50, 136))
    c = np.full((50, 136), np.nan, ml_dtypes.bfloat16)
    gt.compile(microscaling(50, 136, 256, name, 2, 128), target=target)(a, b, scale_a, scale_b, c)
    np.testing.assert_allclose(c.astype(float), wide_a @ wide_b.T, rtol=2**-7, atol=1e-3)


if __name__ == "__main__":
    for each in FORMATS:
        check("auto", each)
    print("the results match the reference")
