"""Integers and indices mean one thing on every target. tests/fuzz/test_generated_integers.py tries the operators."""

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile.runtime.toolchains import ptx_repairs

pytestmark = pytest.mark.also_on("sim:gfx942")
TOP = 2**31 - 1


def launch(body, *arrays, target, threads=32, check=True):
    """Run `body` in one block on three arrays, and return the last."""
    a, b, c = (T.Tensor(each.shape, each.dtype.name) for each in arrays)
    body = T.macro(body)

    @T.prim_func
    def kernel(A: a, B: b, Out: c):
        with T.Kernel(1, threads=threads):
            body(A, B, Out)

    gt.compile(kernel, target=target, check=check)(*arrays)
    return arrays[-1]


def ints(*values):
    return np.array(values, np.int32)


def ramp(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.int32).reshape(shape)


def poison(*shape):
    return np.full(shape, -99, np.int32)


@pytest.mark.parametrize("scope", ["fragment", "shared", "local"])
def test_run_time_lengths_bound_a_copy(scope, target):
    def body(A, Sizes, Out):
        tile = getattr(T, f"alloc_{scope}")((4, 8), "int32")
        T.copy(A[0 : Sizes[0], 1 : Sizes[1]], tile)
        T.copy(tile, Out[0, 0:4, 0:8])
        T.copy(A[0, 0], tile)
        T.copy(tile, Out[1, 1 : Sizes[0], 0 : Sizes[1]])
        T.atomic_add(Out[2, 0 : Sizes[0], 0 : Sizes[1]], tile)

    a, wanted = ramp(6, 12), poison(3, 6, 12)
    wanted[0, :4, :8] = np.pad(a[:3, 1:6], ((0, 1), (0, 3)))
    wanted[1, 1:3, :6] = a[:2, :6]
    wanted[2, :3, :6] += a[:3, :6]
    got = launch(body, a, ints(3, 6), poison(3, 6, 12), target=target, threads=1 if scope == "local" else 32)
    np.testing.assert_array_equal(got, wanted)


def test_a_run_time_length_bounds_a_copy_of_one_row(target):
    def body(A, Rows, Out):
        tile = T.alloc_shared((1, 8), "int32")
        T.copy(A, tile)
        T.copy(tile, Out[0 : Rows[0], :])
        T.copy(tile, Out[1 : Rows[1], :])

    got = launch(body, ramp(1, 8), ints(0, 3), poison(3, 8), target=target)
    np.testing.assert_array_equal(got, [[-99] * 8, ramp(8), [-99] * 8])


def test_a_slice_that_ends_only_with_its_tensor_is_still_one_copy():
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Tensor((n, 64), "float16")):
        with T.Kernel(T.ceildiv(n, 64), threads=128) as block:
            tile = T.alloc_shared((64, 64), "float16")
            start = block * 64
            T.copy(A[start : T.min(start + 64, n), :], tile)
            T.copy(tile, A[start:, :])

    assert "bounded-copy" not in [each.code for each in gt.compile(kernel, target="sim").remarks]


@pytest.mark.parametrize("scope", ["local", "shared", "fragment"])
@pytest.mark.parametrize("numbers", [(0, 4, 9), (5, 2, 9)])
def test_an_overlapping_copy_moves_the_old_values(scope, numbers, target):
    def body(A, At, Out):
        tile = getattr(T, f"alloc_{scope}")(16, "int32")
        T.copy(A, tile)
        source, to, count = At[0], At[1], At[2]
        T.copy(tile[source : source + count], tile[to : to + count])
        T.copy(tile, Out)

    wanted, (source, to, count) = ramp(16), numbers
    wanted[to : to + count] = ramp(16)[source : source + count]
    got = launch(body, ramp(16), ints(*numbers), poison(16), target=target, threads=1 if scope == "local" else 32)
    np.testing.assert_array_equal(got, wanted)


def test_each_thread_moves_old_values_within_its_row_and_across_axes(target):
    def body(A, _, Out):
        square = T.alloc_local((4, 4), "int32")
        T.copy(A, Out)
        for row in T.Parallel(4):
            T.copy(Out[row, 0:3], Out[row, 1:4])
        if T.get_thread_binding() == 0:
            T.copy(A, square)
            T.copy(square[1, :], square[:, 2])
            T.copy(square, A)

    a, wanted = ramp(4, 4), ramp(4, 4)
    got = launch(body, a, ints(0), poison(4, 4), target=target)
    np.testing.assert_array_equal(got, wanted[:, [0, 0, 1, 2]])
    wanted[:, 2] = ramp(4, 4)[1]
    np.testing.assert_array_equal(a, wanted)


def test_an_index_that_folds_to_a_negative_number_lies_before_the_start(target):
    def body(A, _, Out):
        before = T.get_block_binding() * 0 - 2
        Out[0, 0], Out[0, 1], Out[0, 2], Out[0, 3] = A[before], A[T.get_block_binding() - 1], A[-2], A[before + 2]
        T.copy(A[before : before + 4], Out[1, :])
        T.copy(A[before - 4 : before], Out[2, :])

    got = launch(body, ramp(8), ints(0), poison(3, 4), target=target)
    np.testing.assert_array_equal(got, [[0, 0, 7, 1], [0, 0, 1, 2], [0] * 4])


def test_min_and_max_compare_in_the_wide_type(target):
    def body(A, Bins, Out):
        least, greatest, one = (T.alloc_fragment(size, "int32") for size in (4, 4, 1))
        T.fill(least, 1000)
        T.fill(greatest, -1000)
        T.fill(one, 1000)
        for i, j in T.Parallel(4, 8):
            least[Bins[i]] = T.min(least[Bins[i]], A[i, j])
            greatest[i] = T.max(-A[i, j], greatest[i])
            one[0] = T.min(one[0], A[i, j])
            T.atomic_min(Out[2, i], A[i, j])
        T.copy(least, Out[0, :])
        T.copy(greatest, Out[1, :])
        T.fill(Out[3, :], one[0])

    a = np.random.default_rng(0).integers(5, 50, (4, 8))
    a[:, 3] = 2**40 + 1
    got = launch(body, a, ints(3, 2, 1, 0), np.full((4, 4), 999, np.int32), target=target)
    np.testing.assert_array_equal(got, [a.min(1)[::-1], -a.min(1), a.min(1), [a.min()] * 4])


@pytest.mark.parametrize("scope", ["fragment", "local"])
def test_reductions_and_scans_compare_in_the_wide_type(scope, target):
    def body(A, _, Out):
        allocate = getattr(T, f"alloc_{scope}")
        wide, least = allocate((4, 4), "int64"), allocate(4, "int32")
        T.copy(A, wide)
        T.reduce_min(wide, least, dim=1)
        T.copy(least, Out[0, :])
        if scope == "fragment":
            running = allocate((4, 4), "int32")
            for i, j in T.Parallel(4, 4):
                wide[i, j] = -A[i, j]
            T.cummax(wide, running, dim=1)
            T.copy(running, Out[1:, :])

    a, wanted = np.random.default_rng(0).integers(5, 50, (4, 4)), poison(5, 4)
    a[:, 2] = 2**40 + 1
    wanted[0], wanted[1:] = a.min(1), np.maximum.accumulate(-a, 1) if scope == "fragment" else -99
    got = launch(body, a, ints(0), poison(5, 4), target=target, threads=1 if scope == "local" else 32)
    np.testing.assert_array_equal(got, wanted)


def test_constant_bounds_beyond_int32_give_a_wide_loop_variable(target):
    def body(_, __, Out):
        for offset in range(0, 2**32, 2**30):
            Out[offset >> 30] = offset

    got = launch(body, ints(0), ints(0), np.zeros(4, np.int64), target=target, threads=1)
    np.testing.assert_array_equal(got, range(0, 2**32, 2**30))


def test_an_assertion_on_sizes_is_exported_whatever_it_divides_by(tmp_path):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Tensor((n,), "int32")):
        with T.Kernel(1, threads=32):
            assert n * 5 % 96 == T.ceildiv(n, 7) % 3
            A[T.get_thread_binding()] = 1

    gt.compile(kernel, target="cuda:sm_80").export(tmp_path)
    assert any("96" in each.read_text() for each in tmp_path.glob("*.c"))


def test_a_name_wraps_as_data_although_it_is_an_index_elsewhere(target):
    def body(A, X, Out):
        for i in T.Parallel(2):
            half = X[i] * 4 // 8
            Out[i] = half
            if X[i] < 8:
                Out[i] = A[half]

    got = launch(body, ramp(4), ints(6, 2**29), poison(2), target=target, check=False)
    np.testing.assert_array_equal(got, [4, -(2**28)])


@pytest.mark.parametrize("chip", ["sim", "sim:sm_90a"])
def test_a_mask_that_overflows_is_named(chip):
    def body(A, Bounds, Out):
        start, end = Bounds[0], Bounds[1]
        for i in T.Parallel(8):
            Out[i] = T.if_then_else(start + i < end, 1, 0) + A[start] + A[end]

    with pytest.raises(gt.KernelFault) as caught:
        launch(body, ramp(4), ints(TOP - 2, TOP), poison(8), target=chip)
    assert caught.value.kind == "overflow"


def test_tilelang_warps_have_32_lanes_under_a_branch_and_a_mask(target):
    with gt.as_tilelang(target=target):
        import tilelang.language as L

        def body(A, _, Out):
            t = L.get_thread_binding()
            Out[0, t] = L.shfl_down(A[t], 1)
            if t >= 96:
                Out[1, t] = L.warp_reduce_max(A[t])
            if t % 32 < 4:
                Out[2, t] = L.warp_reduce_sum(A[t], 0xF)

    a, wanted = ramp(4, 32), poison(3, 4, 32)
    wanted[0], wanted[1, 3], wanted[2, :, :4] = np.c_[a[:, 1:], a[:, -1]], 128, a[:, :4].sum(1, keepdims=True)
    got = launch(body, a.ravel(), ints(0), poison(3, 128), target=target, threads=128)
    np.testing.assert_array_equal(got, wanted.reshape(3, 128))


def test_the_least_int16_is_its_own_negation(target):
    def body(A, B, Out):
        for i in T.Parallel(2):
            Out[0, i], Out[1, i] = -A[i], abs(B[i])

    shorts = np.array([-32768, -5], np.int16)
    np.testing.assert_array_equal(launch(body, shorts, shorts, poison(2, 2), target=target), [[-32768, 5]] * 2)
    assert "s16 %rs2" not in ptx_repairs.repair("neg.s16 %rs2, %rs1;\nabs.s16 %rs2, %rs1;\nsub.s16 %rs2, 0, %rs1;")


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_magnitude_of_the_least_integer_is_negative(target, dtype):
    def body(A, B, Out):
        for i in T.Parallel(2):
            if abs(A[i]) >= 0:
                Out[0, i] = 1
            if T.if_then_else(B[i] < 0, -B[i], B[i]) >= 0:
                Out[1, i] = 1

    values = np.array([np.iinfo(dtype).min, -5], dtype)
    got = launch(body, values, values, np.full((2, 2), 7, np.int32), target=target)
    np.testing.assert_array_equal(got, [[7, 1]] * 2)
    assert "abs." not in ptx_repairs.repair("abs.s32 %r2, %r1;\nabs.s64 %rd2, %rd1;")


def test_a_clamp_is_repaired_only_where_it_is_tested_for_equality():
    clamp = "min.s32 %r2, %r1, 64;\nmax.s32 %r3, %r2, 0;\nmov.b32 %r4, %r3;\n"
    ordered, equal = (f"{clamp}setp.{test}.s32 %p1, %r4, 64;\n" for test in ("lt", "eq"))
    assert ptx_repairs.repair(ordered) == ordered
    assert "max.s32" not in ptx_repairs.repair(equal) and ptx_repairs.repair(equal).count("\n") == 4


def test_a_repaired_clamp_assembles_without_the_fused_instruction(monkeypatch):
    monkeypatch.setattr(ptx_repairs, "FIRST_SOUND_VERSION", (99, 0))

    @T.prim_func
    def kernel(A: T.Tensor((32,), "int32"), B: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            rows = T.if_then_else(A[t] < 0, 0, T.min(A[t], 48))
            if rows != 48:
                B[t] = rows

    assert "RELU" not in gt.compile(kernel, target="cuda:sm_90a").stages["sass"]
