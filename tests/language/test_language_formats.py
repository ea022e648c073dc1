"""4-bit tiles, sparse operands, random numbers and stated roundings."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from language_helpers import integers, run

import glasstile as gt
import glasstile.language as T


def packed(nibbles, dtype):
    nibbles = nibbles.astype(np.uint8) & 15
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).view(dtype)


def test_a_product_of_packed_int4_tensors(target):
    @gt.jit(target=target)
    def product(A, B):
        M, N, K = T.const("M, N, K")
        A: T.Tensor((M, K), T.int4)
        B: T.Tensor((N, K), T.int4)
        C = T.empty((M, N), T.int32)
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 32), T.int4), T.alloc_shared((16, 32), T.int4)
            c = T.alloc_fragment((64, 16), T.int32)
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, 32), num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[0:16, k * 32 : k * 32 + 32], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[0, 0])
        return C

    a, b = integers(60, 80, low=-8, high=8), integers(16, 80, low=-8, high=8)
    np.testing.assert_array_equal(product(packed(a, np.int8), packed(b, np.int8)), a @ b.T)


def test_float4_rounds_to_nearest_even_saturates_and_reads_back(target):
    @T.prim_func
    def main(X: T.Tensor((4, 32)), Q: T.Tensor((4, 32), T.float4_e2m1fn), Y: T.Tensor((2, 4, 32))):
        with T.Kernel(2, threads=32) as block:
            tile = T.alloc_fragment((4, 16), T.float4_e2m1fn)
            for i, j in T.Parallel(4, 16):
                tile[i, j] = X[i, block * 16 + j]
                Y[0, i, block * 16 + j] = tile[i, j] * 3
            T.copy(tile, Q[0, block * 16])
        with T.Kernel(1, threads=32):
            T.copy(Q, Y[1, :, :])

    x = (np.arange(-64, 64, dtype=np.float32) / 8).reshape(4, 32)  # has every tie
    wanted = x.astype(ml_dtypes.float4_e2m1fn)
    q, y = gt.compile(main, [1, 2], target)(x)
    np.testing.assert_array_equal(q, packed(wanted.view(np.uint8), np.int8))
    np.testing.assert_array_equal(y, [wanted.astype(np.float32) * 3, wanted.astype(np.float32)])


def test_a_strided_tensor_of_float4(target):
    @gt.jit(target=target)
    def scaled(Q):
        rows, pitch = T.const("rows, pitch")
        Q: T.StridedTensor((rows, 8), (pitch, 1), T.float4_e2m1fn)
        Y = T.empty(rows, 8)
        with T.Kernel(1):
            for i, j in T.Parallel(rows, 8):
                Y[i, j] = Q[i, j] * T.max_value(T.float4_e2m1fn)
        return Y

    codes = integers(3, 20, low=0, high=16, dtype=np.uint8)
    wanted = codes[:, :8].view(ml_dtypes.float4_e2m1fn).astype(np.float32) * 6
    np.testing.assert_array_equal(scaled(packed(codes, np.int8)[:, :4]), wanted)


@pytest.mark.parametrize(("kind", "least"), [(T.int4, -8), (T.uint4, 0)])
def test_four_bit_integers_wrap(kind, least):
    def body(A, Out):
        tile = T.alloc_shared((2, 32), kind)
        T.fill(tile[0, :], 29)
        T.copy(A, tile[1, :])
        T.copy(tile, Out[0:2, :])
        for i in T.Parallel(32):
            Out[2, i] = T.cast(A[i], kind)

    a = integers(32)
    np.testing.assert_array_equal(run(body, a, shape=(3, 32)), (np.stack([a * 0 + 29, a, a]) - least) % 16 + least)


@pytest.mark.also_on("sim:gfx942")
@pytest.mark.parametrize(
    ("dtype", "word", "transposed", "rows"),
    [
        ("float16", np.int16, False, 64),
        ("float32", np.int8, True, 32),
        ("int8", np.int16, True, 32),
        ("bfloat16", np.int64, False, 32),
        ("float8_e4m3fn", np.int32, False, 32),
        ("float16", np.int32, False, 24),
    ],
)
def test_a_sparse_product_equals_the_dense_one(target, dtype, word, transposed, rows):
    rng, group, storage = np.random.default_rng(0), 2 if dtype == "float32" else 4, T.dtype(dtype).numpy
    chosen = np.sort(rng.random((50, 256 // group, group)).argsort()[..., : group // 2])
    kept, dense = integers(50, 128, low=-4, high=5), np.zeros((50, 256 // group, group), np.int32)
    np.put_along_axis(dense, chosen, kept.reshape(chosen.shape), -1)
    nibbles = chosen[..., 0] | chosen[..., 1] << 2 if group == 4 else np.where(chosen[..., 0], 0b1110, 0b0100)
    b, total = integers(256, 32, low=-4, high=5), "int32" if dtype == "int8" else "float32"
    given = (kept.astype(storage), packed(nibbles, word), b.astype(storage))
    a, e, b_given = (np.ascontiguousarray(x.T if transposed else x) for x in given)
    order, words = -1 if transposed else 1, given[1].shape[1] // 2

    @gt.jit(target=target)
    def product(A, E, B):
        C = T.empty((50, 32), total)
        with T.Kernel(T.ceildiv(50, rows)) as block:
            shapes = ((rows, 64), (rows, words), (128, 32))
            tiles = [T.alloc_shared(shape[::order], each.dtype) for shape, each in zip(shapes, (A, E, B))]
            c = T.alloc_fragment((rows, 32), total)
            for k in T.Pipelined(2, num_stages=2):
                starts = ((block * rows, k * 64), (block * rows, k * words), (k * 128, 0))
                for tensor, start, tile in zip((A, E, B), starts, tiles):
                    T.copy(tensor[start[::order]], tile)
                T.gemm_sp(*tiles, c, transposed, transposed, transposed, clear_accum=k == 0)
            T.copy(c, C[block * rows, 0])
        return C

    np.testing.assert_array_equal(product(a, e, b_given), dense.reshape(50, 256) @ b)
    kernel = product.compile(a, e, b_given)
    is_sparse = kernel.chip.has("fp8" if "float8" in dtype else "mma") and rows % 16 == 0
    codes = {each.code for each in kernel.remarks} & {"sparse-mma", "dense-for-sparse"}
    assert codes == {"sparse-mma" if is_sparse else "dense-for-sparse"}


def philox(counter, key):
    a, b, c, d = (counter >> shift & 0xFFFFFFFF for shift in (0, 32, 64, 96))
    k0, k1 = key & 0xFFFFFFFF, key >> 32
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return [a, b, c, d]


def test_each_thread_draws_from_its_own_philox_stream(target):
    assert philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # the published known answer
    seed = 0x1234_5678_9ABC

    def body(Out):
        thread, block = T.get_thread_binding(), T.get_block_binding()
        T.rng_init(seed, off=thread)
        for i in range(6):
            Out[block * 32 + thread, i] = T.rng_rand()

    places = [[(stream, stream % 32 + i) for i in range(6)] for stream in range(64)]
    wanted = [[philox(stream << 64 | at // 4, seed)[at % 4] for stream, at in row] for row in places]
    np.testing.assert_array_equal(run(body, shape=(64, 6), dtype="int64", target=target, blocks=2), wanted)


@pytest.mark.parametrize("bits", [32, 64])
def test_random_floats_have_their_distribution(bits):
    def body(Out):
        T.rng_init(7)
        for i in T.Parallel(4096):
            Out[0, i] = T.rng_rand_float(bits)
            Out[1, i] = T.rng_rand_float(bits, "normal")

    uniform, normal = run(body, shape=(2, 4096), dtype="float64", threads=1024)
    assert uniform.min() > 0 and uniform.max() <= 1 and len(set(uniform)) > 4090
    assert abs(np.sort(uniform) - np.linspace(0, 1, 4096)).max() < 0.03
    assert abs(normal.mean()) < 0.06 and abs(normal.std() - 1) < 0.05 and abs((normal**4).mean() - 3) < 0.5


def test_a_stated_rounding_brackets_the_exact_result(target):
    def body(A, B, Out):
        i = T.get_thread_binding()
        for at, mode in enumerate(("rd", "ru")):
            Out[0, at, i] = T.ieee_mul(A[i], B[i], mode)
            Out[1, at, i] = T.ieee_fdiv(A[i], B[i], rounding_mode=mode)
            Out[2, at, i] = T.ieee_fmaf(A[i], B[i], 1.0, mode)
            Out[3, at, i] = T.ieee_frcp(A[i], mode)

    a, b = np.random.default_rng(0).standard_normal((2, 32)).astype(np.float32)
    out = run(body, a, b, shape=(4, 2, 32), dtype="float32", target=target)
    np.testing.assert_array_equal(np.nextafter(out[:, 0], np.inf), out[:, 1])
    for i, (x, y) in enumerate(zip(map(Fraction, a.tolist()), map(Fraction, b.tolist()))):
        assert all(
            low < exact < high for (low, high), exact in zip(out[..., i].tolist(), (x * y, x / y, x * y + 1, 1 / x))
        )


def test_halves_round_to_nearest(target):
    def body(A, B, Out):
        i = T.get_thread_binding()
        Out[0, i], Out[1, i], Out[2, i] = T.ieee_mul(A[i], B[i]), T.ieee_fdiv(A[i], B[i]), T.ieee_fmaf(A[i], B[i], 1)

    a, b = np.random.default_rng(0).standard_normal((2, 32)).astype(np.float16)
    wanted = np.array([a * b, a / b, a.astype(np.float64) * b + 1], np.float16)
    np.testing.assert_array_equal(run(body, a, b, shape=(3, 32), dtype="float16", target=target), wanted)


def test_searches_of_a_row_and_of_a_word(target):
    def body(A, Out):
        i = T.get_thread_binding()
        Out[0, i], Out[1, i], Out[2, i] = T.any_of(A[i, :]), T.all_of(A[i, :]), T.__ffs(T.__ldg(A[i, 0]) * -24)

    a = integers(32, 2, low=0, high=3)
    lowest = [(each & -each).bit_length() for each in (a[:, 0] * -24).tolist()]
    np.testing.assert_array_equal(run(body, a, shape=(3, 32), target=target), [a.any(1), a.all(1), lowest])


def test_ties_can_round_away_from_zero(target):
    def body(A, Out):
        for i in T.Parallel(8):
            Out[i] = T.clamp(T.round(A[i], "ties-away-from-zero"), min_val=-3, max_val=1e9)

    a = np.array([0.5, -0.5, 2.5, -2.5, 0.49999997, 8388609, -1.2, -np.inf], np.float32)
    got = run(body, a, shape=(8,), dtype="float32", target=target)
    np.testing.assert_array_equal(got, [1, -1, 3, -3, 0, 8388609, -1, -3])


def test_blocks_of_a_cluster_signal_each_other():
    @T.prim_func
    def main(Out: T.Tensor((2, 4), "int32")):
        with T.Kernel(4, threads=32, cluster_dims=2) as block:
            written = T.alloc_cluster_barrier(32)
            Out[0, block] = 10 * block + T.block_rank_in_cluster()
            T.tvm_storage_sync("shared")
            T.mbarrier_arrive(written, 1 - T.block_rank_in_cluster())
            T.mbarrier_wait_parity(written, 0)
            Out[1, block] = 1
            T.cluster_sync()

    np.testing.assert_array_equal(gt.compile(main, 0, "sim:sm_90a")(), [[0, 11, 20, 31], [1] * 4])
