"""A fragment that other threads need goes through no more shared memory than it must."""

import numpy as np
import pytest
from lowering import expect, final_ir, integers

import glasstile as gt
import glasstile.language as T


def shared_bytes(func):
    return int(final_ir(func).split("shared_bytes=")[1].split(")")[0].split(",")[0])


def test_one_row_and_one_element_of_a_fragment(target):
    @T.prim_func
    def pick(X: T.Tensor((64, 64), "float32"), Row: T.Tensor(1, "int32"), Y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((64, 64), "float32")
            T.copy(X, x)
            corner = x[63, 63]
            x[5, Row[0]] = corner
            for i, j in T.Parallel(64, 64):
                Y[i, j] = x[i, j] - x[Row[0], 63 - j] + corner * i

    x = integers(64, 64)
    changed = x.copy()
    changed[5, 5] = x[63, 63]
    expected = changed - changed[5, ::-1] + x[63, 63] * np.arange(64, dtype=np.float32)[:, None]
    expect(pick, target, (x, np.array([5], np.int32)), expected)
    assert shared_bytes(pick) < 1024


@pytest.mark.parametrize("side", [128, 120])
def test_a_large_fragment_is_transposed_in_pieces(target, side):
    @T.prim_func
    def symmetric(X: T.Tensor((side, side), "float32"), Y: T.Tensor((side, side), "float32")):
        with T.Kernel(1, threads=256):
            x, y = T.alloc_fragment((side, side), "float32"), T.alloc_fragment((side, side), "float32")
            T.copy(X, x)
            T.copy(X, y)
            for i, j in T.Parallel(side, side):
                y[i, j] -= 2 * x[i, j]
            for i, j in T.Parallel(side, side):
                if i != 3:
                    y[j, i] += x[i, j]
            T.copy(y, Y)

    x = integers(side, side)
    expect(symmetric, target, (x,), -x + x.T * (np.arange(side) != 3))
    assert shared_bytes(symmetric) <= 32768


def test_a_conversion_fits_beside_tiles_that_nearly_fill_shared_memory():
    spare = (232448 - 2 * 64 * 64 * 2 - 4096) // 4

    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), X: T.Tensor(spare, "float32"), Y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            ballast, product = T.alloc_shared(spare, "float32"), T.alloc_fragment((64, 64), "float32")
            T.copy(X, ballast)
            T.copy(A, left)
            T.copy(A, right)
            T.gemm(left, right, product, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                Y[i, j] = product[i, j] - product[j, i] + ballast[i] + left[i, j] + right[j, i]

    a, x = integers(64, 64, dtype=np.float16), integers(spare)
    product = a.astype(np.float32) @ a.astype(np.float32)
    expect(kernel, "sim:sm_90a", (a, x), product - product.T + x[:64, None] + a + a.T)


def test_updates_that_several_threads_share_use_atomics_and_say_so(target):
    @T.prim_func
    def diagonals(X: T.Tensor((16, 32), "int32"), Y: T.Tensor(47, "int32")):
        with T.Kernel(1, threads=64):
            x, sums = T.alloc_fragment((16, 32), "int32"), T.alloc_fragment(47, "int32")
            T.copy(X, x)
            T.clear(sums)
            for i, j in T.Parallel(16, 32):
                sums[i + j] += x[i, j]
            T.copy(sums, Y)

    x, expected = integers(16, 32, dtype=np.int32), np.zeros(47, np.int32)
    np.add.at(expected, np.indices(x.shape).sum(0), x)
    kernel = expect(diagonals, target, (x,), expected)
    assert "shared-reduction" in {each.code for each in kernel.remarks if each.slow}


def test_neighbours_in_one_thread_are_summed_in_its_registers(target):
    @T.prim_func
    def pooled(X: T.Tensor((16, 64), "int32"), Y: T.Tensor((16, 32), "int32")):
        with T.Kernel(1, threads=64):
            x, sums = T.alloc_fragment((16, 64), "int32"), T.alloc_fragment((16, 32), "int32")
            T.copy(X, x)
            T.fill(sums, 1)
            for i, j in T.Parallel(16, 64):
                sums[i, j // 2] += x[i, j]
            T.copy(sums, Y)

    x = integers(16, 64, dtype=np.int32)
    kernel = expect(pooled, target, (x,), x[:, ::2] + x[:, 1::2] + 1)
    assert shared_bytes(pooled) == 0 and not any(each.slow for each in kernel.remarks)


def test_accesses_through_a_table_of_pointers_get_their_barrier():
    @T.prim_func
    def mirrored(Table: T.Tensor(1, T.ptr), Y: T.Tensor(128, "float32")):
        with T.Kernel(1, threads=128):
            lane, X = T.get_thread_binding(), T.make_tensor(Table[0], (128,), "float32")
            X[lane] = lane
            Y[lane] = X[127 - lane]

    source = gt.compile(mirrored, target="cuda:sm_90a").stages["clean_up"]
    assert "barrier(" in source[source.index("st.global") : source.index("ld.global")]
