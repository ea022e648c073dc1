"""TileLang's names for tensor memory, with the commits and waits that the user places."""

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile import ir
from glasstile.selftest import integers

TARGETS = pytest.mark.parametrize("where", ["sim", "sim:sm_100a"])


def specialised(rows=128, mistake=None):
    """A warp loads, a warp multiplies, and a warpgroup drains one of two sums while the other is formed."""
    n, k, tiles, trips = 32, 32, 3, 3

    @T.prim_func
    def main(
        A: T.Tensor((tiles * rows, trips * k), "float16"),
        B: T.Tensor((trips * k, n), "float16"),
        C: T.Tensor((tiles * rows, n), "float32"),
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((2, rows, k), "float16"), T.alloc_shared((2, k, n), "float16")
            sums, half = T.alloc_tmem((2, rows, n), "float32"), T.alloc_fragment((rows, n // 2), "float32")
            landed, used = T.alloc_barrier([32, 32]), T.alloc_barrier([1, 1])
            summed, drained = T.alloc_barrier([1, 1]), T.alloc_barrier([128, 128])
            thread = T.get_thread_binding()
            if thread < 32:
                T.set_max_nreg(40, 0)
                for at in T.serial(tiles * trips):
                    if mistake != "reloads early":
                        T.barrier_wait(used[at % 2], at // 2 % 2 ^ 1)
                    T.tma_copy(A[at // trips * rows, at % trips * k], a[at % 2, :, :], barrier=landed[at % 2])  # load
                    T.tma_copy(B[at % trips * k, 0], b[at % 2, :, :], barrier=landed[at % 2])
                    T.barrier_arrive(landed[at % 2])
            elif thread < 64:
                for tile in T.serial(tiles):
                    T.barrier_wait(drained[tile % 2], tile // 2 % 2 ^ 1)
                    for step in T.serial(trips):
                        slot, total = (tile * trips + step) % 2, sums[tile % 2, :, :]
                        T.barrier_wait(landed[slot], (tile * trips + step) // 2 % 2)
                        T.tcgen05_gemm(a[slot, :, :], b[slot, :, :], total, mbar=used[slot], clear_accum=step == 0)
                    if mistake != "arrives without a commit":
                        T.tcgen05_mma_arrive(summed[tile % 2])
                    elif thread == 32:
                        T.barrier_arrive(summed[tile % 2])
            elif thread >= 128:
                for tile in T.serial(tiles):
                    T.barrier_wait(summed[tile % 2], tile // 2 % 2)
                    for part in T.serial(2):
                        T.copy(sums[tile % 2, :, part * 16 : part * 16 + 16], half)  # drain
                        T.copy(half, C[tile * rows, part * 16])
                    T.barrier_arrive(drained[tile % 2])

    return main, integers("float16", (tiles * rows, trips * k), (trips * k, n))


@TARGETS
@pytest.mark.parametrize("rows", [64, 128, 256])
def test_roles_of_the_users_own(where, rows):
    main, (a, b) = specialised(rows)
    np.testing.assert_array_equal(gt.compile(main, 2, where)(a, b), a.astype("f") @ b.astype("f"))


@TARGETS
@pytest.mark.parametrize(("mistake", "line"), [("arrives without a commit", "# drain"), ("reloads early", "# load")])
def test_a_missing_wait_is_a_race_at_its_line(where, mistake, line):
    main, inputs = specialised(mistake=mistake)
    with pytest.raises(gt.KernelFault) as caught:
        gt.compile(main, 2, where)(*inputs)
    assert caught.value.kind == "race" and any(each.text.endswith(line) for each in caught.value.locations)


def from_tensor_memory(rows, threads, dtype, sums="float32"):
    """The whole block fills the operands, and one warp multiplies: the barriers between them are the compiler's."""

    @T.prim_func
    def main(A: T.Tensor((rows, 64), dtype), B: T.Tensor((64, 64), dtype), C: T.Tensor((rows, 64), "float32")):
        with T.Kernel(1, threads=threads):
            a, total = T.alloc_tmem((rows, 64), dtype), T.alloc_tmem((rows, 64), sums)
            b, held, done = T.alloc_shared((64, 64), dtype), T.alloc_fragment((rows, 64), sums), T.alloc_barrier(1)
            for i, j in T.Parallel(rows, 64):
                held[i, j] = i - j
            T.copy(held, total)
            T.copy(A, a)
            T.copy(B, b)
            if T.get_thread_binding() // 32 == 1:
                T.tcgen05_gemm(a, b, total, transpose_B=True, mbar=done)
            T.barrier_wait(done, 0)
            T.copy(total, C)
            T.deallocate_tmem(total)

    return main


@TARGETS
@pytest.mark.parametrize(
    "case",
    [(128, 256, "bfloat16"), (64, 256, "float8_e4m3fn", "float16"), (256, 128, "float32"), (128, 512, "float16")],
)
def test_an_operand_and_a_first_value_in_tensor_memory(where, case):
    a, b = integers(case[2], (case[0], 64), (64, 64))
    expected = a.astype("f") @ b.astype("f").T + np.subtract.outer(range(case[0]), range(64))
    np.testing.assert_array_equal(gt.compile(from_tensor_memory(*case), 2, where)(a, b), expected)


def test_a_plain_product_leaves_tensor_memory_to_the_user():
    """A second allocation would come after the block has given up its permit."""

    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            first, done = T.alloc_tmem((64, 64), "float32"), T.alloc_barrier(1)
            T.copy(A, a)
            T.tcgen05_gemm(a, a, first, clear_accum=True, mbar=done)
            T.barrier_wait(done, 0)
            T.copy(first, total)
            T.gemm(a, a, total)
            T.copy(total, C)

    (a,), kernel = integers("float16", (64, 64)), gt.compile(main, 1, "sim:sm_100a")
    np.testing.assert_array_equal(kernel(a), 2 * a.astype("f") @ a.astype("f"))
    assert "no-tcgen05" in {each.code for each in kernel.remarks}


def test_both_assemble_without_spills():
    for main in (specialised()[0], from_tensor_memory(128, 256, "bfloat16")):
        kernel = gt.compile(main, target="cuda:sm_100a")
        assert "UTCHMMA" in kernel.stages["sass"] and not kernel.resources[0].local_bytes


def wrong(mistake):
    @T.prim_func
    def main(C: T.Tensor((128, 64), "float32")):
        with T.Kernel(1, threads=64 if mistake == "warps" else 128):
            dtype = {"type": "int16", "transposed": "float32"}.get(mistake, "float8_e5m2")
            a, f = T.alloc_shared((128, 64), dtype), T.alloc_fragment((128, 64), "float32")
            t = T.alloc_tmem((9 if mistake == "columns" else 1, 96 if mistake == "rows" else 128, 64), "float32")
            if mistake == "element":
                C[0, 0] = t[0, 0, 0]
            elif mistake == "part":
                T.copy(t[0, 0:64, :], f[0:64, :])
            elif mistake in ("type", "pairs"):
                flags = {"transpose_B": True, "use_2cta": mistake == "pairs"}
                T.tcgen05_gemm(a, a[0:64, :], t[0, :, :], mbar=None, **flags)
            elif mistake == "plain":
                T.wgmma_gemm(a, a[0:64, :], t[0, :, :], transpose_B=True)
            T.copy(t[0, :, :], f)
            T.copy(f, C)

    return main


@pytest.mark.parametrize(
    ("mistake", "words", "line"),
    [
        ("chip", "sm_120a has no tensor memory", "T.alloc_tmem"),
        ("columns", "576 columns of tensor memory, and there are 512", "T.alloc_tmem"),
        ("rows", "64, 128 or 256 rows", "T.alloc_tmem"),
        ("element", "only products and `T.copy`", "t[0, 0, 0]"),
        ("part", "all 128 rows", "t[0, 0:64, :]"),
        ("warps", "whole warpgroups", "T.copy(t[0, :, :], f)"),
        ("type", "does not multiply int16", "T.tcgen05_gemm"),
        ("pairs", "half as wide as the result", "T.tcgen05_gemm"),
        ("plain", "use `T.tcgen05_gemm`", "T.wgmma_gemm"),
    ],
)
def test_a_mistake_is_refused_at_its_line(mistake, words, line):
    with pytest.raises(gt.CompileError) as caught:
        gt.compile(wrong(mistake), target="sim:sm_120a" if mistake == "chip" else "sim:sm_100a")
    assert words in str(caught.value) and line in caught.value.locations[0].text


@TARGETS
def test_a_plain_product_into_tensor_memory_waits_for_itself(where):
    """Its A is a view of other sums, and its result is the lower band of the second of two matrices."""

    @T.prim_func
    def main(A: T.Tensor((128, 32), "float16"), C: T.Tensor((2, 256, 32), "float32")):
        with T.Kernel(1, threads=128):
            a, first = T.alloc_shared((128, 32), "float16"), T.alloc_tmem((128, 32), "float32")
            sums, held = T.alloc_tmem((2, 256, 32), "float32"), T.alloc_fragment((128, 32), "float32")
            narrow = T.view(first, (128, 64), "float16")
            T.copy(A, a)
            T.copy(C, sums)
            for _ in T.serial(3):
                T.gemm(a, a[0:32, :], first, transpose_B=True, clear_accum=True)
                T.copy(first, held)
                T.copy(held, narrow[:, 32:64])
                T.gemm(narrow[:, 32:64], a[0:32, :], sums[1, 128:256, :])
            T.copy(sums, C)

    (a,), (c,) = integers("float16", (128, 32)), integers("float32", (2, 256, 32))
    expected = c.copy()
    expected[1, 128:] += 3 * a.astype("f") @ a[:32].astype("f").T @ a[:32].astype("f")
    gt.compile(main, target=where)(a, c)
    np.testing.assert_array_equal(c, expected)


def test_a_branch_that_may_part_the_warps_holds_no_barrier():
    """Attention rescales only where a warp's vote asks for it, and a barrier there could hang the GPU."""

    @T.prim_func
    def main(X: T.Tensor((128, 16), "float32"), Wanted: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=128):
            kept, held = T.alloc_tmem((128, 16), "float32"), T.alloc_fragment((128, 16), "float32")
            T.copy(X, kept)
            if Wanted[T.get_thread_binding() // 32] != 0:
                T.copy(kept, held)
                for i, j in T.Parallel(128, 16):
                    held[i, j] *= 2
                T.copy(held, kept)
            T.copy(kept, X)

    (x,), kernel = integers("float32", (128, 16)), gt.compile(main, target="sim:sm_100a")
    expected = 2 * x
    kernel(x, np.ones(4, np.int32))
    np.testing.assert_array_equal(x, expected)
    (branch,) = (s for s in kernel.builds[0].program.kernels[0].body if isinstance(s, ir.If) and "Wanted" in s.loc.text)
    assert not any(isinstance(each, ir.Barrier) for each in ir.walk((branch,)))


def test_a_pipelined_product_into_tensor_memory_gets_a_producer_and_a_pair():
    @T.prim_func
    def main(A: T.Tensor((256, 64), "float16"), B: T.Tensor((32, 64), "float16"), C: T.Tensor((256, 32), "float32")):
        with T.Kernel(2, threads=128) as row:
            a, b = T.alloc_shared((128, 16), "float16"), T.alloc_shared((32, 16), "float16")
            total, done = T.alloc_tmem((128, 32), "float32"), T.alloc_barrier(1)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(A[row * 128, step * 16], a)
                T.copy(B[0, step * 16], b)
                T.gemm(a, b, total, transpose_B=True, clear_accum=step == 0, mbar=done)
            for part in T.unroll(2):
                T.copy(total[:, part * 16 : part * 16 + 16], C[row * 128, part * 16])

    (a, b), kernel = integers("float16", (256, 64), (32, 64)), gt.compile(main, 2, "sim:sm_100a")
    np.testing.assert_array_equal(kernel(a, b), a.astype("f") @ b.astype("f").T)
    assert {"producer", "pairs"} <= {each.code for each in kernel.remarks}


def test_the_warps_of_a_warpgroup_may_each_ask_for_its_register_budget():
    @T.prim_func
    def main(Y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=256):
            thread = T.get_thread_binding()
            if thread < 128:
                Y[thread] = 1
            elif thread < 160:
                T.dec_max_nreg(48)
                Y[thread] = 2
            else:
                T.dec_max_nreg(48)
                Y[thread] = 3

    kernel = gt.compile(main, 0, "sim:sm_100a")
    assert kernel().tolist() == [1] * 128 + [2] * 32 + [3] * 96 and kernel.stages["source"].count("setmaxnreg") == 1
