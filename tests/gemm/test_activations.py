"""An activation after a product: its result is staged, and under fast math its constant factors are folded."""

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T


def test_an_epilogue_with_named_values_leaves_by_tma(target):
    @T.prim_func
    def main(A: T.Tensor((100, 128), "float16"), Bias: T.Tensor((64,), "float32"), C: T.Tensor((100, 64), "float32")):
        with T.Kernel(2, threads=128) as y:
            a, b = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(A[y * 64, step * 64], a)
                T.copy(A[0, step * 64], b)
                T.gemm(a, b, total, transpose_B=True)
            for i, j in T.Parallel(64, 64):
                shifted = total[i, j] + Bias[j] + C[y * 64 + i, j]
                gate = T.clamp(shifted, -1, 2)
                C[y * 64 + i, j] = shifted * gate + gate

    rng = np.random.default_rng(0)
    a, bias, c = (np.float32(rng.integers(-2, 3, shape)) for shape in ((100, 128), 64, (100, 64)))
    shifted = a @ a[:64].T + bias + c
    gt.compile(main, target=target)(np.float16(a), bias, c)
    np.testing.assert_array_equal(c, (shifted + 1) * np.clip(shifted, -1, 2))
    assert {"staged-result", "tma-store"} <= {each.code for each in gt.compile(main, target="sim:sm_90a").remarks}


FORMULAS = {
    "cubic": (lambda x, y: 0.8 * (x + 0.045 * x * x * x), True),
    "nested": (lambda x, y: x * 0.8 * (0.045 * x * x + 1), True),
    "gate": (lambda x, y: 0.5 * y * (1 + x), True),
    "rounded root": (lambda x, y: 0.1 * (x + -3.0), False),
    "terms that cancel": (lambda x, y: 0.1 * (x + -0.25 * x * x * x), False),
    "no common factor": (lambda x, y: 0.5 * (x + y * y), False),
    "extreme": (lambda x, y: 2.0**-100 * (2.0**-100 + x), False),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_folded_factor_keeps_zeros_and_infinities(name):
    formula, folds = FORMULAS[name]

    @T.prim_func
    def main(X: T.Tensor((128,), "float32"), Y: T.Tensor((128,), "float32"), Out: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(128):
                Out[i] = formula(X[i], Y[i])

    x, y = np.arange(-64, 64, dtype=np.float32) / 8, np.random.default_rng(0).standard_normal(128, np.float32)
    y[60], out = -np.inf, np.full(128, np.nan, np.float32)
    kernel = gt.compile(main, target="sim:sm_90a", pass_configs={"gt.fast_math": True})
    kernel(x, y, out)
    np.testing.assert_allclose(out, formula(x, y), rtol=1e-5)
    assert any(each.code == "folded-factor" for each in kernel.remarks) == folds
