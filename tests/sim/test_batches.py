"""Small blocks run together on "sim". They give the bits and the faults that they give one by one."""

from dataclasses import replace

import numpy as np
import planting
import pytest
import test_planted_faults
import test_planted_races
import test_source_checks

import glasstile as gt
import glasstile.language as T
from glasstile import ir
from glasstile.isa.chips import CHIPS
from glasstile.passes.context import Context
from glasstile.pipeline import TILE_PASSES, run_passes
from glasstile.sim import Settings, Simulator
from glasstile.sim.batches.runner import Batches

COPIES = 8
ONE_BY_ONE = gt.SimOptions(observer=lambda access: None)
PLANTED = [
    test
    for module in (test_planted_faults, test_planted_races, test_source_checks)
    for test in vars(module).values()
    if getattr(test, "launch", None) and test.launch[0] == 1 and test.launch[2] is None
]


@pytest.fixture
def outcomes(monkeypatch):
    """For each launch, whether it ran in batches to its end."""
    found, run = [], Batches.run
    monkeypatch.setattr(Batches, "run", lambda *args: found.append(run(*args)) or found[-1])
    return found


def with_own_tensors(program):
    """The same block several times, each on its own copy of the tensors."""
    (kernel,) = program.kernels
    tensors = (each for each in kernel.buffers if each.scope is ir.Scope.GLOBAL)
    stacked = {each: replace(each, shape=(COPIES, *each.shape)) for each in program.params}
    stacked |= {
        each: replace(each, shape=(COPIES, *each.shape), base=stacked[each.base]) for each in tensors if each.base
    }

    def element(expr):
        is_global = isinstance(expr, ir.Element) and expr.buffer in stacked
        return type(expr)(stacked[expr.buffer], (ir.BLOCK[1], *expr.indices)) if is_global else expr

    def statement(stmt):
        if isinstance(stmt, ir.Store | ir.Atomic) and stmt.buffer in stacked:
            return replace(stmt, buffer=stacked[stmt.buffer], indices=(ir.BLOCK[1], *stmt.indices))
        regions = {
            name: each for name, each in vars(stmt).items() if isinstance(each, ir.Region) and each.buffer in stacked
        }
        moved = (
            ir.Region(stacked[each.buffer], (ir.BLOCK[1], *each.origin), (1, *each.extents))
            for each in regions.values()
        )
        return replace(stmt, **dict(zip(regions, moved)))

    body = ir.rewrite(ir.map_exprs(kernel.body, element), statement)
    kernel = replace(kernel, body=body, grid=(ir.ONE, ir.Const(COPIES), ir.ONE))
    return replace(program, params=tuple(stacked[each] for each in program.params), kernels=(kernel,))


@pytest.mark.parametrize("test", PLANTED, ids=lambda test: test.body.__name__)
def test_no_planted_fault_passes_in_a_batch(test, outcomes):
    with pytest.raises(gt.Error):
        program = planting.kernel_of(test.body, *test.launch[:2]).program
        program = with_own_tensors(run_passes(program, Context(CHIPS["sm_90a"]), TILE_PASSES))
        arrays = [np.stack([each] * COPIES) for each in planting.arguments()]
        Simulator(program, CHIPS["sm_90a"], Settings(step_limit=1000), as_written=True).run(arrays, {})
    assert True not in outcomes


@T.prim_func
def rows(
    X: T.Tensor((301, 200), "float16"),
    Skip: T.Tensor(76, "int32"),
    Y: T.Tensor((301, 3), "float32"),
    Z: T.Tensor((76, 32), "float32"),
):
    with T.Kernel(19, 4, threads=32) as (bx, by):
        block, t = by * 19 + bx, T.get_thread_binding()
        tile, wide = T.alloc_shared((4, 256), "float16"), T.alloc_fragment((4, 256), "float32")
        total, skip = T.alloc_fragment(4, "float32"), Skip[block]
        T.copy(X[block * 4, 0], tile)
        T.fill(total, -1)
        for k in T.serial(3):
            for i, j in T.Parallel(4, 256):
                wide[i, j] = T.exp(tile[i, j] * (k + 1))
            if skip != k:
                T.reduce_sum(wide, total, dim=1, clear=False)
            else:
                T.fill(total, 2)
            T.copy(total, Y[block * 4 : block * 4 + 4, k])
        own = T.alloc_var("float32", 0)
        for k in T.serial(t % 5 + skip):
            own += T.reshape(tile, (1024,))[t * 32 + k]
        T.sync_threads()
        Z[block, t] = own


def test_batches_give_the_same_bits(outcomes):
    rng = np.random.default_rng(0)
    x, skip = rng.standard_normal((301, 200)).astype(np.float16), rng.integers(0, 4, 76, np.int32)
    together, apart = (gt.compile(rows, out_idx=[2, 3], target="sim", sim=sim)(x, skip) for sim in (None, ONE_BY_ONE))
    assert outcomes == [True, False]
    for found, expected in zip(together, apart):
        np.testing.assert_array_equal(found, expected)


def shifted(blocks, distance):
    @T.prim_func
    def kernel(X: T.Tensor((blocks, 8192), "int32")):
        with T.Kernel(blocks, threads=32) as block:
            row = T.alloc_fragment(8192, "int32")
            T.copy(X[T.if_then_else(block == blocks - 1, block - distance, block), :], row)
            for i in T.Parallel(8192):
                X[block, i] = row[i] + 1

    return kernel


@pytest.mark.parametrize("distance", [1, 66])
def test_blocks_race_within_a_batch_and_between_two(distance, outcomes):
    x = np.zeros((67, 8192), np.int32)
    gt.compile(shifted(67, 0), target="sim")(x)
    assert outcomes == [True] and (x == 1).all()
    with pytest.raises(gt.KernelFault, match=rf"(?s)another block.*block \({66 - distance}, 0, 0\)"):
        gt.compile(shifted(67, distance), target="sim")(x)
    assert (x[:66] == 2).all() and (x[66] == 1).all()  # what the batches wrote was undone


def test_blocks_that_meet_harmlessly_run_again_one_by_one(outcomes):
    @T.prim_func
    def kernel(X: T.Tensor((16, 32), "int32"), Done: T.Tensor(1, "int32")):
        with T.Kernel(16, threads=32) as block:
            X[block, T.get_thread_binding()] += 1
            Done[0] = 1

    x, done = np.zeros((16, 32), np.int32), np.zeros(1, np.int32)
    gt.compile(kernel, target="sim")(x, done)
    assert outcomes == [False] and (x == 1).all() and done[0] == 1
