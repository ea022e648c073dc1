"""The lowering and the simulator share these tables, so they are pinned to what CUTLASS's headers print for SM100."""

import pytest

from glasstile import ir
from glasstile.isa.nvidia import block_scale, scaled_tcgen05, tcgen05, wgmma
from glasstile.layout import Swizzled


@pytest.mark.parametrize(
    ("a", "b", "bits"),
    [
        (ir.FLOAT16, ir.FLOAT16, 0x8410010),
        (ir.BFLOAT16, ir.BFLOAT16, 0x8410490),
        (ir.FLOAT32, ir.FLOAT32, 0x8410910),
        (ir.FLOAT8_E4M3, ir.FLOAT8_E5M2, 0x8410410),
        (ir.FLOAT8_E5M2, ir.FLOAT8_E4M3, 0x8410090),
    ],
)
def test_instruction_descriptors(a, b, bits):
    product = tcgen05.Product(128, 256, a, b, transpose_b=True)
    assert product.bits == bits and tcgen05.Product.decode(tcgen05.FORMATS[a][0], bits) == product


@pytest.mark.parametrize(
    ("m", "a", "b", "bits"),
    [
        (256, ir.BFLOAT16, ir.BFLOAT16, 0x10400490),
        (128, ir.INT8, ir.UINT8, 0x84000A0),
        (256, ir.INT8, ir.INT8, 0x104004A0),
    ],
)
def test_instruction_descriptors_of_pairs_and_of_integers(m, a, b, bits):
    product = tcgen05.Product(m, 256, a, b)
    assert product.bits == bits and tcgen05.Product.decode(tcgen05.FORMATS[a][0], bits, m == 256) == product


@pytest.mark.parametrize(
    ("width_bytes", "k_major", "transposed"),
    [
        (16, 0x400800800000, 0x402000080000),
        (32, 0xC000401000010000, 0xC000401000400000),
        (64, 0x8000402000010000, 0x8000402000800000),
        (128, 0x4000404000010000, 0x4000404001000000),
    ],
)
def test_shared_memory_descriptors(width_bytes, k_major, transposed):
    for shape, flipped, bits in (((128, 128), False, k_major), ((32, 128), True, transposed)):
        assert wgmma.panel_descriptor(Swizzled(shape, 2, width_bytes), flipped) | tcgen05.DESCRIPTOR_VERSION == bits


def test_the_lanes_of_rows_and_the_cells_of_registers():
    assert tcgen05.row_lanes(64)[[0, 15, 16, 63]].tolist() == [0, 15, 32, 111]
    assert tcgen05.row_lanes(128).tolist() == list(range(128))
    of_thread_5 = [[each[5].tolist() for each in tcgen05.moved_cells(words, 2)] for words in (1, 2)]
    assert of_thread_5 == [[[1, 9, 1, 9], [1, 1, 5, 5]], [[1, 1, 9, 9] * 2, [2, 3, 2, 3, 10, 11, 10, 11]]]


@pytest.mark.parametrize(
    ("kind", "product", "first_bytes", "bits"),
    [
        ("mxf8f6f4", (128, 256, ir.FLOAT8_E4M3, ir.FLOAT8_E5M2, False, True), [1, 3], 683738160),
        ("mxf8f6f4", (256, 128, ir.FLOAT8_E5M2, ir.FLOAT8_E4M3, True, False), [1, 3], 815825072),
        ("mxf4", (128, 48, block_scale.PAIRS, block_scale.PAIRS), [2, 0], 1217135744),
        ("mxf4nvf4", (256, 256, block_scale.PAIRS, block_scale.PAIRS), [0, 0], 272630912),
    ],
)
def test_block_scaled_instruction_descriptors(kind, product, first_bytes, bits):
    instruction, product = scaled_tcgen05.ScaledMma(kind, paired=product[0] == 256), tcgen05.Product(*product)
    assert instruction.descriptor(product, *first_bytes) == bits
    assert (instruction.decode(bits), instruction.first_bytes(bits)) == (product, first_bytes)


def test_the_places_of_scales():
    scales = ir.Scales(None, 0, 16, ir.ScaleLayout.TENSOR_MEMORY, True)
    assert [scales.place(256, row, k, 0) for row, k in ((33, 16), (255, 0), (1, 112))] == [
        (1, 1, 1),
        (31, 7, 0),
        (1, 8, 3),
    ]
    assert [block_scale.scale_row(0, lane) for lane in range(8)] == [0, 8, 0, 8, 1, 9, 1, 9]
    assert [block_scale.scale_row(1, lane) for lane in range(8)] == [0, 0, 0, 0, 1, 1, 1, 1]
