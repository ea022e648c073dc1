"""Cluster launch control: a running cluster cancels one that has not started, and does its work."""

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile import selftest


def counting(mistake=None):
    """Each block of a 3 x 4 grid notes which block did its work."""

    @T.prim_func
    def main(Worker: T.Tensor((4, 3), "int32")):
        with T.Kernel(3, 4, threads=1) as (bx, by):
            T.use_swizzle(2)  # the hardware's indices must stay the kernel's
            response, landed = T.alloc_shared((4,), "uint32"), T.alloc_barrier(1)
            T.atomic_add(Worker[by, bx], 100 + by * 3 + bx)
            for trip in T.serial(12):
                T.mbarrier_arrive_expect_tx(landed, 16)
                T.clc_try_cancel(response, landed)
                if mistake != "no wait":
                    T.mbarrier_wait_parity(landed, trip % 2)
                if T.clc_is_canceled(response) != 0:
                    x, y = T.clc_get_first_ctaid_x(response), T.clc_get_first_ctaid_y(response)
                    T.atomic_add(Worker[y, x], 100 + by * 3 + bx)
                elif mistake != "asks again":
                    break

    return main


@pytest.mark.parametrize("where", ["sim", "sim:sm_100a", "sim:sm_120a"])
def test_each_block_is_run_or_cancelled_once(where):
    workers = np.zeros((4, 3), np.int32)
    gt.compile(counting(), target=where, sim=gt.SimOptions(sm_count=2))(workers)
    assert workers.ravel().tolist() == [100, 101, *[100] * 10]


@pytest.mark.parametrize("chip", ["sm_100a", "sm_120a"])
def test_a_whole_cluster_gets_the_response(chip):
    trial = selftest.stealing(2, 7)
    kernel = gt.compile(trial.function, 1, f"sim:{chip}")
    np.testing.assert_array_equal(kernel(*trial.inputs), trial.expected)
    assert "UGETNEXTWORKID" in kernel.stages["sass"]


@pytest.mark.parametrize(("mistake", "line"), [("no wait", "clc_is_canceled"), ("asks again", "clc_try_cancel")])
def test_a_misuse_is_named_at_its_line(mistake, line):
    with pytest.raises(gt.KernelFault) as caught:
        gt.compile(counting(mistake), target="sim")(np.zeros((4, 3), np.int32))
    assert line in caught.value.locations[0].text


def test_a_chip_without_it_refuses_at_the_line():
    with pytest.raises(gt.CompileError, match=r"T\.Persistent") as caught:
        gt.compile(counting(), target="sim:sm_90a")
    assert "clc_try_cancel" in caught.value.locations[0].text


def test_a_response_tells_every_block_what_its_request_had_waited_for():
    @T.prim_func
    def main(X: T.Tensor((1,), "int32"), Y: T.Tensor((1,), "int32")):
        with T.Kernel(2, threads=1, cluster_dims=2) as rank:
            response, landed = T.alloc_shared((4,), "uint32"), T.alloc_barrier(1)
            T.mbarrier_arrive_expect_tx(landed, 16)
            if rank == 0:
                Y[0] = X[0]
                T.clc_try_cancel_multicast(response, landed)
            T.mbarrier_wait_parity(landed, 0)
            if rank == 1:
                X[0] = 0

    x = np.int32([7])
    assert gt.compile(main, 1, "sim:sm_100a")(x) == 7 and x == 0
