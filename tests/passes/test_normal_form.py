"""However a loop of loads and products is written, it gives the right result and the plainest spelling's code."""

import functools

import numpy as np
import pytest
from lowering import expect, final_ir, integers
from spellings import codes, counted, instructions, said

import glasstile as gt
import glasstile.language as T

M, N, DEPTH, TILE = 100, 128, 256, 64
STEPS = DEPTH // TILE


def matmul(form="plain"):
    @T.prim_func
    def product(A: T.Tensor((M, DEPTH), "float16"), B: T.Tensor((N, DEPTH), "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(2, 2, threads=128) as (x, y):
            a, b = (T.alloc_shared((TILE, TILE), "float16") for _ in range(2))
            c = T.alloc_fragment((TILE, TILE), "float32")
            offset = T.alloc_var("int32", init=0)
            T.clear(c)
            for k in T.Pipelined(STEPS + 3 * (form in ("continue", "break", "guards")), num_stages=3):
                if form == "continue" and k >= STEPS:
                    continue
                if form == "break" and k * TILE >= DEPTH:
                    break
                start = offset if form == "counter" else k * TILE
                if form == "elements":
                    for i, j in T.Parallel(TILE, TILE):
                        value = A[y * TILE + i, start + j]
                        a[i, j] = value
                        b[i, j] = B[x * TILE + i, start + j]
                elif form == "guarded elements":
                    for j, i in T.Parallel(TILE, TILE):
                        if y * TILE + i < M and start + j < DEPTH:
                            a[i, j] = A[y * TILE + i, start + j]
                        else:
                            a[i, j] = 0
                    for n in T.Parallel(TILE * TILE):
                        b[n // TILE, n % TILE] = B[x * TILE + n // TILE, start + n % TILE]
                elif form == "parts":
                    for part in T.serial(4):
                        T.copy(A[y * TILE + part * 16, start], a[part * 16 : part * 16 + 16, :])
                        T.copy(B[x * TILE, start + part * 16], b[:, part * 16 : part * 16 + 16])
                elif form != "guards" or k < STEPS:
                    T.copy(A[y * TILE, start], a)
                    T.copy(B[x * TILE, start], b)
                if form == "barriers":
                    T.sync_threads()
                if form == "halves":
                    for half in T.unroll(2):
                        T.gemm(a[:, half * 32 : half * 32 + 32], b[:, half * 32 : half * 32 + 32], c, transpose_B=True)
                elif form != "guards" or k < STEPS:
                    T.gemm(a, b, c, transpose_B=True)
                if form == "barriers":
                    T.sync_threads()
                if form == "counter":
                    offset += TILE
            if form == "guarded elements":
                for i, j in T.Parallel(TILE, TILE):
                    if y * TILE + i < M:
                        C[y * TILE + i, x * TILE + j] = c[i, j]
            else:
                T.copy(c, C[y * TILE, x * TILE])

    return product


def operands():
    a, b = integers(M, DEPTH, dtype=np.float16), integers(N, DEPTH, dtype=np.float16)
    return [a, b], a.astype(np.float32) @ b.astype(np.float32).T


@functools.cache
def plainest(chip):
    return instructions(matmul(), chip)


@pytest.mark.parametrize("form", ["parts", "elements", "guarded elements", "continue", "break", "guards"])
def test_each_spelling_of_a_matmul_gives_the_code_of_the_plainest(hopper, form):
    assert counted(expect(matmul(form), hopper, *operands())) == plainest("sm_90a")


@pytest.mark.parametrize("form", ["counter", "barriers", "halves"])
def test_the_normal_form_serves_ampere_too(form):
    assert counted(expect(matmul(form), "sim:sm_80", *operands())) == plainest("sm_80")


def guarded_matmul(returns):
    @T.prim_func
    def product(
        A: T.Tensor((M, DEPTH), "float16"),
        B: T.Tensor((N, DEPTH), "float16"),
        Rows: T.Tensor((1,), "int32"),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(2, 3, threads=128) as (x, y):
            a, b = (T.alloc_shared((TILE, TILE), "float16") for _ in range(2))
            c = T.alloc_fragment((TILE, TILE), "float32")
            if returns and y * TILE >= Rows[0]:
                T.thread_return()
            if returns or y * TILE < Rows[0]:
                T.clear(c)
                for k in T.Pipelined(STEPS, num_stages=3):
                    T.copy(A[y * TILE, k * TILE], a)
                    T.copy(B[x * TILE, k * TILE], b)
                    T.gemm(a, b, c, transpose_B=True)
                T.copy(c, C[y * TILE, x * TILE])

    return product


def test_a_return_that_the_block_shares_is_a_branch(target):
    inputs, expected = operands()
    expected[TILE:] = np.nan
    kernel = expect(guarded_matmul(True), target, [*inputs, np.int32([TILE])], expected)
    if "sm_90a" in target:
        assert counted(kernel) == instructions(guarded_matmul(False))
        assert "producer" in said(kernel)


def test_counters_keep_their_values_before_within_and_after_loops(target):
    @T.prim_func
    def counting(Limit: T.Tensor((1,), "int32"), Out: T.Tensor((12, 32), "int32")):
        with T.Kernel(1, threads=32):
            row, down, some, grows = (T.alloc_var("int32", init=each) for each in (0, 20, 0, 1))
            limit = Limit[0]
            while row <= limit // 2:
                down -= 3
                for i in T.Parallel(32):
                    Out[row, i] = down * 1000 + some * 100 + grows
                if row != 1:
                    some += 1
                grows += row
                row += 2
                row -= 1
            for _ in T.serial(limit - 20):
                down += 1
            T.fill(Out[11, :], row * 100 + down)

    for limit in (7, -3):
        expected, row, down, some, grows = np.full((12, 32), -99, np.int32), 0, 20, 0, 1
        while row * 2 <= limit:
            down -= 3
            expected[row] = down * 1000 + some * 100 + grows
            some, grows, row = some + (row != 1), grows + row, row + 1
        expected[11] = row * 100 + down
        expect(counting, target, [np.int32([limit])], expected)
    assert "while" not in final_ir(counting, stage="replace_counters")


def test_a_loop_runs_over_the_range_that_its_guard_leaves(target):
    @T.prim_func
    def band(X: T.Tensor((9, 32), "float32"), Out: T.Tensor((8, 32), "float32")):
        with T.Kernel(8, threads=32) as block:
            total = T.alloc_fragment((32,), "float32")
            T.clear(total)
            for k in T.serial(9):
                if k == 4:
                    continue
                if 3 * k > 2 * block - 5 and 2 * k <= 3 * block - 2:
                    for i in T.Parallel(32):
                        total[i] += X[k, i] * k
            for k in T.serial(9):
                if 3 * k > 2 * block - 5 and 2 * k <= 3 * block - 2 and k != 4:
                    for i in T.Parallel(32):
                        total[i] += X[k, i] * k
            for k in T.serial(9):
                if k < block - 6:
                    break
                for i in T.Parallel(32):
                    total[i] += 1
            T.copy(total, Out[block, :])

    x, (block, k) = integers(9, 32), np.ogrid[:8, :9]
    weights = 2 * k * ((3 * k > 2 * block - 5) & (2 * k <= 3 * block - 2) & (k != 4))
    expect(band, target, [x], (weights @ x + 9 * (block <= 6)).astype(np.float32))


def test_a_guard_inside_the_tensor_stays(target):
    @T.prim_func
    def corner(X: T.Tensor((40, 32), "float32"), Out: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((32, 32), "float32")
            for k in T.Pipelined(2, num_stages=2):
                for i, j in T.Parallel(32, 32):
                    tile[i, j] = T.if_then_else(k * 32 + i < 39, X[k * 32 + i, j], 0)
                for i, j in T.Parallel(32, 32):
                    if k * 32 + i < 63:
                        Out[k * 32 + i, j] = tile[j, i]

    x, padded = integers(40, 32), np.zeros((64, 32), np.float32)
    padded[:39] = x[:39]
    expected = np.concatenate([padded[:32].T, padded[32:].T])
    expected[63] = np.nan
    expect(corner, target, [x], expected)


def test_a_barrier_stays_where_it_completes_a_copy_started_by_hand(target):
    @T.prim_func
    def turned(X: T.Tensor((2, 32, 32), "float32"), Out: T.Tensor((2, 32, 32), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((32, 32), "float32")
            for k in T.serial(2):
                T.async_copy(X[k, :, :], tile)
                T.ptx_wait_group(0)
                T.sync_threads()
                for i, j in T.Parallel(32, 32):
                    Out[k, i, j] = tile[j, i]

    x = integers(2, 32, 32)
    expect(turned, target, [x], x.swapaxes(1, 2))
    assert "barrier-kept" in codes(turned)


def paged(form):
    @T.prim_func
    def product(
        K: T.Tensor((16, 16, 64), "float16"),
        V: T.Tensor((16, 16, 64), "float16"),
        Table: T.Tensor((12,), "int32"),
        Out: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            k, v = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(3, num_stages=2):
                if form == "pages":
                    for page in T.unroll(4):
                        T.copy(K[Table[step * 4 + page], :, :], k[page * 16 : page * 16 + 16, :])
                        T.copy(V[Table[step * 4 + page], :, :], v[page * 16 : page * 16 + 16, :])
                elif form == "one loop":
                    for j, d in T.Parallel(64, 64):
                        page = Table[(step * 64 + j) // 16]
                        k[j, d] = K[page, j % 16, d]
                        v[j, d] = V[page, j % 16, d]
                else:
                    for j, d in T.Parallel(64, 64):
                        k[j, d] = K[Table[step * 4 + j // 16], j % 16, d]
                    for j, d in T.Parallel(64, 64):
                        v[j, d] = V[Table[step * 4 + j // 16], j % 16, d]
                T.gemm(k, v, total)
            T.copy(total, Out)

    return product


@pytest.mark.parametrize("form", ["pages", "one loop", "two loops"])
def test_pages_are_loaded_ahead_however_they_are_gathered(target, form):
    k, v = (integers(16, 16, 64, dtype=np.float16, seed=seed) for seed in range(2))
    table = np.random.default_rng(0).permutation(16)[:12].astype(np.int32)
    left, right = (each[table].reshape(3, 64, 64).astype(np.float32) for each in (k, v))
    kernel = expect(paged(form), target, [k, v, table], (left @ right).sum(0))
    if target != "sim":
        assert "cp.async" in kernel.stages["ptx"]
    if "sm_90a" in target:
        assert "producer" in said(kernel) and counted(kernel) == instructions(paged("pages"))


def accumulating(dtype, reads_after=False):
    @T.prim_func
    def product(A: T.Tensor((M, DEPTH), "float16"), B: T.Tensor((N, DEPTH), "float16"), C: T.Tensor((M, N + 8), dtype)):
        with T.Kernel(2, threads=128) as y:
            a, b = T.alloc_shared((TILE, TILE), "float16"), T.alloc_shared((N, TILE), "float16")
            c = T.alloc_fragment((TILE, N), "float32")
            T.clear(c)
            for k in T.Pipelined(STEPS, num_stages=3):
                T.copy(A[y * TILE, k * TILE], a)
                T.copy(B[0, k * TILE], b)
                T.gemm(a, b, c, transpose_B=True)
            for i, j in T.Parallel(TILE, N):
                C[y * TILE + i, j] += c[i, j]
            if reads_after:
                for i, j in T.Parallel(TILE, 8):
                    C[y * TILE + i, N + j] = C[y * TILE + i, j]

    return product


@pytest.mark.parametrize(
    ("dtype", "fast_math", "reads_after"),
    [("float16", True, False), ("float32", False, False), ("float32", True, False), ("float32", True, True)],
)
def test_a_sum_onto_the_result_leaves_by_tma_unless_it_is_read_again(hopper, dtype, fast_math, reads_after):
    (inputs, product), out = operands(), integers(M, N + 8, dtype=dtype)
    expected = out.copy()
    expected[:, :N] += product
    expected[:, N:] = expected[:, :8] if reads_after else out[:, N:]
    kernel = gt.compile(accumulating(dtype, reads_after), target=hopper, pass_configs={"gt.fast_math": fast_math})
    kernel(*inputs, out)
    np.testing.assert_array_equal(out, expected)
    assert ("tma-store" in said(kernel)) != reads_after
    assert ("cp.reduce" in kernel.stages["ptx"]) == (dtype == "float32" and fast_math and not reads_after)


def test_a_forwarded_integer_still_wraps(target):
    step = 0x3C6EF372

    @T.prim_func
    def hashes(Out: T.Tensor((5, 2, 32), "int32")):
        with T.Kernel(1, threads=32):
            state, tile = T.alloc_var("int32", init=7), T.alloc_fragment((32,), "int32")
            for k in T.serial(5):
                state += step
                for i in T.Parallel(32):
                    if i < 16:
                        tile[i] = i * step
                    else:
                        tile[i] = i * step + k
                    tile[i] = T.if_then_else(tile[i] < 0, 1, tile[i] // 2)
                T.fill(Out[k, 0, :], state // 2 + T.if_then_else(state < 0, 1, 0))
                T.copy(tile, Out[k, 1, :])

    k, i = np.ogrid[:5, :32]
    state, tile = (7 + (k + 1) * step + 0 * i).astype(np.int32), (i * step + k * (i >= 16)).astype(np.int32)
    expect(hashes, target, [], np.stack([state // 2 + (state < 0), np.where(tile < 0, 1, tile // 2)], 1))


def test_a_mask_with_a_run_time_offset_is_elided_unless_it_wraps(target):
    @T.prim_func
    def shifted(shift: T.int32, Out: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=64):
            x = T.alloc_fragment((32, 32), "float32")
            T.copy(Out, x)
            for i, j in T.Parallel(32, 32):
                x[i, j] = T.if_then_else(j <= i + shift, x[i, j], 0)
            T.copy(x, Out)

    i, j = np.ogrid[:32, :32]
    for shift in (31, 30, 2**31 - 9):
        expect(shifted, target, [shift], np.where(j <= (i + shift).astype(np.int32), np.nan, 0).astype(np.float32))
    assert "mask-elided" in codes(shifted)
