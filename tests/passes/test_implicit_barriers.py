"""Barriers appear where threads meet in memory, and only there."""

import re

import numpy as np
import pytest
from lowering import expect, final_ir, integers

import glasstile as gt
import glasstile.language as T

pytestmark = pytest.mark.also_on("sim:gfx942")


def test_a_tree_sum_under_shrinking_branches(target):
    @T.prim_func
    def tree(A: T.Tensor((256,), "float32"), Out: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=256):
            s = T.alloc_shared((256,), "float32")
            t = T.get_thread_binding()
            s[t] = A[t]
            for level in T.serial(8):
                if t < 128 >> level:
                    s[t] += s[t + (128 >> level)]
            if t == 0:
                Out[0] = s[0]

    a = integers(256)
    expect(tree, target, [a], a.sum(keepdims=True))


def test_a_branch_is_split_around_a_barrier_and_keeps_its_values(target):
    @T.prim_func
    def split(A: T.Tensor((128,), "float32"), Out: T.Tensor((100,), "float32")):
        with T.Kernel(1, threads=128):
            s = T.alloc_shared((128,), "float32")
            t = T.get_thread_binding()
            if t < 100:
                mine = A[t]
                s[t] = mine
                if mine > 0:
                    theirs = s[99 - t]
                    s[t] = theirs
                Out[t] = s[(t + 1) % 100] + mine

    a = integers(128)
    swapped = np.where(a[:100] > 0, a[:100][::-1], a[:100])
    expect(split, target, [a], np.roll(swapped, -1) + a[:100])


def test_a_loop_of_uneven_trips_gets_even_ones(target):
    @T.prim_func
    def uneven(A: T.Tensor((150,), "float32"), Out: T.Tensor((150,), "float32")):
        with T.Kernel(1, threads=100):
            s = T.alloc_shared((200,), "float32")
            t = T.get_thread_binding()
            for i in T.serial(t, 150, 100):
                s[i] = A[i]
                Out[i] = s[i ^ 1]

    a = integers(150, most=99)
    expect(uneven, target, [a], a[np.arange(150) ^ 1])


def test_statements_are_ordered_in_global_memory_too(target):
    @T.prim_func
    def reversed_twice(A: T.Tensor((256,), "float32"), Out: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(256):
                Out[i] = A[255 - i]
            for i in T.Parallel(256):
                A[i] = Out[255 - i] + 1
            for i in T.Parallel(256):
                Out[i] = A[255 - i]

    a = integers(256, most=99)
    expect(reversed_twice, target, [a.copy()], a[::-1] + 1)


def test_the_same_tensor_twice_is_ordered_as_one(target):
    @T.prim_func
    def two_steps(A: T.Tensor((512,), "float32"), B: T.Tensor((512,), "float32"), Out: T.Tensor((512,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(512):
                A[i] = i
            for i in T.Parallel(512):
                Out[i] = B[511 - i]

    both = integers(512)
    expect(two_steps, target, [both, both], np.arange(512, dtype=np.float32)[::-1])


def test_no_barrier_where_each_thread_keeps_to_its_own_elements():
    n = T.dynamic("n")

    @T.prim_func
    def own(A: T.Tensor((n,), "float32"), B: T.Tensor((8, 512), "float32")):
        with T.Kernel(4, threads=128) as block:
            s = T.alloc_shared((512,), "float32")
            t = T.get_thread_binding()
            for k in T.serial(T.ceildiv(n, 512)):
                A[(k * 4 + block) * 128 + t] += 1
            for k in T.serial(2):
                for i in T.Parallel(512):
                    s[i] = B[block * 2 + k, i]
                for i in T.Parallel(512):
                    B[block * 2 + k, i] = s[i] * 2

    assert "barrier(" not in final_ir(own)


def test_without_implicit_barriers_a_reduction_keeps_its_own(target):
    @T.prim_func
    def total(A: T.Tensor((512,), "float32"), Out: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=256):
            x = T.alloc_fragment((512,), "float32")
            y = T.alloc_fragment((1,), "float32")
            T.copy(A, x)
            T.reduce_sum(x, y, dim=0)
            T.copy(y, Out)

    a = integers(512)
    expect(total, target, [a], a.sum(keepdims=True), pass_configs={"tl.disable_thread_storage_sync": True})


def test_buffers_share_bytes_by_lifetime_and_stay_right(target):
    @T.prim_func
    def chain(A: T.Tensor((3, 8192), "float32"), Out: T.Tensor((3, 8192), "float32")):
        with T.Kernel(1, threads=128):
            x = T.alloc_shared((8192,), "float32")
            y = T.alloc_shared((8192,), "float32")
            z = T.alloc_shared((8192,), "float32")
            for k in T.serial(3):
                T.copy(A[k, :], x)
                for i in T.Parallel(8192):
                    y[i] = x[8191 - i]
                for i in T.Parallel(8192):
                    z[i] = y[(i + 64) % 8192]
                for i in T.Parallel(8192):
                    Out[k, i] = z[8191 - i]

    a = integers(3, 8192, most=999)
    expect(chain, target, [a], np.roll(a, 64, axis=1))
    assert "shared_bytes=65536" in final_ir(chain)


def test_too_much_shared_memory_names_the_buffers_and_the_limit():
    @T.prim_func
    def greedy(A: T.Tensor((256, 256), "float32")):
        with T.Kernel(1, threads=128):
            large = T.alloc_shared((256, 256), "float32")
            T.copy(A, large)
            T.copy(large, A)

    with pytest.raises(gt.CompileError, match=r"(?s)262144 bytes.*232448.*`large`") as caught:
        gt.compile(greedy, target="sim:sm_90a")
    assert caught.value.kind == "shared_memory"


def test_tile_operations_under_a_range_of_threads_are_a_role(target):
    if "gfx" in target:
        target = "sim:sm_86"  # CDNA has one barrier for a block, so its roles cannot have their own

    @T.prim_func
    def halves(A: T.Tensor((2, 300), "float32"), Out: T.Tensor((2, 300), "float32")):
        with T.Kernel(1, threads=192):
            s = T.alloc_shared((2, 300), "float32")
            t = T.get_thread_binding()
            if t < 128:
                T.copy(A[0, :], s[0, :])
                for i in T.Parallel(300):
                    Out[0, i] = s[0, 299 - i]
            else:
                T.copy(A[1, :], s[1, :])
            for i in T.Parallel(300):
                Out[1, i] = s[1, i] + s[0, i]

    a = integers(2, 300, most=99)
    expect(halves, target, [a], np.stack([a[0, ::-1], a.sum(0)]))


def test_reads_by_threads_are_fenced_before_tma_refills_their_tile():
    """An arrival does not wait for the reads before it, so the next load could land under them."""

    @T.prim_func
    def refilled(A: T.Tensor((4, 16, 64), "float16"), Out: T.Tensor((16, 16), "float32")):
        with T.Kernel(1, threads=256):
            s, total = T.alloc_shared((16, 64), "float16"), T.alloc_fragment((16, 16), "float32")
            full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
            with T.ws(1):
                for k in T.serial(4):
                    T.barrier_wait(empty, (k + 1) % 2)
                    T.tma_copy(A[k, :, :], s, barrier=full)
                    T.barrier_arrive(full)
            with T.ws(0):
                T.clear(total)
                for k in T.serial(4):
                    T.barrier_wait(full, k % 2)
                    T.gemm(s, s, total, transpose_B=True)
                    T.barrier_arrive(empty)
                T.copy(total, Out)

    a = integers(4, 16, 64)
    expect(refilled, "sim:sm_90a", [a.astype(np.float16)], np.einsum("kil,kjl->ij", a, a))
    assert re.search(
        r"gemm\(.*\n *fence\.proxy\.async.*\n *mbarrier\.arrive\(&empty", final_ir(refilled, stage="place_fences")
    )


def test_a_break_does_not_pass_over_a_proxy_fence(target):
    @T.prim_func
    def first_with_a_flag(X: T.Tensor((4, 32, 32), "float32"), Y: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=128):
            tile, doubled = T.alloc_shared((32, 32), "float32"), T.alloc_shared((32, 32), "float32")
            for step in T.serial(4):
                T.copy(X[step, :, :], tile)
                for i, j in T.Parallel(32, 32):
                    doubled[i, j] = 2 * tile[j, i]
                if X[step, 0, 0] > 4:
                    break
            T.copy(doubled, Y)

    x = integers(4, 32, 32)
    x[2, 0, 0] = 5
    expect(first_with_a_flag, target, (x,), 2 * x[2].T)
