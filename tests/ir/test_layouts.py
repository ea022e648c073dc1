"""Layouts as maps: each element is held, the inverse agrees, and a table gives its digits back."""

import numpy as np
import pytest

from glasstile import ir
from glasstile.isa.nvidia.wgmma import accumulator_layout
from glasstile.layout import Swizzled, blocked, fit, fit_owners, swizzle_address

LAYOUTS = [
    accumulator_layout(176),
    accumulator_layout(64).select([0]),
    blocked((64, 96), 128, 8),
    blocked((192, 96), 384, 4, first=128),
    blocked((3, 150), 128),
    blocked((5,), 96),
    blocked((4, 6, 10), 48, 2, axis=1),
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_element_has_its_copies_in_one_slot(layout):
    coordinates, valid = layout.table()
    counts = np.zeros(layout.shape, int)
    np.add.at(counts, tuple(each[valid] for each in coordinates), 1)
    assert (counts == layout.copies).all()
    threads = np.arange(layout.threads) + layout.first
    assert (layout.slot_of(coordinates) == np.arange(layout.slots)[:, None] + 0 * threads).all()
    assert (layout.owner(coordinates) + layout.replica_offset(threads) == threads).all()


@pytest.mark.parametrize("layout", [each for each in LAYOUTS if each.shape == each.padded_shape], ids=str)
def test_tables_fit_back_to_the_same_digits(layout):
    assert fit(layout.shape, layout.table()[0], (layout.slots, layout.threads), layout.first) == layout
    assert fit_owners(layout.owner(np.indices(layout.shape)), layout.threads, layout.first) == layout


def test_an_xor_of_thread_bits_has_no_digits():
    threads = np.arange(32)
    assert fit((32,), [threads ^ threads >> 2], (1, 32)) is None


@pytest.mark.parametrize("width_bytes", [16, 32, 64, 128])
def test_a_swizzled_tile_is_what_the_hardware_makes_of_its_plain_offsets(width_bytes):
    layout, indices = Swizzled((2, 24, 128), 2, width_bytes), np.indices((2, 24, 128))
    offsets = layout.offset(indices)
    assert sorted(offsets.ravel()) == list(range(layout.size))
    assert (offsets * 2 == swizzle_address(layout.plain_offset(indices) * 2, width_bytes)).all()


def test_the_verifier_finds_a_variable_outside_its_scope():
    out, value = ir.Buffer("out", ir.INT32, (1,), ir.Scope.GLOBAL), ir.Var("value")
    body = (ir.If(ir.THREAD < 1, (ir.Let(value, ir.ONE),)), ir.Store(out, (ir.ZERO,), value))
    with pytest.raises(ir.InvalidIR, match="`value` is used outside its scope"):
        ir.verify(ir.Program("f", (out,), (ir.Kernel("k", (ir.ONE,) * 3, 32, body),)))
