"""The choices that MLA, attention's backward pass and fp8 attention need, and products in the arms of a branch."""

import math
from importlib import import_module
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile import ir
from glasstile.passes.grid.order import TileOrder

FAST = {"gt.fast_math": True}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return lambda name: getattr(import_module(name), name)


def codes(kernel):
    return {each.code for each in kernel.remarks}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float16)


def softmax(score):
    weight = np.exp(score - score.max(-1, keepdims=True))
    return weight / weight.sum(-1, keepdims=True)


@pytest.mark.parametrize(("stages", "choice"), [(2, "whole-scores"), (4, "rotated")])
def test_narrow_scores_go_to_one_warpgroup_unless_the_loop_can_rotate(example, hopper, stages, choice):
    q, q_rope, cache, k_rope = (normal(1, rows, width) for rows in (64, 300) for width in (128, 32))
    k_rope *= np.linspace(1, 30, 300)[:, None]  # the peaks keep growing, each row's at its own steps
    out = np.full_like(q, np.nan)
    func = example("mla_decode")(1, 64, 300, 128, 32, stages=stages, splits=2)
    kernel = gt.compile(func, target=hopper, pass_configs=FAST)
    kernel(q, q_rope, cache, k_rope, out)
    score = (np.float64(q) @ cache[0].T + np.float64(q_rope) @ k_rope[0].T) / np.sqrt(160)
    np.testing.assert_allclose(out, softmax(score) @ cache, rtol=1e-2, atol=5e-3)
    assert codes(kernel) & {"whole-scores", "rotated"} == {choice}
    assert "rows-skipped" in codes(kernel)
    assert ("staggered-output" in codes(kernel)) == (choice == "whole-scores")


def test_staggered_products_are_not_serialised_and_do_not_spill(example):
    kernel = gt.compile(example("mla_decode")(64, 128, 8192), target="cuda:sm_90a", pass_configs=FAST)
    assert codes(kernel) & {"staggered-output", "assembler-note"} == {"staggered-output"}
    assert not kernel.resources[0].spill_bytes


def test_a_staggered_loop_of_any_length_follows_a_product_of_the_whole_block(hopper):
    @T.prim_func
    def main(
        Q: T.Tensor((64, 128), "float16"),
        Cache: T.Tensor((4, 64, 128), "float16"),
        Out: T.Tensor((4, 64, 128), "float32"),
    ):
        with T.Kernel(4, threads=256) as steps:
            q, cached = (T.alloc_shared((64, 128), "float16") for _ in range(2))
            weight = T.alloc_shared((64, 64), "float16")
            score, mix = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 128), "float32")
            top = T.alloc_fragment((64,), "float32")
            T.copy(Q, q)
            T.gemm(q[:, :64], q, mix, clear_accum=True)
            for step in T.Pipelined(steps, num_stages=2):
                T.copy(Cache[step, :, :], cached)
                T.gemm(q, cached, score, transpose_B=True, clear_accum=True)
                T.reduce_max(score, top, dim=1)
                for i, j in T.Parallel(64, 64):
                    weight[i, j] = score[i, j] - top[i]
                T.gemm(weight, cached, mix)
            T.copy(mix, Out[steps, :, :])

    rng = np.random.default_rng(0)
    q, cache, out = (
        rng.integers(-1, 2, (64, 128)),
        rng.integers(-1, 2, (4, 64, 128)),
        np.full((4, 64, 128), np.nan, "f"),
    )
    kernel, scores = gt.compile(main, target=hopper), q @ cache.swapaxes(1, 2)
    kernel(np.float16(q), np.float16(cache), out)
    terms = (scores - scores.max(-1, keepdims=True)) @ cache
    np.testing.assert_array_equal(out, q[:, :64] @ q + terms.cumsum(0) - terms)
    assert "staggered-output" in codes(kernel)


@pytest.mark.parametrize(("width", "tile"), [(128, (80, 128)), (64, (128, 128))])
def test_the_backward_pass_takes_the_widest_tiles(example, hopper, width, tile):
    q, k, v, dout = (normal(1, 1, 200, width, seed=seed) for seed in range(4))
    score = np.float64(q) @ k[0, 0].T / np.sqrt(width)
    weight, dweight = softmax(score), np.float64(dout) @ v[0, 0].T
    dscore = weight * (dweight - (weight * dweight).sum(-1, keepdims=True)) / np.sqrt(width)
    given = q, k, v, np.float16(weight @ v), np.float32(np.log2(np.exp(score).sum(-1))), dout
    func = example("attention_backward")(*q.shape, False, tile, 2, 256)
    kernel = gt.compile(func, out_idx=[6, 7, 8, 9, 10], target=hopper, pass_configs=FAST)
    expected = weight[0, 0].T @ dout, dscore[0, 0].T @ q, dscore @ k
    np.testing.assert_allclose(kernel(*given)[2:], expected, rtol=1e-2, atol=1e-2)
    assert {"warpgroup-stores", "shared-fence", "held-back"} <= codes(kernel)
    assert "no-producer" not in codes(kernel)

    func = example("attention_backward")(4, 16, 4096, width, False, tile, 2, 256)
    large = gt.compile(func, target="cuda:sm_90a", pass_configs=FAST)
    assert not any(launch.spill_bytes for launch in large.resources)
    assert "assembler-note" not in codes(large)


def test_a_result_after_the_loop_does_not_cost_the_loop_its_tma_store():
    @T.prim_func
    def main(
        A: T.Tensor((4096, 192), "float16"),
        B: T.Tensor((256, 192), "float16"),
        Sum: T.Tensor((4096, 128), "float32"),
        Out: T.Tensor((128, 256), "float16"),
    ):
        with T.Kernel(1, threads=256):
            a, b = (T.alloc_shared((128, 192), "float16") for _ in range(2))
            part, total = (T.alloc_fragment((128, 128), "float32") for _ in range(2))
            T.copy(B[0, 0], b)
            T.clear(total)
            for step in T.Pipelined(32, num_stages=2):
                T.copy(A[step * 128, 0], a)
                T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                T.gemm(b, a, total, transpose_B=True)
                T.atomic_add(Sum[step * 128 : (step + 1) * 128, :], part)
            T.copy(total, Out[0, 0])

    assert codes(gt.compile(main, target="sim:sm_90a")) & {"tma-store", "no-tma-store"} == {"tma-store"}


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_is_converted_a_register_at_a_time(hopper, dtype):
    @T.prim_func
    def main(X: T.Tensor((2048,), "float32"), Y: T.Tensor((2048,), dtype)):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(2048):
                Y[i] = X[i]

    x = np.float32(normal(2048)) * np.exp2(np.arange(2048) % 32 - 14, dtype=np.float32)
    x[:4] = np.nan, np.inf, -np.inf, -0.0
    kernel, most = gt.compile(main, out_idx=1, target=hopper), float(ml_dtypes.finfo(dtype).max)
    np.testing.assert_array_equal(np.float32(kernel(x)), np.float32(x.clip(-most, most).astype(dtype)))
    assert "mov.b32 %0, {low, high}" in kernel.stages["source"]


def two_arms(kind):
    @T.prim_func
    def main(
        A: T.Tensor((6, 64, 64), "float16"),
        B: T.Tensor((64, 64), "float16"),
        Picks: T.Tensor((6,), "int32"),
        Out: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b, weight = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            score, total = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            fresh = T.alloc_var("int32", init=1)
            T.copy(B, b)
            for step in T.Pipelined(6, num_stages=3):

                def arm(step, first):
                    pick = Picks[step] if first or kind != "own value" else Picks[5 - step]
                    T.copy(A[5 - step if first and kind == "other load" else step, :, :], a)
                    T.gemm(a, b, score, clear_accum=True)
                    for i, j in T.Parallel(64, 64):
                        weight[i, j] = T.clamp(score[i, j], -3, 3) + (pick if first else -pick)
                    T.gemm(weight, a, total, clear_accum=first)

                if fresh == 1 if kind == "changed condition" else step == 0:
                    fresh = 0
                    arm(step, True)
                else:
                    arm(step, False)
            T.copy(total, Out)

    return main


@pytest.mark.parametrize(
    ("kind", "merges"), [("plain", True), ("changed condition", True), ("own value", None), ("other load", False)]
)
def test_products_leave_the_arms_of_a_branch(target, kind, merges):
    rng = np.random.default_rng(0)
    a, b, picks = rng.integers(-1, 2, (6, 64, 64)), rng.integers(-1, 2, (64, 64)), np.int32([3, 1, 4, 1, 5, 2])
    tiles = [a[5 if kind == "other load" else 0], *a[1:]]
    shifts = [picks[0], *-(picks[::-1] if kind == "own value" else picks)[1:]]
    expected = sum(((tile @ b).clip(-3, 3) + shift) @ tile for tile, shift in zip(tiles, shifts))
    kernel = gt.compile(two_arms(kind), out_idx=3, target=target)
    np.testing.assert_array_equal(kernel(np.float16(a), np.float16(b), picks), expected)
    if target != "sim" and merges is not None:
        assert ("arms-merged" in codes(kernel)) == merges


@pytest.mark.parametrize("grid", [(1, 1, 1), (4, 7, 1), (5, 3, 4), (30, 2, 1), (3, 1, 2)])
def test_sections_start_with_their_longest_blocks_and_end_with_a_whole_one(grid):
    number, sizes = ir.Var("number"), tuple(ir.Var(name) for name in "xyz")
    values = {number: np.arange(math.prod(grid)), **dict(zip(sizes, grid))}
    places = TileOrder(backwards=True, section=12).coordinates(number, sizes)
    x, y, z = (ir.evaluate(places[var], values).tolist() for var in ir.BLOCK)
    heads, together = list(np.ndindex(grid[2], grid[1])), math.ceil(12 / grid[0])
    sections = [heads[max(end - together, 0) : end] for end in range(len(heads), 0, -together)][::-1]
    expected = [(*head, band) for section in sections for band in reversed(range(grid[0])) for head in section]
    assert list(zip(z, y, x)) == expected
