"""Persistent blocks take each tile of a causal grid once, and end at about the same time."""

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile import ir
from glasstile.analysis.blocks import Slope
from glasstile.passes.grid.uneven_tiles import UnevenTiles


def dealt(grid, workers, slope=Slope(0, True), singles=True, dynamic=True):  # noqa: B008
    """For each block, the coordinates of its tiles, from the loop that a kernel would run."""
    sizes = tuple(ir.Var(name) if dynamic else ir.Const(size) for name, size in zip("xyz", grid))
    tiles = UnevenTiles(ir.Kernel("main", sizes, 128, ()), slope, 132, singles)
    *once, loop = tiles.over_tiles((), ir.Var("tile"))
    values = {ir.SM_COUNT: workers, ir.BLOCK[0]: np.arange(workers), **(dict(zip(sizes, grid)) if dynamic else {})}

    def run(body):
        for stmt in body:
            if isinstance(stmt, ir.Let):
                values[stmt.var] = ir.evaluate(stmt.value, values)
            else:
                assert np.all(ir.evaluate(stmt.condition, values)), stmt

    run(once)
    trips = ir.evaluate(loop.extent, values)
    assert (ir.evaluate(tiles.trips, values) == trips).all()
    blocks = np.repeat(np.arange(workers), trips)
    values = {var: value[blocks] if np.ndim(value) else value for var, value in values.items()}
    values[loop.var] = np.concatenate([np.arange(count) for count in trips])
    run(loop.body)
    named = {var.name: value for var, value in values.items()}
    return blocks, np.stack([np.broadcast_to(named[f"tile_{axis}"], blocks.shape) for axis in "xyz"], 1)


@pytest.mark.parametrize("singles", [True, False])
@pytest.mark.parametrize("dynamic", [True, False])
def test_each_tile_is_taken_once_by_a_block_that_is_launched(singles, dynamic):
    rng = np.random.default_rng(0)
    for _ in range(60):
        grid, workers = rng.integers(1, rng.choice([4, 12, 24], 3)).tolist(), int(rng.choice([1, 2, 3, 7, 114, 132]))
        blocks, places = dealt(grid, workers, Slope(int(rng.integers(3)), bool(rng.integers(2))), singles, dynamic)
        assert sorted(map(tuple, places.tolist())) == list(np.ndindex(*grid)), (grid, workers)
        assert blocks.max() < len(places)


@pytest.mark.parametrize("grid", [(64, 8, 2), (32, 16, 4), (16, 20, 1), (64, 9, 1), (33, 17, 1), (12, 32, 8)])
@pytest.mark.parametrize("grows", [True, False])
def test_no_block_outlasts_the_others_by_much(grid, grows):
    blocks, places = dealt(grid, 132, Slope(0, grows))
    work = np.bincount(blocks, places[:, 0] + 1 if grows else grid[0] - places[:, 0])
    assert work.max() - work.mean() <= grid[0] / 5 + 1


@pytest.mark.parametrize("options", [{}, {"gt.always_alternate_tiles": True}])
def test_a_triangular_product_of_any_size(hopper, options):
    heads, length = T.dynamic("heads"), T.dynamic("length")

    @T.prim_func
    def main(
        A: T.Tensor((length, length), "float16"),
        B: T.Tensor((heads, length, 16), "float16"),
        C: T.Tensor((heads, length, 16), "float32"),
    ):
        with T.Kernel(T.ceildiv(length, 64), heads, threads=128) as (band, head):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 16), "float16")
            total = T.alloc_fragment((64, 16), "float32")
            T.clear(total)
            for step in T.Pipelined(band + 1, num_stages=20):
                T.copy(A[band * 64, step * 64], a)
                T.copy(B[head, step * 64, 0], b)
                T.gemm(a, b, total)
            T.copy(total, C[head, band * 64, 0])

    on_a_card = hopper.startswith("cuda")
    kernel = gt.compile(main, target=hopper, pass_configs=options, sim=None if on_a_card else gt.SimOptions(sm_count=2))
    rng = np.random.default_rng(0)
    for count, rows in (1, 8), (4, 184), *[(97, 440), (30, 1280), (0, 64)] * on_a_card:
        a, b = np.tril(rng.integers(-2, 3, (rows, rows))), rng.integers(-2, 3, (count, rows, 16))
        c = np.full(b.shape, np.nan, np.float32)
        kernel(np.float16(a), np.float16(b), c)
        np.testing.assert_array_equal(c, np.float32(a) @ np.float32(b))
    codes = {each.code for each in kernel.remarks}
    assert "filled-last-round" in codes
    assert "alternate-tiles" in codes or not options
