"""Each optimisation applies where it should, says so, can be switched off, and changes no result."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from lowering import codes, expect, final_ir, integers, remarks

import glasstile as gt
import glasstile.language as T

EXAMPLES = Path(__file__).parents[2] / "examples"
matmul = runpy.run_path(str(EXAMPLES / "matmul.py"))["matmul"]
attention = runpy.run_path(str(EXAMPLES / "attention.py"))["attention"]
FAST = {"gt.fast_math": True}


@pytest.fixture
def hopper(request):
    """The GPU if the tests were asked to run there."""
    return "cuda" if "cuda" in ",".join(request.config.getoption("target")).split(",") else "sim:sm_90a"


def softmax_product(q, k, v, causal):
    score = q.astype(float) @ k.astype(float).swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    weight = np.exp(score) * (np.tri(score.shape[-1]) if causal else 1)
    return weight / weight.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize("depth", [64, 256])
def test_persistent_blocks_in_pairs(hopper, depth):
    func = matmul(T.dynamic("m"), 512, depth, (128, 256, 64), 3, 256)
    a, b = integers(600, depth, dtype=np.float16), integers(512, depth, dtype=np.float16)
    kernel = expect(func, hopper, [a, b], (a.astype(np.float32) @ b.astype(np.float32).T).astype(np.float16))
    assert {"persistent", "multicast", "products-in-flight"} <= codes(kernel)


@pytest.mark.parametrize(("rows", "pieces"), [(144, 3), (160, 5)])
def test_a_transposed_accumulator_leaves_in_pieces_of_rows(hopper, rows, pieces):
    func = matmul(T.dynamic("m"), 328, 128, (rows, 256, 64), 4, 256)
    a, b = integers(250, 128, dtype=np.float16), integers(328, 128, dtype=np.float16)
    kernel = expect(func, hopper, [a, b], (a.astype(np.float32) @ b.astype(np.float32).T).astype(np.float16))
    assert {"persistent", "swapped-operands"} <= codes(kernel)
    assert any(f"in {pieces} pieces" in each.message for each in kernel.remarks)


def test_persistent_causal_attention_pairs_long_tiles_with_short_ones(hopper):
    q, k, v = np.random.default_rng(0).standard_normal((3, 3, 1, 512, 128)).astype(np.float16)
    out = np.full_like(q, np.nan)
    kernel = gt.compile(
        attention(T.dynamic("b"), 1, 512, 128, True, (128, 128), 2, 256), target=hopper, pass_configs=FAST
    )
    kernel(q, k, v, out)
    np.testing.assert_allclose(out, softmax_product(q, k, v, True), rtol=1e-2, atol=5e-3)
    assert {"persistent", "ping-pong", "rotated", "deferred-sum"} <= codes(kernel)


def test_only_a_loop_that_scales_its_products_is_unrolled():
    scaled = runpy.run_path(str(EXAMPLES / "fp8_block_scaled.py"))["fp8_block_scaled"]
    kernel = gt.compile(scaled(4096, 4096, 4096, (128, 256), 3), target="cuda:sm_90a", pass_configs=FAST)
    assert "#pragma unroll 4" in kernel.stages["source"] and not kernel.resources[0].spill_bytes
    for other in (attention(1, 1, 4096, 64, False), matmul(128, 128, 4096)):
        assert "unrolled-products" not in codes(gt.compile(other, target="sim:sm_90a"))


def test_a_loop_limited_by_its_arithmetic_waits_late_and_takes_no_turns():
    narrow, wide = (final_ir(attention(1, 1, 512, width, False, (128, 128), 2, 256)) for width in (64, 128))
    assert "scheduling_break" in narrow and "ping_pong" not in narrow
    assert "scheduling_break" not in wide and "ping_pong" in wide


@pytest.mark.parametrize(
    ("out", "stages", "said"),
    [("float16", 3, "so that TMA can store it"), ("float16", 4, "in 2 pieces"), ("float32", 4, "in 4 pieces")],
)
def test_an_accumulator_leaves_through_shared_memory(hopper, out, stages, said):
    m = T.dynamic("m")

    @T.prim_func
    def biased(
        A: T.Tensor((m, 128), "float16"),
        B: T.Tensor((456, 128), "float16"),
        Bias: T.Tensor((456,), "float32"),
        C: T.Tensor((m, 1, 456), out),
    ):
        with T.Kernel(2, T.ceildiv(m, 128), threads=256) as (col, row):
            a = T.alloc_shared((128, 64), "float16")
            b = T.alloc_shared((256, 64), "float16")
            c = T.alloc_fragment((128, 256), "float32")
            T.clear(c)
            for k in T.Pipelined(2, num_stages=stages):
                T.copy(A[row * 128, k * 64], a)
                T.copy(B[col * 256, k * 64], b)
                T.gemm(a, b, c, transpose_B=True)
            for i, j in T.Parallel(128, 256):
                column = col * 256 + j
                C[row * 128 + i, 0, column] = c[i, j] + Bias[column]

    a, b, bias = integers(600, 128), integers(456, 128), integers(456)
    expected = (a @ b.T + bias).astype(out)[:, None]
    kernel = expect(biased, hopper, [a.astype(np.float16), b.astype(np.float16), bias], expected)
    assert [said in each.message for each in kernel.remarks if each.topic == "result"] == [True]
    assert "tma.store" not in final_ir(biased, pass_configs={"gt.stage_results": False})


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("staged", [False, True])
def test_tma_adds_a_tile_to_a_tensor(hopper, dtype, staged):
    @T.prim_func
    def summed(
        A: T.Tensor((3, 150, 64), "float16"), B: T.Tensor((3, 64, 64), "float16"), C: T.Tensor((150, 56), dtype)
    ):
        with T.Kernel(3, threads=128) as part:
            a = T.alloc_shared((64, 64), "float16")
            b = T.alloc_shared((64, 64), "float16")
            tile = T.alloc_shared((64, 64), dtype)
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(B[part, :, :], b)
            for row in T.Pipelined(3, num_stages=2):
                T.copy(A[part, row * 64 : (row + 1) * 64, :], a)
                T.gemm(a, b, c, clear_accum=True)
                if staged:
                    T.copy(c, tile)
                T.atomic_add(C[row * 64, 0], tile if staged else c)

    a, b, c = integers(3, 150, 64, most=1), integers(3, 64, 64), integers(150, 56, dtype=dtype)
    expected = c + (a @ b).sum(0)[:, :56]
    kernel = gt.compile(summed, target=hopper)
    kernel(a.astype(np.float16), b.astype(np.float16), c)
    np.testing.assert_array_equal(c, expected)
    assert "tma.store.add" in kernel.stages["clean_up"]


@pytest.mark.also_on("sim:gfx942")
@pytest.mark.parametrize("steps", [0, 1, 3])
def test_scales_are_read_ahead(target, steps):
    @T.prim_func
    def scaled(
        A: T.Tensor((60, 192), "float16"),
        Scale: T.Tensor((60, 6), "float16"),
        Gain: T.Tensor((60,), "float16"),
        Steps: T.Tensor((1,), "int32"),
        Out: T.Tensor((60, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 64), "float16")
            w = T.alloc_fragment((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(Steps[0], num_stages=2):
                start = k * 64
                T.copy(A[0, start], a)
                for i, j in T.Parallel(64, 64):
                    w[i, j] = a[i, j] * Scale[i, (start + j) // 32] * Gain[i]
                T.gemm(w, a, c, transpose_B=True)
            T.copy(c, Out[0, 0])

    a, scale, gain = integers(60, 192), integers(60, 6), integers(60)
    expected = (a * scale.repeat(32, 1) * gain[:, None])[:, : steps * 64] @ np.pad(a, ((0, 4), (0, 0))).T[: steps * 64]
    expect(scaled, target, [*(each.astype(np.float16) for each in (a, scale, gain)), np.int32([steps])], expected)
    said = " ".join(each.message for each in remarks(scaled, "pipeline"))
    assert "`Scale` is read one iteration early" in said and "`Gain` is read once" in said


def test_threads_finish_reading_a_slot_before_they_release_it():
    lines = [each.strip() for each in final_ir(matmul(48, 32, 256, (48, 32, 32))).splitlines()]
    releases = [at for at, line in enumerate(lines) if line.startswith("mbarrier.arrive(&a_b_empty")]
    assert releases and all(lines[at - 3].startswith("fence.proxy.async") for at in releases)


def test_a_second_stage_is_added_only_where_it_costs_no_block():
    alone, crowded = attention(4, 16, 4096, 128, False, (128, 128), 1, 256), matmul(4096, 4096, 512, (128,) * 3, 1)
    assert "`k` in 2 stages" in remarks(alone, "producer")[0].message
    assert "`a` in 1 stage" in remarks(crowded, "producer")[0].message


def test_the_rings_of_gathers_count_towards_a_block_s_room():
    convolution = runpy.run_path(str(EXAMPLES / "convolution.py"))["convolution"]
    assert gt.compile(convolution(64, 56, 256, 256), target="cuda:sm_90a").resources[0].blocks_per_sm == 2


def test_a_converting_load_waits_unconverted(target):
    @T.prim_func
    def narrowed(A: T.Tensor((64, 96), "float32"), Out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 32), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, Out)

    a = integers(64, 96)
    expect(narrowed, target, [a], a @ a.T)
    assert "a_next: fragment(float32" in final_ir(narrowed, stage="schedule_loops")


def test_a_long_loop_of_products_gets_deeper_rings(hopper):
    func = matmul(T.dynamic("m"), 256, 2048, (128, 256, 64), 3, 256)
    a, b = integers(200, 2048, most=1), integers(256, 2048, most=1)
    kernel = expect(func, hopper, [a.astype(np.float16), b.astype(np.float16)], (a @ b.T).astype(np.float16))
    said = " ".join(each.message for each in kernel.remarks)
    assert "have 4 stages" in said and "in 2 pieces" in said
    assert "in 3 stages" in remarks(func, "producer", pass_configs={"gt.deepen_rings": False})[0].message


def test_a_scaled_sum_is_deferred_only_under_fast_math():
    func = attention(1, 1, 256, 64, False)
    assert "each iteration" in remarks(func, "defer_sum")[0].message
    assert "after the loop" in remarks(func, "defer_sum", pass_configs=FAST)[0].message


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_loads_under_a_condition_and_through_a_table(target, stages):
    @T.prim_func
    def paged(
        A: T.Tensor((64, 64), "float16"),
        Pages: T.Tensor((8, 64, 64), "float16"),
        Table: T.Tensor((7,), "int32"),
        Out: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 64), "float16")
            b = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.clear(c)
            count = T.alloc_var("int32", 0)
            count = Table[6]
            for k in T.Pipelined(count, num_stages=stages):
                page = Table[k]
                if page >= 0:
                    T.copy(Pages[page, :, :], b)
                    T.gemm(a, b, c)
            T.copy(c, Out)

    a, pages = integers(64, 64), integers(8, 64, 64)
    for count in (0, 1, 6):
        table = np.int32([5, -1, 0, 7, -1, 2, count])
        chosen = sum((pages[each] for each in table[:count] if each >= 0), np.zeros_like(a))
        expect(paged, target, [a.astype(np.float16), pages.astype(np.float16), table], a @ chosen)
    assert not any(each.slow for each in remarks(paged, "producer") + remarks(paged, "pipeline", "sm_80"))


def test_a_load_that_the_loop_writes_stays_in_its_iteration(target):
    @T.prim_func
    def recurrence(A: T.Tensor((6, 128), "float32"), Out: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            row = T.alloc_shared((128,), "float32")
            for k in T.Pipelined(5, num_stages=3):
                T.copy(A[k, :], row)
                for i in T.Parallel(128):
                    A[k + 1, i] += row[127 - i]
            T.copy(A[5, :], Out)

    a = integers(6, 128)
    expect(recurrence, target, [a.copy()], a[1::2].sum(0) + a[0::2].sum(0)[::-1])
    assert "what the loop computes" in remarks(recurrence, "pipeline")[0].message


def test_stages_that_do_not_fit_are_given_up_with_a_remark():
    assert remarks(matmul(512, 512, 512, (128, 256, 64), 8, 256), "pipeline")[0].slow
    assert "2 stages" in remarks(matmul(512, 512, 512, (128, 256, 64), 8, 256), "pipeline", "sm_86")[0].message


@pytest.mark.also_on("sim:gfx942")
def test_a_gather_beside_a_tile_load_and_stores_in_the_loop(target):
    @T.prim_func
    def gathered(
        A: T.Tensor((200, 64), "float16"),
        Rows: T.Tensor((4, 64), "int32"),
        B: T.Tensor((4, 64, 64), "float16"),
        Out: T.Tensor((4, 64, 64), "float16"),
    ):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 64), "float16")
            b = T.alloc_shared((64, 64), "float16")
            staged = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            for k in T.Pipelined(4, num_stages=2):
                for i, j in T.Parallel(64, 64):
                    a[i, j] = A[Rows[k, i], j]
                T.copy(B[k, :, :], b)
                T.gemm(a, b, c, clear_accum=True)
                T.copy(c, staged)
                T.copy(staged, Out[k, :, :])

    a, b = integers(200, 64, dtype=np.float16), integers(4, 64, 64, dtype=np.float16)
    rows = np.random.default_rng(0).integers(0, 210, (4, 64)).astype(np.int32)
    expect(gathered, target, [a, rows, b], np.pad(a, ((0, 10), (0, 0)))[rows] @ b)


@pytest.mark.parametrize("grid", [(5, 7), (4, 3), (1, 9)])
def test_reordered_blocks_each_run_once(target, grid):
    @T.prim_func
    def visit(Out: T.Tensor((2, *grid), "int32")):
        with T.Kernel(*grid, 2, threads=32) as (x, y, z):
            T.use_swizzle(3)
            if T.get_thread_binding() == 0:
                Out[z, x, y] += 100 + x

    expect(visit, target, [], np.zeros((2, *grid), np.int32) + np.arange(1, grid[0] + 1, dtype=np.int32)[:, None])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_packed_integers_become_floats_exactly(target, dtype):
    @T.prim_func
    def unpack(W: T.Tensor((8, 256), "uint8"), Out: T.Tensor((3, 8, 256), "float32")):
        with T.Kernel(1, threads=64):
            x = T.alloc_fragment((3, 8, 256), dtype)
            for i, j in T.Parallel(8, 256):
                x[0, i, j] = T.cast(((T.cast(W[i, j // 2], "int32") >> (j % 2 * 4)) & 15) - 8, dtype)
            for i, j in T.Parallel(8, 256):
                x[1, i, j] = T.cast((T.cast(W[i, j // 4], "int32") >> (j % 4 * 2)) & 3, dtype)
            for i, j in T.Parallel(8, 256):
                x[2, i, j] = T.cast(T.reinterpret(W[i, j], "int8"), dtype)
            T.copy(x, Out)

    w, j = np.random.default_rng(0).integers(0, 256, (8, 256)), np.arange(256)
    expected = [(w[:, j // 2] >> j % 2 * 4 & 15) - 8, w[:, j // 4] >> j % 4 * 2 & 3, w.astype(np.int8)]
    expect(unpack, target, [w.astype(np.uint8)], np.float32(expected))
