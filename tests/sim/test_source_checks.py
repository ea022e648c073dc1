"""Faults of the program as written, which lowering hides, and the right programs that are nearest to them."""

import numpy as np
import pytest
from planting import CHIPS, TILE, planted

import glasstile as gt
import glasstile.language as T

EVERY = (*CHIPS, "sim:gfx942")
VALUES = np.random.default_rng(0).integers(-50, 50, 1024).astype(np.int32)
WIDE = 128256


def result_of(body, target, threads=128):
    macro = T.macro(body)

    @T.prim_func
    def kernel(A: T.Tensor(1024, "int32"), B: T.Tensor(1024, "int32")):
        with T.Kernel(1, threads=threads):
            macro(A, B, T.get_thread_binding())

    b = np.full(1024, -999, np.int32)
    gt.compile(kernel, target=target)(VALUES, b)
    return b


@planted("overflow", "is 4514611200", EVERY)
def test_index_overflows_and_is_divided_back(A, B, H, bx, t):
    B[t] = A[T.int32(A[1]) * 35200 * WIDE // WIDE - 35200]  # here


@planted("overflow", "does not fit int32", EVERY)
def test_offset_overflows_in_a_variable(A, B, H, bx, t):
    offset = T.alloc_var("int32", 0)
    for _ in T.serial(3):
        offset += 1 << 30  # here
    B[t] = A[offset + t]


@planted("overflow", "is used as an address", EVERY)
def test_offset_is_widened_too_late(A, B, H, bx, t):
    starts, s = T.alloc_shared(128, "int64"), T.alloc_shared(64, "float32")
    for i in T.Parallel(128):
        starts[i] = (i * 1024 * WIDE).astype("int64")  # here
    T.copy(A[starts[100]], s)  # here
    T.copy(s, B[0])


@planted("overflow", "the sum is 2147483648", EVERY)
def test_offsets_overflow_in_a_scan(A, B, H, bx, t):
    ends = T.alloc_shared(64, "int32")
    T.fill(ends, 1 << 26)
    T.cumsum(ends, dim=0)  # here
    B[t] = A[ends[t % 64]]  # here


@planted("overflow", "the sum is 4294967296", EVERY)
def test_offset_overflows_in_a_reduction(A, B, H, bx, t):
    lengths, total = T.alloc_fragment(64, "int32"), T.alloc_fragment(1, "int32")
    T.fill(lengths, 1 << 26)
    T.reduce_sum(lengths, total, dim=0)  # here
    B[t] = A[total[0]]  # here


@planted("overflow", "is a loop's extent", EVERY)
def test_trip_count_overflows(A, B, H, bx, t):
    for _ in T.serial(T.int32(A[3]) * (1 << 30)):  # here
        B[t] = 1


@planted("overflow", "does not fit int32", EVERY)
def test_offset_overflows_before_a_shuffle(A, B, H, bx, t):
    offset = T.int32(A[t]) * (1 << 28)  # here
    B[t] = A[T.shfl_xor(offset, 1)]  # here


@planted("overflow", "does not fit int64", EVERY)
def test_a_long_index_overflows_and_is_divided_back(A, B, H, bx, t):
    B[t] = A[T.int64(A[t]) * (1 << 60) // (1 << 60)]  # here


def test_wrapping_that_changes_no_index(target):
    def body(A, B, t):
        mixed = A[t] * 1103515245 + 12345
        state = T.alloc_var("int32", mixed)
        state = state & 1023
        B[t] = mixed
        B[128 + t] = A[state]
        B[256 + t] = A[mixed % 1000]
        B[384 + t] = A[(A[t] << 28 >> 28) + 8]
        B[512 + t] = A[A[t].astype("uint32") * T.uint32(2654435761) >> 22]
        B[640 + t] = A[T.if_then_else(A[t] == 0, A[t] * (1 << 30) + 1, 2)]

    a = VALUES[:128]
    mixed = a * np.int32(1103515245) + np.int32(12345)
    hashed = a.astype(np.uint32) * np.uint32(2654435761) >> 22
    indices = mixed & 1023, mixed % 1000, (a << 28 >> 28) + 8, hashed, np.where(a == 0, 1, 2)
    np.testing.assert_array_equal(result_of(body, target)[:768], np.append(mixed, VALUES[np.concatenate(indices)]))


@planted("division_by_zero", "divides 7 by 0", EVERY)
def test_division_by_a_loaded_zero(A, B, H, bx, t):
    B[t] = 7 // T.int32(A[t])  # here


@planted("division_by_zero", "is stored to global memory", EVERY)
def test_remainder_by_zero_through_a_fragment(A, B, H, bx, t):
    rest = T.alloc_fragment(128, "int32")
    for i in T.Parallel(128):
        rest[i] = T.truncmod(100, i - 5)  # here
    T.copy(rest, B[0])  # here


def test_divisions_by_zero_that_are_not_used(target):
    def body(A, B, t):
        quotient = 1000 // (t % 4)
        B[t] = T.if_then_else(t % 4 != 0, quotient, 0)
        if t % 4 != 0 and 1000 % (t % 4) == 0:
            B[128 + t] = quotient
        B[1000 + t] = 1000 // (24 - t)  # zero in a lane past the edge

    found, t = result_of(body, target), np.arange(128)
    np.testing.assert_array_equal(found[:128], np.array([0, 1000, 500, 333])[t % 4])
    np.testing.assert_array_equal(found[128:256], np.array([-999, 1000, 500, -999])[t % 4])
    np.testing.assert_array_equal(found[1000:], 1000 // (24 - t[:24]))


@planted("uninitialized", "allocate it before the loop", EVERY)
def test_fragment_of_an_earlier_iteration(A, B, H, bx, t):
    for k in T.serial(3):
        total = T.alloc_fragment(128, "float32")
        if k == 0:
            T.clear(total)
        for i in T.Parallel(128):
            total[i] += A[k * 128 + i]  # here
        T.copy(total, B[k * 128])  # here


@planted("uninitialized", "each iteration starts afresh", EVERY)
def test_shared_tile_of_an_earlier_iteration(A, B, H, bx, t):
    for _, k in T.grid(1, 2):
        s = T.alloc_shared(128, "float32")
        for i in T.Parallel(128 - 64 * k):
            s[i] = A[i]
        B[k * 128 + t] = s[127 - t]  # here


@planted("uninitialized", "allocate it before the loop", EVERY)
def test_local_array_of_an_earlier_iteration(A, B, H, bx, t):
    k = T.alloc_var("int32", 0)
    while k < 2:
        pair = T.alloc_local(2, "float32")
        pair[k] = A[t]
        B[k * 128 + t] = pair[0]  # here
        k += 1


def test_buffers_that_each_iteration_fills(target):
    def body(A, B, t):
        for k in T.serial(3):
            s, own = T.alloc_shared(128, "int32"), T.alloc_local(2, "int32")
            for j in T.serial(2):
                s[j * 64 + t % 64] = A[k * 128 + j * 64 + t % 64]
                own[j] = j
            B[k * 128 + t] = s[127 - t] + own[0] + own[1]

    np.testing.assert_array_equal(result_of(body, target)[:384], VALUES[:384].reshape(3, 128)[:, ::-1].ravel() + 1)


@planted("race", "carries a value", EVERY)
def test_counter_in_a_loop_of_one_iteration_for_each_thread(A, B, H, bx, t):
    count = T.alloc_var("int32", 0)
    for i in T.Parallel(128):
        if A[i] > 5:
            B[i] = count  # here
            count += 1  # here


@planted("race", "carries a value", EVERY)
def test_last_value_is_kept_for_later_iterations(A, B, H, bx, t):
    last, out = T.alloc_local(2, "float32"), T.alloc_fragment(512, "float32")
    last[1] = 0
    for i in T.Parallel(512):
        if i % 3 == 0:
            last[1] = A[i]  # here
        out[i] = last[1]  # here
    T.copy(out, B[0])


def test_variables_of_one_iteration_and_totals_of_one_thread(target):
    def body(A, B, t):
        total, best, size = (T.alloc_var("int32", start) for start in (0, -99, 0))
        pair = T.alloc_local(3, "int32")
        pair[2] = 1
        B[1000], B[1001] = 0, -99
        for i in T.Parallel(1000):
            if A[i] < 0:
                size = -A[i]
            if A[i] >= 0:
                size = A[i]
            for j in T.serial(2):
                pair[j] = size * j
            B[i] = pair[0] + pair[1] + pair[2]
            total += size
            if A[i] > best:
                best = A[i]
        T.atomic_add(B[1000], total)
        T.atomic_max(B[1001], best)

    sizes = abs(VALUES[:1000])
    np.testing.assert_array_equal(result_of(body, target)[:1002], [*sizes + 1, sizes.sum(), VALUES[:1000].max()])


@pytest.mark.also_on("sim:gfx942")
def test_each_thread_stores_the_same_total_on_every_target(target):
    def body(A, B, t):
        total, last = T.alloc_var("int32", 0), T.alloc_var("int32", 0)
        for i, j in T.Parallel(8, 128):
            total += A[i * 128 + j]
        B[t] = total
        tile = T.alloc_fragment(512, "int32")
        T.copy(A[0], tile)
        for i in T.Parallel(512):
            last = tile[i]
            tile[i] += 1
        B[64 + t] = last
        T.copy(tile, B[128])

    expected = np.concatenate([VALUES.reshape(16, 64).sum(0), VALUES[448:512], VALUES[:512] + 1])
    np.testing.assert_array_equal(result_of(body, target, threads=64)[:640], expected)


@pytest.mark.also_on("sim:gfx942")
def test_a_thread_s_total_reaches_a_tensor_by_other_ways(target):
    def body(A, B, t):
        total, found, s = T.alloc_var("int32", 0), T.alloc_var("bool", False), T.alloc_shared(64, "int32")
        for k in T.serial(2):
            s[t] = total
            T.copy(s, B[k * 64])
            for i in T.Parallel(1024):
                total += A[i]
        for i in T.Parallel(256):
            B[256 + i] = total
        for i in T.Parallel(1024):
            found = found | (i == 77)
        if found:
            B[128 + t] = 1

    sums, found = VALUES.reshape(16, 64).sum(0), result_of(body, target, threads=64)
    np.testing.assert_array_equal(found[:128], np.append(sums * 0, sums))
    np.testing.assert_array_equal(found[128:192], np.where(np.arange(64) == 13, 1, -999))
    np.testing.assert_array_equal(found[256:512], np.tile(2 * sums, 4))


@pytest.mark.parametrize("how", ["atomic", "warp", "tree", "reduce"])
def test_totals_that_are_combined_leave_the_threads_free(how):
    @T.prim_func
    def kernel(A: T.Tensor(4096, "float32"), Y: T.Tensor(1, "float32")):
        with T.Kernel(1, threads=32):
            t, total, s = T.get_thread_binding(), T.alloc_var("float32", 0), T.alloc_shared(32, "float32")
            for i in T.Parallel(4096):
                total += A[i]
            if how == "atomic":
                T.atomic_add(Y[0], total)
            elif how == "warp":
                for step in T.unroll(5):
                    total += T.shfl_xor(total, 1 << step)
                Y[0] = total
            elif how == "tree":
                s[t] = total
                for step in T.serial(5):
                    if t < 16 >> step:
                        s[t] += s[t + (16 >> step)]
                Y[0] = s[0]
            else:
                s[t] = total
                whole = T.alloc_fragment(1, "float32")
                T.reduce_sum(s, whole, dim=0)
                T.copy(whole, Y)

    compiled, y = gt.compile(kernel, target="sim:sm_80"), np.zeros(1, np.float32)
    compiled(np.ones(4096, np.float32), y)
    assert y[0] == 4096 and "round-robin-loop" not in [each.code for each in compiled.remarks]


def meeting(blocks, style):
    """Each block takes 48 KiB, so that an sm_80 holds three."""

    @T.prim_func
    def kernel(Count: T.Tensor(1, "int32"), Y: T.Tensor((blocks, 64), "int32")):
        with T.Kernel(blocks, threads=64) as block:
            big, t = T.alloc_shared(12288, "int32"), T.get_thread_binding()
            big[t * 192] = t
            if style == "grid":
                T.sync_grid()
            elif t == 0:
                if style == "counter":
                    T.atomic_add(Count[0], 1, memory_order="release")
                while T.atomic_load(Count[0], memory_order="acquire") < (blocks if style == "counter" else block):
                    pass
                if style == "chain":
                    T.atomic_add(Count[0], 1, memory_order="release")
            T.sync_threads()
            Y[block, t] = big[(63 - t) * 192]

    return kernel


def meet(blocks, style, simulator, **options):
    kernel = gt.compile(meeting(blocks, style), out_idx=1, target=simulator, sim=gt.SimOptions(**options))
    assert (kernel(np.zeros(1, np.int32)) == np.arange(64)[::-1]).all()


@pytest.mark.parametrize("style", ["counter", "grid"])
@pytest.mark.parametrize(("simulator", "most"), [("sim", 8), ("sim:sm_80", 6), ("sim:sm_90a", 8), ("sim:gfx942", 2)])
def test_blocks_that_meet_must_be_resident(simulator, most, style):
    meet(most, style, simulator, sm_count=2)
    with pytest.raises(gt.KernelFault, match=f"only {most} of the {most + 1} can be resident") as caught:
        meet(most + 1, style, simulator, sm_count=2)
    assert caught.value.kind == "deadlock" and caught.value.locations


def test_without_a_count_the_device_is_as_large_as_a_real_one():
    meet(40, "grid", "sim:sm_80")
    with pytest.raises(gt.KernelFault, match="only 324 of the 325"):
        meet(325, "grid", "sim:sm_80")


@pytest.mark.parametrize("seed", [None, 1])
def test_blocks_that_wait_for_earlier_ones_need_not_be_resident(seed):
    meet(12, "chain", "sim:sm_80", sm_count=1, seed=seed)


@planted("race", "has no barrier inside it", TILE)
def test_exchange_in_a_while_loop_of_uneven_length(A, B, H, bx, t):
    s, k = T.alloc_shared((2, 128), "float32"), T.alloc_var("int32", 0)
    T.fill(s, 1)
    while k < T.min(A[t + 4], 4):
        s[(k + 1) % 2, t] = s[k % 2, (t + 33) % 128] + t  # here
        k += 1
    B[t] = s[0, t]


@planted("race", "threads may leave this loop at different times", TILE)
def test_exchange_in_a_loop_of_loaded_length(A, B, H, bx, t):
    trips = T.int32(A[t] * 0 + 2)
    for _ in T.serial(trips):
        seen = A[256 + (t + 33) % 128]  # here
        A[256 + t] = seen + t  # here


@planted("race", "`T.vectorized` loop has no barrier", TILE)
def test_exchange_in_a_vectorized_loop(A, B, H, bx, t):
    s = T.alloc_shared(512, "float32")
    for v in T.vectorized(4):
        s[t * 4 + v] = t  # here
        B[t * 4 + v] = s[(127 - t) * 4 + v]  # here


def test_a_never_written_condition_that_chooses_between_equal_values(target):
    def body(A, B, t):
        unset, value = T.alloc_local(1, "int32"), A[t]
        same = T.max(value, -99)
        B[t] = T.if_then_else(unset[0] > 0, value, same)

    np.testing.assert_array_equal(result_of(body, target)[:128], VALUES[:128])


@pytest.mark.parametrize("simulator", CHIPS)
def test_a_copy_from_a_view_that_is_larger_than_its_array(simulator):
    @T.prim_func
    def kernel(P: T.ptr, n: T.int32, Y: T.Tensor(128, "float32")):
        with T.Kernel(1, threads=64):
            T.copy(T.make_tensor(P, (n,), "float32")[0:128], Y)

    compiled = gt.compile(kernel, out_idx=2, target=simulator)
    assert compiled(np.ones(128, np.float32), 1000).sum() == 128
    with pytest.raises(gt.KernelFault, match="lies outside `P`"):
        compiled(np.ones(64, np.float32), 100)
