"""Programs that resemble what a rewrite of parallel loops looks for, and that it would get wrong."""

import ml_dtypes
import numpy as np
import pytest
from lowering import codes, integers

import glasstile as gt
import glasstile.language as T

pytestmark = pytest.mark.also_on("sim:gfx942")


def poisoned(*shape):
    return np.full(shape, np.nan, np.float32)


def test_a_branch_that_clears_its_own_condition(target):
    @T.prim_func
    def first_positive(X: T.Tensor((32, 8), "float32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            row = T.get_thread_binding()
            x = T.alloc_local((8,), "float32")
            looking = T.alloc_var("bool", True)
            y = T.alloc_var("float32", 0.0)
            for j in T.unroll(8):
                x[j] = X[row, j]
            for j in T.unroll(8):
                if x[j] > 0:  # noqa: SIM102
                    if looking:
                        looking = False
                        y = x[j] * 2 + 1
            Y[row] = y

    x, y = integers(32, 8), poisoned(32)
    gt.compile(first_positive, target=target)(x, y)
    np.testing.assert_array_equal(y, [next((each * 2 + 1 for each in row if each > 0), 0) for row in x])


def test_misaligned_rows_that_are_adjacent_only_in_groups(target):
    @T.prim_func
    def row_sums(X: T.Tensor((20, 197), "float16"), Y: T.Tensor((16,), "float32")):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((16, 197), "float32")
            total = T.alloc_fragment((16,), "float32")
            for i, j in T.Parallel(16, 197):
                x[i, j] = X[i + i // 4, j]
            T.reduce_sum(x, total, dim=1)
            T.copy(total, Y)

    x, y, rows = integers(20, 197, dtype=np.float16), poisoned(16), np.arange(16)
    gt.compile(row_sums, target=target)(x, y)
    np.testing.assert_array_equal(y, x[rows + rows // 4].sum(1, dtype=np.float32))


@pytest.mark.parametrize("both_halves", [False, True])
def test_a_guarded_update_that_reaches_into_the_other_half(target, both_halves):
    @T.prim_func
    def butterfly(X: T.Tensor((256,), "float32"), Y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=64):
            x = T.alloc_fragment((256,), "float32")
            T.copy(X, x)
            for j in T.Parallel(256):
                if j < 128:
                    x[j] += x[j + 128]
                if both_halves and j < 128:
                    x[j + 128] = x[j] * 3
            for j in T.Parallel(256):
                x[j] *= 2
            T.copy(x, Y)

    x, y = integers(256), poisoned(256)
    gt.compile(butterfly, target=target)(x, y)
    low = x[:128] + x[128:]
    np.testing.assert_array_equal(y, 2 * np.concatenate([low, low * 3 if both_halves else x[128:]]))


def test_replicas_that_update_a_tensor_through_a_reshaped_view(target):
    @T.prim_func
    def running(
        M: T.Tensor((4, 256), "float32"),
        Old: T.Tensor((4,), "float32"),
        New: T.Tensor((4, 1), "float32"),
        Out: T.Tensor((4, 256), "float32"),
    ):
        with T.Kernel(1, threads=256):
            m = T.alloc_fragment((4, 256), "float32")
            total = T.alloc_fragment((4,), "float32")
            T.copy(M, m)
            T.reduce_sum(m, total, dim=1)
            for i in T.Parallel(4):
                total[i] += Old[i]
                New[i, 0] = total[i]
            for i, j in T.Parallel(4, 256):
                Out[i, j] = m[i, j] * total[i]

    m, state, out = integers(4, 256), integers(4), poisoned(4, 256)
    total = state + m.sum(1)
    gt.compile(running, target=target)(m, state, state.reshape(4, 1), out)
    np.testing.assert_array_equal(state, total)
    np.testing.assert_array_equal(out, m * total[:, None])


def test_one_update_of_a_tensor_through_a_reshaped_view(target):
    @T.prim_func
    def running(M: T.Tensor((256,), "float32"), Old: T.Tensor((4,), "float32"), New: T.Tensor((4, 1), "float32")):
        with T.Kernel(1, threads=256):
            m = T.alloc_fragment((256,), "float32")
            total = T.alloc_fragment((1,), "float32")
            T.copy(M, m)
            T.reduce_sum(m, total, dim=0)
            New[0, 0] = Old[0] + total[0]

    m, state = integers(256), integers(4)
    expected = [state[0] + m.sum(), *state[1:]]
    gt.compile(running, target=target)(m, state, state.reshape(4, 1))
    np.testing.assert_array_equal(state, expected)


def test_misaligned_rows_from_a_table_that_only_the_guard_keeps_in_bounds(target):
    @T.prim_func
    def some_rows(X: T.Tensor((16, 517), "float32"), n: T.int32, Y: T.Tensor((16, 517), "float32")):
        with T.Kernel(1, threads=128):
            rows = T.alloc_shared((4,), "int32")
            for i in T.Parallel(4):
                rows[i] = 3 * i
            for i, j in T.Parallel(8, 517):
                if j < n and i < 4:
                    Y[rows[i], j] = X[rows[i], j]

    x, y, expected = integers(16, 517), poisoned(16, 517), poisoned(16, 517)
    expected[:12:3, :500] = x[:12:3, :500]
    gt.compile(some_rows, target=target)(x, 500, y)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("reads", [False, True])
def test_a_vectorized_loop_whose_atomics_meet_other_iterations(target, reads):
    @T.prim_func
    def chain(X: T.Tensor((8,), "float32"), Y: T.Tensor((12,), "float32")):
        with T.Kernel(1, threads=1):
            for j in T.vectorized(8):
                if reads:
                    T.atomic_add(Y[j + 4], Y[j])
                else:
                    T.atomic_add(Y[j], X[j])
                    Y[j + 4] = X[j] + 100

    x, y = integers(8) + 5, integers(12) + 5
    expected = y.copy()
    for j in range(8):
        expected[j] += 0 if reads else x[j]
        expected[j + 4] = expected[j + 4] + expected[j] if reads else x[j] + 100
    gt.compile(chain, target=target)(x, y)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_shared])
def test_a_copy_whose_origin_is_in_its_destination(target, allocate):
    @T.prim_func
    def follow(Next: T.Tensor((9, 256), "int32"), Y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=128):
            node = allocate((256,), "int32")
            T.copy(Next[1, :], node)
            T.copy(Next[node[0], :], node)
            T.copy(node, Y)

    table, y = integers(9, 256, dtype=np.int32) + 4, np.full(256, -1, np.int32)
    gt.compile(follow, target=target)(table, y)
    np.testing.assert_array_equal(y, table[table[1, 0]])


def test_a_window_of_bfloat16_that_fills_half_a_register(target):
    @T.prim_func
    def neighbours(X: T.Tensor((16, 64), "bfloat16"), Y: T.Tensor((16, 64), "float32")):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(16, 64):
                Y[i, j] = T.float32(X[i, j - 1]) + T.float32(X[i, j]) + T.float32(X[i, j + 1])

    x, y = integers(16, 64), poisoned(16, 64)
    padded = np.pad(x, ((0, 0), (1, 1)))
    gt.compile(neighbours, target=target)(x.astype(ml_dtypes.bfloat16), y)
    np.testing.assert_array_equal(y, padded[:, :-2] + x + padded[:, 2:])


@pytest.mark.parametrize("signal", ["fence.acq_rel.gpu; red.global.add.u32 [$0], 1;", "st.release.gpu.u32 [$0], 1;"])
def test_a_result_is_complete_before_a_flag_that_ptx_sets(signal):
    def kernel(flagged):
        @T.prim_func
        def publish(X: T.Tensor((64, 64), "float32"), Y: T.Tensor((64, 64), "float32"), Flag: T.Tensor(1, "uint32")):
            with T.Kernel(1, threads=128):
                tile = T.alloc_shared((64, 64), "float32")
                T.copy(X, tile)
                T.copy(tile, Y)
                T.sync_threads()
                if flagged and T.get_thread_binding() == 0:
                    T.inline_asm(signal, "l", T.address_of(Flag[0]))

        return gt.compile(publish, target="sim:sm_90a")

    assert "tma-store" in codes(kernel(False)) - codes(kernel(True))


def test_a_panel_far_wider_than_the_grid(target):
    @T.prim_func
    def numbered(Y: T.Tensor((5, 8), "float32")):
        with T.Kernel(5, 8, threads=32) as (x, y):
            T.use_swizzle(1 << 30)
            Y[x, y] = x * 8 + y

    gt.compile(numbered, target=target)(y := poisoned(5, 8))
    np.testing.assert_array_equal(y.ravel(), np.arange(40))


def test_scanned_rows_that_fit_in_registers_but_not_in_shared_memory():
    @T.prim_func
    def running(X: T.Tensor((4, 20000), "float32"), Y: T.Tensor((4, 20000), "float32")):
        with T.Kernel(1, threads=256):
            x = T.alloc_fragment((4, 20000), "float32")
            T.copy(X, x)
            T.cumsum(x, dim=1)
            T.copy(x, Y)

    x, y = integers(4, 20000), poisoned(4, 20000)
    gt.compile(running, target="sim:gfx942")(x, y)
    np.testing.assert_array_equal(y, x.cumsum(1))


@pytest.mark.parametrize("factor", [3000 * 4099, 1103515245])
def test_taps_at_a_hash_that_wraps(target, factor):
    @T.prim_func
    def probes(X: T.Tensor((3000,), "float32"), seed: T.int32, Y: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=128):
            for j in T.Parallel(1024):
                Y[j] = X[(seed * factor + j) % 3000] + X[(seed * factor + j + 1) % 3000]

    x, y = integers(3000), poisoned(1024)
    hashed = (12345 * factor + np.arange(1025)).astype(np.int32) % 3000
    gt.compile(probes, target=target)(x, 12345, y)
    np.testing.assert_array_equal(y, x[hashed[:-1]] + x[hashed[1:]])
