"""Right kernels that a careless checker would object to."""

import contextlib
import tracemalloc

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T

NO_BARRIERS = {"tl.disable_thread_storage_sync": True}
A_VALUES = np.random.default_rng(0).integers(-50, 50, 1024).astype(np.int32)


def result_of(body, target, blocks=1, threads=128, configs=None, seed=None):
    """`body` reads `A` and writes `B`, which is poisoned; `Flags` starts at zero."""
    macro = T.macro(body)

    @T.prim_func
    def kernel(A: T.Tensor(1024, "int32"), B: T.Tensor(1024, "int32"), Flags: T.Tensor(16, "int32")):
        with T.Kernel(blocks, threads=threads) as bx:
            macro(A, B, Flags, bx, T.get_thread_binding())

    b = np.full(1024, -999, np.int32)
    gt.compile(kernel, target=target, pass_configs=configs, sim=gt.SimOptions(seed=seed))(
        A_VALUES, b, np.zeros(16, np.int32)
    )
    return b


def test_equal_stores(target):
    def body(A, B, Flags, bx, t):
        s = T.alloc_shared(1, "int32")
        s[0] = A[3]
        B[0] = s[0]

    assert result_of(body, target, blocks=3, configs=NO_BARRIERS)[0] == A_VALUES[3]


def test_many_equal_stores_to_one_flag_take_little_memory():
    @T.prim_func
    def main(X: T.Tensor((2, 4096), "float32"), Found: T.Tensor(1, "int32")):
        with T.Kernel(2, threads=64) as row:
            for i in T.Parallel(4096):
                if X[row, i] > 0:
                    Found[0] = 1

    kernel, found = gt.compile(main, target="sim:sm_90a"), np.zeros(1, np.int32)
    kernel(np.zeros((2, 4096), np.float32), found)
    tracemalloc.start()
    kernel(np.ones((2, 4096), np.float32), found)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found[0] == 1 and peak_bytes < 100 << 20


def test_unused_padding(target):
    def body(A, B, Flags, bx, t):
        s, f = T.alloc_shared((8, 20), "int32"), T.alloc_fragment((8, 20), "int32")
        for i, j in T.Parallel(8, 16):
            s[i, j] = A[i * 16 + j]
        T.copy(s, f)
        for i, j in T.Parallel(8, 20):
            doubled = f[i, j] * 2
            B[i * 20 + j] = doubled if j < 16 else 0

    expected = np.pad(A_VALUES[:128].reshape(8, 16) * 2, ((0, 0), (0, 4)))
    np.testing.assert_array_equal(result_of(body, target)[:160], expected.ravel())


def test_padded_rows_of_a_product(target):
    @T.prim_func
    def kernel(A: T.Tensor((40, 32), "float16"), C: T.Tensor((40, 40), "float32")):
        with T.Kernel(1):
            a, total = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a[0:40, :])
            T.gemm(a, a, total, transpose_B=True, clear_accum=True)
            T.copy(total, C[0, 0])

    a, c = np.random.default_rng(1).integers(-4, 5, (40, 32)).astype(np.float16), np.full((40, 40), np.nan, np.float32)
    gt.compile(kernel, target=target)(a, c)
    np.testing.assert_array_equal(c, a.astype(float) @ a.astype(float).T)


def test_shuffle_takes_only_written_lanes(target):
    def body(A, B, Flags, bx, t):
        own = T.alloc_local(1, "int32")
        if t % 32 == 0:
            own[0] = A[t]
        B[t] = T.shfl_sync(own[0], 0)

    np.testing.assert_array_equal(result_of(body, target)[:128], A_VALUES[:128:32].repeat(32))


def test_sync_warp_orders_lanes(target):
    def body(A, B, Flags, bx, t):
        s = T.alloc_shared(100, "int32")
        s[t] = A[t]
        T.sync_warp()
        B[t] = s[t ^ 1]

    np.testing.assert_array_equal(result_of(body, target, 1, 100, NO_BARRIERS)[:100], A_VALUES[np.arange(100) ^ 1])


def test_barrier_after_some_threads_return(target):
    def body(A, B, Flags, bx, t):
        s = T.alloc_shared(128, "int32")
        if t >= 70:
            T.thread_return()
        s[t] = A[t]
        T.sync_threads()
        B[t] = s[69 - t]

    np.testing.assert_array_equal(result_of(body, target)[:70], A_VALUES[69::-1])


@pytest.mark.parametrize("seed", [None, 1])
def test_roles_take_turns_at_named_barriers(target, seed):
    def body(A, B, Flags, bx, t):
        s = T.alloc_shared(128, "int32")
        for k in T.serial(3):
            with T.ws(0):
                T.sync_threads(1, 256)
                B[k * 128 + t] = s[127 - t]
                T.named_barrier_arrive(2, 256)
            with T.ws(1):
                s[t - 128] = A[k * 128 + t - 128]
                T.named_barrier_arrive(1, 256)
                T.sync_threads(2, 256)

    found = result_of(body, target, threads=256, seed=seed)
    np.testing.assert_array_equal(found[:384], A_VALUES[:384].reshape(3, 128)[:, ::-1].ravel())


def test_one_lane_waits_for_a_later_role(target):
    def body(A, B, Flags, bx, t):
        s, ready = T.alloc_shared(128, "int32"), T.alloc_barrier(128)
        with T.ws(0):
            if t == 0:
                T.barrier_wait(ready[0], 0)
            T.sync_threads(1, 128)
            B[t] = s[t]
        with T.ws(1):
            s[t - 128] = A[t]
            T.barrier_arrive(ready[0])

    np.testing.assert_array_equal(result_of(body, target, threads=256)[:128], A_VALUES[128:256])


@pytest.mark.parametrize("seed", [None, 2])
def test_blocks_hand_on_through_flags(target, seed):
    def body(A, B, Flags, bx, t):
        if t == 0 and bx < 3:
            while T.atomic_load(Flags[bx + 1], memory_order="acquire") == 0:
                pass
        T.sync_threads()
        B[t] = A[bx * 128 + t] + (B[t] if bx < 3 else 0)
        T.sync_threads()
        if t == 0:
            T.atomic_store(Flags[bx], 1, memory_order="release")

    np.testing.assert_array_equal(result_of(body, target, 4, seed=seed)[:128], A_VALUES[:512].reshape(4, 128).sum(0))


def test_last_block_finishes(target):
    def body(A, B, Flags, bx, t):
        ticket = T.alloc_shared(1, "int32")
        B[128 + bx * 128 + t] = A[bx * 128 + t]
        T.sync_threads()
        if t == 0:
            ticket[0] = T.atomic_add(Flags[0], 1, memory_order="acq_rel", return_prev=True)
        if ticket[0] == 2:
            B[t] = B[128 + t] + B[256 + t] + B[384 + t]

    np.testing.assert_array_equal(result_of(body, target, 3)[:128], A_VALUES[:384].reshape(3, 128).sum(0))


def test_grid_barrier(target):
    def body(A, B, Flags, bx, t):
        B[bx * 128 + t] = A[bx * 128 + t]
        T.sync_grid()
        B[512 + bx * 128 + t] = B[383 - bx * 128 - t]

    np.testing.assert_array_equal(result_of(body, target, 3)[512:896], A_VALUES[383::-1])


def test_asynchronous_copy_after_its_wait(target):
    def body(A, B, Flags, bx, t):
        s = T.alloc_shared((2, 512), "int32")
        T.async_copy(A[0:512], s[0, :])
        T.async_copy(A[512:1024], s[1, :])
        for k in range(2):
            if k == 0:
                T.ptx_wait_group(1)
            else:
                T.ptx_wait_group(0)
            for i in T.Parallel(512):
                B[k * 512 + i] = s[k, 511 - i]

    np.testing.assert_array_equal(result_of(body, target), A_VALUES.reshape(2, 512)[:, ::-1].ravel())


def test_parallel_loop_with_private_state(target):
    def body(A, B, Flags, bx, t):
        for i, j in T.Parallel(5, A[0] % 7 + 40):
            total = T.alloc_var("int32")
            for k in T.serial(i):
                total += A[j + k]
            B[i * 50 + j] = total

    width = A_VALUES[0] % 7 + 40
    expected = [[A_VALUES[j : j + i].sum() for j in range(width)] for i in range(5)]
    np.testing.assert_array_equal(result_of(body, target)[:250].reshape(5, 50)[:, :width], expected)


def test_one_tensor_as_input_and_output(target):
    @T.prim_func
    def kernel(A: T.Tensor(1024, "int32"), B: T.Tensor(1024, "int32")):
        with T.Kernel(4) as bx:
            for i in T.Parallel(256):
                B[bx * 256 + i] = A[bx * 256 + i] + 1

    values = A_VALUES.copy()
    gt.compile(kernel, target=target)(values, values)
    np.testing.assert_array_equal(values, A_VALUES + 1)


def test_equal_stores_are_read_back(target):
    def body(A, B, Flags, bx, t):
        B[t] = A[t]
        B[128 + bx * 128 + t] = B[127 - t]

    np.testing.assert_array_equal(result_of(body, target, 4)[128:640], np.tile(A_VALUES[127::-1], 4))


def test_padding_shares_a_register_with_an_element(target):
    def body(A, B, Flags, bx, t):
        wide, narrow = T.alloc_fragment((16, 64), "float32"), T.alloc_fragment((16, 64), "float16")
        sums = T.alloc_fragment(64, "float16")
        for i, j in T.Parallel(16, 64):
            if j < 33:
                wide[i, j] = A[i * 64 + j]
        T.copy(wide, narrow)
        for i, j in T.Parallel(16, 64):
            narrow[i, j] += narrow[i, j]
        T.reduce_sum(narrow, sums, dim=0)
        for j in T.Parallel(33):
            B[j] = sums[j]

    np.testing.assert_array_equal(result_of(body, target)[:33], 2 * A_VALUES.reshape(16, 64).sum(0)[:33])


def test_guard_comes_second_in_a_condition(target):
    def body(A, B, Flags, bx, t):
        s = T.alloc_shared(128, "int32")
        if t < 100:
            s[t] = A[t]
        value = s[t]
        if value > 3 and t < 100:
            B[t] = 1

    np.testing.assert_array_equal(result_of(body, target)[:128] == 1, (A_VALUES[:128] > 3) & (np.arange(128) < 100))


def test_shuffle_from_outside_its_mask_goes_unused(target):
    def body(A, B, Flags, bx, t):
        if t < 16:
            value = T.shfl_down(A[t], 8, mask=0xFFFF)
            if t < 8:
                B[t] = value

    np.testing.assert_array_equal(result_of(body, target)[:8], A_VALUES[8:16])


def test_copy_between_overlapping_regions(target):
    def body(A, B, Flags, bx, t):
        s = T.alloc_shared(512, "int32")
        T.copy(A[0:512], s)
        T.copy(s[0:256], s[128:384])
        T.copy(s, B[0:512])

    np.testing.assert_array_equal(result_of(body, target)[:512], A_VALUES[np.r_[:128, :256, 384:512]])


def test_guarded_loop_is_longer_than_its_fragment(target):
    def body(A, B, Flags, bx, t):
        f = T.alloc_fragment(100, "int32")
        for i in T.Parallel(128):
            if i < 100:
                f[i] = A[i]
        for i in T.Parallel(128):
            B[i] = f[i] if i < 100 else 0

    np.testing.assert_array_equal(result_of(body, target)[:128], np.pad(A_VALUES[:100], (0, 28)))


def test_arrival_after_copies_shows_ordinary_stores_too(target):
    def body(A, B, Flags, bx, t):
        s, extra, ready = T.alloc_shared(512, "int32"), T.alloc_shared(128, "int32"), T.alloc_barrier(128)
        with T.ws(0):
            extra[t] = t
            T.ptx_cp_async(T.address_of(s[t * 4]), T.address_of(A[t * 4]), 4)
            T.cp_async_barrier_noinc(ready[0])
        with T.ws(1):
            T.barrier_wait(ready[0], 0)
            B[t - 128] = s[255 - t] + extra[255 - t]

    np.testing.assert_array_equal(result_of(body, target, threads=256)[:128], (A_VALUES[:128] + np.arange(128))[::-1])


def test_strong_ptx_loads_only_read_and_stores_only_write(target):
    def body(A, B, Flags, bx, t):
        s = T.alloc_shared(128, "int32")
        shared = T.inline_asm("ld.volatile.global.b32 $0, [$1];", "=r,l", T.address_of(B[t]), dtype="int32")
        T.inline_asm("st.volatile.shared.b32 [$0], $1;", "r,r", T.address_of(s[t]), A[t] + shared - B[127 - t])
        B[128 + bx * 128 + t] = s[127 - t]

    np.testing.assert_array_equal(result_of(body, target, 2)[128:384], np.tile(A_VALUES[127::-1], 2))


def test_padding_decides_only_its_own_value(target):
    def body(A, B, Flags, bx, t):
        f = T.alloc_fragment(128, "int32")
        for i in T.Parallel(128):
            if i < 100:
                f[i] = A[i]
        for i in T.Parallel(128):
            if f[i] < 0:
                f[i] = 0
        for i in T.Parallel(100):
            B[i] = f[i]

    np.testing.assert_array_equal(result_of(body, target)[:100], np.maximum(A_VALUES[:100], 0))


@pytest.mark.parametrize("stored", [40, 41])
def test_a_select_on_a_never_written_row_is_a_fault_only_where_it_reaches_a_result(stored):
    @T.prim_func
    def main(A: T.Tensor((40, 64), "float16"), B: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c, total = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64,), "float32")
            kept = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a[:40, :])
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True)
            T.reduce_sum(c, total, dim=1)
            T.gemm(b, b, kept, clear_accum=True)  # so only the condition is never-written
            for i, j in T.Parallel(64, 64):
                kept[i, j] = T.if_then_else(total[i] > 0, kept[i, j], 0)
            for i, j in T.Parallel(64, 64):
                if i < stored:
                    C[i, j] = kept[i, j]

    rng, kernel = np.random.default_rng(0), gt.compile(main, target="sim:sm_90a")
    a, b, c = rng.integers(-2, 3, (40, 64)), rng.integers(-2, 3, (64, 64)), np.full((64, 64), np.nan, np.float32)
    with pytest.raises(gt.KernelFault, match="stored to global") if stored > 40 else contextlib.nullcontext():
        kernel(np.float16(a), np.float16(b), c)
        np.testing.assert_array_equal(c[:40], (b @ b)[:40] * ((a @ b).sum(1, keepdims=True) > 0))
