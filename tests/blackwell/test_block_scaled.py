"""NVFP4 products, which every chip converts to bfloat16."""

import ml_dtypes
import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T

M, N, K, TILE = 64, 32, 256, 128
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
CHUNKS = "blockscaled_chunk_kmajor"


def nvfp4(layout, granularity=16, words=None):
    words = words or (TILE if layout == CHUNKS else K) // 64
    copies = K // TILE if layout == CHUNKS else 1

    @T.prim_func
    def main(
        A: T.Tensor((M, K), "float4_e2m1fn"),
        B: T.Tensor((N, K), "float4_e2m1fn"),
        SFA: T.Tensor((copies, M, words), "uint32"),
        SFB: T.Tensor((copies, N, words), "uint32"),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((M, TILE), "float4_e2m1fn"), T.alloc_shared((N, TILE), "float4_e2m1fn")
            sfa, sfb = T.alloc_shared((M, words), "uint32"), T.alloc_shared((N, words), "uint32")
            total = T.alloc_fragment((M, N), "float32")
            for step in T.Pipelined(K // TILE, num_stages=2):
                T.copy(A[0, step * TILE], a)
                T.copy(B[0, step * TILE], b)
                T.copy(SFA[step % copies, :, :], sfa)
                T.copy(SFB[step % copies, :, :], sfb)
                how = {"sf_a_granularity_k": granularity, "sf_b_granularity_k": 16, "sf_layout": layout}
                T.mma_gemm_blockscaled(a, b, total, sfa, sfb, False, True, 0, step == 0, k_start=step * TILE, **how)
            T.copy(total, C)

    return main


def operand(rows, layout, rng):
    """Return the packed elements, the words of their scales, and the values."""
    codes, scales = rng.integers(0, 16, (rows, K)), rng.integers(0x28, 0x48, (rows, K // 16), dtype=np.uint8)
    values = E2M1[codes & 7] * (1 - (codes >> 3) * 2) * scales.view(ml_dtypes.float8_e4m3fn).astype(float).repeat(16, 1)
    words = scales.view("<u4")[None]
    if layout == CHUNKS:
        words = words.reshape(rows // 32, 32, K // TILE, -1).transpose(2, 3, 1, 0).reshape(K // TILE, rows, -1)
    return (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8), np.ascontiguousarray(words), values


@pytest.mark.also_on("sim:sm_100a", "sim:sm_120a")
@pytest.mark.parametrize("layout", ["rowmajor", CHUNKS])
def test_each_layout_of_scales_gives_the_product(target, layout):
    rng, result = np.random.default_rng(0), np.full((M, N), np.nan, np.float32)
    (a, sfa, left), (b, sfb, right) = operand(M, layout, rng), operand(N, layout, rng)
    kernel = gt.compile(nvfp4(layout), target=target)
    kernel(a, b, sfa, sfb, result)
    np.testing.assert_allclose(result, left @ right.T, rtol=1e-5, atol=1e-3)
    assert "converted-block-scales" in {each.code for each in kernel.remarks}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(("by columns",), "'rowmajor' or"), ((CHUNKS, 16, 4), "needs 64 x 2 words"), (("rowmajor", 32), "must be 16")],
)
def test_wrong_scales_are_refused_at_their_line(arguments, words):
    with pytest.raises(gt.CompileError, match=words) as caught:
        gt.compile(nvfp4(*arguments), target="sim")
    assert "T.mma_gemm_blockscaled" in caught.value.locations[0].text
