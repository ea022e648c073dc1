"""Vectors, wide accesses, TVMScript's spellings, tile schedulers, and stores to 4-bit tensors."""

import numpy as np
import pytest
import torch
from language_helpers import execute, in_kernel, integers, refused, run

import glasstile as gt
import glasstile.language as T


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def test_short_slices_are_vectors_of_each_thread(target):
    def body(A, Out):
        t = T.get_thread_binding()
        Out[t, 0:4] = T.max(A[t, 0:4] * 2 + A[t, T.Ramp(4, 1, 4)], T.Broadcast(0.5, 4))
        Out[t, 4:6] = T.Shuffle([A[t, 0:4], A[t, 7]], [4, 1])
        Out[t, 6:8] = T.float32x2(3)

    a = floats(32, 8)
    wanted = np.hstack([np.maximum(a[:, :4] * 2 + a[:, 4:], 0.5), a[:, [7, 1]], np.full((32, 2), 3)])
    np.testing.assert_array_equal(run(body, a, shape=(32, 8), dtype="float32", target=target), wanted)


def test_a_blocks_index_unpacks_but_is_no_loop():
    def traced(is_looped):
        @T.prim_func
        def main(A: T.Tensor(4, "int32")):
            with T.Kernel(4, threads=1) as index:
                (block,) = index
                for i in index if is_looped else [block]:
                    A[i] = i

        return main

    assert gt.compile(traced(False), out_idx=0, target="sim")().tolist() == [0, 1, 2, 3]
    with pytest.raises(TypeError, match="not iterable"):
        traced(True)


def test_a_vector_keeps_the_values_that_it_was_read_with(target):
    def body(A, Out):
        t, held = T.get_thread_binding(), T.alloc_local(4, "int32")
        held[0:4] = A[t, :]
        low = held[0:2]
        held[0:2] = held[2:4]
        held[2:4] = low
        held[1:3] = held[0:2]
        Out[t, :] = held[0:4]

    a = integers(32, 4)
    np.testing.assert_array_equal(run(body, a, shape=(32, 4), target=target), a[:, [2, 2, 3, 1]])


def test_variables_and_buffers_hold_vectors(target):
    def body(A, Out):
        t, total = T.get_thread_binding(), T.alloc_var("float16x2")
        tile = T.alloc_shared((32, 3), T.float16x2)
        for k in T.serial(3):
            tile[t, k] = T.float16x2(A[t, k], A[t, k + 1])
        for k in T.serial(3):
            before = total
            total = T.fma2(tile[31 - t, k], T.float16x2(2), T.abs2(before))
        Out[t, 0], Out[t, 1] = T.extract_lane(total, 0), T.extract_lane(total, 1)

    a, wanted = integers(32, 4), 0
    for k in range(3):
        wanted = a[::-1, k : k + 2] * 2 + abs(wanted)
    np.testing.assert_array_equal(run(body, a, shape=(32, 2), target=target), wanted)


@pytest.mark.parametrize("dtype", ["int8", "float16", "int64"])
def test_wide_accesses_move_bits_also_across_rows(target, dtype):
    each = 16 // np.dtype(dtype).itemsize

    def body(A, Out):
        t, tile = T.get_thread_binding(), T.alloc_shared((32, 2), "float64")
        T.sts128(tile[t, 0], T.ldg128(A[t * each, 0], pred=t % 3 != 0))
        T.stg64(Out[t, 0], T.lds64(tile[t, 0]))
        Out[t, 2:4] = T.reinterpret(T.lds64(tile[t, 1]), T.int32x2)

    a = integers(32 * each, 1, dtype=dtype)
    wanted = a.reshape(32, each).view(np.int32) * (np.arange(32) % 3 != 0)[:, None]
    np.testing.assert_array_equal(run(body, a, shape=(32, 4), target=target), wanted)


def test_a_wide_access_is_one_instruction():
    @T.prim_func
    def main(A: T.Tensor(128), B: T.Tensor(128)):
        with T.Kernel(1, threads=32):
            at = 4 * T.get_thread_binding()
            T.stg128(B[at], T.ldg128(A[at]) ^ 1)

    lines = gt.compile(main, target="cuda:sm_80").stages["sass"].splitlines()
    assert [".128" in line for line in lines if "LDG" in line or "STG" in line] == [True, True]


def test_a_vector_atomic_gives_the_old_values(target):
    def body(A, Out):
        t = T.get_thread_binding()
        Out[t, 0:2] = A[t, 0:2]
        Out[t, 2:4] = T.atomic_addx2(Out[t, 0:2], A[t, 2:4], return_prev=True)

    a = integers(32, 4, dtype=np.float32)
    wanted = np.hstack([a[:, :2] + a[:, 2:], a[:, :2]])
    np.testing.assert_array_equal(run(body, a, shape=(32, 4), dtype="float32", target=target), wanted)


def test_functions_on_the_bits_of_floats(target):
    def body(A, B, Out):
        for i in T.Parallel(64):
            Out[0, i], Out[1, i] = T.nextafter(A[0, i], A[1, i]), T.ldexp(A[0, i], B[i])
            Out[2, i], Out[3, i] = T.clamp_symmetric(A[0, i], 0.5), T.hypot(A[0, i], A[1, i])

    a, b = floats(2, 64), integers(64, low=-170, high=140)
    a[:, :6], b[:6] = [[0, 0, 3e38, 1e-45, np.inf, 2e38], [-1, 0, np.inf, 0, 1, 1e38]], [9, 0, -270, 270, -999, 999]
    got = run(body, a, b, shape=(4, 64), dtype="float32", target=target)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got[:3], [np.nextafter(*a), np.ldexp(a[0], b), a[0].clip(-0.5, 0.5)])
    np.testing.assert_allclose(got[3], np.hypot(*a), rtol=1e-6)


def test_the_nth_set_bit(target):
    find = getattr(T, "__fns")

    def body(A, Out):
        for i in T.Parallel(200):
            Out[i] = find(A[i, 0], A[i, 1], A[i, 2])

    def expected(mask, base, offset):
        order = range(base, 32) if offset > 0 else range(base, -1, -1) if offset else [base]
        return ([at for at in order if mask >> at & 1] + [-1] * 9)[max(abs(offset) - 1, 0)]

    a = np.random.default_rng(0).integers([-(2**31), 0, -6], [2**31, 32, 7], (200, 3)).astype(np.int32)
    assert run(body, a, shape=200, target=target).tolist() == [expected(*row) for row in a.tolist()]


@pytest.mark.parametrize("bounds", [(2, 11, 3), (9, 0, -2), (4, 4, 1), (5, 3, 2), (0, 7, -1)])
def test_a_reversed_range_visits_the_same_indices_backwards(bounds):
    def body(A, Out):
        count = T.alloc_var("int32")
        for i in reversed(range(A[0], A[1], A[2])):
            Out[count] = i
            count += 1
        Out[count] = 99

    wanted = [*reversed(range(*bounds)), 99]
    assert run(body, np.array(bounds, np.int32), shape=8, threads=1)[: len(wanted)].tolist() == wanted


@pytest.mark.parametrize("column_major", [True, False])
def test_a_tile_scheduler_visits_each_tile_once_in_panels(target, column_major):
    def body(Out):
        tiles = T.PersistentTileScheduler(3, 5, num_workers=4, swizzle_size=2, column_major=column_major)
        tiles.init(T.get_block_binding())
        while tiles.valid():
            Out[tiles.m_idx, tiles.n_idx] = tiles.current_iter * 4 + T.get_block_binding()
            tiles.next_tile()

    order = sorted(np.ndindex(3, 5), key=lambda at: (at[1] // 2, *at) if column_major else (at[0] // 2, *at[::-1]))
    got = run(body, shape=(3, 5), target=target, threads=1, blocks=4)
    assert [got[at] for at in order] == list(range(15))


def test_the_methods_of_a_meta_class_hold_statements(target):
    @T.meta_class
    class Best:
        def __init__(self):
            self.value = T.alloc_local(1, "int32")
            self.value[0] = -99

        def offer(self, value):
            if value > self.value[0]:
                self.value[0] = value

    def body(A, Out):
        t, best = T.get_thread_binding(), Best()
        for k in T.serial(5):
            best.offer(A[t, k])
        Out[t] = best.value[0]

    a = integers(32, 5)
    np.testing.assert_array_equal(run(body, a, shape=32, target=target), a.max(1))


def test_a_cluster_knows_its_place():
    @T.prim_func
    def main(Out: T.Tensor((8, 2), "int32")):
        with T.ClusterKernel(8, threads=32, cluster_dims=4) as block:
            if T.get_thread_binding() == 0:
                Out[block, 0] = T.get_cluster_id() * 10 + T.get_cluster_extent()
            T.cluster_arrive()
            T.cluster_wait()
            if T.get_thread_binding() == 1:
                Out[block, 1] = Out[block ^ 1, 0] + T.get_cluster_size()

    assert gt.compile(main, 0, "sim:sm_90a")().tolist() == [[2, 6]] * 4 + [[12, 16]] * 4


@pytest.mark.parametrize(("shift", "codes"), [(0, set()), (1, {"atomic-nibbles"})])
def test_stores_to_a_4_bit_tensor_leave_the_other_elements_alone(target, shift, codes):
    @T.prim_func
    def main(X: T.Tensor((8, 16), "int32"), Y: T.Tensor((8, 40), "int4")):
        with T.Kernel(2, threads=32) as block:
            for i, j in T.Parallel(8, 16):
                column = block * 16 + j + shift
                Y[i, column] = X[i, j] + block

    x, nibbles = integers(8, 16, low=-8, high=7), integers(8, 40, low=0, high=16)
    y, kernel = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).astype(np.int8), gt.compile(main, target=target)
    kernel(x, y)
    nibbles[:, shift : shift + 32] = np.hstack([x, x + 1]) & 15
    np.testing.assert_array_equal(y.view(np.uint8), nibbles[:, ::2] | nibbles[:, 1::2] << 4)
    assert {each.code for each in kernel.remarks} & {"atomic-nibbles"} == codes
    assert T.int4.bytes == T.float4_e2m1fn.bytes == 1


def test_a_repeated_fragment_layout_says_who_holds_what():
    pair = T.Fragment((2, 4), forward_thread_fn=lambda i, j: i * 2 + j // 2)
    tiled = pair.repeat([2, 4], repeat_on_thread=True).repeat([3, 1]).replicate(2)
    assert tiled.shape == (12, 16) and tiled.get_thread_size() == 64
    assert [tiled.map_forward_thread(at) for at in ((1, 3), (1, 7), (3, 3), (7, 3))] == [[3], [7], [19], [19]]


@pytest.mark.parametrize(
    ("kind", "words", "line"),
    [
        ("shape", "4 lanes", "A[0:4] = A[0:2] + 1 # here"),
        ("type", "T.copy", "A[0:3] = 1 # here"),
        ("type", "T.extract_lane", "A[0] = T.alloc_var('float32x2') # here"),
        ("type", "64 bits", "A[0] = T.reinterpret(A[0:2], 'float32') # here"),
        ("type", "global memory", "T.ldg64(s[0, 0]) # here"),
        ("dtype", "pairs of floats", "T.add2(I[0:2], I[2:4]) # here"),
        ("dtype", "holds vectors", "T.transpose(T.alloc_shared((4, 4), 'float32x4'), s) # here"),
        ("out_of_bounds", "index 4", "s[0:4, 0:4][4, 0] = 1 # here"),
        ("out_of_bounds", "2:6", "T.clear(s[0:4, 0:4][2:6, :]) # here"),
        ("control_flow", "cannot change it", "with T.While(tx < 4): # here\n    A[0] = 1"),
        ("unsupported", "volatile_scope", "T.attr(s, 'volatile_scope', 1) # here"),
    ],
)
def test_a_mistake_is_refused_at_its_line(tmp_path, kind, words, line):
    with refused(kind, words):
        execute(tmp_path, in_kernel(line))


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        *{"where": "T.if_then_else", "silu": "T.sigmoid", "gather": "X[rows[i], j]", "cpoy": "T.copy"}.items(),
        *{"sum_reduce": "T.reduce_sum", "parallell": "T.Parallel", "syncThreads": "T.sync_threads"}.items(),
        *dict.fromkeys(("sign", "reduce_prod", "atomic_cas", "softmax", "Whole"), "see docs/language.md").items(),
    ],
)
def test_the_hint_for_an_unknown_name_is_a_near_thing_or_nothing(name, hint):
    with pytest.raises(gt.CompileError) as caught:
        getattr(T, name)
    assert hint in caught.value.fix


@pytest.mark.also_on("sim:gfx942")
@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_fnuz_types_convert_and_multiply_as_in_pytorch(target, dtype):
    @T.prim_func
    def main(X: T.Tensor((32, 32)), Rounded: T.Tensor((32, 32), dtype), Squared: T.Tensor((32, 32))):
        with T.Kernel(1, threads=64):
            tile, product = T.alloc_shared((32, 32), dtype), T.alloc_fragment((32, 32), "float32")
            T.copy(X, tile)
            T.copy(tile, Rounded)
            T.gemm(tile, tile, product, clear_accum=True)
            T.copy(product, Squared)

    x = torch.from_numpy(floats(32, 32) * 10.0 ** integers(32, 32, low=-6, high=2, dtype=np.float32))
    results = gt.compile(main, [1, 2], target)(x if target.startswith("sim") else x.cuda())
    rounded, squared = (each.cpu() for each in results)
    wanted = x.to(getattr(torch, dtype))
    assert rounded.dtype == wanted.dtype and torch.equal(rounded.view(torch.uint8), wanted.view(torch.uint8))
    torch.testing.assert_close(squared, wanted.float() @ wanted.float(), rtol=1e-4, atol=1e-3)


def test_a_scale_rounds_up_to_a_power_of_two(target):
    def body(A, Out):
        for i in T.Parallel(9):
            scale = T.cast(A[i], T.float8_e8m0fnu)
            Out[0, i], Out[1, i] = T.reinterpret(scale, "uint8"), scale * 0.75

    a = np.array([1, 1.01, -3, 0.25, 0, 1e-45, 3e38, np.inf, np.nan], np.float32)
    codes, values = run(body, a, shape=(2, 9), dtype="float32", target=target)
    assert codes.tolist() == [127, 128, 129, 125, 0, 0, 254, 254, 255]
    np.testing.assert_array_equal(values, [*(0.75 * 2.0 ** (codes[:8] - 127)), np.nan])


def test_e5m2_has_an_infinity(target):
    def body(Out):
        Out[0] = T.infinity("float8_e5m2")

    assert run(body, shape=1, dtype="float32", target=target) == np.inf


def test_an_integer_type_without_a_value_gives_a_size_or_a_name_to_bind(target):
    n = T.int32()

    @T.prim_func
    def main(A: T.Tensor(n, "int32"), B: T.Tensor(n, "int32")):
        with T.Kernel(n, threads=1) as block:
            mirrored = T.int32()
            T.let(mirrored, n - 1 - block)
            B[block] = A[mirrored]

    a = integers(7)
    np.testing.assert_array_equal(gt.compile(main, 1, target)(a), a[::-1])


@pytest.mark.parametrize("byte", [np.int8, np.uint8])
def test_a_4_bit_tensor_gives_its_dynamic_length_and_stride(target, byte):
    n, step = T.dynamic("n, step")

    @T.prim_func
    def main(X: T.StridedTensor((3, n), (step, 1), "uint4"), Y: T.Tensor((3, n), "int32")):
        with T.Kernel(3, threads=32) as row:
            for i in T.Parallel(n):
                held = T.alloc_var("int4", X[row, i])
                Y[row, i] = held

    x = integers(6, 5, low=-128, high=128, dtype=byte)[::2]
    nibbles = np.stack([x & 15, x >> 4 & 15], -1).reshape(3, 10).astype(np.int32)
    np.testing.assert_array_equal(gt.compile(main, 1, target)(x), (nibbles ^ 8) - 8)


def test_copysign_changes_one_bit_of_a_half(target):
    def body(A, B, Out):
        for i in T.Parallel(4):
            Out[i] = T.reinterpret(T.copysign(A[i], B[i]), "uint16")

    bits, signs = np.array([0x7C01, 0xFE03, 0x3C00, 0x8001], np.uint16), np.array([-0.0, 1, -2, 0], np.float32)
    assert run(body, bits.view(np.float16), signs, shape=4, target=target).tolist() == [0xFC01, 0x7E03, 0xBC00, 1]


@pytest.mark.parametrize(
    ("words", "line"),
    [
        ("a run-time value is not iterable", "for i in n: # here\n    pass"),
        ("a run-time value is not iterable", "a, b = A[0] # here"),
        ("in this `for`: a buffer is not iterable", "for x in A: # here\n    pass"),
        ("in this comprehension: a run-time value", "unread = (x for x in n) # here"),
        ("in zip(): a slice is not iterable", "unread = zip([], s[0, :]) # here"),
        ("in enumerate(): a buffer", "unread = enumerate(iterable=A) # here"),
        ("a run-time value cannot be indexed", "A[0] = tx[0] # here"),
        ("a buffer has no `.sum`", "A[0] = f.sum() # here"),
        ("did you mean `.shape`", "A[0] = f.shpae[0] # here"),
        ("a buffer has no length", "A[0] = len(f) # here"),
        ("a slice cannot be called", "s[0, :](1) # here"),
        ("a run-time loop cannot head", "with T.serial(4): # here\n    pass"),
        ("a buffer and 'int'", "A[0] = f % 2 # here"),
        ("a tensor's type cannot be indexed", "T.Tensor(4)[0] = 1 # here"),
    ],
)
def test_no_error_names_a_class_of_the_tracer(tmp_path, words, line):
    with refused("type", words):
        execute(tmp_path, in_kernel(line))
