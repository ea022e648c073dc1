"""Programs that resemble what a schedule looks for, and that it would get wrong."""

import numpy as np
import pytest
from lowering import codes, expect, final_ir, integers

import glasstile as gt
import glasstile.language as T


def halves(*arrays):
    return [each.astype(np.float16) for each in arrays]


def test_sums_along_diagonals_are_no_box(target):
    @T.prim_func
    def diagonals(A: T.Tensor((32, 32), "float32"), Out: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((32, 32), "float32")
            T.copy(A, tile)
            for i, j in T.Parallel(32, 32):
                T.atomic_add(Out[i + j], tile[i, j])

    a, out = integers(32, 32), np.zeros(64, np.float32)
    gt.compile(diagonals, target=target)(a, out)
    np.testing.assert_array_equal(out, np.bincount(np.add.outer(range(32), range(32)).ravel(), a.ravel(), 64))


def test_a_cursor_that_moves_between_two_loads(target):
    @T.prim_func
    def interleaved(A: T.Tensor((6, 64, 64), "float16"), Out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 64), "float16")
            b = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            cursor = T.alloc_var("int32", 0)
            T.clear(c)
            for _ in T.Pipelined(3, num_stages=2):
                T.copy(A[cursor, :, :], a)
                cursor += 1
                T.copy(A[cursor, :, :], b)
                cursor += 1
                T.gemm(a, b, c)
            T.copy(c, Out)

    a = integers(6, 64, 64)
    expect(interleaved, target, halves(a), (a[0::2] @ a[1::2]).sum(0))


def test_a_cursor_that_moves_after_the_last_product(target):
    @T.prim_func
    def chained(
        Q: T.Tensor((64, 64), "float16"), V: T.Tensor((3, 64, 64), "float16"), Out: T.Tensor((64, 64), "float32")
    ):
        with T.Kernel(1, threads=128):
            q = T.alloc_shared((64, 64), "float16")
            v = T.alloc_shared((64, 64), "float16")
            score = T.alloc_fragment((64, 64), "float32")
            weight = T.alloc_fragment((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            cursor = T.alloc_var("int32", 0)
            T.copy(Q, q)
            T.clear(c)
            for k in T.Pipelined(3, num_stages=2):
                T.gemm(q, q, score, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    score[i, j] = T.max(score[i, j], k)
                T.copy(score, weight)
                T.copy(V[cursor, :, :], v)
                T.gemm(weight, v, c)
                cursor += 1
            T.copy(c, Out)

    q, v = integers(64, 64), integers(3, 64, 64)
    expect(chained, target, halves(q, v), sum(np.maximum(q @ q, k) @ v[k] for k in range(3)))


def test_a_warpgroup_with_a_role_of_its_own_takes_no_turns(target):
    @T.prim_func
    def alone(Q: T.Tensor((64, 64), "float16"), Out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            q = T.alloc_shared((64, 64), "float16")
            score = T.alloc_fragment((64, 64), "float32")
            weight = T.alloc_fragment((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(Q, q)
            with T.ws(1):
                T.clear(c)
                for k in T.Pipelined(3, num_stages=2):
                    T.gemm(q, q, score, clear_accum=True)
                    for i, j in T.Parallel(64, 64):
                        score[i, j] = T.max(score[i, j], k)
                    T.copy(score, weight)
                    T.gemm(weight, q, c)
                T.copy(c, Out)

    q = integers(64, 64)
    expect(alone, target, halves(q), sum(np.maximum(q @ q, k) @ q for k in range(3)))


@pytest.mark.parametrize("searches", [True, False])
def test_blocks_that_choose_their_own_weights_share_no_load(target, searches):
    n = T.dynamic("n")

    @T.prim_func
    def experts(
        A: T.Tensor((512, 128), "float16"), B: T.Tensor((4, n, 128), "float16"), Out: T.Tensor((512, n), "float32")
    ):
        with T.Kernel(4, T.ceildiv(n, 256), threads=256) as (row, col):
            a = T.alloc_shared((128, 64), "float16")
            b = T.alloc_shared((256, 64), "float16")
            c = T.alloc_fragment((128, 256), "float32")
            expert = T.alloc_var("int32", 0)
            first = T.alloc_var("int32", 0)
            second = T.alloc_var("int32", 0)
            for each in T.serial(3):
                if searches:
                    if each >= row:
                        break
                    expert += 1
                else:
                    expert = second
                    second = first
                    first = row
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[row * 128, k * 64], a)
                T.copy(B[expert, col * 256, k * 64], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, Out[row * 128, col * 256])

    a, b = integers(4, 128, 128), integers(4, 256, 128)
    expect(experts, target, halves(a.reshape(512, 128), b), (a @ b.swapaxes(1, 2)).reshape(512, 256))


def test_a_load_stays_after_the_flag_that_announces_it(target):
    @T.prim_func
    def relay(
        A: T.Tensor((3, 128), "float32"),
        Rows: T.Tensor((3, 128), "float32"),
        Ready: T.Tensor((1,), "int32"),
        Out: T.Tensor((3, 128), "float32"),
    ):
        with T.Kernel(1, threads=256):
            row = T.alloc_shared((128,), "float32")
            with T.ws(0):
                for k in T.Pipelined(3, num_stages=2):
                    while T.atomic_load(Ready[0], memory_order="acquire") < (k + 1) * 128:
                        pass
                    T.copy(Rows[k, :], row)
                    for i in T.Parallel(128):
                        Out[k, i] = row[127 - i]
            with T.ws(1):
                for k in T.serial(3):
                    T.copy(A[k, :], Rows[k, :])
                    T.sync_threads(1, 128)
                    T.atomic_add(Ready[0], 1, memory_order="release")

    a = integers(3, 128)
    expect(relay, target, [a, np.full_like(a, np.nan), np.zeros(1, np.int32)], a[:, ::-1])


@pytest.mark.parametrize("stages", [1, 2])
def test_a_gather_stays_after_the_load_of_its_row_numbers(target, stages):
    @T.prim_func
    def gathered(
        A: T.Tensor((99, 64), "float32"), Rows: T.Tensor((3, 32), "int32"), Out: T.Tensor((3, 32, 64), "float32")
    ):
        with T.Kernel(1, threads=128):
            rows = T.alloc_shared((32,), "int32")
            tile = T.alloc_shared((32, 64), "float32")
            for k in T.Pipelined(3, num_stages=stages):
                T.copy(Rows[k, :], rows)
                for i, j in T.Parallel(32, 64):
                    tile[i, j] = A[rows[i], j]
                for i, j in T.Parallel(32, 64):
                    Out[k, i, j] = tile[i, 63 - j]

    a, rows = integers(99, 64), np.random.default_rng(0).integers(0, 99, (3, 32), np.int32)
    expect(gathered, target, [a, rows], a[rows][..., ::-1])


@pytest.mark.parametrize(("barrier", "turns"), [(1, True), (14, False)])
def test_turns_leave_the_users_barrier_alone(barrier, turns):
    @T.prim_func
    def chained(Q: T.Tensor((128, 128), "float16"), Out: T.Tensor((128, 128), "float32")):
        with T.Kernel(1, threads=256):
            q = T.alloc_shared((128, 128), "float16")
            score = T.alloc_fragment((128, 128), "float32")
            weight = T.alloc_fragment((128, 128), "float16")
            c = T.alloc_fragment((128, 128), "float32")
            T.copy(Q, q)
            T.clear(c)
            T.sync_threads(barrier, 256)
            for k in T.Pipelined(3, num_stages=2):
                T.gemm(q, q, score, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                for i, j in T.Parallel(128, 128):
                    score[i, j] = T.max(score[i, j], k)
                T.copy(score, weight)
                T.gemm(weight, q, c, policy=T.GemmWarpPolicy.FullRow)
            T.copy(c, Out)

    assert ("ping_pong" in final_ir(chained)) == turns


def test_a_sum_into_a_view_is_made_in_the_type_of_the_view(target):
    @T.prim_func
    def viewed(A: T.Tensor((32, 32), "float32"), Out: T.Tensor((32, 32), "int32")):
        with T.Kernel(2, threads=128):
            tile = T.alloc_shared((32, 32), "float32")
            floats = T.view(Out, dtype="float32")
            T.copy(A, tile)
            for i, j in T.Parallel(32, 32):
                T.atomic_add(floats[i, j], tile[i, j])

    a, out = integers(32, 32), np.zeros((32, 32), np.int32)
    gt.compile(viewed, target=target)(a, out)
    np.testing.assert_array_equal(out.view(np.float32), 2 * a)


def test_the_place_of_a_store_is_read_before_it_changes(target):
    @T.prim_func
    def scatter(A: T.Tensor((32, 32), "float32"), Page: T.Tensor((1,), "int32"), Out: T.Tensor((2, 32, 32), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((32, 32), "float32")
            page = T.alloc_shared((1,), "int32")
            T.copy(A, tile)
            T.copy(Page, page)
            T.copy(tile, Out[T.max(page[0], 0), :, :])
            if T.get_thread_binding() == 100:
                page[0] = 0

    a = integers(32, 32)
    expect(scatter, target, [a, np.int32([1])], np.stack([np.full_like(a, np.nan), a]))


@pytest.mark.parametrize("into_part", [False, True])
def test_a_view_of_part_of_a_tile(target, into_part):
    @T.prim_func
    def partly(A: T.Tensor((4, 32, 64), "float32"), Out: T.Tensor((4, 16, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((32, 64), "float32")
            top = T.make_tensor(tile, (16, 64), "float32")
            if into_part:
                T.copy(A[0, :, :], tile)
            for k in T.Pipelined(4, num_stages=3):
                if into_part:
                    T.copy(A[k, 0:16, :], top)
                else:
                    T.copy(A[k, :, :], tile)
                for i, j in T.Parallel(16, 64):
                    Out[k, i, j] = top[15 - i, j] + tile[16 + i, j]

    a = integers(4, 32, 64)
    expect(partly, target, [a], a[:, 15::-1] + (a[:1] if into_part else a)[:, 16:])


def test_a_promise_in_a_branch_does_not_make_the_producer_repeat_an_atomic(target):
    @T.prim_func
    def tickets(
        A: T.Tensor((2, 64, 64), "float16"),
        Count: T.Tensor((1,), "int32"),
        n: T.int32,
        Out: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            if T.atomic_add(Count[0], 1, return_prev=True) < 1000:
                T.assume(n > 0)
                T.atomic_add(Count[0], n)
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[k, :, :], a)
                T.gemm(a, a, c)
            T.copy(c, Out)

    a, count = integers(2, 64, 64), np.zeros(1, np.int32)
    expect(tickets, target, [*halves(a), count, 2], (a @ a).sum(0))
    assert count[0] == 3 * 128


def test_a_line_after_the_guard_reads_what_its_own_iteration_stored(target):
    @T.prim_func
    def corners(
        A: T.Tensor((3, 64, 64), "float16"),
        Wanted: T.Tensor((3,), "int32"),
        Tiles: T.Tensor((3, 64, 64), "float32"),
        Out: T.Tensor((3,), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            score, c = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            weight = T.alloc_fragment((64, 64), "float16")
            T.copy(A[0, :, :], b)
            for k in T.Pipelined(3, num_stages=3):
                if Wanted[k] > 0:
                    T.copy(A[k, :, :], a)
                    T.gemm(a, b, score, clear_accum=True)
                    for i, j in T.Parallel(64, 64):
                        score[i, j] = T.exp2(T.floor(T.clamp(score[i, j], 0, 2)))
                    T.copy(score, weight)
                    T.gemm(weight, b, c, clear_accum=True)
                    T.copy(c, Tiles[k, :, :])
                if T.get_thread_binding() == 0:
                    Out[k] = Tiles[k, 5, 5]

    a, wanted = integers(3, 64, 64), np.int32([1, 0, 1])
    tiles = np.exp2(np.clip(a @ a[0], 0, 2)) @ a[0]
    inputs = [*halves(a), wanted, np.full_like(a, -77)]
    expect(corners, target, inputs, np.where(wanted > 0, tiles[:, 5, 5], np.float32(-77)))


def test_a_barrier_stays_behind_a_thread_that_waits_for_another_block():
    @T.prim_func
    def in_turns(Turn: T.Tensor((1,), "int32"), X: T.Tensor((64, 64), "float32")):
        with T.Kernel(2, threads=128) as block:
            tile = T.alloc_shared((64, 64), "float32")
            for k in T.serial(2):
                if T.get_thread_binding() == 0:
                    while T.atomic_add(Turn[0], 0, return_prev=True) != 2 * k + block:
                        pass
                T.sync_threads()
                T.copy(X, tile)
                T.cumsum(tile, dim=1)
                T.copy(tile, X)
                T.sync_threads()
                if T.get_thread_binding() == 0:
                    T.atomic_add(Turn[0], 1)

    said = codes(gt.compile(in_turns, target="sim:sm_90a"))
    assert "barrier-kept" in said and "barrier-dropped" not in said


def test_a_store_is_complete_before_a_waiting_block_is_told(hopper):
    @T.prim_func
    def in_turns(Turn: T.Tensor((1,), "int32"), X: T.Tensor((64, 64), "float32")):
        with T.Kernel(2, threads=128) as block:
            tile = T.alloc_shared((64, 64), "float32")
            if T.get_thread_binding() == 0:
                while T.atomic_add(Turn[0], 0, return_prev=True) != block:
                    pass
                T.inline_asm("fence.acq_rel.gpu;", "")
            T.sync_threads()
            for i, j in T.Parallel(64, 64):
                tile[i, j] = X[i, j] * 2 + block
            T.copy(tile, X)
            T.sync_threads()
            if T.get_thread_binding() == 0:
                T.inline_asm("fence.acq_rel.gpu;", "")
                T.atomic_add(Turn[0], 1)

    x = integers(64, 64)
    expected, kernel = x * 4 + 1, gt.compile(in_turns, target=hopper)
    kernel(np.zeros(1, np.int32), x)
    np.testing.assert_array_equal(x, expected)
    assert "tma-store" not in codes(kernel)


def test_pins_on_a_load_and_a_product_under_one_condition(target):
    @T.prim_func
    def sparse(
        A: T.Tensor((4, 64, 64), "float16"), Wanted: T.Tensor((4,), "int32"), Out: T.Tensor((64, 64), "float32")
    ):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(4, order=[0, 1], stage=[0, 1]):
                if Wanted[k] > 0:
                    T.copy(A[k, :, :], a)
                if Wanted[k] > 0:
                    T.gemm(a, a, c)
            T.copy(c, Out)

    a, wanted = integers(4, 64, 64), np.int32([1, 1, 0, 1])
    expect(sparse, target, [*halves(a), wanted], (a @ a)[wanted > 0].sum(0))


@pytest.mark.parametrize("columns", ["swapped", "fewer", "in fewer rows"])
def test_a_result_that_cannot_leave_in_pieces(hopper, columns):
    @T.prim_func
    def update(
        A: T.Tensor((128, 256), "float16"),
        B: T.Tensor((256, 256), "float16"),
        n: T.int32,
        X: T.Tensor((T.dynamic("m"), 256), "float16"),
    ):
        with T.Kernel(T.ceildiv(X.shape[0], 128), threads=256) as block:
            a = T.alloc_shared((128, 64), "float16")
            b = T.alloc_shared((256, 64), "float16")
            tile = T.alloc_shared((128, 256), "float16")
            c = T.alloc_fragment((128, 256), "float32")
            T.clear(c)
            for k in T.Pipelined(4, num_stages=4):
                T.copy(A[0, k * 64], a)
                T.copy(B[0, k * 64], b)
                T.gemm(a, b, c, transpose_B=True)
            for i, j in T.Parallel(128, 256):
                tile[i, j] = c[i, j] + (X[block * 128 + i, (j + 128) % 256] if columns == "swapped" else 0)
            rows = n if columns == "in fewer rows" else 128
            T.copy(tile, X[block * 128 : block * 128 + rows, : n if columns == "fewer" else 256])

    a, b, x = integers(128, 256, most=1), integers(256, 256, most=1), integers(128, 256, dtype=np.float16)
    stored = np.indices(x.shape)[int(columns == "fewer")] < 72
    expected = a @ b.T + np.roll(x, 128, 1) if columns == "swapped" else np.where(stored, a @ b.T, x)
    gt.compile(update, target=hopper)(*halves(a, b), 72, x)
    np.testing.assert_array_equal(x, expected)


def test_pins_that_need_two_versions_of_a_local_array(target):
    @T.prim_func
    def pairs(X: T.Tensor((3, 128, 2), "float32"), Out: T.Tensor((3, 128), "float32")):
        with T.Kernel(1, threads=128):
            pair, me = T.alloc_local((2,), "float32"), T.get_thread_binding()
            for k in T.Pipelined(3, order=[0, 1], stage=[0, 1]):
                for i in T.serial(2):
                    pair[i] = X[k, me, i]
                Out[k, me] = pair[0] - pair[1]

    x = integers(3, 128, 2)
    expect(pairs, target, [x], x[..., 0] - x[..., 1])


def test_warpgroups_that_exchange_rows_between_two_products_take_no_turns(hopper):
    @T.prim_func
    def mirrored(
        Q: T.Tensor((128, 64), "float16"),
        K: T.Tensor((3, 64, 64), "float16"),
        Scratch: T.Tensor((128, 64), "float32"),
        Out: T.Tensor((128, 64), "float32"),
    ):
        with T.Kernel(1, threads=256):
            q = T.alloc_shared((128, 64), "float16")
            k, v = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            score, mix = (T.alloc_fragment((128, 64), "float32") for _ in range(2))
            weight = T.alloc_fragment((128, 64), "float16")
            T.copy(Q, q)
            T.clear(mix)
            for step in T.Pipelined(3, order=[0, 1, 2, 6, 3, 4, 5], stage=[0, 0, 1, 1, 2, 2, 2]):
                T.copy(K[step, :, :], k)
                T.copy(K[2 - step, :, :], v)
                T.gemm(q, k, score, clear_accum=True)
                T.copy(score, weight)
                T.copy(mix, Scratch)
                for i, j in T.Parallel(128, 64):
                    mix[i, j] += Scratch[127 - i, j]
                T.gemm(weight, v, mix)
            T.copy(mix, Out)

    q, k, mix = integers(128, 64, most=1), integers(3, 64, 64, most=1), np.zeros((128, 64), np.float32)
    for step in range(3):
        mix = mix + mix[::-1] + q @ k[step] @ k[2 - step]
    kernel = expect(mirrored, hopper, [*halves(q, k), np.full_like(mix, np.nan)], mix)
    assert {"pinned", "no-ping-pong"} <= codes(kernel)


@pytest.mark.parametrize(("register", "clustered"), [("laneid", True), ("cluster_ctarank", False)])
def test_ptx_that_asks_for_its_cluster_gets_none_added(register, clustered):
    @T.prim_func
    def ranked(A: T.Tensor((4096, 256), "float16"), Out: T.Tensor((4096, 4096), "float32")):
        with T.Kernel(32, 16, threads=256) as (x, y):
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((256, 64), "float16")
            c = T.alloc_fragment((128, 256), "float32")
            T.fill(c, T.inline_asm(f"mov.u32 $0, %{register};", "=r", dtype="int32", pure=True))
            for k in T.Pipelined(4, num_stages=3):
                T.copy(A[x * 128, k * 64], a)
                T.copy(A[y * 256, k * 64], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, Out[x * 128, y * 256])

    assert ("multicast" in gt.compile(ranked, target="cuda:sm_90a").stages["ptx"]) == clustered


@pytest.mark.parametrize("staged_first", [False, True])
def test_a_gathered_tile_that_nothing_reads_keeps_its_memory(target, staged_first):
    @T.prim_func
    def main(A: T.Tensor((3, 64, 64), "float16"), Rows: T.Tensor((3, 64), "int32"), C: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            unread, a, own = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            if staged_first:
                T.fill(own, 1)
            for k in T.Pipelined(3, num_stages=3):
                for i, j in T.Parallel(64, 64):
                    unread[i, j] = A[k, Rows[k, i], j]
                T.copy(A[k, :, :], a)
                T.gemm(own if staged_first else a, a, c)
            T.copy(c, own)
            T.copy(own, C)

    a, rows = integers(3, 64, 64, most=1), np.abs(integers(3, 64, dtype=np.int32, most=63))
    expect(main, target, [*halves(a), rows], np.float16(((np.ones_like(a) if staged_first else a) @ a).sum(0)))
