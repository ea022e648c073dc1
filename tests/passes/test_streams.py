"""Filters, stencils, masks and rows of odd length move their bytes once, in wide accesses, with their results right."""

import re

import numpy as np
import pytest
import streams
from lowering import expect, final_ir, integers

import glasstile as gt
import glasstile.language as T


def requests(func, *inputs):
    """The sectors that the warps ask for, and the fewest that their accesses could take."""
    lines = gt.compile(func, out_idx=-1, target="sim:sm_90a").traffic(*inputs)
    return sum(each.global_sectors for each in lines), sum(each.ideal_sectors for each in lines)


def widths(func, name):
    """The elements that each access to a buffer moves, with one entry for each statement."""
    text = final_ir(func)
    wide = re.findall(rf"move\(.*&{name}\.flat.*, (\d+)\)$", text, re.MULTILINE)
    return sorted([*map(int, wide), *[1] * len(re.findall(rf"(?<![&\w]){name}\.flat\[", text))])


def slow_codes(kernel):
    return {each.code for each in kernel.remarks if each.slow}


def filtered(x, w):
    taps = w.shape[1]
    padded = np.pad(x.astype(np.float32), ((taps - 1, 0), (0, 0)))
    return sum(padded[tap : tap + len(x)] * w[:, tap] for tap in range(taps)).astype(x.dtype)


SPELLINGS = ["taps outside", "a copy for each tap", "taps inside"]


@pytest.mark.parametrize(("spelling", "channels", "taps"), list(zip(SPELLINGS, (136, 131, 136), (4, 3, 3))))
def test_a_filter_is_right(target, spelling, channels, taps):
    x, w = integers(37, channels, dtype=np.float16), integers(channels, taps, dtype=np.float16)
    expect(streams.causal_filter(37, channels, spelling, taps=taps), target, (x, w), filtered(x, w))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_filter_loads_its_halo_and_its_taps_once(spelling):
    func = streams.causal_filter(64, 256, spelling)
    assert widths(func, "X") == [8] * 7 and widths(func, "W") == [8] * 4


def test_a_filter_leaves_a_weight_out_where_its_condition_does(target):
    x, w = integers(32, 128, dtype=np.float16), integers(128, 4, dtype=np.float16)
    w[:, 0], x = np.inf, np.abs(x) + 1
    expected = np.concatenate([filtered(x, w[:, 1:])[:3], np.full((29, 128), np.inf, np.float16)])
    expect(streams.causal_filter(32, 128, "taps outside"), target, (x, w), expected)


def correlated(x, w, edge):
    mode = {"clamp": "edge", "reflect": "reflect"}.get(edge, "constant")
    padded = np.pad(x.astype(np.float32), len(w) // 2, mode)
    terms = (padded[a : a + x.shape[0], b : b + x.shape[1]] * w[a, b] for a, b in np.ndindex(w.shape))
    return sum(terms).astype(x.dtype)


@pytest.mark.parametrize(
    ("edge", "width", "side", "dtype"),
    [
        ("zero", 133, 5, "float32"),
        ("clamp", 136, 3, "float16"),
        ("reflect", 136, 3, "float32"),
        ("shared", 133, 3, "float16"),
    ],
)
def test_a_stencil_is_right(target, edge, width, side, dtype):
    x, w = integers(19, width, dtype=dtype), integers(side, side, dtype=dtype)
    expect(streams.box_stencil(19, width, edge, dtype, side), target, (x, w), correlated(x, w, edge))


@pytest.mark.parametrize("edge", ["zero", "clamp", "wrap"])
def test_a_stencil_loads_each_row_of_its_halo_once(edge):
    assert widths(streams.box_stencil(64, 256, edge), "X") == [1] * 12 + [4] * 6


def test_a_stencil_under_a_branch_is_wide(target):
    x = integers(20, 136)
    expected = x.copy()
    expected[1:-1, 1:-1] = x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]
    expect(streams.laplacian(20, 136), target, (x,), expected)
    assert widths(streams.laplacian(64, 256), "Y") == [4]


def test_a_stencil_that_writes_its_own_tensor_reads_nothing_beyond_its_taps(target):
    @T.prim_func
    def smooth(X: T.Tensor((2, 520), "float32")):
        with T.Kernel(2, threads=128) as row:
            total = T.alloc_fragment(512, "float32")
            for j in T.Parallel(512):
                total[j] = X[row, j + 1] + X[row, j + 2] + X[row, j + 3]
            T.copy(total, X[row, 0])

    x = integers(2, 520)
    expected = np.concatenate([x[:, 1:513] + x[:, 2:514] + x[:, 3:515], x[:, 512:]], axis=1)
    gt.compile(smooth, target=target)(x)
    np.testing.assert_array_equal(x, expected)


def test_taps_that_depend_on_other_iterations_stay_in_order(target):
    @T.prim_func
    def spread(X: T.Tensor(131, "float32"), Y: T.Tensor(128, "float32")):
        with T.Kernel(1, threads=32):
            total, before = T.alloc_fragment(128, "float32"), T.alloc_fragment(128, "float32")
            T.clear(total)
            for tap in T.serial(3):
                T.copy(total, before)
                for j in T.Parallel(128):
                    total[j] = before[127 - j] + X[j + tap]
            T.copy(total, Y)

    x, expected = integers(131), np.zeros(128, np.float32)
    for tap in range(3):
        expected = expected[::-1] + x[tap : tap + 128]
    expect(spread, target, (x,), expected)


@pytest.mark.parametrize(("dtype", "tile"), [("float16", (1, 512)), ("float32", (4, 128)), ("int8", (2, 1024))])
def test_rows_of_odd_length_are_wide_and_coalesced(target, dtype, tile):
    func, x = streams.doubled(17, 1021, dtype, tile, threads=64), integers(17, 1021, dtype=dtype)
    kernel = expect(func, target, (x,), x * 2)
    asked, least = requests(func, x)
    assert asked < 1.5 * least and 16 // x.itemsize in widths(func, "Y") and not slow_codes(kernel)


def test_rows_that_are_misaligned_differently_are_coalesced_and_say_so(target):
    @T.prim_func
    def pad(X: T.Tensor((5, 1021), "float16"), Y: T.Tensor((5, 1024), "float16")):
        with T.Kernel(5, threads=128) as row:
            for j in T.Parallel(1024):
                Y[row, j] = X[row, j]

    x = integers(5, 1021, dtype=np.float16)
    expect(pad, target, (x,), np.pad(x, ((0, 0), (0, 3))))
    asked, least = requests(pad, x)
    assert asked < 1.5 * least and slow_codes(gt.compile(pad, target="sim:sm_90a")) == {"misaligned-rows"}


def test_a_row_that_starts_where_a_table_says_is_wide(target):
    @T.prim_func
    def ragged(X: T.Tensor(2000, "float16"), Start: T.Tensor(4, "int32"), Y: T.Tensor(2000, "float16")):
        with T.Kernel(3, threads=64) as item:
            for j in T.Parallel(1024):
                if Start[item] + j < Start[item + 1]:
                    Y[Start[item] + j] = X[Start[item] + j] + item

    x, starts = integers(2000, dtype=np.float16), np.array([0, 333, 1350, 2000], np.int32)
    expect(ragged, target, (x, starts), x + np.repeat(np.arange(3), np.diff(starts)).astype(np.float16))
    assert 8 in widths(ragged, "Y")


@pytest.mark.parametrize("spelling", ["select", "branch", "store"])
def test_a_masked_function_is_wide_and_has_no_branch_for_each_element(target, spelling):
    func = streams.masked(1000, spelling, "float32", tile=512, threads=64)
    x, mask = integers(1000) / 4, (integers(1000, seed=1) > -4).astype(np.int8)
    y = np.full(1000, 7, np.float32)
    gt.compile(func, target=target)(x, mask, y)
    np.testing.assert_allclose(y, np.where(mask, np.tanh(x) * np.exp(x), 7 * (spelling == "store")), rtol=1e-5)
    assert 4 in widths(func, "X") and 4 in widths(func, "Y")
    (line,) = (each for each in final_ir(func).splitlines() if "tanh(" in each)
    assert "select" not in line and "if chosen" not in final_ir(func)


def test_what_could_fault_stays_under_its_condition(target):
    @T.prim_func
    def lookup(Index: T.Tensor(256, "int32"), Table: T.Tensor(8, "float32"), Y: T.Tensor(256, "float32")):
        with T.Kernel(1, threads=32):
            table = T.alloc_shared(8, "float32")
            T.copy(Table, table)
            for i in T.Parallel(256):
                at = Index[i]
                Y[i] = T.if_then_else(at > 0 and at < 8, T.sqrt(table[at] * table[at]) + 24 // at, -1)

    index, table = integers(256, dtype=np.int32, most=20), integers(8)
    safe = index.clip(1, 7)
    expect(lookup, target, (index, table), np.where(safe == index, abs(table[safe]) + 24 // safe, -1).astype("f"))


def test_stores_in_both_arms_keep_their_order_with_reads(target):
    @T.prim_func
    def update(Mask: T.Tensor(512, "int32"), Y: T.Tensor((2, 512), "float32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(512):
                if Mask[i] > 0:
                    Y[0, i] += 1
                    Y[1, i] = Y[0, i] * 2
                else:
                    Y[1, i] -= Y[0, i]

    mask, y = integers(512, dtype=np.int32), integers(2, 512)
    expected = np.where(mask > 0, [y[0] + 1, (y[0] + 1) * 2], [y[0], y[1] - y[0]])
    gt.compile(update, target=target)(mask, y)
    np.testing.assert_array_equal(y, expected)


def test_the_fields_of_records_are_wide(target):
    count = T.dynamic("count")

    @T.prim_func
    def rotate(X: T.Tensor((count, 3), "float32"), Y: T.Tensor((count, 3), "float32")):
        with T.Kernel(T.ceildiv(count, 256), threads=64) as block:
            for i in T.Parallel(256):
                at = block * 256 + i
                for field in list(range(3)):
                    Y[at, field] = X[at, (field + 1) % 3] + field

    x = integers(301, 3)
    expect(rotate, target, (x,), np.roll(x, -1, 1) + np.arange(3, dtype=np.float32))
    assert 4 in widths(rotate, "X") and 4 in widths(rotate, "Y")


def test_whole_rows_of_odd_length_are_one_stretch(target):
    func, x = streams.doubled(37, 21, tile=(32, 21), threads=64), integers(37, 21, dtype=np.float16)
    expect(func, target, (x,), x * 2)
    assert 8 in widths(func, "X") and 8 in widths(func, "Y")


def test_a_backward_store_is_wide(target):
    @T.prim_func
    def flip(X: T.Tensor(512, "float16"), Y: T.Tensor(512, "float16")):
        with T.Kernel(1, threads=64):
            for j in T.Parallel(512):
                Y[511 - j] = X[j]

    x = integers(512, dtype=np.float16)
    expect(flip, target, (x,), x[::-1])
    assert widths(flip, "X") == widths(flip, "Y") == [8]


def test_a_long_filter_takes_its_taps_in_groups(target):
    @T.prim_func
    def smooth(X: T.Tensor(256, "float32"), W: T.Tensor(83, "float32"), Y: T.Tensor(256, "float32")):
        with T.Kernel(1, threads=32):
            total = T.alloc_fragment(256, "float32")
            T.clear(total)
            for tap in T.serial(83):
                for i in T.Parallel(256):
                    total[i] += X[i - tap] * W[tap]
            T.copy(total, Y)

    x, w = integers(256), integers(83)
    expect(smooth, target, (x, w), np.convolve(x, w)[:256])
    assert widths(smooth, "X").count(1) == 0


@pytest.mark.parametrize(("columns", "down"), [(197, 13), (1031, 1)])
def test_a_fragment_with_odd_rows_is_wide_through_shared_memory(target, columns, down):
    func, x = streams.softmax(20, columns, down=down, threads=64), integers(20, columns, dtype=np.float16)
    weights = np.exp(x.astype(np.float32))
    y = gt.compile(func, out_idx=1, target=target)(x)
    np.testing.assert_allclose(y, weights / weights.sum(1, keepdims=True), rtol=2e-3, atol=1e-7)
    assert 8 in widths(func, "X") and 8 in widths(func, "Y")


def test_only_a_large_tensor_that_is_read_once_is_evicted_first():
    def hinted(func):
        return "ld.global.cs" in gt.compile(func, target="cuda:sm_90a").stages["ptx"]

    def row_sums(rows, repeats):
        @T.prim_func
        def main(X: T.Tensor((rows, 4096), "float16"), Y: T.Tensor((repeats, rows), "float32")):
            with T.Kernel(rows, repeats, threads=128) as (row, repeat):
                x, total = T.alloc_fragment(4096, "float32"), T.alloc_fragment(1, "float32")
                T.copy(X[row, 0], x)
                T.reduce_sum(x, total, dim=0)
                Y[repeat, row] = total[0]

        return main

    assert hinted(row_sums(16384, 1))
    assert not any(map(hinted, (row_sums(1024, 1), row_sums(16384, 2), streams.doubled(16384, 4096))))
