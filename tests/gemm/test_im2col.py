"""TMA gathers the patches of a convolution, and tells L2 of the tiles that are read once."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile import ir
from glasstile.isa.nvidia.copies import im2col_pixels

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def hopper(request):
    return "cuda" if "cuda" in ",".join(request.config.getoption("target")).split(",") else "sim:sm_90a"


def codes(kernel):
    return {each.code for each in kernel.remarks}


def convolution(images, height, width, stride=1, gap=1, pad=1, form="T.im2col"):
    """A window of 3 x 3 over 32 channels, for 64 filters."""
    down, across = ((side + 2 * pad - 2 * gap - 1) // stride + 1 for side in (height, width))
    pixels = images * down * across

    @T.prim_func
    def main(
        X: T.Tensor((images, height, width, 32), "float16"),
        W: T.Tensor((288, 64), "float16"),
        Y: T.Tensor((images, down * across, 64), "float32"),
    ):
        with T.Kernel(2, T.ceildiv(pixels, 64), threads=128) as (col, row):
            patches, w = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            total = T.alloc_fragment((64, 32), "float32")
            T.clear(total)
            for step in T.Pipelined(9, num_stages=3):
                if form == "T.im2col":
                    T.im2col(X, patches, row, step, 3, stride, gap, pad)
                else:
                    for i, j in T.Parallel(64, 32):
                        pixel = row * 64 + i
                        y = pixel % (down * across) // across * stride + step // 3 * gap - pad
                        x = pixel % across * stride + step % 3 * gap - pad
                        is_inside = y >= 0 and y < height and x >= 0 and x < width - (form == "narrower")
                        is_inside = is_inside and pixel < pixels if form == "counted" else is_inside
                        patches[i, j] = T.if_then_else(is_inside, X[pixel // (down * across), y, x, j], 0)
                T.copy(W[step * 32, col * 32], w)
                T.gemm(patches, w, total)
            for i, j in T.Parallel(64, 32):
                Y[(row * 64 + i) // (down * across), (row * 64 + i) % (down * across), col * 32 + j] = total[i, j]

    return main


def check(kernel, images, height, width, stride=1, gap=1, pad=1, form=None):
    rng = np.random.default_rng(width)
    x, w = rng.integers(-2, 3, (images, height, width, 32)), rng.integers(-2, 3, (3, 3, 32, 64))
    seen = x * (np.arange(width) < width - (form == "narrower"))[:, None]
    padded = np.pad(np.float32(seen), ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2 * gap + 1,) * 2, (1, 2))
    expected = np.tensordot(windows[:, ::stride, ::stride, :, ::gap, ::gap], np.float32(w), ((4, 5, 3), (0, 1, 2)))
    y = np.full((images, expected[0, ..., 0].size, 64), np.nan, np.float32)
    kernel(np.float16(x), np.float16(w).reshape(288, 64), y)
    np.testing.assert_array_equal(y, expected.reshape(y.shape))


@pytest.mark.parametrize(
    ("shape", "form", "applies"),
    [
        ((2, 5, 7), {}, True),
        ((1, 16, 8), {"pad": 1, "form": "by hand"}, True),  # a tile is eight whole rows
        ((3, 9, 12), {"stride": 2, "gap": 2, "pad": 3, "form": "by hand"}, True),
        ((2, 5, 7), {"form": "counted"}, True),
        ((1, 20, 30), {"stride": 9, "pad": 0}, False),
        ((2, 5, 7), {"form": "narrower"}, False),
    ],
)
def test_patches_are_right_by_tma_or_without(hopper, shape, form, applies):
    kernel = gt.compile(convolution(*shape, **form), target=hopper)
    assert codes(kernel) & {"im2col", "no-im2col"} == {"im2col" if applies else "no-im2col"}
    check(kernel, *shape, **form)


@pytest.mark.parametrize("form", ["T.im2col", "by hand"])
def test_pairs_of_blocks_share_the_patches_of_a_dynamic_batch(hopper, form):
    options = {"sim": gt.SimOptions(sm_count=2)} if hopper != "cuda" else {}
    kernel = gt.compile(convolution(T.dynamic("images"), 5, 6, form=form), target=hopper, **options)
    assert "tma.load.im2col.multicast" in kernel.stages["flatten"]
    check(kernel, 3 if hopper != "cuda" else 1000, 5, 6)


def test_the_copy_means_what_the_gather_did_after_every_pass():
    x, w = (np.float16(np.random.default_rng(0).integers(-2, 3, shape)) for shape in ((2, 5, 7, 32), (288, 64)))
    args = x, w, np.zeros((2, 12, 64), np.float32)
    assert not gt.find_miscompile(convolution(2, 5, 7, stride=2), *args, target="sim:sm_90a")


def test_the_walk_through_a_padded_box():
    """A box that starts one pixel before an image of 4 x 4 begins each row, and the image, with padding."""
    pixels = im2col_pixels(ir.PixelBox((-1, -1), (-1, -1), (1, 1)), (4, 4, 2), (-1, -1, 0), (0, 0), 17)
    assert pixels.tolist() == [*([0, y, x] for y in range(-1, 3) for x in range(-1, 3)), [1, -1, -1]]


def test_the_example_needs_no_gathering_warpgroup():
    func = runpy.run_path(str(EXAMPLES / "convolution.py"))["convolution"](8, 56, 64, 128)
    sass = gt.compile(func, target="cuda:sm_90a").stages["sass"]
    assert "IM2COL" in sass and "LDGSTS" not in sass


@pytest.mark.parametrize(("rows", "hinted"), [(64, True), (128, False)])
def test_large_weights_are_evicted_first_if_they_are_read_once(rows, hinted):
    func = runpy.run_path(str(EXAMPLES / "matmul.py"))["matmul"](rows, 8192, 8192, (64, 64, 64), 3, 128)
    kernel = gt.compile(func, target="sim:sm_90a")
    assert kernel.stages["flatten"].count("tma.load.evict_first") == hinted
    assert ("evict-first" in codes(kernel)) == hinted
