"""What all threads would do alike happens once, and random numbers do not depend on the chip."""

import numpy as np
import pytest
from language_helpers import POISON, integers, run

import glasstile as gt
import glasstile.language as T


@pytest.mark.also_on("sim:gfx942")
def test_updates_from_a_fragment_happen_once(target):
    def body(A, Out):
        row, total = T.alloc_fragment(256, "int32"), T.alloc_fragment(1, "int32")
        counts, kept = T.alloc_shared(4, "int32"), T.alloc_var("int32")
        T.clear(counts)
        for step in T.serial(3):
            T.copy(A[step, :], row)
            T.reduce_sum(row, total)
            named, kept = total[0] * 2, total[0]
            Out[4] += total[0]
            Out[5] = Out[5] - named
            counts[total[0] % 4] += 1
            if step > 0:
                Out[6] += kept
        T.copy(counts, Out[0:4])

    a = integers(3, 256)
    sums = a.sum(1)
    expected = [*np.bincount(sums % 4, minlength=4), *(POISON + each for each in (a.sum(), -2 * a.sum(), a[1:].sum()))]
    np.testing.assert_array_equal(run(body, a, shape=(7,), threads=256, target=target), expected)


def test_an_update_that_differs_between_threads_is_still_a_race():
    def body(A, Out):
        row = T.alloc_fragment(32, "int32")
        T.copy(A, row)
        Out[0] += row[T.get_thread_binding()]

    with pytest.raises(gt.KernelFault, match="race"):
        run(body, integers(32), shape=(1,))


def dropout(A, Out):
    a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
    T.rng_init(3)
    T.copy(A, a)
    T.gemm(a, a, c, clear_accum=True)
    for i, j in T.Parallel(64, 64):
        c[i, j] = c[i, j] if T.rng_rand_float() > 0.5 else 0
    T.copy(c, Out)


def uneven_draws(A, Out):
    T.rng_init(3)
    for i, j in T.Parallel(64, 60):
        Out[i, j] = T.rng_rand() % 99 if A[i, j] > 0 else 0
    Out[0, 63] = T.rng_rand() * 0


def a_stream_for_each_element(A, Out):
    for i, j in T.Parallel(64, 64):
        T.rng_init(3, i * 64 + j)
        Out[i, j] = T.rng_rand() % 99


def the_threads_stream_started_again(A, Out):
    for i, j in T.Parallel(64, 64):
        T.rng_init(3, off=j)
        Out[i, j] = T.rng_rand() % 99


@pytest.mark.also_on("sim:gfx942")
@pytest.mark.parametrize("body", [dropout, uneven_draws, a_stream_for_each_element, the_threads_stream_started_again])
def test_random_numbers_in_a_parallel_loop_are_the_same_on_every_target(body, target):
    a = integers(64, 64, low=-3, high=3)
    found, wanted = (run(body, a, shape=(64, 64), threads=128, target=each) for each in (target, "sim"))
    np.testing.assert_array_equal(found, wanted)
    assert len(np.unique(found)) > 50


@pytest.mark.also_on("sim:gfx942")
def test_a_macro_may_return_before_its_tile_operations(target):
    def body(A, Keep, Out):
        a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")

        @T.macro
        def step(k):
            if Keep[k] == 0:
                return
            T.copy(A[k, :, :], a)
            T.gemm(a, a, c)

        T.clear(c)
        for k in T.Pipelined(4, num_stages=2):
            step(k)
        T.copy(c, Out)

    a, keep = integers(4, 64, 64, low=-2, high=3), np.array([1, 0, 0, 1], np.int32)
    found = run(body, a.astype(np.float16), keep, shape=(64, 64), threads=128, target=target)
    np.testing.assert_array_equal(found, a[0] @ a[0] + a[3] @ a[3])


def test_a_place_that_an_operation_writes_is_read_afresh():
    def doubled_twice(place):
        for _ in range(2):
            T.inline_asm("add.s32 $0, $0, $0;", "+r", place)
        return place + 1

    def body(A, Out):
        t = T.get_thread_binding()
        v, own = T.alloc_var("int32", A[t]), T.alloc_local(1, "int32")

        def repeat(place):
            for _ in T.serial(3):
                T.inline_asm("add.s32 $0, $0, 1;", "+r", place)

        own[0] = A[t]
        repeat(own[0])
        Out[0, t], Out[1, t] = doubled_twice(v), doubled_twice(own[0])

    a = integers(32)
    np.testing.assert_array_equal(run(body, a, shape=(2, 32)), [4 * a + 1, 4 * (a + 3) + 1])
