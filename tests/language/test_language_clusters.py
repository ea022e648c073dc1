"""Copies between the blocks of a cluster, loads that they share, and launches that TVM's bindings make up."""

import numpy as np
import pytest
from language_helpers import execute, in_kernel, integers, refused

import glasstile as gt
import glasstile.language as T
from glasstile.runtime import devices
from glasstile.runtime.targets import parse_target


@pytest.fixture
def hopper(target):
    """The target, or Hopper's simulator in the place of one that has no clusters."""
    named = parse_target(target)
    chip = devices.current().chip if named.is_gpu and not named.chip else named.default_chip
    return target if chip.has("cluster") else "sim:sm_90a"


def ring(dtype, wait):
    """Each block hands a tile to the next of its cluster, and has used another tile that could have had its bytes."""

    @T.prim_func
    def main(X: T.Tensor((8, 6, 40), dtype), Y: T.Tensor((8, 6, 40), dtype)):
        with T.ClusterKernel(8, threads=64, cluster_dims=4) as block:
            mine, inbox = T.alloc_shared((6, 40), dtype), T.alloc_shared((6, 40), dtype)
            early, landed = T.alloc_shared((6, 40), dtype), T.alloc_cluster_barrier(1)
            T.cluster_sync()
            T.copy(X[block, :, :], early)
            for i, j in T.Parallel(6, 40):
                mine[i, j] = early[5 - i, j]
            following = (T.block_rank_in_cluster() + 1) % 4
            T.copy_cluster(mine, inbox, dst_block=following, remote_barrier=landed if wait == "barrier" else None)
            if wait == "barrier":
                T.barrier_wait(landed, 0)
            elif wait == "cluster":
                T.cluster_sync()
            for i, j in T.Parallel(6, 40):
                Y[block, i, j] = inbox[i, 39 - j]
            T.cluster_sync()

    return main


@pytest.mark.parametrize(("dtype", "wait"), [("float32", "barrier"), ("int8", "cluster"), ("float64", "cluster")])
def test_a_tile_goes_to_another_block(hopper, dtype, wait):
    x, y = integers(8, 6, 40, dtype=dtype), np.full((8, 6, 40), 99, dtype)
    gt.compile(ring(dtype, wait), target=hopper)(x, y)
    np.testing.assert_array_equal(y, np.roll(x.reshape(2, 4, 6, 40), 1, 1).reshape(x.shape)[:, ::-1, ::-1])


def test_reading_it_without_waiting_is_a_fault():
    with pytest.raises(gt.KernelFault) as caught:
        gt.compile(ring("float32", None), 1, "sim:sm_90a")(integers(8, 6, 40, dtype=np.float32))
    assert caught.value.kind in ("race", "uninitialized")


def test_the_blocks_of_a_mask_get_the_box_of_the_lowest(hopper):
    @T.prim_func
    def main(X: T.Tensor((8, 64), "float32"), Rows: T.Tensor(8, "int32"), Y: T.Tensor((2, 8, 64), "float32")):
        with T.ClusterKernel(8, threads=32, cluster_dims=4) as block:
            tiles, landed, row = T.alloc_shared((2, 64), "float32"), T.alloc_barrier(32), Rows[block]
            T.copy_cluster(X[row, :], tiles[0, :], cluster_mask=0b0110)
            T.tma_copy(X[block, :], tiles[1, :], barrier=landed, cluster_mask=0b1111)
            T.barrier_arrive(landed)
            T.barrier_wait(landed, 0)
            T.copy(tiles, Y[:, block, :])

    x, rows, y = integers(8, 64, dtype=np.float32), np.arange(8, dtype=np.int32)[::-1].copy(), np.zeros((2, 8, 64), "f")
    gt.compile(main, target=hopper)(x, rows, y)
    np.testing.assert_array_equal(y, [x[rows[[0, 1, 1, 3, 4, 5, 5, 7]]], x[[0] * 4 + [4] * 4]])


def broadcast_rows(mask, is_ordered):
    @T.prim_func
    def main(X: T.Tensor((8, 5, 16, 64), "float32"), Y: T.Tensor((8, 5, 16, 64), "float32")):
        with T.ClusterKernel(8, threads=64, cluster_dims=4) as block:
            tile, landed = T.alloc_shared((16, 64), "float32"), T.alloc_barrier(64)
            for step in T.serial(5):
                T.tma_copy(X[block, step, :, :], tile, barrier=landed, cluster_mask=mask)
                T.barrier_arrive(landed)
                T.barrier_wait(landed, step % 2)
                T.copy(tile, Y[block, step, :, :])
                if is_ordered:
                    T.cluster_sync()

    return main


@pytest.mark.parametrize(("mask", "senders"), [(0b1111, [0, 0, 0, 0]), (0b1010, [0, 1, 2, 1])])
def test_one_block_loads_for_the_others(hopper, mask, senders):
    kernel, x = gt.compile(broadcast_rows(mask, True), 1, hopper), integers(8, 5, 16, 64, dtype=np.float32)
    np.testing.assert_array_equal(kernel(x), x.reshape(2, 4, -1)[:, senders].reshape(x.shape))
    assert (
        f"tma.load.multicast.{mask:#b}"
        in gt.compile(broadcast_rows(mask, True), 1, "sim:sm_90a").stages["lower_to_threads"]
    )


def test_a_multicast_into_a_tile_that_another_block_still_reads_is_a_fault():
    with pytest.raises(gt.KernelFault) as caught:
        gt.compile(broadcast_rows(0b1111, False), 1, "sim:sm_90a")(integers(8, 5, 16, 64, dtype=np.float32))
    assert caught.value.kind in ("race", "deadlock")


def test_bindings_make_up_launches(target):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n, 4, 8), "int32"), Y: T.Tensor((n, 4, 8), "int32")):
        for block in T.thread_binding(n, thread="blockIdx.x"):
            tile = T.alloc_shared((4, 8), "int32")
            for y in T.thread_binding(4, thread="threadIdx.y"):
                with T.launch_thread("threadIdx.x", 8) as x:
                    tile[y, x] = X[block, y, x]
                    Y[block, y, x] = tile[3 - y, 7 - x]
        row = T.launch_thread("blockIdx.y", n)
        lane = T.launch_thread("threadIdx.x", 8)
        Y[row, 0, lane] += 100

    x = integers(3, 4, 8)
    wanted = x[:, ::-1, ::-1] + np.array([100, 0, 0, 0])[:, None]
    np.testing.assert_array_equal(gt.compile(main, 1, target)(x), wanted)


@pytest.mark.parametrize(
    ("kind", "words", "line"),
    [
        ("value", "rank 1 in a cluster of 1", "T.copy_cluster(f, s, dst_block=1) # here"),
        ("type", "into shared memory", "T.copy_cluster(s, f, dst_block=0) # here"),
        ("value", "0b11", "T.copy_cluster(M[0, 0], s, cluster_mask=3) # here"),
        ("launch", "0 to 128", "T.launch_thread('threadIdx.x', 64) # here"),
    ],
)
def test_a_mistake_is_refused_at_its_line(tmp_path, kind, words, line):
    with refused(kind, words):
        execute(tmp_path, in_kernel(line))


def test_a_cluster_extends_along_every_axis(hopper):
    @T.prim_func
    def main(Out: T.Tensor((4, 6, 2, 2), "int32")):
        with T.ClusterKernel(4, 6, 2, threads=32, cluster_dims=(2, 2, 2)) as (x, y, z):
            mine, inbox = T.alloc_shared(1, "int32"), T.alloc_shared(1, "int32")
            T.fill(mine, x * 100 + y * 10 + z)
            T.cluster_sync()
            T.copy_cluster(mine, inbox, dst_block=T.block_rank_in_cluster() ^ 2)
            T.cluster_sync()
            Out[x, y, z, 0], Out[x, y, z, 1] = inbox[0], T.block_rank_in_cluster() + 10 * T.get_cluster_id(1)

    (x, y, z), out = np.indices((4, 6, 2)), np.full((4, 6, 2, 2), -1, np.int32)
    gt.compile(main, target=hopper)(out)
    np.testing.assert_array_equal(
        out, np.stack([x * 100 + (y ^ 1) * 10 + z, x % 2 + y % 2 * 2 + z * 4 + y // 2 * 10], -1)
    )


def in_halves(order):
    """Between its arrival and its wait, block 0 waits for what block 1 sends only after its own wait."""

    @T.prim_func
    def main(X: T.Tensor((4, 3, 64), "int32"), Y: T.Tensor((4, 3, 64), "int32")):
        with T.ClusterKernel(4, threads=64, cluster_dims=2) as block:
            sent, thread, rank = T.alloc_cluster_barrier(64), T.get_thread_binding(), T.block_rank_in_cluster()
            for step in T.serial(3):
                for what in order:
                    if what == "write":
                        X[block, step, thread] += 1
                    elif what == "arrive":
                        T.cluster_arrive()
                    elif what == "wait":
                        T.cluster_wait()
                    elif what == "receive" and rank == 0:
                        T.barrier_wait(sent, step % 2)
                    elif what == "send" and rank == 1:
                        T.mbarrier_arrive(sent, 0)
                Y[block, step, thread] = X[block ^ 1, step, 63 - thread]
            T.cluster_sync()

    return main


def test_a_thread_goes_on_between_the_halves_of_a_cluster_barrier(hopper):
    x = integers(4, 3, 64)
    wanted = x[[1, 0, 3, 2], :, ::-1] + 1
    kernel = gt.compile(in_halves(["write", "arrive", "receive", "wait", "send"]), 1, hopper)
    np.testing.assert_array_equal(kernel(x), wanted)


@pytest.mark.parametrize(
    ("order", "kind"),
    [("arrive write wait", "race"), ("wait", "divergent_barrier"), ("arrive arrive wait", "divergent_barrier")],
)
def test_the_halves_order_only_what_precedes_the_arrival(order, kind):
    with pytest.raises(gt.KernelFault) as caught:
        gt.compile(in_halves(order.split()), 1, "sim:sm_90a")(integers(4, 3, 64))
    assert caught.value.kind == kind


@pytest.mark.parametrize(("mask", "senders"), [(0b1111, [0, 0, 0, 0]), (0b0110, [0, 1, 1, 3])])
@pytest.mark.parametrize("is_uneven", [False, True])
def test_a_copy_that_waits_for_itself_is_multicast_where_the_blocks_keep_step(hopper, mask, senders, is_uneven):
    @T.prim_func
    def main(X: T.Tensor((8, 3, 16, 64), "float32"), Y: T.Tensor((8, 3, 16, 64), "float32")):
        with T.ClusterKernel(8, threads=64, cluster_dims=4) as block:
            tile = T.alloc_shared((16, 64), "float32")
            for step in T.serial(3 - block % 2 if is_uneven else 3):
                T.copy_cluster(X[block, step, :, :], tile, cluster_mask=mask)
                for i, j in T.Parallel(16, 64):
                    Y[block, step, i, j] = tile[15 - i, j]

    options, x = {"gt.multicast_copies": True}, integers(8, 3, 16, 64, dtype=np.float32)
    y, wanted = np.full_like(x, 99), x.reshape(2, 4, -1)[:, senders].reshape(x.shape)[:, :, ::-1]
    wanted[1::2, 3 - is_uneven :] = 99
    gt.compile(main, target=hopper, pass_configs=options)(x, y)
    np.testing.assert_array_equal(y, wanted)
    source = gt.compile(main, target="cuda:sm_90a", pass_configs=options).get_kernel_source()
    assert ("multicast::cluster" in source) != is_uneven


def by_descriptor(swizzle, announced_bytes=2048, is_flat=False):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(X: T.Tensor((rows, 128), "float16"), Y: T.Tensor((3, 2, 16, 64), "float16")):
        with T.Kernel(3, threads=128) as block:
            tiles, landed = T.alloc_shared(2048 if is_flat else (2, 16, 64), "float16"), T.alloc_barrier([1, 1])
            if swizzle:
                T.annotate_layout({tiles: T.make_swizzled_layout(tiles)})
            descriptor = T.create_tma_descriptor(6, 2, X.data, 128, rows, 2, 256, 64, 16, 1, 1, 0, swizzle, 2, 0)
            for half in T.serial(2):
                if T.get_thread_binding() == 0:
                    T.mbarrier_arrive_expect_tx(landed[half], announced_bytes)
                    T.tma_load(
                        descriptor, landed[half], tiles.access_ptr("w", offset=half * 1024), half * 64, block * 16, 0
                    )
                T.barrier_wait(landed[half], 0)
            T.copy(T.reshape(tiles, (2, 16, 64)), Y[block, :, :, :])

    return main


@pytest.mark.parametrize(("swizzle", "is_flat"), [(0, False), (0, True), (3, False)])
def test_a_descriptor_by_hand_loads_its_box(hopper, swizzle, is_flat):
    x, function = integers(40, 128, dtype=np.float16), by_descriptor(swizzle, is_flat=is_flat)
    wanted = np.pad(x, ((0, 8), (0, 0))).reshape(3, 16, 2, 64).swapaxes(1, 2)
    np.testing.assert_array_equal(gt.compile(function, 1, hopper)(x), wanted)
    assert "cp.async.bulk.tensor.2d" in gt.compile(function, 1, "cuda:sm_90a").get_kernel_source()


@pytest.mark.parametrize("where", ["sim", "sim:sm_90a"])
def test_its_bytes_are_the_programs_to_announce(where):
    with pytest.raises(gt.KernelFault, match="bytes"):
        gt.compile(by_descriptor(0, 4096), 1, where)(integers(40, 128, dtype=np.float16))


@pytest.mark.parametrize("where", ["sim", "sim:sm_90a"])
def test_a_race_within_a_cluster_asks_for_a_barrier_of_both_blocks(where):
    @T.prim_func
    def main(X: T.Tensor((2,), "int32"), Y: T.Tensor((2,), "int32")):
        with T.Kernel(2, threads=32, cluster_dims=2) as rank:
            X[rank] = rank + 1
            T.sync_threads()
            Y[rank] = X[1 - rank]

    with pytest.raises(gt.KernelFault, match="another block") as caught:
        gt.compile(main, 1, where)(np.zeros(2, np.int32))
    assert "T.cluster_sync()" in str(caught.value)
