"""Spellings that lose an optimisation say so at their line, and the advice gets rid of the remark."""

import runpy
from pathlib import Path

import pytest

import glasstile as gt
import glasstile.language as T
from glasstile.kernels.compile.build import Build
from glasstile.kernels.compile.resources import assembler_remarks

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def respelt(tmp_path):
    """Return an example's factory, with some of its text replaced."""

    def load(name, changes):
        text = (EXAMPLES / f"{name}.py").read_text("utf-8")
        for old, new in changes.items():
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        (path := tmp_path / f"{name}.py").write_text(text, "utf-8")
        return runpy.run_path(str(path))[name]

    return load


def lines(*texts):
    return "".join(f"\n            {each}" for each in texts)


def slow(kernel):
    return [(each.code, each.locations[0].text.strip()) for each in kernel.remarks if each.slow]


LOAD_Q = "T.copy(Q[item, head, band * tq : (band + 1) * tq, :], q)"
EACH_QUERY = "for i, j in T.Parallel(tq, width):"
IN_FRAGMENT = {"q = T.alloc_shared": "q = T.alloc_fragment"}
INTO_FRAGMENT = lines("held = T.alloc_fragment((tq, width), 'float16')", EACH_QUERY, "    held[i, j] = q[i, j] / 4")


@pytest.mark.parametrize(
    ("changes", "heads", "line"),
    [
        (IN_FRAGMENT, 64, LOAD_Q),
        (IN_FRAGMENT, 8, None),  # no block has a next tile
        ({LOAD_Q: LOAD_Q + lines(EACH_QUERY, "    q[i, j] /= 4")}, 64, LOAD_Q),
        ({LOAD_Q: EACH_QUERY + lines("    q[i, j] = Q[item, head, band * tq + i, j] / 4")}, 64, EACH_QUERY),
        ({LOAD_Q: LOAD_Q + INTO_FRAGMENT, "gemm(q,": "gemm(held,"}, 64, None),
    ],
    ids=["fragment", "one wave", "scaled in place", "scaled as loaded", "as advised"],
)
def test_queries_that_the_threads_load(respelt, changes, heads, line):
    func = respelt("attention", changes)(1, heads, 1024, 128, False, (128, 128), 2, 256)
    assert slow(gt.compile(func, target="sim:sm_90a")) == [("no-next-tile-early", line)] * bool(line)


def test_keys_and_values_that_stage_their_gradients_are_not_slow(respelt, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    func = respelt("attention_backward", {})(1, 64, 1024, 128, False, (64, 128), 2, 256)
    remarks = gt.compile(func, target="sim:sm_90a").remarks
    assert {each.slow for each in remarks if each.code == "no-next-tile-early"} == {False}


LOAD_RESIDUAL = "T.copy(Residual[row * tm, col * tn], staged)"
TO_FRAGMENT = "T.copy(Residual[row * tm, col * tn], kept)"


@pytest.mark.parametrize("dtype", ["float16", "float32"])  # the wider one also doubles the threads
def test_a_residual_in_a_fragment(respelt, dtype):
    changes = {
        LOAD_RESIDUAL: f"kept = T.alloc_fragment((tm, tn), '{dtype}')" + lines(TO_FRAGMENT),
        "staged[i, j] +=": "staged[i, j] = kept[i, j] +",
    }
    kernel = gt.compile(respelt("matmul_epilogue", changes)(4096, 4096, 2048), target="sim:sm_90a")
    assert slow(kernel) == [("no-alternate-tiles", TO_FRAGMENT)]


@pytest.mark.parametrize(("tile", "is_slow"), [((128, 128, 64), True), ((128, 256, 64), False)])
def test_a_tile_for_two_warpgroups_is_slow_only_if_one_could_hold_it(respelt, tile, is_slow):
    kernel = gt.compile(respelt("matmul_epilogue", {})(4096, 4096, 2048, tile, threads=256), target="sim:sm_90a")
    assert [each.slow for each in kernel.remarks if each.code == "no-alternate-tiles"] == [is_slow]


@T.prim_func
def crowded(X: T.Tensor((96, 1024), "float32"), Y: T.Tensor((96, 1024), "float32"), count: T.int32):
    with T.Kernel(1, threads=32):
        Y[0, T.get_thread_binding()] = 0
    with T.Kernel(1, threads=1024):  # which leaves 64 registers
        cells = T.alloc_local((96,), "float32")
        for j in T.unroll(96):
            cells[j] = X[j, T.get_thread_binding()]
        for _ in T.serial(count):
            for j in T.unroll(96):
                cells[j] *= cells[95 - j]
        for j in T.unroll(96):
            Y[j, T.get_thread_binding()] = cells[j]


def test_a_spill_is_remarked_at_its_launch_also_from_the_cache(monkeypatch):
    kernel = gt.compile(crowded, target="cuda:sm_90a")
    ((code, line),) = slow(kernel)
    assert code == "spills" and "threads=1024" in line and kernel.resources[1].spill_bytes
    assert [each.code for each in kernel.explain(count=100)].count("spills") == 1
    stored = Build(kernel.builds[0].traced, kernel.builds[0].config, kernel.builds[0].case)
    monkeypatch.setattr(Build, "_lower", None)
    assert set(assembler_remarks(stored)) == {each for each in kernel.remarks if each.slow}


def test_a_simulated_target_assembles_nothing_for_its_remarks(monkeypatch):
    monkeypatch.setattr(Build, "binary", property(lambda _: pytest.fail("it was assembled")))
    assert slow(gt.compile(crowded, target="sim:sm_90a")) == []
