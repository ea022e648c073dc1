"""Which copies TMA takes, and that it then does what the copy means."""

from dataclasses import replace

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile import ir
from glasstile.arith import Facts
from glasstile.isa.chips import CHIPS
from glasstile.layout import Swizzled
from glasstile.passes.context import Context
from glasstile.passes.lower.tma import TensorMaps, can_multicast, lower_tma, why_not_tma

HOPPER = Context(CHIPS["sm_90a"])
INDEX = ir.Var("index")
BARRIER = ir.Address(ir.Buffer("barrier", ir.UINT64, (1,), ir.Scope.SHARED), (0,))


def load(tensor=(512, 512), tile=(64, 64), origin=(0, 0), width_bytes=None, **fields):
    source = ir.Buffer("X", ir.FLOAT16, tensor, ir.Scope.GLOBAL, **{"aligned": True, **fields})
    layout = Swizzled(tile, 2, width_bytes) if width_bytes else None
    box = (1,) * (len(tensor) - len(tile)) + tile
    target = ir.Region.whole(ir.Buffer("x", ir.FLOAT16, tile, ir.Scope.SHARED, layout=layout))
    return ir.Copy(ir.Region(source, tuple(map(ir.as_expr, origin)), box), target, barrier=BARRIER)


def store(copy):
    return replace(copy, src=copy.dst, dst=copy.src)


@pytest.mark.parametrize(
    ("copy", "reason"),
    [
        (load(aligned=False), "not aligned"),
        (load(safe_value=ir.Const(1, ir.FLOAT16)), "safe value"),
        (load(tensor=(512, 100)), "stride"),
        (load(strides=(0, 1)), "stride"),
        (load(strides=(1024, 2)), "not contiguous"),
        (load(origin=(0, INDEX * 4)), "may not start"),
        (load(tile=(64, 12)), "multiple of 16 bytes long"),
        (load(tile=(2, 8)), "multiple of 128 bytes"),
        (load(tensor=(2,) * 4 + (64, 64), origin=(INDEX,) * 5 + (0,)), "more than 5 dimensions"),
        (store(load(origin=(INDEX, 0))), "negative"),
        (store(load(tensor=(512, 100), strides=(104, 1), origin=(0, 64))), "inside a chunk"),
    ],
)
def test_refusals(copy, reason):
    assert reason in why_not_tma(copy, Facts(), HOPPER)


@pytest.mark.parametrize(
    ("copy", "box", "count"),
    [
        (load(origin=(INDEX, INDEX * 8)), (64, 64), 1),
        (load(tensor=(ir.Var("m"), ir.Var("n"))), (64, 64), 1),
        (load(tile=(64, 128), width_bytes=128), (64, 64), 2),
        (load(tile=(384, 32), width_bytes=32), (16, 192), 4),
        (load(tile=(4, 512)), (256, 1), 8),
        (load(tensor=(1, 1, 512, 512), origin=(0, 0, 0, 0)), (64, 64), 1),
        (load(tensor=(2,) * 4 + (64, 64), origin=(INDEX, 1, 1, INDEX, INDEX, 0)), (64, 64, 1, 1, 1), 1),
    ],
)
def test_boxes(copy, box, count):
    maps = TensorMaps()
    assert why_not_tma(copy, Facts(), HOPPER) is None
    assert len(lower_tma(copy, Facts(), maps)) == len(lower_tma(copy, Facts(), maps)) == count
    assert [each.box for each in maps.maps] == [box]


def test_each_block_of_a_pair_loads_half_of_the_rows():
    copy, maps = replace(load(origin=(128, 64), width_bytes=128), multicast=True), TensorMaps()
    (call,) = lower_tma(copy, Facts(), maps, cluster=2)
    address, _, _, *corner = call.inputs
    places = [[ir.evaluate(each, {ir.BLOCK[0]: block}) for each in (*address.indices, *corner)] for block in (4, 5)]
    assert places == [[0, 64, 128], [32 * 64, 64, 160]]
    assert (call.instruction.multicast, maps.maps[0].box) == (0b11, (64, 32))
    assert can_multicast(copy)
    assert not can_multicast(load(tile=(8, 64), width_bytes=128))


@pytest.mark.parametrize("through_registers", [False, True])
@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    [(16, 128, "float16"), (8, 96, "float16"), (24, 32, "uint8"), (264, 16, "float16"), (2, 320, "float32")],
)
def test_boxes_that_stick_out_of_both_tensors(target, rows, columns, dtype, through_registers):
    shape = (2, 2 * rows - 1, 3, columns + 16)

    @T.prim_func
    def shift(X: T.Tensor(shape, dtype), Y: T.Tensor(shape, dtype)):
        with T.Kernel(2, 2, threads=128) as (across, item):
            tile, staged = T.alloc_shared((rows, columns), dtype), T.alloc_shared((rows, columns), dtype)
            held = (T.alloc_fragment if through_registers else T.alloc_shared)((rows, columns), dtype)
            left = across * columns
            for down in T.Pipelined(2, num_stages=2):
                top = down * rows
                T.copy(X[item, top - 1 : top - 1 + rows, 1, left + 16 : left + 16 + columns], tile)
                T.copy(tile, held)
                T.copy(held, staged)
                T.copy(staged, Y[item, top : top + rows, 2, left : left + columns])

    x = np.random.default_rng(0).integers(1, 200, shape).astype(dtype)
    y = np.full_like(x, 255)
    expected = y.copy()
    expected[:, :, 2] = np.pad(x[:, :-1, 1, 16:], ((0, 0), (1, 0), (0, 16)))
    gt.compile(shift, target=target)(x, y)
    np.testing.assert_array_equal(y, expected)
