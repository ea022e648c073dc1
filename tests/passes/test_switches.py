"""Each switch of `pass_configs` changes the code of some kernel, and leaves its result right."""

import dataclasses
import runpy
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from lowering import integers

import glasstile as gt
import glasstile.language as T
from glasstile.passes.context import Options

EXAMPLES = Path(__file__).parents[2] / "examples"
SWITCHES = [each.name for each in dataclasses.fields(Options) if each.default and each.name != "implicit_barriers"]


def example(name):
    sys.path.insert(0, str(EXAMPLES))
    try:
        return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]
    finally:
        sys.path.pop(0)


def matmul(rows=300, tile=(128, 256, 64), threads=256, static=False):
    a, b = integers(rows, 1024, most=1), integers(256, 1024, most=1)
    func = example("matmul")(rows if static else T.dynamic("m"), 256, 1024, tile, 3, threads)
    return func, np.float16(a), np.float16(b), a @ b.T


def long_product(rows=64, depth=8192):
    a, b = integers(rows, depth, most=1), integers(64, depth, most=1)
    func = example("matmul")(rows, 64, depth, (64, 64, 128), 3, 128)
    return func, np.float16(a), np.float16(b), a @ b.T


def convolution():
    x, w = integers(2, 7, 7, 64, most=1), integers(3, 3, 64, 64, most=1)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    func = example("convolution")(2, 7, 64, 64, tile=(64, 64, 64))
    return func, np.float16(x), np.float16(w), np.einsum("nhwcij,ijcf->nhwf", windows, w)


def activated_product():
    m = T.dynamic("m")

    @T.prim_func
    def main(A: T.Tensor((m, 512), "float16"), B: T.Tensor((128, 512), "float16"), C: T.Tensor((m, 128), "float16")):
        with T.Kernel(T.ceildiv(m, 128), threads=128) as band:
            a, b = (T.alloc_shared((128, 64), "float16") for _ in range(2))
            total = T.alloc_fragment((128, 128), "float32")
            T.clear(total)
            for step in T.Pipelined(8, num_stages=3):
                T.copy(A[band * 128, step * 64], a)
                T.copy(B[0, step * 64], b)
                T.gemm(a, b, total, transpose_B=True)
            for i, j in T.Parallel(128, 128):
                C[band * 128 + i, j] = T.tanh(total[i, j] / 16)

    a, b = integers(200, 512, most=1), integers(128, 512, most=1)
    return main, np.float16(a), np.float16(b), np.tanh(a @ b.T / 16)


def attention(batch=1, length=300, width=128, keys=128):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 300, width)).astype(np.float16)
    weight = np.exp(np.float32(q) @ np.float32(k).swapaxes(-1, -2) / np.sqrt(width)) * np.tri(300)
    func = example("attention")(batch, 1, length, width, True, (128, keys), 2, 256)
    return func, q, k, v, weight / weight.sum(-1, keepdims=True) @ v


def latent_attention():
    rng = np.random.default_rng(0)
    q, q_rope, cache, k_rope = (np.float16(rng.standard_normal((1, n, d))) for n in (64, 100) for d in (128, 32))
    weight = np.exp((np.float32(q[0]) @ cache[0].T + np.float32(q_rope[0]) @ k_rope[0].T) / np.sqrt(160))
    func = example("mla_decode")(1, 64, 100, 128, 32)
    return func, q, q_rope, cache, k_rope, weight / weight.sum(-1, keepdims=True) @ cache


def attention_backward():
    q, k, v, dout = np.float32(np.random.default_rng(0).standard_normal((4, 1, 1, 128, 64)).astype(np.float16))
    mass = (weight := np.exp(q @ k[0, 0].T / 8)).sum(-1)
    weight, dweight = weight / mass[..., None], dout @ v[0, 0].T
    dscore = weight * (dweight - (weight * dweight).sum(-1, keepdims=True)) / 8
    given = *np.float16([q, k, v, weight @ v]), np.log2(mass), np.float16(dout)
    func = example("attention_backward")(*q.shape, False, (64, 128), 2, 256)
    return func, *given, mass, np.empty_like(q), *np.empty((2, *q.shape), np.float16), dscore @ k


def first_product_clears():
    @T.prim_func
    def main(A: T.Tensor((3, 64, 64), "float16"), C: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[k, :, :], a)
                if k == 0:
                    T.gemm(a, a, c, clear_accum=True)
                else:
                    T.gemm(a, a, c)
            T.copy(c, C)

    a = integers(3, 64, 64, most=1)
    return main, np.float16(a), (a @ a).sum(0)


def gathered_and_scaled():
    @T.prim_func
    def main(
        A: T.Tensor((99, 64), "float16"),
        Rows: T.Tensor((3, 64), "int32"),
        Scale: T.Tensor((3,), "float16"),
        C: T.Tensor((64, 64), "float16"),
    ):
        with T.Kernel(1, threads=128):
            a, w = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(3, num_stages=2):
                for i, j in T.Parallel(64, 64):
                    a[i, j] = A[Rows[k, i], j]
                for i, j in T.Parallel(64, 64):
                    w[i, j] = a[i, j] * Scale[k]
                T.gemm(w, a, c)
            T.copy(c, C)

    a, rows, scale = integers(99, 64, most=1), np.abs(integers(3, 64, dtype=np.int32, most=98)), integers(3)
    return main, np.float16(a), rows, np.float16(scale), (scale[:, None, None] * a[rows] @ a[rows]).sum(0)


def block_scaled(tile=(64, 128), threads=128, steps=4):
    (m, n), depth = tile, 128 * steps
    a, b = integers(m, depth, most=1), integers(n, depth, most=1)
    by_row, by_block = integers(steps, m, dtype=np.float32, most=1), integers(1, steps, dtype=np.float32, most=1)
    expected = (a * by_row.T.repeat(128, 1)) @ (b * by_block.repeat(128, 1)).T
    func = example("fp8_block_scaled")(m, n, depth, tile, 2, threads, "float16")
    return func, *(each.astype(ml_dtypes.float8_e4m3fn) for each in (a, b)), by_row, by_block, expected


def gelu():
    @T.prim_func
    def main(X: T.Tensor((512,), "float32"), Y: T.Tensor((512,), "float16")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(512):
                Y[i] = 0.5 * X[i] * (1 + T.tanh(0.8 * (X[i] + 0.045 * X[i] * X[i] * X[i])))

    x = np.linspace(-4, 4, 512, dtype=np.float32)
    return main, x, 0.5 * x * (1 + np.tanh(0.8 * (x + 0.045 * x**3)))


def long_row(length=40960, threads=128):
    x = np.random.default_rng(0).standard_normal((1, length)).astype(np.float16)
    return example("softmax")(1, length, 1, threads), x, np.exp(np.float32(x)) / np.exp(np.float32(x)).sum()


def sums_of_a_large_tensor():
    rows = 1024

    @T.prim_func
    def main(X: T.Tensor((rows, 32768), "float16"), Out: T.Tensor((rows,), "float16")):
        with T.Kernel(rows, threads=512) as row:
            x, total = T.alloc_fragment((1, 32768), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X[row, 0], x)
            T.reduce_sum(x, total, dim=1)
            T.copy(total, Out[row])

    x = integers(rows, 32768, dtype=np.float16)
    return main, x, x.sum(1, dtype=np.float32)


def two_launches():
    Rows = T.Tensor((64, 1024), "float16")

    @T.prim_func
    def main(X: Rows, Y: Rows):
        Between = T.alloc_global((64, 1024), "float16")
        for source, target in ((X, Between), (Between, Y)):
            with T.Kernel(64, threads=128) as row:
                for j in T.Parallel(1024):
                    target[row, j] = source[63 - row, j] + 1

    x = integers(64, 1024, most=4)
    return main, np.float16(x), x + 2


KERNELS = {
    **dict.fromkeys(("vectorize", "async_copy", "read_ahead", "pack_pairs"), gathered_and_scaled),
    **dict.fromkeys(("take_turns", "defer_reductions", "balance_tiles", "fold_clear", "overlap_products"), attention),
    "scales_by_tma": block_scaled,
    "halve_products": lambda: block_scaled((256, 128), 256),
    **dict.fromkeys(("whole_scores", "stagger_outputs", "skip_rows"), latent_attention),
    "unroll_products": lambda: block_scaled(steps=13),
    "slice_operands": gathered_and_scaled,
    "pair_blocks": lambda: matmul(256, static=True),
    **dict.fromkeys(("warpgroup_stores", "share_fences"), attention_backward),
    **dict.fromkeys(("next_tile_early", "fill_last_round"), lambda: attention(T.dynamic("batch"))),
    "skip_rescales": lambda: attention(length=T.dynamic("length")),
    "short_turns": lambda: attention(width=256, keys=64),
    "merge_arms": first_product_clears,
    "fold_factors": gelu,
    "split_k": long_product,
    "stream_k": lambda: (example("matmul")(T.dynamic("m"), 64, 8192, (64, 64, 128)), *long_product()[1:]),
    "tma_im2col": convolution,
    "alternate_tiles": activated_product,
    "stream_fragments": long_row,
    "cluster_rows": lambda: long_row(131072, 512),
    "evict_first": sums_of_a_large_tensor,
    "prefetch_early": two_launches,
    "swap_operands": lambda: matmul(40, (16, 128, 64), 128),
    "add_threads": lambda: matmul(threads=128),
}


TOO_LARGE_TO_SIMULATE = {"evict_tiles_first": (64, 8192, 8192), "multicast_small_grids": (128, 4096, 8192)}


@pytest.mark.parametrize("switch", TOO_LARGE_TO_SIMULATE)
def test_a_switch_changes_the_code_of_a_large_product(switch):
    func = example("matmul")(*TOO_LARGE_TO_SIMULATE[switch], (64, 64, 64))
    on, off = (gt.compile(func, target="sim:sm_90a", pass_configs={f"gt.{switch}": each}) for each in (True, False))
    assert on.stages["source"] != off.stages["source"]


@pytest.mark.parametrize("switch", [each for each in SWITCHES if each not in TOO_LARGE_TO_SIMULATE])
def test_a_switch_changes_the_code_and_not_the_result(request, switch):
    target = "cuda" if "cuda" in ",".join(request.config.getoption("target")).split(",") else "sim:sm_90a"
    target = "sim:sm_100a" if switch in ("tcgen05", "pair_blocks") else target
    func, *inputs, expected = KERNELS.get(switch, matmul)()
    on, off = (
        gt.compile(func, target=target, pass_configs={"gt.fast_math": True, f"gt.{switch}": each})
        for each in (True, False)
    )
    out = np.full(expected.shape, np.nan, np.float16)
    off(*inputs, out)
    np.testing.assert_allclose(out, expected, rtol=1e-2, atol=5e-3 * np.abs(expected).max())
    assert on.stages["source"] != off.stages["source"]
