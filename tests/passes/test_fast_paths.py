"""Ordinary programs get wide accesses and need no trips through shared memory, with their results unchanged."""

import re

import numpy as np
import pytest
from lowering import expect, final_ir, integers, remarks

import glasstile as gt
import glasstile.language as T

ROWS, COLUMNS = T.dynamic("rows"), T.dynamic("columns")


def moved(func, name):
    """How many elements each wide access to a buffer moves. Any access to a single element counts as 1."""
    text = final_ir(func)
    widths = {int(each) for each in re.findall(rf"move\(.*&{name}\.flat.*, (\d+)\)$", text, re.MULTILINE)}
    return widths | ({1} if re.search(rf"(?<![&\w]){name}\.flat\[", text) else set())


def halves(*shape, seed=0):
    return integers(*shape, dtype=np.float16, seed=seed)


def test_a_gather_is_wide_along_its_rows(target):
    @T.prim_func
    def gather(Table: T.Tensor((40, 64), "float16"), Row: T.Tensor(32, "int32"), Out: T.Tensor((32, 64), "float16")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((32, 64), "float16")
            for i, j in T.Parallel(32, 64):
                tile[i, j] = Table[Row[i], j]
            T.copy(tile, Out)

    table, rows = halves(40, 64), np.abs(integers(32, dtype=np.int32, most=39))
    expect(gather, target, (table, rows), table[rows])
    assert moved(gather, "Table") == {8} and final_ir(gather).count("Row.flat[") == 1


def test_a_large_dynamic_stride_keeps_accesses_wide(target):
    @T.prim_func
    def corner(A: T.Tensor((ROWS, COLUMNS, 128, 512), "float16"), Out: T.Tensor((2, 512), "float16")):
        with T.Kernel(2, threads=64) as block:
            for j in T.Parallel(512):
                Out[block, j] = A[block, 0, 3, j]

    a = halves(2, 1, 128, 512)
    expect(corner, target, (a,), a[:, 0, 3])
    assert moved(corner, "A") == {8}


@pytest.mark.parametrize("columns", [8, 43, 1048])
def test_a_loop_of_run_time_extents_takes_runs(target, columns):
    @T.prim_func
    def scale(
        A: T.Tensor((ROWS, COLUMNS), "float16"),
        W: T.Tensor(COLUMNS, "float16"),
        Out: T.Tensor((ROWS, COLUMNS), "float16"),
    ):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(ROWS, COLUMNS - 3):
                Out[i, j] = A[i, j] * W[j]

    a, w = halves(3, columns), halves(columns)
    expect(scale, target, (a, w), np.where(np.arange(columns) < columns - 3, a * w, np.float16("nan")))
    assert 8 in moved(scale, "A") & moved(scale, "Out")


@pytest.mark.parametrize("staged", [False, True])
def test_both_sides_of_a_transposition_are_wide(target, staged):
    @T.prim_func
    def transpose(A: T.Tensor((60, 40), "float32"), Out: T.Tensor((40, 60), "float32")):
        with T.Kernel(2, 2, threads=64) as (x, y):
            tile = T.alloc_shared((32, 32), "float32")
            if staged:
                T.copy(A[y * 32, x * 32], tile)
            for i, j in T.Parallel(32, 32):
                Out[x * 32 + j, y * 32 + i] = tile[i, j] if staged else A[y * 32 + i, x * 32 + j]

    a = integers(60, 40, most=99)
    expect(transpose, target, (a,), a.T)
    assert moved(transpose, "tile" if staged else "A") == moved(transpose, "Out") == {4}


def test_the_halves_of_a_row_meet_in_one_thread(target):
    @T.prim_func
    def butterfly(A: T.Tensor((16, 128), "float32"), Out: T.Tensor((16, 128), "float32")):
        with T.Kernel(1, threads=64):
            a = T.alloc_fragment((16, 128), "float32")
            T.copy(A, a)
            for i, j in T.Parallel(16, 64):
                Out[i, j] = a[i, j] + a[i, j + 64]
                Out[i, j + 64] = a[i, j] - a[i, j + 64]

    a = integers(16, 128)
    expect(butterfly, target, (a,), np.hstack([a[:, :64] + a[:, 64:], a[:, :64] - a[:, 64:]]))
    assert not remarks(butterfly, "conversion") and moved(butterfly, "Out") == {4}


def test_a_dimension_that_a_serial_loop_walks_stays_in_slots(target):
    @T.prim_func
    def mix(A: T.Tensor((4, 256), "float16"), W: T.Tensor((4, 4), "float32"), Out: T.Tensor((4, 256), "float32")):
        with T.Kernel(1, threads=64):
            a, mixed = T.alloc_fragment((4, 256), "float32"), T.alloc_fragment((4, 256), "float32")
            T.copy(A, a)
            T.clear(mixed)
            for i, j in T.Parallel(4, 256):
                for k in T.serial(4):
                    mixed[i, j] += W[i, k] * a[k, j]
            T.copy(mixed, Out)

    a, w = halves(4, 256), integers(4, 4)
    expect(mix, target, (a, w), w @ a)
    assert not remarks(mix, "conversion")


def test_a_store_in_both_arms_of_a_branch_is_wide(target):
    @T.prim_func
    def leaky(A: T.Tensor(512, "float32"), Out: T.Tensor(512, "float32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(512):
                if A[i] > 0:
                    Out[i] = A[i]
                else:
                    Out[i] = A[i] * 0.25

    a = integers(512)
    expect(leaky, target, (a,), np.where(a > 0, a, a / 4))
    assert moved(leaky, "Out") == {4}


@pytest.mark.parametrize(("threads", "axes"), [((32, 4), (0,)), ((8, 16), (1,)), ((24, 4), (0, 1)), ((6, 3), (0,))])
def test_threads_combine_by_shuffles_where_they_share_a_warp(target, threads, axes):
    shape = threads[::-1]

    @T.prim_func
    def total(A: T.Tensor(shape, "float32"), Out: T.Tensor(shape, "float32")):
        with T.Kernel(1, threads=threads):
            at, result = T.get_thread_bindings(), T.alloc_local(1, "float32")
            with T.attr(T.comm_reducer(lambda a, b: a + b, [0.0]), "reduce_scope", 0):
                T.tvm_thread_allreduce(1, A[at[1], at[0]], True, result[0], *(at[axis] for axis in axes))
            Out[at[1], at[0]] = result[0]

    a = integers(*shape)
    expect(total, target, (a,), a.sum(tuple(1 - axis for axis in axes), keepdims=True) + np.zeros_like(a))
    assert ("barrier(" in final_ir(total)) == (threads != (32, 4))


def test_an_accumulator_that_cannot_fit_leaves_wgmma():
    @T.prim_func
    def product(A: T.Tensor((256, 16), "float16"), C: T.Tensor((256, 256), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((256, 16), "float16"), T.alloc_fragment((256, 256), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    assert any("needs 512 registers" in each.message for each in remarks(product, "gemm"))


def test_a_dynamic_tensor_gets_whole_stores_and_only_inputs_are_restricted():
    @T.prim_func
    def double(A: T.Tensor((ROWS, COLUMNS), "float16"), Out: T.Tensor((ROWS, COLUMNS), "float16")):
        with T.Kernel(T.ceildiv(COLUMNS, 128), T.ceildiv(ROWS, 32), threads=128) as (x, y):
            for i, j in T.Parallel(32, 128):
                Out[y * 32 + i, x * 128 + j] = A[y * 32 + i, x * 128 + j] * 2

    kernel = gt.compile(double, target="cuda:sm_90a", pass_configs={"gt.dependent_launch": False})
    assert set(re.findall(r"st\.global(\.v\d)?", kernel.stages["ptx"])) == {".v4"}
    assert re.findall(r"__restrict__ (\w+)", kernel.get_kernel_source()) == ["A"]


def test_a_ring_of_asynchronous_copies_has_one_barrier_in_its_loop(target):
    @T.prim_func
    def total(A: T.Tensor((256, 64), "float16"), Out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((32, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(A[k * 32, 0], a)
                T.gemm(a, a, c, transpose_A=True)
            T.copy(c, Out)

    a, options = halves(256, 64), {"pass_configs": {"gt.tma": False}}
    expect(total, target, (a,), a.T.astype(np.float32) @ a, **options)
    assert final_ir(total, **options).count("barrier(") == 1


@pytest.mark.parametrize("where", ["sim:sm_80", "sim:sm_90a"])
def test_copies_started_by_hand_need_only_the_barrier_after_their_wait(where):
    @T.prim_func
    def reverse(A: T.Tensor((4, 512), "float16"), Out: T.Tensor((4, 512), "float16")):
        with T.Kernel(1, threads=64):
            tile, at = T.alloc_shared((4, 512), "float16"), T.get_thread_binding() * 8
            for row in T.serial(4):
                T.ptx_cp_async(T.access_ptr(tile[row, at], "w", 8), T.access_ptr(A[row, at], "r", 8), 8)
            T.ptx_commit_group()
            T.sync_threads()
            T.ptx_wait_group(0)
            for i, j in T.Parallel(4, 512):
                Out[i, j] = tile[i, 511 - j]

    a = halves(4, 512)
    assert expect(reverse, where, (a,), a[:, ::-1]).stages["clean_up"].count("barrier(") == 2


@pytest.mark.parametrize("pairs", [64, 45])
def test_interleaved_pairs_move_together_in_place(target, pairs):
    @T.prim_func
    def rotate(A: T.Tensor((9, 128), "float16"), Out: T.Tensor((9, 128), "float16")):
        with T.Kernel(2, threads=64) as block:
            T.copy(A[block * 8 : block * 8 + 8, :], Out[block * 8 : block * 8 + 8, :])
            for i, j in T.Parallel(8, 64):
                if j < pairs:
                    x, y = Out[block * 8 + i, 2 * j], Out[block * 8 + i, 2 * j + 1]
                    Out[block * 8 + i, 2 * j + 1] = x + y
                    Out[block * 8 + i, 2 * j] = x - y

    a = halves(9, 128)
    x, y = a[:, ::2], a[:, 1::2]
    turned = np.stack([x - y, x + y], -1).reshape(a.shape)
    expect(rotate, target, (a,), np.where(np.arange(128) < 2 * pairs, turned, a))
    assert pairs < 64 or moved(rotate, "Out") == {8}


def test_every_second_element_is_loaded_wide_but_stored_alone(target):
    @T.prim_func
    def odd(A: T.Tensor(1020, "float32"), Out: T.Tensor(1024, "float32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(512):
                Out[2 * i] = A[2 * i + 1]

    a, expected = integers(1020), np.full(1024, np.nan, np.float32)
    expected[::2] = np.pad(a, (0, 4))[1::2]
    expect(odd, target, (a,), expected)
    assert (moved(odd, "A"), moved(odd, "Out")) == ({4}, {1})


def test_stores_that_meet_across_a_vectorized_loop_keep_their_order(target):
    @T.prim_func
    def smear(A: T.Tensor(4, "float32"), Out: T.Tensor(8, "float32")):
        with T.Kernel(1, threads=1):
            for i in T.vectorized(4):
                Out[i + 3] = A[i]
                Out[i + 4] = 9

    a = integers(4)
    expect(smear, target, (a,), np.array([np.nan] * 3 + [*a, 9], np.float32))


@pytest.mark.parametrize("looks", [False, True])
def test_a_product_that_would_spill_gets_more_threads_unless_it_looks_at_them(target, looks):
    @T.prim_func
    def product(A: T.Tensor((256, 16), "float16"), C: T.Tensor((128, 256), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((256, 16), "float16"), T.alloc_fragment((128, 256), "float32")
            T.copy(A, a)
            T.gemm(a[:128, :], a, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)
            if looks:
                T.atomic_add(C[0, 0], 1)

    a = halves(256, 16)
    expected = a[:128].astype(np.float32) @ a.T
    expected[0, 0] += 128 * looks
    expect(product, "sim:sm_90a" if target.startswith("sim") else target, (a,), expected)
    assert [each.slow for each in remarks(product, "threads")] == [looks]


@pytest.mark.parametrize("columns", [512, 488])
def test_a_serial_loop_inside_a_parallel_one_loads_wide(target, columns):
    @T.prim_func
    def weigh(A: T.Tensor((ROWS, columns), "float16"), W: T.Tensor(ROWS, "float32"), Out: T.Tensor(columns, "float32")):
        with T.Kernel(1, threads=64):
            for j in T.Parallel(columns):
                first, total = A[0, j].astype("float32"), T.alloc_var("float32", 1)
                for k in T.serial(ROWS):
                    total += (A[k, j] - first) * W[k]
                Out[j] = total + first

    a, w = halves(5, columns), integers(5)
    expect(weigh, target, (a, w), 1 + w @ (a - a[0]) + a[0])
    assert 1 not in moved(weigh, "A") | moved(weigh, "Out")


def test_a_total_that_outlives_its_parallel_loop_stays_one_variable(target):
    @T.prim_func
    def total(A: T.Tensor((3, 512), "float32"), Out: T.Tensor(1, "float32")):
        with T.Kernel(1, threads=64):
            T.clear(Out)
            mine = T.alloc_var("float32", 0)
            for j in T.Parallel(512):
                for k in T.serial(3):
                    mine += A[k, j]
            T.atomic_add(Out[0], mine)

    a = integers(3, 512)
    expect(total, target, (a,), a.sum(keepdims=True)[0])


def test_short_rows_are_reduced_within_one_warp(target):
    @T.prim_func
    def peaks(A: T.Tensor((4, 1024), "float16"), Out: T.Tensor(4, "float16")):
        with T.Kernel(1, threads=128):
            a, peak = T.alloc_fragment((4, 1024), "float16"), T.alloc_fragment(4, "float16")
            T.copy(A, a)
            T.reduce_max(a, peak, dim=1)
            T.copy(peak, Out)

    a = integers(4, 1024, dtype=np.float16, most=2000)
    expect(peaks, target, (a,), a.max(1))
    assert "barrier(" not in final_ir(peaks)


def test_a_run_longer_than_a_swizzle_s_chunk_is_still_wide(target):
    @T.prim_func
    def narrow(A: T.Tensor((16, 64), "float32"), Out: T.Tensor((16, 64), "float16")):
        with T.Kernel(1, threads=64):
            tile, held = T.alloc_shared((16, 64), "float32"), T.alloc_fragment((16, 64), "float32")
            T.copy(A, tile)
            T.copy(tile, held)
            T.copy(held, Out)

    a = integers(16, 64, most=999)
    expect(narrow, target, (a,), a.astype(np.float16))
    assert "swizzled" in final_ir(narrow) and moved(narrow, "tile") == {4}


def test_a_product_s_fragments_are_transposed_by_matrix_moves(target):
    @T.prim_func
    def product(A: T.Tensor((32, 64), "float16"), Out: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            a, turned = T.alloc_shared((32, 64), "float16"), T.alloc_fragment((64, 32), "float16")
            c, staged = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((64, 64), "float16")
            T.copy(A, a)
            for i, k in T.Parallel(64, 32):
                turned[i, k] = a[k, i] + 1
            T.gemm(turned, a, c, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                staged[j, i] = c[i, j]
            T.copy(staged, Out)

    a = halves(32, 64)
    expect(product, target, (a,), ((a.T + 1) @ a).T)
    assert re.findall(r"(..)matrix\S*\.trans", final_ir(product)) == ["ld", "st"]
