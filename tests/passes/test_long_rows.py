"""A fragment that is too large for registers is computed in chunks, with the results of the whole."""

import numpy as np
import pytest
import streams
from lowering import expect, integers

import glasstile as gt
import glasstile.language as T

LONG, ODD = 8192, 8203  # with 32 threads, a row of either is more than their registers hold


def codes(func):
    return {each.code for each in gt.compile(func, target="sim:sm_90a").remarks if each.topic == "layout"}


def softmax(x):
    weights = np.exp(x.astype(np.float64) - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


@pytest.mark.also_on("sim:gfx942")
@pytest.mark.parametrize(("columns", "down"), [(ODD, 1), (ODD, 2), (1024, 37)])
def test_a_softmax(target, columns, down):
    func = streams.softmax(3, columns, "float32", down, threads=32)
    x = np.random.default_rng(0).normal(size=(3, columns)).astype(np.float32)
    np.testing.assert_allclose(gt.compile(func, out_idx=1, target=target)(x), softmax(x), rtol=1e-4)
    assert codes(func) == {"streamed-fragment"}


def test_a_softmax_over_a_vocabulary_spills_nothing_and_leaves_room_for_a_second_block():
    kernel = gt.compile(streams.softmax(64, 50257, "bfloat16", threads=1024), target="cuda:sm_90a")
    sass = kernel.stages["sass"]
    assert "STL" not in sass and "LDGSTS.E.BYPASS.128" in sass and "STG.E.128" in sass
    assert "2 per multiprocessor" in str(kernel.resources[0]) and not any(each.slow for each in kernel.remarks)


def test_a_row_too_long_for_shared_memory_is_read_once_by_a_cluster():
    func, x = streams.softmax(1, 131072, threads=256), integers(1, 131072, dtype=np.float16)
    kernel = gt.compile(func, out_idx=1, target="sim:sm_90a")
    np.testing.assert_allclose(kernel(x), softmax(x), rtol=2e-3, atol=1e-7)
    assert sum(each.global_sectors for each in kernel.traffic(x)) < 2.01 * x.nbytes // 32
    assert "cluster=4" in kernel.stages["clean_up"] and not any(each.slow for each in kernel.remarks)
    assert "row-read-again" in {each.code for each in gt.compile(func, target="sim:sm_80").remarks if each.slow}


def test_edges_that_are_longer_than_a_chunk():
    rows = T.dynamic("rows")

    @T.prim_func
    def centre(X: T.Tensor((rows, 13135), "int32"), Y: T.Tensor((rows, 13135), "int32")):
        with T.Kernel(T.ceildiv(rows, 8), threads=32) as band:
            x, total = T.alloc_fragment((8, 13135), "int32"), T.alloc_fragment(8, "int32")
            T.copy(X[band * 8, 0], x)
            T.reduce_sum(x, total, dim=1)
            for i, j in T.Parallel(8, 13135):
                Y[band * 8 + i, j] = x[i, j] - total[i]

    x = integers(8, 13135, dtype=np.int32)
    kernel = expect(centre, "sim:sm_90a", (x,), x - x.sum(1, keepdims=True, dtype=np.int32))
    assert "cluster=4" in kernel.stages["clean_up"]


def test_a_layer_norm(target):
    func = streams.layer_norm(2, ODD, "float32", threads=32)
    x, gain = integers(2, ODD), integers(ODD)
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain
    np.testing.assert_allclose(gt.compile(func, out_idx=2, target=target)(x, gain), expected, rtol=1e-4, atol=1e-5)
    assert codes(func) == {"streamed-fragment"}


@pytest.mark.parametrize("columns", [ODD, 70001], ids=["in one block", "in a cluster, or kept in part"])
def test_a_cross_entropy_that_leaves_its_gradient_in_place(target, columns):
    @T.prim_func
    def loss(X: T.Tensor((2, columns), "float32"), Label: T.Tensor(2, "int32"), Loss: T.Tensor(2, "float32")):
        with T.Kernel(2, threads=32 if columns == ODD else 256) as row:
            x = T.alloc_fragment(columns, "float32")
            peak, mass = T.alloc_fragment(1, "float32"), T.alloc_fragment(1, "float32")
            T.copy(X[row, 0], x)
            T.reduce_max(x, peak, dim=0)
            for j in T.Parallel(columns):
                x[j] = T.exp(x[j] - peak[0])
            T.reduce_sum(x, mass, dim=0)
            Loss[row] = -T.log(x[Label[row]] / mass[0])
            for j in T.Parallel(columns):
                x[j] /= mass[0]
            x[Label[row]] -= 1
            T.copy(x, X[row, 0])

    x, labels = np.random.default_rng(1).normal(size=(2, columns)).astype(np.float32), np.array([columns - 1, 77], "i4")
    chances = softmax(x)
    losses = gt.compile(loss, out_idx=2, target=target)(x, labels)
    np.testing.assert_allclose(losses, -np.log(chances[[0, 1], labels]), rtol=1e-4)
    np.testing.assert_allclose(x, chances - (np.arange(columns) == labels[:, None]), rtol=1e-4)
    assert codes(loss) == {"streamed-fragment"}


@pytest.mark.parametrize("reverse", [False, True])
def test_a_running_sum(target, reverse):
    @T.prim_func
    def running(X: T.Tensor((2, ODD), "float32"), Y: T.Tensor((2, ODD), "float32")):
        with T.Kernel(2, threads=32) as row:
            x = T.alloc_fragment((1, ODD), "float32")
            T.copy(X[row, 0], x)
            T.cumsum(x, dim=1, reverse=reverse)
            T.copy(x, Y[row, 0])

    x, order = integers(2, ODD), slice(None, None, -1 if reverse else 1)
    expect(running, target, (x,), x[:, order].cumsum(1)[:, order])
    assert codes(running) == {"streamed-fragment"}


def test_a_value_that_changes_later_is_used_as_it_was(target):
    @T.prim_func
    def twice(X: T.Tensor((3, LONG), "float32"), Y: T.Tensor((3, LONG), "float32")):
        with T.Kernel(1, threads=32):
            x, top = T.alloc_fragment((1, LONG), "float32"), T.alloc_fragment(1, "float32")
            offset = T.alloc_var("float32", init=1)
            for row in T.serial(3):
                T.copy(X[row, 0], x)
                T.reduce_max(x, top, dim=1)
                for j in T.Parallel(LONG):
                    x[0, j] = x[0, j] - top[0] + offset
                offset += 1
                T.reduce_min(x, top, dim=1)
                for j in T.Parallel(LONG):
                    Y[row, j] = x[0, j] * top[0] + offset

    x, offsets = integers(3, LONG), np.arange(1, 4, dtype=np.float32)[:, None]
    moved = x - x.max(1, keepdims=True) + offsets
    expect(twice, target, (x,), moved * moved.min(1, keepdims=True) + offsets + 1)
    assert codes(twice) == {"streamed-fragment"}


def test_a_line_that_also_writes_a_tensor_does_so_once(target):
    @T.prim_func
    def residual(X: T.Tensor(LONG, "float32"), Count: T.Tensor(LONG, "float32"), Y: T.Tensor(LONG, "float32")):
        with T.Kernel(1, threads=32):
            x, top = T.alloc_fragment(LONG, "float32"), T.alloc_fragment(1, "float32")
            for j in T.Parallel(LONG):
                x[j] = X[j] + 1
                T.atomic_add(Count[j], x[j])
            T.reduce_absmax(x, top, dim=0)
            for j in T.Parallel(LONG):
                Y[j] = x[j] * top[0]

    x, count = integers(LONG), np.zeros(LONG, np.float32)
    expect(residual, target, (x, count), (x + 1) * 5)
    np.testing.assert_array_equal(count, x + 1)


def test_a_row_that_is_shifted_in_place_is_read_before_it_is_written(target):
    @T.prim_func
    def shift(X: T.Tensor(LONG + 8, "float32")):
        with T.Kernel(1, threads=32):
            x = T.alloc_fragment(LONG, "float32")
            T.copy(X[0], x)
            T.copy(x, X[8])

    x = integers(LONG + 8)
    expected = np.concatenate([x[:8], x[:LONG]])
    gt.compile(shift, target=target)(x)
    np.testing.assert_array_equal(x, expected)


def test_a_row_that_a_loop_updates_between_reductions_lives_in_shared_memory(target):
    @T.prim_func
    def largest(X: T.Tensor(LONG, "float32"), Y: T.Tensor(3, "float32")):
        with T.Kernel(1, threads=32):
            x, top = T.alloc_fragment(LONG, "float32"), T.alloc_fragment(1, "float32")
            T.copy(X, x)
            for rank in T.serial(3):
                T.reduce_max(x, top, dim=0)
                Y[rank] = top[0]
                for j in T.Parallel(LONG):
                    x[j] = T.if_then_else(x[j] == top[0], -1, x[j])

    x = np.random.default_rng(2).permutation(LONG).astype(np.float32)
    expect(largest, target, (x,), np.sort(x)[:-4:-1])
    assert "fragment-in-shared" in codes(largest)
    assert "STL" not in gt.compile(largest, target="cuda:sm_90a").stages["sass"]


def with_residual(form, columns, threads):
    @T.prim_func
    def add(X: T.Tensor(columns, "float32"), R: T.Tensor(columns, "float32"), Y: T.Tensor(columns, "float32")):
        with T.Kernel(1, threads=threads):
            x, top = T.alloc_fragment(columns, "float32"), T.alloc_fragment(1, "float32")
            for j in T.Parallel(columns):
                x[j] = X[j] + R[j]
                if form == "one loop" or (form == "some" and j % 3 == 0):
                    R[j] = x[j]
            if form in ("copy", "read back", "read reversed"):
                T.copy(x, R)
            for j in T.Parallel(columns):
                x[j] = x[j] + R[j] if form == "read back" else x[j] * 2
            T.reduce_absmax(x, top, dim=0)
            for j in T.Parallel(columns):
                X[j] = x[j] * top[0]
                Y[j] = R[columns - 1 - j] if form == "read reversed" else x[j]

    return add


def check_residual(target, form, columns=ODD, threads=32):
    x, r = np.random.default_rng(0).integers(-9, 10, (2, columns)).astype(np.float32)
    total, y = x + r, np.full(columns, np.nan, np.float32)
    residual = np.where(np.arange(columns) % 3 == 0, total, r) if form == "some" else total
    func = with_residual(form, columns, threads)
    gt.compile(func, target=target)(x, r, y)
    np.testing.assert_array_equal(r, residual)
    np.testing.assert_array_equal(x, 2 * total * abs(2 * total).max())
    np.testing.assert_array_equal(y, total[::-1] if form == "read reversed" else 2 * total)
    assert "streamed-fragment" in codes(func)


def test_a_residual_that_is_updated_in_place(target):
    check_residual(target, "one loop", LONG)


@pytest.mark.parametrize("form", ["some", "copy", "read back", "read reversed"])
def test_other_spellings_of_a_residual(hopper, form):
    check_residual(hopper, form)


def test_a_residual_that_a_cluster_updates(hopper):
    check_residual(hopper, "one loop", 40003, 128)


def test_a_cluster_may_reduce_a_row_of_padding():
    @T.prim_func
    def main(X: T.Tensor((2, 65536), "float32"), Y: T.Tensor((2,), "float32")):
        with T.Kernel(2, threads=256) as block:
            x = T.alloc_fragment((2, 65536), "float32")
            peak, total = T.alloc_fragment(2, "float32"), T.alloc_fragment(2, "float32")
            for i, j in T.Parallel(2, 65536):
                if i == 0:
                    x[i, j] = X[block, j]
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(2, 65536):
                x[i, j] -= peak[i]
            T.reduce_sum(x, total, dim=1)
            Y[block] = total[0]

    x, y = np.float32(np.random.default_rng(0).integers(-9, 9, (2, 65536))), np.full(2, np.nan, np.float32)
    kernel = gt.compile(main, target="sim:sm_90a")
    kernel(x, y)
    assert "cluster=" in kernel.stages["clean_up"]
    np.testing.assert_array_equal(y, (x - x.max(1, keepdims=True)).sum(1))
