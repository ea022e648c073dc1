"""Default tolerances excuse rounding and nothing else, and without a reference candidates check each other."""

import ml_dtypes
import numpy as np
import pytest
from tuning_kernels import QUICK

import glasstile as gt
import glasstile.language as T
from glasstile.autotuner import runners
from glasstile.profiler.compare import Tolerance

NORMAL = np.random.default_rng(0).standard_normal((256, 512))
SOFTMAX = np.exp(NORMAL.reshape(1, -1)) / np.exp(NORMAL).sum()
MASKED = np.where(np.tri(256, 512), NORMAL, -1e30)


def changed(values, where, new):
    values = values.copy()
    values[where] = new
    return values


WRONG = {
    "a row of 1e30": (changed(NORMAL, 3, 1e30), NORMAL),
    "one infinity": (changed(NORMAL, (3, 3), np.inf), NORMAL),
    "a number for an infinity": (NORMAL, changed(NORMAL, (3, 3), -np.inf)),
    "a column of zeros": (changed(NORMAL, (..., -1), 0), NORMAL),
    "a row that lacks a term": (changed(NORMAL, 3, NORMAL[3] + NORMAL[4] / 8), NORMAL),
    "small values as zeros": (changed(SOFTMAX, (..., slice(-256, None)), 0), SOFTMAX),
    "small values, doubled": (2 * SOFTMAX, SOFTMAX),
    "a normaliser that lacks a tile": (1.08 * SOFTMAX, SOFTMAX),
    "one such row": (changed(NORMAL, 3, 0.9 * NORMAL[3]) / 1000, NORMAL / 1000),
    "zeros beside a mask": (changed(MASKED, (..., 0), 0), MASKED),
    "a flag": (changed(NORMAL > 0, (0, slice(8)), NORMAL[0, :8] < 0), NORMAL > 0),
}


@pytest.mark.parametrize("case", WRONG)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_few_wrong_elements_are_found(case, dtype):
    actual, expected = (each if each.dtype == bool else each.astype(dtype) for each in WRONG[case])
    assert Tolerance().problem("Y", expected, expected) is None
    assert "differ from the reference" in Tolerance().problem("Y", actual, expected)


def test_wide_integers_must_be_equal_unless_a_tolerance_is_given():
    indices = np.arange(50_000, 51_000)
    actual = changed(indices, 3, 50_004).astype(np.int32)
    assert "`Y[3]` is 50004, not 50003" in Tolerance().problem("Y", actual, indices)
    assert Tolerance(atol=1).problem("Y", actual, indices) is None


def test_a_reference_that_gives_only_nan_checks_nothing(monkeypatch):
    with pytest.raises(gt.ArgumentError, match="only NaN"):
        statuses(monkeypatch, [{"count": 1}], ref_prog=lambda x: x * np.nan)


def test_rounding_passes():
    def rounded(values, dtype=ml_dtypes.bfloat16):
        return values.astype(dtype).astype(np.float64)

    weights = np.tril(np.exp(np.random.default_rng(1).standard_normal((2048, 2048))))
    weights, values = weights / weights.sum(1, keepdims=True), NORMAL.reshape(2048, 64)
    pairs = [
        (rounded(rounded(weights) @ rounded(values)), weights @ values),  # causal attention, whose first rows are large
        (rounded(NORMAL, np.float16) @ NORMAL.T, NORMAL @ NORMAL.T),
        (SOFTMAX.astype(np.float16), SOFTMAX),
        (rounded(NORMAL, ml_dtypes.float8_e4m3fn) @ NORMAL.T / 1e5, NORMAL @ NORMAL.T / 1e5),
        ((NORMAL * 1.0002).astype(ml_dtypes.float8_e4m3fn), NORMAL.astype(ml_dtypes.float8_e4m3fn)),
        (np.rint(NORMAL * 20.002).astype(np.int8), np.rint(NORMAL * 20).astype(np.int8)),
    ]
    assert [Tolerance().problem("Y", *pair) for pair in pairs] == [None] * len(pairs)


def statuses(monkeypatch, configs, out_idx=-1, dtype="float32", **options):
    monkeypatch.setattr(runners.Worker, "ask", lambda self, job, bench, timeout_s: runners.attempt(job, bench))

    def negate(count=512, offset=0, threads=32):
        @T.prim_func
        def kernel(X: T.Tensor((512,), dtype), Y: T.Tensor((512,), dtype)):
            with T.Kernel(1, threads=threads):
                for i in T.Parallel(count):
                    Y[i] = offset - X[i]

        return kernel

    tuned = gt.autotune(gt.jit(negate, out_idx=out_idx, target="sim"), configs=configs, **QUICK, **options)
    return [trial.status for trial in tuned().trials]


@pytest.mark.parametrize("dtype", ["float16", "int32"])
@pytest.mark.parametrize("out_idx", [-1, None])
def test_a_majority_that_leaves_elements_unwritten_is_dropped(monkeypatch, out_idx, dtype):
    configs = [{"count": 1}, {"count": 1, "threads": 64}, {"count": 500}, {}]
    assert statuses(monkeypatch, configs, out_idx, dtype) == ["wrong", "wrong", "wrong", "ok"]


def test_any_other_disagreement_is_an_error_whatever_the_majority(monkeypatch):
    right, also_right, wrong = {}, {"threads": 64}, {"offset": 1}
    for configs in ([right, wrong], [right, wrong, also_right], [wrong, wrong | also_right, right]):
        with pytest.raises(gt.CompileError, match=r"(?s)give different results.*offset=1.*ref_prog"):
            statuses(monkeypatch, configs)
    assert statuses(monkeypatch, [right, wrong], skip_check=True) == ["ok", "ok"]
