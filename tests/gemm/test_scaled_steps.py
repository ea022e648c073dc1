"""Products that are scaled in each step: their scales come by TMA, and a large tile runs in two halves."""

import re
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fp8_block_scaled.py"))["fp8_block_scaled"]


@pytest.fixture
def hopper(request):
    return "cuda" if "cuda" in ",".join(request.config.getoption("target")).split(",") else "sim:sm_90a"


def codes(kernel):
    return [each.code for each in kernel.remarks]


@pytest.mark.parametrize(
    ("tile", "threads", "depth", "all_by_tma", "halved"),
    [
        ((256, 128), 256, 512, True, True),
        ((128, 256), 256, 512, True, True),
        ((128, 192), 256, 512, True, False),
        ((64, 112), 128, 384, False, False),  # the rows of B's scales are 12 bytes long, which TMA cannot load
    ],
)
def test_the_example_is_right_in_wide_and_odd_tiles(hopper, tile, threads, depth, all_by_tma, halved):
    rng, m, n = np.random.default_rng(0), 136, 328
    a, b = (rng.integers(-2, 3, (count, depth)) for count in (m, n))
    by_row, by_block = (np.float32(rng.integers(1, 9, shape)) for shape in ((depth // 128, m), (3, depth // 128)))
    kernel = gt.compile(
        EXAMPLE(m, n, depth, tile, 2, threads, "float32" if threads == 128 else "float16"), target=hopper
    )
    c = np.full((m, n), np.nan, np.float32 if threads == 128 else np.float16)
    kernel(*(each.astype(ml_dtypes.float8_e4m3fn) for each in (a, b)), by_row, by_block, c)
    expected = (a * by_row.T.repeat(128, 1)) @ (b * by_block.repeat(128, 0).repeat(128, 1)[:n]).T
    np.testing.assert_array_equal(c, expected.astype(c.dtype))
    assert ("scales-by-tma" in codes(kernel), "read-ahead" in codes(kernel)) == (True, not all_by_tma)
    assert ("halved-product" in codes(kernel)) == halved


def test_a_tile_of_256_by_128_does_not_spill():
    kernel = gt.compile(EXAMPLE(4096, 4096, 2048, (256, 128), 3, 256), target="cuda:sm_90a")
    assert kernel.resources[0].spill_bytes == 0
    assert not [each for each in kernel.remarks if each.slow]
    assert "ld.global" not in kernel.stages["ptx"]


def scaled(form):
    @T.prim_func
    def main(
        A: T.Tensor((256, 96), "float16"),
        B: T.Tensor((96, 128), "float16"),
        Scale: T.Tensor((3, 256), "float32"),
        C: T.Tensor((256, 128), "float32"),
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((256, 32), "float16"), T.alloc_shared((32, 128), "float16")
            part, total = (T.alloc_fragment((256, 128), "float32") for _ in range(2))
            T.clear(total)
            if form == "clears last":
                T.clear(part)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(A[0, step * 32], a)
                T.copy(B[step * 32, 0], b)
                T.gemm(a, b, part, clear_accum=form != "clears last")
                for i, j in T.Parallel(256, 128):
                    total[i, j] += part[i, j] * Scale[step, i]
                if form == "clears last":
                    T.clear(part)
                if form == "writes its scales":
                    for i in T.Parallel(256):
                        Scale[(step + 1) % 3, i] += 1
            for i, j in T.Parallel(256, 128):
                C[i, j] = total[i, j] + part[i, j] if form == "keeps the last product" else total[i, j]

    return main


@pytest.mark.parametrize(
    ("form", "left_out"),
    [("writes its scales", {"scales-by-tma"}), ("keeps the last product", {"halved-product"}), ("clears last", set())],
)
def test_only_what_would_change_the_result_is_left_alone(hopper, form, left_out):
    rng = np.random.default_rng(1)
    a, b, scale = (rng.integers(-2, 3, shape) for shape in ((256, 96), (96, 128), (3, 256)))
    kernel, c = gt.compile(scaled(form), target=hopper), np.full((256, 128), np.nan, np.float32)
    kernel(np.float16(a), np.float16(b), np.float32(scale), c)
    scale[1:] += form == "writes its scales"
    scale[2] += form == "keeps the last product"
    np.testing.assert_array_equal(c, (a * scale.T.repeat(32, 1)) @ b)
    assert {"scales-by-tma", "halved-product"} - set(codes(kernel)) == left_out


def spelled(update, scales):
    @T.prim_func
    def main(
        A: T.Tensor((256, 96), "float16"),
        B: T.Tensor((96, 128), "float16"),
        Rows: T.Tensor((3, 256), "float32"),
        Block: T.Tensor((4,), "float32"),
        C: T.Tensor((256, 128), "float32"),
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((256, 32), "float16"), T.alloc_shared((32, 128), "float16")
            part, other, total = (T.alloc_fragment((256, 128), "float32") for _ in range(3))
            scale = (T.alloc_shared if "shared" in scales else T.alloc_fragment)((256,), "float32")
            T.clear(total)
            if update == "sums on":
                T.clear(part)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(A[0, step * 32], a)
                T.copy(B[step * 32, 0], b)
                block = Block[step]
                if "changes" in scales:
                    T.sync_threads()
                    for i in T.Parallel(1):
                        Block[step + i] = 0
                for i in T.Parallel(256):
                    scale[i] = Rows[step, i] * (Block[step] if scales == "plain" else block)
                T.gemm(a, b, part, clear_accum=update != "sums on")
                scaled = other if update == "another fragment" else part
                if update == "plain":
                    for i, j in T.Parallel(256, 128):
                        total[i, j] += part[i, j] * scale[255 - i if "reversed" in scales else i]
                elif update == "one loop":
                    for i, j in T.Parallel(256, 128):
                        part[i, j] *= scale[i]
                        total[i, j] += part[i, j]
                else:
                    for i, j in T.Parallel(256, 128):
                        scaled[i, j] = part[i, j] * scale[i]
                    for i, j in T.Parallel(256, 128):
                        total[i, j] += scaled[i, j]
            for i, j in T.Parallel(256, 128):
                C[i, j] = total[i, j] + part[i, j] if update == "keeps the last" else total[i, j]

    return main


def run_spelled(target, update, scales):
    rng = np.random.default_rng(2)
    a, b, rows, block = (rng.integers(1, 4, shape) for shape in ((256, 96), (96, 128), (3, 256), 4))
    kernel, c = gt.compile(spelled(update, scales), target=target), np.full((256, 128), np.nan, np.float32)
    kernel(np.float16(a), np.float16(b), np.float32(rows), np.float32(block), c)
    part = total = 0
    for step, scale in enumerate(rows[:, :: -1 if "reversed" in scales else 1] * block[:3, None]):
        depth = slice(step * 32, step * 32 + 32)
        part = (part * (update == "sums on") + a[:, depth] @ b[depth]) * scale[:, None]
        total = total + part
    np.testing.assert_array_equal(c, total + part * (update == "keeps the last"))
    return kernel


@pytest.mark.parametrize(
    ("update", "scales"), [("in place", "plain"), ("one loop", "named"), ("another fragment", "named, shared")]
)
def test_other_spellings_of_a_step_get_the_same_code(hopper, update, scales):
    def code(kernel):
        return sorted(re.findall(r"asm volatile\(\"[\w.]+|__syncthreads|for \(", kernel.stages["source"]))

    kernel = run_spelled(hopper, update, scales)
    assert codes(kernel).count("scales-by-tma") == 2 and "halved-product" in codes(kernel)
    assert code(kernel) == code(gt.compile(spelled("plain", "plain"), target=hopper))
    assert not any(each.slow for each in kernel.remarks)


@pytest.mark.parametrize(
    ("update", "scales", "slow"),
    [
        ("keeps the last", "plain", "no-halved-product"),
        ("sums on", "plain", None),
        ("plain", "shared, reversed", "no-scales-by-tma"),
        ("plain", "named, changes", "no-scales-by-tma"),
    ],
)
def test_a_value_that_is_used_elsewhere_keeps_its_place(hopper, update, scales, slow):
    kernel = run_spelled(hopper, update, scales)
    assert slow is None or slow in {each.code for each in kernel.remarks if each.slow}
