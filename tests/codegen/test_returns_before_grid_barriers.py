"""`T.sync_grid` waits for no thread that has returned, be it a block's first or all of a block."""

from dataclasses import replace

import numpy as np
import pytest
from printed import run_on_host

import glasstile as gt
import glasstile.language as T
from glasstile import ir
from glasstile.passes.context import kernel_pass

ROUNDS = 4


def relay(blocks, threads, returns=True):
    """In each round, each thread that has not yet stopped adds what its twin in the next block holds."""

    @T.prim_func
    def rounds(Stop: T.Tensor((blocks, threads), "int32"), Data: T.Tensor((blocks, threads), "int32")):
        with T.Kernel(blocks, threads=threads) as block:
            thread = T.get_thread_binding()
            for turn in T.serial(ROUNDS):
                if returns and Stop[block, thread] == turn:
                    T.thread_return()
                taken = Data[(block + 1) % blocks, thread]
                T.sync_grid()
                Data[block, thread] += taken
                T.sync_grid()

    return rounds


def problem(blocks, threads, runs):
    rng = np.random.default_rng(0)
    stop = rng.integers(0, ROUNDS + 2, (blocks, threads), np.int32)
    stop[0], stop[1], stop[2, 0], stop[2, -1] = 0, np.minimum(stop[1], 2), 0, ROUNDS
    expected = data = rng.integers(0, 9, (blocks, threads), np.int32)
    for turn in [*range(ROUNDS)] * runs:
        expected = expected + np.roll(expected, -1, 0) * (turn < stop)
    return stop, data, expected


def test_on_every_target(target):
    kernel, (stop, data, expected) = gt.compile(relay(6, 96), target=target), problem(6, 96, runs=3)
    for _ in range(3):
        kernel(stop, data)
    np.testing.assert_array_equal(data, expected)


@pytest.mark.parametrize("chip", ["sm_90a", "gfx942"])
@pytest.mark.parametrize("returns", [True, False])
def test_its_atomics_order_the_blocks_in_the_simulator(chip, returns):
    stop, data, expected = problem(5, 96, runs=1)
    if not returns:
        expected = data
        for _ in range(ROUNDS):
            expected = expected + np.roll(expected, -1, 0)
    for seed in range(2):
        found = data.copy()
        gt.compile(relay(5, 96, returns), target=f"sim:{chip}", sim=gt.SimOptions(seed=seed))(stop, found)
        np.testing.assert_array_equal(found, expected)


def test_the_simulator_finds_the_race_if_those_atomics_are_relaxed():
    @kernel_pass()
    def relax(kernel, context):
        def rule(stmt):
            return replace(stmt, order="relaxed") if isinstance(stmt, ir.Atomic) else stmt

        return replace(kernel, body=ir.rewrite(kernel.body, rule))

    with gt.insert_pass(relax, after="expand_grid_barriers"), pytest.raises(gt.KernelFault) as caught:
        gt.compile(relay(3, 32, False), target="sim:sm_80", sim=gt.SimOptions(seed=0))(*problem(3, 32, runs=1)[:2])
    assert caught.value.kind == "race"


@pytest.mark.clang
def test_the_printed_barrier_on_host_threads(tmp_path):
    kernel, (stop, data, expected) = gt.compile(relay(4, 5), target="hip:gfx942"), problem(4, 5, runs=2)
    run_on_host(kernel.builds[0].program, [stop, data], tmp_path, "threads_shim.h", runs=2)
    np.testing.assert_array_equal(data, expected)


def test_it_builds_for_cuda():
    assert "%envreg1" in gt.compile(relay(4, 96), target="cuda:sm_90a").stages["ptx"]
