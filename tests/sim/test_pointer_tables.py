"""The simulator follows a table of pointers into arrays on the host, and checks what happens there."""

import numpy as np
import pytest
import torch

import glasstile as gt
import glasstile.language as T


def accumulate(length=40):
    @T.prim_func
    def main(Sources: T.Tensor(2, T.ptr), Totals: T.Tensor(2, T.ptr)):
        with T.Kernel(2, threads=32) as block:
            source, total = (T.make_tensor(each[block], (length,), "float32") for each in (Sources, Totals))
            for i in T.Parallel(length):
                total[i] += source[length - 1 - i]

    return main


def table(*arrays):
    return np.array([each.data_ptr() if torch.is_tensor(each) else each.ctypes.data for each in arrays])


@pytest.mark.parametrize("simulator", ["sim", "sim:sm_90a"])
def test_arrays_tensors_and_views_are_read_and_written_once(simulator):
    rng = np.random.default_rng(0)
    sources = {"array": rng.random((2, 40), np.float32)[1], "tensor": torch.rand(40)}
    first, second = torch.ones(50)[10:], np.ones(40, np.float32)
    gt.compile(accumulate(), target=simulator)(table(*sources.values()), table(first, second))
    np.testing.assert_array_equal([first.numpy(), second], [1 + np.asarray(each)[::-1] for each in sources.values()])


def test_two_blocks_that_write_one_array_race():
    source, total = np.arange(80, dtype=np.float32), np.zeros(40, np.float32)
    with pytest.raises(gt.KernelFault) as caught:
        gt.compile(accumulate(), target="sim")(table(source, source[40:]), table(total, total))
    assert caught.value.kind == "race"


def test_a_pointer_past_its_array_is_a_fault():
    short, long = np.zeros(40, np.float32), np.zeros((2, 41), np.float32)
    with pytest.raises(gt.KernelFault, match="leads into no") as caught:
        gt.compile(accumulate(41), target="sim")(table(short, short), table(*long))
    assert caught.value.kind == "out_of_bounds"
