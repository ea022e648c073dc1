"""Tile operations, and the parallel loops that the front end turns into them."""

import numpy as np
import pytest
from language_helpers import POISON, integers, run

import glasstile as gt
import glasstile.language as T
from glasstile import ir


def test_copy_regions(target):
    def body(A, Out):
        tile, row = T.alloc_shared((4, 8), "int32"), T.alloc_fragment(8, "int32")
        start = A[0, 0, 0] * 0 + 1
        stop = start + 4
        T.copy(A[start:stop, 2, :], tile)
        T.copy(A[0, 1, :], tile[3, :])
        T.copy(tile, Out[0, 0])
        T.copy(A[5, 0, -2:], row[0:2])
        T.copy(A[5, 1, 4], row[2:8])
        T.copy(row, Out[4, 0])
        T.copy(A[1, 1, 1], Out[5, 7])

    a, expected = integers(6, 3, 8), np.full((6, 8), POISON)
    expected[:3], expected[3], expected[5, 7] = a[1:4, 2], a[0, 1], a[1, 1, 1]
    expected[4] = [*a[5, 0, -2:], *a[5, 1, 4:], 0, 0]
    np.testing.assert_array_equal(run(body, a, shape=(6, 8), target=target), expected)


def test_local_copies_fills_and_reductions_are_per_thread(target):
    def body(A, Out):
        t = T.get_thread_binding()
        own, top, private = T.alloc_local(4, "int32"), T.alloc_local(1, "int32"), T.alloc_fragment(2, "int32")
        T.copy(A[t, 0], own)
        T.reduce_max(own, top)
        T.fill(private, 5)
        for k in range(4):
            private[k % 2] += own[k]
        T.fill(own[2:4], top[0])
        own[0], own[1] = private[0], private[1]
        T.copy(own, Out[t, :])

    a = integers(32, 4)
    expected = np.stack([5 + a[:, ::2].sum(1), 5 + a[:, 1::2].sum(1), a.max(1), a.max(1)], 1)
    np.testing.assert_array_equal(run(body, a, shape=(32, 4), target=target), expected)


def rows(m, a, i, j, k):
    m[i, 0] += a


def columns_reversed(m, a, i, j, k):
    m[k, j] = a + m[k, j] - 1


def everything(m, a, i, j, k):
    m[1, 2] = T.max(m[1, 2], a)


def conditional(m, a, i, j, k):
    if a > 0:
        m[j, k] = T.min(a, m[j, k])


def repeated(m, a, i, j, k):
    for step in range(3):
        m[i, j] -= a * step


def by_inner_loop(m, a, i, j, k):
    for step in range(3):
        m[step, j] += a * step


def folded(m, a, i, j, k):
    m[(i + j) // 2, k] += a


def by_data(m, a, i, j, k):
    m[a % 8, (i + j + k) % 8] += 1


@pytest.mark.parametrize(
    "update", [rows, columns_reversed, everything, conditional, repeated, by_inner_loop, folded, by_data]
)
def test_updates_that_iterations_share_lose_no_term(update, target):
    def body(A, B, Out):
        m = T.alloc_fragment((8, 8), "int32")
        T.copy(B, m)
        for i, j, k in T.Parallel(*A.shape):
            T.macro(update)(m, A[i, j, k], i, j, k)
        T.copy(m, Out)

    a, start = integers(4, 6, 8), integers(8, 8)
    expected = start.copy()
    for index in np.ndindex(a.shape):
        update(expected, int(a[index]), *index)
    np.testing.assert_array_equal(run(body, a, start, shape=(8, 8), threads=64, target=target), expected)


def test_reducers_in_both_forms(target):
    def body(A, Out):
        old, new = T.alloc_reducer(4, "int32", replication="all"), T.alloc_reducer(4, "int32", op="max")
        result = T.alloc_fragment(4, "int32")
        T.clear(old)
        T.reducer_init(new)
        for step in range(2):
            for i, j in T.Parallel(4, 32):
                old[i] += A[i, step * 32 + j]
                T.reducer_update(new[i], A[i, step * 32 + j])
        T.finalize_reducer(old)
        T.finalize_reducer(new, result)
        T.copy(old, Out[0, :])
        T.copy(result, Out[1, :])

    a = integers(4, 64)
    np.testing.assert_array_equal(run(body, a, shape=(2, 4), target=target), [a.sum(1), a.max(1)])


def test_a_reducer_whose_elements_each_get_one_term():
    def body(A, Out):
        totals = T.alloc_reducer(4, "int32")
        T.reducer_init(totals, 7)
        for i in T.Parallel(4):
            T.reducer_update(totals[i], A[i])
        T.finalize_reducer(totals, Out)

    a = integers(4)
    np.testing.assert_array_equal(run(body, a, shape=(4,)), a + 7)


@pytest.mark.parametrize("op", ["and", "or", "xor"])
def test_bitwise_reducers(op):
    def body(A, Out):
        bits = T.alloc_reducer(4, "int32", op=f"bit{op}")
        T.reducer_init(bits)
        for i, j in T.Parallel(4, 3):
            T.reducer_update(bits[i], A[i, j])
        T.finalize_reducer(bits, Out)

    a = integers(4, 3)
    np.testing.assert_array_equal(run(body, a, shape=(4,)), getattr(np, f"bitwise_{op}").reduce(a, 1))


def test_nested_parallel_loops(target):
    def body(A, Out):
        for i in T.Parallel(8):
            first = A[i, 0]
            for j in T.Parallel(8):
                if j == 3:
                    continue
                Out[0, i, j] = A[i, j] - first
        for i in T.Parallel(8):
            for j in T.Parallel(i):
                Out[1, i, j] = A[i, j]

    a = integers(8, 8)
    expected = [np.where(np.arange(8) == 3, POISON, a - a[:, :1]), np.where(np.tri(8, k=-1), a, POISON)]
    np.testing.assert_array_equal(run(body, a, shape=(2, 8, 8), target=target), expected)


@pytest.mark.parametrize("domain", [(7,), (5, 11), (4, 8), (2, 3, 2)])
def test_persistent_workers_visit_each_tile_once(domain):
    def body(Out):
        for at in T.Persistent(domain, 3, T.get_block_binding(), group_size=4):
            T.atomic_add(Out[at], 1)

    assert (run(body, shape=domain, blocks=3, threads=1) == POISON + 1).all()


def test_atomics_on_tiles_and_runs(target):
    def body(A, Out):
        tile = T.alloc_fragment((4, 8), "float32")
        T.copy(A, tile)
        T.atomic_add(Out[0, 0], tile)
        T.atomic_max(Out[4, :], 3)
        for i in T.Parallel(2):
            T.atomic_addx4(Out[5, i * 4], A[0, i * 4])

    a = integers(4, 8, dtype=np.float32)
    expected = [*(POISON + 2 * a), [3] * 8, POISON + 2 * a[0]]
    np.testing.assert_array_equal(run(body, a, shape=(6, 8), dtype="float32", blocks=2, target=target), expected)


def test_an_atomic_applies_one_element_to_a_whole_box(target):
    def body(A, Out):
        T.atomic_add(Out[0, :], A[1, 2])
        T.atomic_add(Out[1, :], A[2, 3:4])
        T.atomic_add(Out[2, :], A[3, :])

    a = integers(4, 8, dtype=np.float32)
    expected = POISON + np.array([[a[1, 2]] * 8, [a[2, 3]] * 8, a[3]])
    np.testing.assert_array_equal(run(body, a, shape=(3, 8), dtype="float32", target=target), expected)


def test_im2col(target):
    def body(A, Out):
        tile = T.alloc_shared((32, 40), "int32")
        T.im2col(A, tile, 0, 0, 3, 2, 1, 1)
        T.copy(tile, Out)

    a, expected = integers(2, 5, 7, 4), np.zeros((32, 40), np.int32)
    padded = np.pad(a, ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    expected[:24, :36] = windows.transpose(0, 1, 2, 4, 5, 3).reshape(24, 36)
    np.testing.assert_array_equal(run(body, a, shape=(32, 40), target=target), expected)


def test_views_transposes_and_scans(target):
    def body(A, Out):
        tile, turned = T.alloc_shared((4, 8), "int32"), T.alloc_shared((8, 4), "int32")
        T.copy(T.view(A, dtype="int32"), tile)
        T.transpose(tile, turned)
        T.cumsum(turned, reverse=True)
        T.copy(T.reshape(turned, (2, 16)), T.Tensor((2, 16), "int32", Out.data))

    a = integers(4, 16, dtype=np.int16)
    expected = a.view(np.int32).T[::-1].cumsum(0)[::-1]
    np.testing.assert_array_equal(run(body, a, shape=(32,), target=target), expected.ravel())


@pytest.mark.parametrize("rows", [8, 4])
def test_a_transpose_of_single_rows(rows):
    def transposed(A, Out):
        T.transpose(A, Out)

    a = integers(rows, 1, 8)
    np.testing.assert_array_equal(run(transposed, a, shape=(rows, 8, 1)), a.transpose(0, 2, 1))


def test_layouts_move_global_elements_only(target):
    def body(A, Out):
        tile, held = T.alloc_shared((4, 8), "int32"), T.alloc_fragment((4, 8), "int32")
        by_column = T.Layout((4, 8), lambda i, j: [j, i])
        T.annotate_layout({Out: by_column, tile: by_column, held: T.Fragment((4, 8), lambda i, j: (j * 4 + i, 0))})
        T.copy(A, tile)
        T.copy(tile, held)
        T.copy(held, Out)

    a = integers(4, 8)
    np.testing.assert_array_equal(run(body, a, shape=(4, 8), target=target).ravel(), a.T.ravel())


def test_a_fragment_layout_becomes_digits():
    @T.prim_func
    def main():
        with T.Kernel(1, threads=32):
            held = T.alloc_fragment((16, 8), "float32")
            T.annotate_layout({held: T.Fragment((16, 8), forward_thread_fn=lambda i, j: i % 8 * 4 + j // 2)})
            T.clear(held)

    i, j = np.indices((16, 8))
    np.testing.assert_array_equal(main.program.kernels[0].buffers[0].layout.owner((i, j)), i % 8 * 4 + j // 2)


def test_launches_sizes_scratch_and_pointers(target):
    n = T.dynamic("n")

    @T.prim_func
    def main(A: T.Tensor(n + 1, "int32"), raw: T.ptr, width: T.int32):
        steps = T.alloc_global(T.dynamic("n"), "int32")
        Out = T.make_tensor(raw, (2, width), "int32")
        with T.Kernel(T.ceildiv(n, 32), threads=32) as (bx,):
            for i in T.Parallel(32):
                steps[bx * 32 + i] = A[bx * 32 + i + 1] - A[bx * 32 + i]
        for row in range(2):
            if n > row * 20:
                with T.Kernel(1):
                    T.copy(steps[0:n], Out[row, 0:n])

    assert [size.name for size in main.program.sizes] == ["n", "raw_elements"]
    kernel = gt.compile(main, target=target)
    for length in (10, 40):
        a, out = integers(length + 1), np.full((2, length), POISON, np.int32)
        kernel(a, out, length)
        np.testing.assert_array_equal(out, [np.diff(a), np.diff(a) if length > 20 else [POISON] * length])


def test_adjacent_warpgroups_are_one_role():
    @T.prim_func
    def main(A: T.Tensor(512, "int32")):
        with T.Kernel(1, threads=512), T.ws(0, 1, 3):
            A[T.get_thread_binding()] = 1

    roles = [(stmt.first, stmt.count) for stmt in main.program.kernels[0].body if isinstance(stmt, ir.Role)]
    assert roles == [(0, 256), (384, 128)]


def test_asynchronous_copies_by_hand(target):
    def body(A, Out):
        t = T.get_thread_binding()
        tile = T.alloc_shared((2, 128), "int32")
        T.async_copy(A[0, :], tile[0, :])
        T.ptx_cp_async(T.access_ptr(tile[1, t * 4], "w", 4), T.access_ptr(A[1 + t // 16, t * 4], "r", 4), 4)
        T.ptx_commit_group()
        T.ptx_wait_group(0)
        T.sync_threads()
        T.copy(tile, Out)

    a = integers(2, 128)
    np.testing.assert_array_equal(run(body, a, shape=(2, 128), target=target), [a[0], [*a[1, :64], *[0] * 64]])


@pytest.mark.parametrize("copy", [T.copy, T.async_copy])
def test_a_thread_needs_no_barrier_for_what_its_layout_has_it_copy(copy):
    @T.prim_func
    def main(A: T.Tensor((64, 8), "int32"), Out: T.Tensor((64, 8), "int32")):
        with T.Kernel(threads=64):
            tile, row = T.alloc_shared((64, 8), "int32"), T.get_thread_binding()
            copy(A, tile, loop_layout=T.Fragment((64, 8), lambda i, j: (i, j)))
            T.ptx_wait_group(0)
            for j in T.serial(8):
                Out[row, j] = tile[row, j]

    a = integers(64, 8)
    kernel = gt.compile(main, 1, "sim:sm_80", {"tl.disable_thread_storage_sync": True})
    np.testing.assert_array_equal(kernel(a), a)
