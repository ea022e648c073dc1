"""Choices around products leave alone what a whole warp must execute, and the barriers and waits of the user."""

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T


def integers(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape) for shape in shapes]


@pytest.mark.parametrize("transposed", [False, True])
def test_some_rows_of_an_accumulator_are_replaced_from_a_shared_tile(target, transposed):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), Other: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, other = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            total, sums = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64,), "float32")
            T.copy(A, a)
            T.copy(Other, other)
            T.gemm(a, a, total, clear_accum=True)
            T.reduce_sum(total, sums, dim=1)
            for i, j in T.Parallel(64, 64):
                total[i, j] = T.if_then_else(sums[i] > 0, other[j, i] if transposed else other[i, j], total[i, j])
            T.copy(total, C)

    (a, other), c = integers((64, 64), (64, 64)), np.full((64, 64), np.nan, np.float32)
    gt.compile(main, target=target)(np.float16(a), np.float16(other), c)
    np.testing.assert_array_equal(c, np.where((a @ a).sum(1)[:, None] > 0, other.T if transposed else other, a @ a))


def test_weights_are_converted_before_the_user_releases_their_tile(hopper):
    @T.prim_func
    def main(W: T.Tensor((64, 256), "int8"), B: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            packed, b = T.alloc_shared((64, 64), "int8"), T.alloc_shared((64, 64), "float16")
            w, total = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
            T.copy(B, b)
            T.sync_threads()
            with T.ws(1):
                for step in T.serial(4):
                    T.mbarrier_wait_parity(empty, (step + 1) % 2)
                    T.copy(W[0, step * 64], packed)
                    T.mbarrier_arrive(full)
            with T.ws(0):
                T.clear(total)
                for step in T.Pipelined(4, num_stages=2):
                    T.mbarrier_wait_parity(full, step % 2)
                    T.copy(packed, w)
                    T.mbarrier_arrive(empty)
                    T.gemm(w, b, total)
                T.copy(total, C)

    (w, b), c = integers((64, 256), (64, 64)), np.full((64, 64), np.nan, np.float32)
    gt.compile(main, target=hopper)(np.int8(w), np.float16(b), c)
    np.testing.assert_array_equal(c, w @ np.tile(b, (4, 1)))


@pytest.mark.parametrize("counts", [False, True], ids=["one thread waits", "a store stays in flight"])
def test_stores_that_the_user_waits_for_stay_with_one_thread(hopper, counts):
    @T.prim_func
    def main(
        A: T.Tensor((384, 32), "float16"),
        B: T.Tensor((32, 32), "float16"),
        C: T.Tensor((384, 32), "float32"),
        Steps: T.Tensor((3, 32), "float32"),
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 32), "float16")
            staged, row = T.alloc_shared((128, 32), "float32"), T.alloc_shared((32,), "float32")
            total = T.alloc_fragment((128, 32), "float32")
            T.copy(B, b)
            for step in T.Pipelined(3, num_stages=1):
                T.copy(A[step * 128, 0], a)
                T.gemm(a, b, total, clear_accum=True)
                T.tma_store_wait(int(counts))
                T.copy(total, staged)
                T.tma_copy(staged, C[step * 128, 0])
                T.tma_store_wait(1)
                T.fill(row, step)
                T.tma_copy(row, Steps[step, :])
            if counts or T.get_thread_binding() == 0:
                T.tma_store_wait(0)

    a, b = integers((384, 32), (32, 32))
    c, steps = (np.full((rows, 32), np.nan, np.float32) for rows in (384, 3))
    gt.compile(main, target=hopper)(np.float16(a), np.float16(b), c, steps)
    np.testing.assert_array_equal(c, a @ b)
    np.testing.assert_array_equal(steps, np.arange(3)[:, None].repeat(32, 1))
