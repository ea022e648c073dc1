"""What TileLang's users count on besides names: the classes of errors, members of objects, casts and views."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T


def traced(body):
    @T.prim_func
    def main(A: T.Tensor(32, "float32")):
        with T.Kernel(1, threads=32):
            T.macro(body)(A)

    return main


def _checks(A):
    assert A.shape[0] == 64


def _looks_up(A):
    A[0] = {}["scale"]


def _converts(A):
    A[0] = A[A[1]]


def _fills(A):
    T.fill(A, 3)


def _overruns(A):
    A[32] = 0


@pytest.mark.parametrize(
    ("body", "builtin"),
    [(_checks, AssertionError), (_looks_up, KeyError), (_converts, TypeError), (_overruns, ValueError)],
)
def test_an_error_can_be_caught_as_the_builtin_that_it_stands_for(body, builtin):
    with pytest.raises(builtin) as caught:
        traced(body)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, gt.CompileError) and isinstance(error, builtin) and isinstance(error, RuntimeError)
        assert str(error).startswith("error[") and "A" in error.locations[0].text


def test_no_object_answers_for_a_member_in_pythons_words():
    function = traced(_fills)
    kernel, factory = gt.compile(function, target="sim"), gt.jit(lambda: function)
    objects = [function, function.params[0], kernel, kernel.params[0], kernel.get_profiler(), factory]
    for each in (*objects, gt.AutoTuner(factory, [{}]), T.int4, T.float16, T.float16x2, T.macro(_checks)):
        assert not hasattr(each, "flavour")
        with pytest.raises(gt.CompileError, match=r"flavour[^$]*fix: it has \w"):
            _ = each.flavour
    assert factory.__test__ is False


def test_attributes_of_a_function_are_its_options():
    function = traced(_fills).with_attr("tilelang_out_idx", [-1])
    assert function.attrs == {"global_symbol": "main", "tilelang_out_idx": [0]}
    kernel = gt.compile(function, target="sim")
    assert (kernel() == 3).all() and kernel.prim_func.attrs == function.attrs


def test_what_scripts_ask_of_tvm():
    with gt.as_tilelang("sim"):
        import tvm

        assert tvm.get_global_func("target.build.tilelang_cuda", allow_missing=True) is not None
        assert tvm.get_global_func("target.build.tilelang_metal", allow_missing=True) is None

        def fills(A):
            T.fill(A, tvm.tirx.const(float("inf"), "float4_e2m1fn"))

        assert (gt.compile(traced(fills), 0, "sim")() == 6).all()


def cast_of(x, dtype, target, bits=None, **keywords):
    @T.prim_func
    def main(X: T.Tensor(len(x), "float32"), Bits: T.Tensor(len(x), "uint32"), Y: T.Tensor(len(x), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(len(x)):
                Y[i] = T.cast(X[i], dtype, rbits=None if bits is None else Bits[i], **keywords)

    return gt.compile(main, 2, target)(x, np.zeros(len(x), np.uint32) if bits is None else bits)


def values_of(name):
    """Every finite value of a type, in order."""
    if name == "tfloat32":
        every = (np.arange(1 << 19, dtype=np.uint32) << 13).view(np.float32)
    elif name == "float4_e2m1fn":
        every = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6])
    else:
        kind = np.dtype(getattr(ml_dtypes, name, name))
        every = np.arange(1 << 8 * kind.itemsize).astype(f"u{kind.itemsize}").view(kind).astype(np.float32)
    return np.unique(every[np.isfinite(every)]).astype(np.float64)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "tfloat32", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_a_stated_rounding_picks_the_right_neighbour(hopper, name):
    rng, every = np.random.default_rng(0), values_of(name)
    at = np.concatenate([rng.integers(0, len(every) - 1, 250), len(every) // 2 + np.arange(-3, 3)])
    low, high, share = every[at], every[at + 1], rng.integers(0, 8, 256) / 8
    x, bits = (low + (high - low) * share).astype(np.float32), rng.integers(0, 2**32, 256).astype(np.uint32)
    high = np.where(share == 0, low, high)
    near, far = np.where(x < 0, high, low), np.where(x < 0, low, high)
    carries = np.where(x < 0, 1 - share, share) + bits % 2**16 / 2**16 >= 1
    for mode, wanted in {"rz": near, "rp": high, "rm": low, "rs": np.where(carries, far, near)}.items():
        got = cast_of(x, getattr(T, name), hopper, bits if mode == "rs" else None, round=mode)
        np.testing.assert_array_equal(got, wanted, mode)


@pytest.mark.parametrize(
    ("name", "keywords", "x", "wanted"),
    [
        ("float8_e4m3fn", {"sat": False}, [464, 465, -1e9, 17], [448, np.nan, np.nan, 16]),
        ("float8_e5m2", {"sat": False}, [61439, 61440, -np.inf, np.nan], [57344, np.inf, -np.inf, np.nan]),
        ("float16", {"round": "rp"}, [1e9, -np.inf, 1e-44, np.nan], [65504, -65504, 2.0**-24, np.nan]),
        ("float16", {"round": "rp", "sat": False}, [65505, -1e9, -np.inf, 0], [np.inf, -65504, -np.inf, 0]),
        ("tfloat32", {"round": "rn"}, [1 + 2**-11, 1 + 3 * 2**-11, 2, 0], [1, 1 + 2**-9, 2, 0]),
    ],
)
def test_overflows_and_ties(hopper, name, keywords, x, wanted):
    np.testing.assert_array_equal(cast_of(np.array(x, np.float32), getattr(T, name), hopper, **keywords), wanted)


def test_parameters_and_fragments_hold_vectors(target):
    @gt.jit(target=target)
    def scaled(X):
        rows = T.const("rows")
        X: T.Tensor((rows, 4), "float32x4")
        Y, Sums = T.empty(rows, 4, dtype="float32x4"), T.empty(rows, dtype="float32x4")
        with T.Kernel(T.ceildiv(rows, 32), threads=64) as block:
            tile, sums = T.alloc_fragment((32, 4), "float32x4"), T.alloc_fragment(32, "float32x4")
            T.copy(X[block * 32, 0], tile)
            for i, j in T.Parallel(32, 4):
                tile[i, j] = tile[i, j] * T.float32x4(1, 2, 3, 4)
            T.reduce_sum(tile, sums)
            T.copy(tile, Y[block * 32, 0])
            T.copy(sums, Sums[block * 32])
        return Y, Sums

    x = np.random.default_rng(0).integers(-9, 9, (50, 4, 4)).astype(np.float32)
    y, sums = scaled(x)
    np.testing.assert_array_equal(y, x * [1, 2, 3, 4])
    np.testing.assert_array_equal(sums, y.sum(1))


def test_a_tensor_with_strides_has_views_with_strides(target):
    step = T.dynamic("step")

    @T.prim_func
    def main(X: T.StridedTensor((2, 3, 16), (3 * step, step, 1), "int8"), Y: T.Tensor((6, 4), "int32")):
        with T.Kernel(1, threads=32):
            T.copy(T.view(X, (6, 4), "int32", strides=(step // 4, 1)), Y)

    x = np.random.default_rng(0).integers(-99, 99, (2, 3, 40)).astype(np.int8)[:, :, :16]
    np.testing.assert_array_equal(gt.compile(main, 1, target)(x), x.copy().view(np.int32).reshape(6, 4))


def test_a_4_bit_tile_is_reduced_into_a_wider_one(target):
    @T.prim_func
    def main(X: T.Tensor((8, 32), "int4"), Y: T.Tensor(8, "int32")):
        with T.Kernel(1, threads=32):
            tile, sums = T.alloc_fragment((8, 32), "int4"), T.alloc_fragment(8, "int32")
            T.copy(X, tile)
            T.reduce_sum(tile, sums)
            T.copy(sums, Y)

    x = np.random.default_rng(0).integers(-128, 128, (8, 16)).astype(np.int8)
    np.testing.assert_array_equal(gt.compile(main, 1, target)(x), ((x >> 4) + (x << 4 >> 4)).sum(1))


@pytest.mark.parametrize(("total", "name"), [("float32", "fp32"), ("float16", "fp16")])
def test_a_product_from_raw_instructions(target, total, name):
    @T.prim_func
    def main(A: T.Tensor((16, 32), "float16"), B: T.Tensor((32, 8), "float16"), C: T.Tensor((16, 8), total)):
        with T.Kernel(1, threads=32):
            left, right = T.alloc_shared((16, 32), "float16"), T.alloc_shared((32, 8), "float16")
            a, b, c = T.alloc_local((2, 8), "float16"), T.alloc_local(8, "float16"), T.alloc_local(4, total)
            lane = T.get_thread_binding()
            T.annotate_layout({left: T.make_swizzled_layout(left)})
            T.copy(A, left)
            T.copy(B, right)
            T.clear(c)
            T.ptx_ldmatrix("float16", T.bool(True), 4, ".b16", b.data, 0, right.data, lane * 8)
            for k in T.serial(2):
                T.ptx_ldmatrix(False, 4, T.access_ptr(left[lane % 16, k * 16 + lane // 16 * 8]), T.access_ptr(a[k, 0]))
                T.ptx_mma(
                    total, "m16n8k16", "row", "col", "fp16", "fp16", name, a.data, k * 8, b.data, k * 4, c.data, 0
                )
            for at in T.serial(4):
                C[at // 2 * 8 + lane // 4, lane % 4 * 2 + at % 2] = c[at]

    a, b = (np.random.default_rng(0).integers(-3, 4, shape).astype(np.float16) for shape in ((16, 32), (32, 8)))
    np.testing.assert_array_equal(gt.compile(main, 2, target)(a, b), a @ b)


def with_own_c():
    @T.prim_func
    def main(Out: T.Tensor((2, 4, 8), "int32")):
        with T.Kernel(1, threads=(8, 4, 2), prelude="TL_DEVICE int row() { return threadIdx.y; } // \\"):
            T.import_source("TL_DEVICE int place() { return (threadIdx.z * blockDim.y + row()) * 100 + threadIdx.x; }")
            x, y, z = T.get_thread_bindings()
            Out[z, y, x] = T.call_extern("int32", "place")

    return main


def test_c_source_has_tilelangs_macros_and_the_programs_threads():
    assert "tid.y" not in gt.compile(with_own_c(), target="cuda:sm_80").stages["ptx"]


@pytest.mark.gpu
def test_c_source_sees_each_axis_of_the_block():
    import torch

    out = torch.full((2, 4, 8), -1, dtype=torch.int32, device="cuda")
    gt.compile(with_own_c(), target="cuda")(out)
    np.testing.assert_array_equal(out.cpu().reshape(8, 8), np.arange(8)[:, None] * 100 + np.arange(8))


def test_a_step_towards_a_wider_number_is_one_of_the_narrow_type(target):
    @T.prim_func
    def main(X: T.Tensor(32, "float16"), To: T.Tensor(32, "float32"), Y: T.Tensor(32, "float16")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                Y[i] = T.nextafter(X[i], To[i])

    x, ends = (np.arange(32) // 2 - 8).astype(np.float16), np.resize([np.inf, -np.inf], 32)
    towards = np.nextafter(x.astype(np.float32), ends.astype(np.float32))
    np.testing.assert_array_equal(gt.compile(main, 2, target)(x, towards), np.nextafter(x, ends.astype(np.float16)))


def test_each_view_has_a_safe_value_of_its_own(target):
    @T.prim_func
    def main(X: T.Tensor(20, "int32"), Y: T.Tensor((2, 32), "int32")):
        with T.Kernel(1, threads=32):
            other = T.view(X)
            T.annotate_safe_value({X: -1, other: -2})
            for i in T.Parallel(32):
                Y[0, i], Y[1, i] = X[i], other[i]

    assert gt.compile(main, 1, target)(np.ones(20, np.int32))[:, 19:21].tolist() == [[1, -1], [1, -2]]


def _loads_with_release(A):
    A[1] = T.atomic_load(A[0], memory_order="release")


def _stores_with_acquire(A):
    T.atomic_store(A[0], 1, memory_order="consume")


def _adds_too_few(A):
    T.atomic_add(A[0:32], T.alloc_fragment(16, "float32")[:])


def _adds_one_row_to_four(A):
    T.atomic_max(T.reshape(A, (4, 8))[:, :], T.alloc_shared((1, 8), "float32")[:, :])


def _reshapes(A):
    T.reshape(A, (3, 11))


def _multiplies(A):
    T.gemm(T.alloc_shared((16, 16), "half"), T.alloc_shared((32, 16), "half"), T.alloc_fragment((16, 16), "float"))


def _ors_floats(A):
    T.alloc_reducer(1, A.dtype, op="bitor")


def _lists_a_loop(A):
    A[0] = len(list(T.Parallel(4)))


def _clears_too_much(A):
    T.clear(T.alloc_shared(8, A.dtype)[5:11])


@pytest.mark.parametrize(
    ("body", "builtin", "words"),
    [
        (_loads_with_release, ValueError, "one of relaxed, acquire, seq_cst, consume"),
        (_stores_with_acquire, ValueError, "one of relaxed, release, seq_cst"),
        (_adds_too_few, ValueError, "16 of the 32 elements"),
        (_adds_one_row_to_four, ValueError, "1 of the 4 elements"),
        (_reshapes, AssertionError, "bit count"),
        (_multiplies, AssertionError, "does not give"),
        (_ors_floats, AssertionError, "integer"),
        (_lists_a_loop, TypeError, "run-time loop"),
        (_clears_too_much, ValueError, "by 3"),
    ],
)
def test_an_invalid_program_is_refused_as_the_class_that_tilelang_raises(body, builtin, words):
    with pytest.raises(builtin, match=words) as caught:
        traced(body)
    assert isinstance(caught.value, gt.CompileError)
    assert caught.value.locations[0].line == body.__code__.co_firstlineno + 1


def test_a_named_variable_of_a_float_type_can_be_bound(target):
    half = T.Var("half", "float32")

    @T.prim_func
    def main(A: T.Tensor(32, "float32"), B: T.Tensor(32, "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                with T.let(half, A[i] / 2):
                    B[i] = half + 1

    a, b = np.random.default_rng(0).random(32, np.float32), np.full(32, np.nan, np.float32)
    gt.compile(main, target=target)(a, b)
    np.testing.assert_array_equal(b, a / 2 + 1)


@pytest.mark.parametrize("where", ["sim", "sim:sm_100a"])
def test_a_product_of_a_pair_that_both_blocks_reach_is_added_once(where):
    @T.prim_func
    def main(A: T.Tensor((256, 32), "half"), B: T.Tensor((32, 64), "half"), C: T.Tensor((256, 64), "float")):
        with T.Kernel(2, threads=128, cluster_dims=2) as rank:
            a, b = T.alloc_shared((128, 32), "half"), T.alloc_shared((32, 32), "half")
            total, held = T.alloc_tmem((128, 64), "float"), T.alloc_fragment((128, 64), "float")
            done = T.alloc_cluster_barrier(1)
            T.copy(A[rank * 128, 0], a)
            T.copy(B[0, rank * 32], b)
            T.cluster_sync()
            T.tcgen05_gemm(a, b, total, clear_accum=True, use_2cta=True)
            T.tcgen05_gemm(a, b, total, mbar=done, use_2cta=True)
            T.mbarrier_wait_parity(done, 0)
            T.copy(total, held)
            T.copy(held, C[rank * 128, 0])

    rng, c = np.random.default_rng(0), np.full((256, 64), np.nan, np.float32)
    a, b = rng.integers(-4, 5, (256, 32)), rng.integers(-4, 5, (32, 64))
    gt.compile(main, target=where)(a.astype(np.float16), b.astype(np.float16), c)
    np.testing.assert_array_equal(c, 2 * a @ b)


def test_a_4_bit_tile_can_be_given_to_a_tma_store(hopper):
    @T.prim_func
    def main(A: T.Tensor((8, 64), T.float4_e2m1fn), B: T.Tensor((16, 64), T.float4_e2m1fn)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((8, 64), T.float4_e2m1fn)
            T.copy(A, tile)
            T.tma_copy(tile, B[8, 0])
            T.tma_store_wait()

    a, b = np.random.default_rng(0).integers(-128, 128, (8, 32), np.int8), np.full((16, 32), 77, np.int8)
    kernel = gt.compile(main, target=hopper)
    kernel(a, b)
    np.testing.assert_array_equal(b, np.concatenate([np.full_like(a, 77), a]))
    assert "slow-copy" in [each.code for each in kernel.remarks]


def test_both_blocks_of_a_pair_cannot_wait_in_its_product():
    def body(A):
        a, b = T.alloc_shared((128, 128), "float8_e4m3fn"), T.alloc_shared((128, 64), "float8_e4m3fn")
        total, scales = T.alloc_tmem((128, 128), "float"), T.alloc_tmem((128, 4), "uint32")
        sizes = {"sf_a_granularity_k": 32, "sf_b_granularity_k": 32}
        T.gemm_blockscaled(a, b, total, scales, scales, use_2cta=True, k_start=0, **sizes)

    with pytest.raises(gt.CompileError, match="only the first block starts"):
        traced(body)


def test_a_global_4_bit_tensor_can_be_viewed_in_a_wider_type(target):
    @T.prim_func
    def main(A: T.Tensor((4, 32), "uint4"), B: T.Tensor((4, 32), "uint4")):
        with T.Kernel(1, threads=32):
            words, pairs = T.view(A, dtype="uint32"), T.view(B, (64,), "uint8")
            for i in T.Parallel(64):
                pairs[i] = words[i // 16, i % 16 // 4] >> i % 4 * 8 ^ A[0, 1]

    a, b = np.random.default_rng(0).integers(0, 256, (4, 16), np.uint8), np.full((4, 16), 77, np.uint8)
    gt.compile(main, target=target)(a, b)
    np.testing.assert_array_equal(b, a ^ a[0, 0] >> 4)


def _nibbles(pairs):
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1)


@pytest.mark.parametrize("storage", [T.Tensor((8, 32), "uint8"), T.Tensor((8, 64), "uint4"), T.ptr])
def test_bytes_can_be_viewed_as_four_bit_elements(storage, target):
    @T.prim_func
    def main(X: storage, Y: storage, Z: T.Tensor((4, 128), "int32")):
        make = T.make_tensor if storage is T.ptr else T.view
        source, result = make(X, (4, 128), "uint4"), make(Y, (16, 32), "uint4")
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((4, 128), "uint4")
            T.copy(source, tile)
            T.copy(tile, Z)
            rows = T.reshape(tile, (16, 32))
            T.copy(rows[0:4, :], result[0:4, :])
            for i, j in T.Parallel(4, 32):
                result[4 + i, j] = rows[4 + i, j]
            for i, j in T.Parallel(8, 32):
                result[8 + i, 31 - j] = source[2 + i // 4, i % 4 * 32 + 31 - j]

    x = np.random.default_rng(0).integers(0, 256, (8, 32), np.uint8)
    y, z = ~x, np.full((4, 128), -1, np.int32)
    gt.compile(main, target=target)(x, y, z)
    assert (y == x).all() and (z == _nibbles(x).reshape(4, 128)).all()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda A: T.view(T.alloc_shared(32, "uint8"), 64, "int4"), "only a global tensor"),
        (lambda A: T.view(A, 128, "int4"), "not the size"),
        (lambda A: T.alloc_reducer(8, "float32", replication="every"), "`replication` is"),
        (lambda A: T.finalize_reducer(T.alloc_reducer(8, "float32"), batch=3), "no whole batches of 3"),
        (lambda A: T.cast(A[0], "float16", round="rs"), "needs random bits"),
        (lambda A: T.cast(A[0], "float16", round="rz", rbits=1), "'rz' uses no `rbits`"),
    ],
)
def test_a_meaningless_argument_is_refused(body, words):
    with pytest.raises(gt.CompileError, match=words):

        @T.prim_func
        def main(A: T.Tensor(32, "float32")):
            with T.Kernel(1, threads=32):
                body(A)


def test_the_maps_of_lanes_feed_the_real_instruction(hopper):
    with gt.as_tilelang():
        from tilelang.cuda.intrinsics.layout import mma_layout as maps

    @T.prim_func
    def main(A: T.Tensor((16, 32), "int8"), B: T.Tensor((16, 32), "int8"), C: T.Tensor((16, 16), "int32")):
        with T.Kernel(1, threads=32):
            a, b, c = T.alloc_local(16, "int8"), T.alloc_local(16, "int8"), T.alloc_local(8, "int32")
            lane = T.get_thread_binding()
            T.clear(c)
            for slot in T.unroll(16):
                a[slot] = A[maps.mma_load_a_32x16_to_shared_16x32_layout(lane, slot)]
                b[slot] = B[maps.mma_load_b_32x16_to_shared_16x32_layout(lane, slot)]
            for half in (0, 1):
                kinds = "int32", "m16n8k32", "row", "col", "int8", "int8", "int32"
                T.ptx_mma(*kinds, a.data, 0, b.data, 8 * half, c.data, 4 * half, False)
            for slot in T.unroll(8):
                C[maps.mma_store_32x8_to_shared_16x16_layout(lane, slot)] = c[slot]

    (a, b), c = np.random.default_rng(0).integers(-99, 99, (2, 16, 32), np.int8), np.full((16, 16), -1, np.int32)
    gt.compile(main, target=hopper)(a, b, c)
    assert (c == a.astype(int) @ b.T).all()
    for lane, slot in np.ndindex(32, 16):
        row, column = maps.mma_load_b_32x16_to_shared_16x32_layout(lane, slot)
        assert maps.shared_32x16_to_mma_b_32x16_layout_trans(column, row) == (lane, slot)


def test_four_rows_are_gathered_and_scattered(hopper):
    @T.prim_func
    def main(X: T.Tensor((16, 96), "float32"), Rows: T.Tensor(4, "int32"), Y: T.Tensor((8, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, full = T.alloc_shared((4, 32), "float32"), T.alloc_barrier(1)
            if T.shuffle_elect(128):
                T.mbarrier_expect_tx(full, T.tma_gather4_bytes(32, "float32"))
                T.tma_gather4(X, tile, 64, [Rows[i] for i in list(range(4))], barrier=full)
                T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            if T.shuffle_elect(128):
                T.tma_scatter4(tile, Y, 32, [6, 1, 3, 2])
                T.tma_store_arrive()
            T.tma_store_wait(0, read=False)

    x, y = np.random.default_rng(0).random((16, 96), np.float32), np.full((8, 64), np.nan, np.float32)
    expected = y.copy()
    expected[[6, 1, 3, 2], 32:] = x[9, 64:], x[0, 64:], np.zeros(32), x[9, 64:]
    gt.compile(main, target=hopper)(x, np.array([9, 0, 16, 9], np.int32), y)
    np.testing.assert_array_equal(y, expected)
