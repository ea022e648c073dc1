"""Programs that resemble what a rewrite of parallel loops looks for, and that it would get wrong."""

import numpy as np
import pytest
from lowering import integers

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
