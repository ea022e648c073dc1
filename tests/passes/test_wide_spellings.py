"""Spellings that must get the wide accesses of the plainest one, and their neighbours that must keep their order."""

import numpy as np
import pytest
from lowering import codes, expect, final_ir, integers

import glasstile as gt
import glasstile.language as T

Row = T.Tensor((1024,), "float32")
Tile = T.Tensor((128, 128), "float32")


def is_wide(func, *names):
    text = final_ir(func)
    return all(text.count(f"&{name}.flat[") == text.count(f"{name}.flat[") > 0 for name in names)


def test_an_element_that_is_stored_and_read_back(target):
    @T.prim_func
    def momentum(G: Row, M: Row, P: Row):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                M[i] = 2 * M[i]
                M[i] += G[i]
                P[i] -= M[i]

    g, m, p = (integers(1024, seed=seed) for seed in range(3))
    expected = 2 * m + g, p - 2 * m - g
    gt.compile(momentum, target=target)(g, m, p)
    np.testing.assert_array_equal((m, p), expected)
    assert is_wide(momentum, "G", "M", "P")


def test_what_is_read_back_has_changed_or_was_never_stored(target):
    @T.prim_func
    def read_back(X: Row, Short: T.Tensor((1000,), "float32"), Same: T.Tensor((1000,), "float32"), Y: Row):
        with T.Kernel(1, threads=128):
            T.annotate_safe_value({Short: 7})
            for i in T.Parallel(1024):
                Short[i] = X[i]
                Y[i] = Short[i]
                Same[i] = 1
                Y[i] += Short[i]
                Short[i] = 0
                for _ in range(2):
                    Short[i] += X[i]
                Y[i] += Short[i]

    x, short = integers(1024), integers(1000)
    expect(read_back, target, (x, short, short), np.where(np.arange(1024) < 1000, 3 * x + 1, np.float32(21)))


def test_continue_in_a_parallel_loop_and_among_taps(target):
    @T.prim_func
    def skipping(X: Row, n: T.int32, Y: Row):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                if i // 4 >= n:
                    continue
                total = T.alloc_var("float32", 0)
                for tap in range(3):
                    if tap == 1:
                        continue
                    total += X[i + 4 * tap]
                Y[i] = total

    x = integers(1024)
    expect(skipping, target, (x, 200), np.where(np.arange(1024) < 800, x + np.roll(x, -8), np.float32("nan")))
    assert is_wide(skipping, "X", "Y")


@pytest.mark.parametrize("loop", [T.vectorized, T.unroll, T.serial])
@pytest.mark.parametrize("distance", [0, 1])
def test_a_threads_own_loop_in_place(target, loop, distance):
    @T.prim_func
    def update(X: Row, Y: Row, Sums: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            t, total = T.get_thread_binding(), T.alloc_var("float32", 0)
            for j in loop(8):
                total = total * 2 + X[16 * t + j]
                Y[16 * t + j + distance] = Y[16 * t + j] + total
            Sums[t] = total

    x, y, sums = integers(64, 16), integers(64, 16, seed=1), np.full(64, np.nan, np.float32)
    expected, total = y.copy(), 0
    for j in range(8):
        total = total * 2 + x[:, j]
        expected[:, j + distance] = expected[:, j] + total
    gt.compile(update, target=target)(x.ravel(), y.ravel(), sums)
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(sums, total)
    assert is_wide(update, "X", "Y") == (distance == 0)


def test_neighbours_by_exclusive_or(target):
    @T.prim_func
    def swap(X: Row, Y: Row):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                Y[i] = X[i] - 2 * X[i ^ 1] + X[i | 2]

    x, i = integers(1024), np.arange(1024)
    expect(swap, target, (x,), x - 2 * x[i ^ 1] + x[i | 2])
    assert is_wide(swap, "X")


def test_a_short_loop_of_stores_in_each_iteration(target):
    @T.prim_func
    def unpack(Words: T.Tensor((128,), "int32"), Y: Row):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(128):
                for part in range(8):
                    Y[i * 8 + part] = (Words[i] >> 4 * part) & 15

    words = integers(128, dtype=np.int32, most=2**30)
    expect(unpack, target, (words,), (words[:, None] >> 4 * np.arange(8) & 15).astype(np.float32).ravel())
    assert is_wide(unpack, "Y") and "misaligned-rows" not in codes(gt.compile(unpack, target="sim:sm_90a"))


@pytest.mark.parametrize("columns", [24, T.dynamic("columns")])
def test_rows_and_columns_from_a_flat_index(target, columns):
    rows = T.dynamic("rows")
    Matrix = T.Tensor((rows, columns), "float32")

    @T.prim_func
    def flat(X: Matrix, Bias: T.Tensor((columns,), "float32"), Y: Matrix):
        with T.Kernel(T.ceildiv(rows * columns, 1024), threads=128) as block:
            for j in T.Parallel(1024):
                row, column = (block * 1024 + j) // columns, (block * 1024 + j) % columns
                Y[row, column] = X[row, column] + Bias[column]

    x, bias = integers(50, 24), integers(24)
    expect(flat, target, (x, bias), x + bias)
    assert is_wide(flat, "X", "Bias", "Y")


def test_a_load_after_a_store_to_the_other_half_and_after_a_promise(target):
    @T.prim_func
    def halves(Step: T.Tensor((1,), "int32"), X: Row):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(512):
                T.assume(Step[0] > 0)
                X[i] += Step[0]
                X[i + 512] *= 2

    x = integers(1024)
    expected = np.concatenate([x[:512] + 3, x[512:] * 2])
    gt.compile(halves, target=target)(np.array([3], np.int32), x)
    np.testing.assert_array_equal(x, expected)
    assert is_wide(halves, "X")


def test_a_rows_sum_in_a_loop_of_run_time_length(target):
    @T.prim_func
    def shifted(X: Row, n: T.int32, Y: Row):
        with T.Kernel(1, threads=128):
            x, total = T.alloc_fragment((1024,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X, x)
            T.reduce_sum(x, total, dim=0)
            for i in T.Parallel(n):
                if n > 5:  # noqa: SIM102
                    if i == 7:
                        continue
                Y[i] = X[i] - total[0]

    x, i = integers(1024), np.arange(1024)
    kernel = expect(shifted, target, (x, 999), np.where((i < 999) & (i != 7), x - x.sum(), np.float32("nan")))
    assert "layout-conversion" not in codes(kernel)


def test_a_fragment_read_in_one_column_stays_in_registers(target):
    @T.prim_func
    def first_column(X: Tile, Y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=256):
            x = T.alloc_fragment((128, 128), "float32")
            T.copy(X, x)
            for i, j in T.Parallel(128, 128):
                if j == 5:
                    Y[i] = x[i, j]

    x = integers(128, 128)
    assert "layout-conversion" not in codes(expect(first_column, target, (x,), x[:, 5]))


def test_a_load_that_leaves_its_branch_gets_its_barrier(target):
    @T.prim_func
    def edge(X: T.Tensor((8, 259), "float32"), Y: T.Tensor((8, 259), "float32")):
        with T.Kernel(1, threads=64):
            first = T.alloc_shared((8,), "float32")
            for i, j in T.Parallel(8, 259):
                if j == 0:
                    first[i] = X[i, j] * 2
            for i, j in T.Parallel(8, 259):
                if j > 0:
                    Y[i, j] = X[i, j]
                    continue
                Y[i, j] = 1
                Y[i, j] = first[i]

    x = integers(8, 259)
    expect(edge, target, (x,), np.concatenate([2 * x[:, :1], x[:, 1:]], axis=1))


def with_epilogue(kind):
    @T.prim_func
    def product(A: T.Tensor((128, 128), "float16"), Other: Tile, Y: Tile):
        with T.Kernel(1, threads=256):
            a, c = T.alloc_shared((128, 64), "float16"), T.alloc_fragment((128, 128), "float32")
            b = T.alloc_shared((64, 128), "float16")
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.copy(A[k * 64, 0], b)
                T.gemm(a, b, c)
            for i, j in T.Parallel(128, 64 if kind == "halves" else 128):
                if kind == "halves":
                    Y[i, j] = c[i, j] - c[i, j + 64]
                elif kind == "transposed":
                    Y[j, i] = c[i, j]
                elif kind == "scattered":
                    Y[127 - i, j] = c[i, j]
                elif kind == "two tensors":
                    shifted = c[i, j] + 1
                    Other[i, j] = shifted
                    Y[i, j] = T.max(shifted, 0)
                else:
                    c[i, j] += Other[i, j]
                    value = T.alloc_var("float32", c[i, j])
                    if value < 0:
                        value *= 2
                    Y[i, j] = value

    return product


@pytest.mark.parametrize("kind", ["halves", "transposed", "scattered", "two tensors", "statements"])
def test_an_epilogue_leaves_by_tma_or_says_why_not(target, kind):
    a, other = integers(128, 128, dtype=np.float16), integers(128, 128, seed=1)
    c = a.astype(np.float32) @ a.astype(np.float32)
    expected = {
        "halves": np.concatenate([c[:, :64] - c[:, 64:], np.full((128, 64), np.nan, np.float32)], axis=1),
        "transposed": c.T,
        "scattered": c[::-1],
        "two tensors": np.maximum(c + 1, 0),
        "statements": np.where(c + other < 0, 2, 1).astype(np.float32) * (c + other),
    }
    expect(with_epilogue(kind), target, (a, other), expected[kind])
    assert kind != "two tensors" or (other == c + 1).all()
    said = codes(gt.compile(with_epilogue(kind), target="sim:sm_90a"))
    assert said & {"tma-store", "unstaged-result"} == {"unstaged-result" if kind == "scattered" else "tma-store"}


def test_a_column_of_words_is_loaded_asynchronously(target):
    @T.prim_func
    def column_sums(X: T.Tensor((256, 3), "float32"), Y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=32):
            column, total = T.alloc_shared((64,), "float32"), T.alloc_fragment((64,), "float32")
            T.clear(total)
            for k in T.Pipelined(5, num_stages=2):
                T.copy(X[k * 64 : k * 64 + 64, 1], column)
                for i in T.Parallel(64):
                    total[i] += column[63 - i]
            T.copy(total, Y)

    x = integers(256, 3)
    expect(column_sums, target, (x,), x[:, 1].reshape(4, 64).sum(0)[::-1])
    assert "cp.async" in gt.compile(column_sums, target="sim:sm_80").stages["source"]
    assert "narrow-access" not in codes(gt.compile(column_sums, target="sim:sm_80"))


@pytest.mark.parametrize("kind", ["rows", "rows in a fragment", "pages", "changed rows"])
def test_row_numbers_in_a_tile_do_not_cost_the_producer(target, kind):
    @T.prim_func
    def gathered(A: T.Tensor((256, 128), "float16"), Rows: T.Tensor((70,), "int64"), Y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            rows = (T.alloc_fragment if kind == "rows in a fragment" else T.alloc_shared)((64,), "int32")
            T.copy(Rows[8], rows)
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                if kind == "pages":
                    page = rows[k]
                    T.copy(A[page, k * 64], a)
                else:
                    for i, j in T.Parallel(64, 64):
                        a[i, j] = A[rows[i], k * 64 + j]
                T.copy(A[k * 64, 0], b)
                T.gemm(a, b, c)
                if kind == "changed rows":
                    for i in T.Parallel(64):
                        rows[i] += 1
            T.copy(c, Y)

    a, table = integers(256, 128, dtype=np.float16), integers(70, dtype=np.int64, most=90) + 90
    rows, wide = np.append(table[8:], [0, 0]), a.astype(np.float32)
    chosen = [rows[k] + np.arange(64) if kind == "pages" else rows + k * (kind == "changed rows") for k in range(2)]
    expected = sum(wide[chosen[k], k * 64 :][:, :64] @ wide[k * 64 :][:64, :64] for k in range(2))
    expect(gathered, target, (a, table), expected)
    assert ("no-producer" in codes(gt.compile(gathered, target="sim:sm_90a"))) == (kind == "changed rows")
