"""A running softmax rescales its output only where a maximum has grown, and ahead of its turn if that takes long."""

import math
import re

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T

FAST, GAIN = {"gt.fast_math": True}, math.log2(math.e) / 8


def by_a_fragment(mix, shrink, old, peak, i, j):
    return mix[i, j] * shrink[i]


def in_place(mix, shrink, old, peak, i, j):
    return T.exp2(old[i] * GAIN - peak[i] * GAIN) * mix[i, j]


def by_a_quotient(mix, shrink, old, peak, i, j):
    return mix[i, j] / T.exp((peak[i] - old[i]) / 8)


def by_a_decay(mix, shrink, old, peak, i, j):
    return mix[i, j] * (shrink[i] * 0.5)


def under_a_mask(mix, shrink, old, peak, i, j):
    return mix[i, j] * (T.min(shrink[i], 1) * T.cast(old[i] > -1e30, "float32"))


def by_a_clamped_gate(mix, shrink, old, peak, i, j):
    return mix[i, j] * T.exp(-T.max(peak[i], 0.1))


def attention(rescaled=by_a_fragment, length=None, rows=64, width=64, keys=16, blocks=1, crowded=False):
    length = length or T.dynamic("length")

    @T.prim_func
    def main(
        Q: T.Tensor((rows, width), "float16"),
        K: T.Tensor((length, width), "float16"),
        V: T.Tensor((length, width), "float16"),
        Out: T.Tensor((rows, width), "float32"),
    ):
        with T.Kernel(blocks, threads=2 * rows):
            q, k, v = (T.alloc_shared((count, width), "float16") for count in (rows, keys, keys))
            score, mix = (T.alloc_fragment((rows, count), "float32") for count in (keys, width))
            weight = T.alloc_fragment((rows, keys), "float16")
            peak, old, shrink, added, mass = (T.alloc_fragment((rows,), "float32") for _ in range(5))
            T.copy(Q, q)
            T.clear(mix)
            T.clear(mass)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(length // keys, num_stages=2):
                T.copy(K[step * keys, 0], k)
                T.copy(V[step * keys, 0], v)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                T.copy(peak, old)
                T.reduce_max(score, peak, dim=1, clear=False)
                for i, j in T.Parallel(rows, keys):
                    score[i, j] = T.exp2(score[i, j] * GAIN - peak[i] * GAIN)
                T.reduce_sum(score, added, dim=1)
                for i in T.Parallel(rows):
                    shrink[i] = T.exp2(old[i] * GAIN - peak[i] * GAIN)
                    mass[i] = mass[i] * shrink[i] + added[i]
                for i, j in T.Parallel(rows, width):
                    if not crowded or step > 0:
                        mix[i, j] = rescaled(mix, shrink, old, peak, i, j)
                    if crowded:
                        weight[i, j] = score[i, j]
                if not crowded:
                    T.copy(score, weight)
                T.gemm(weight, v, mix, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(rows, width):
                Out[i, j] = mix[i, j] / mass[i]

    return main


def codes(kernel):
    return {each.code for each in kernel.remarks}


def checked(kernel, rows, length, width):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((count, width)).astype(np.float16) for count in (rows, length, length))
    out, weight = np.full(q.shape, np.nan, np.float32), np.exp(np.float64(q) @ k.T / 8)
    kernel(q, k, v, out)
    np.testing.assert_allclose(out, weight / weight.sum(1, keepdims=True) @ v, atol=3e-3)
    return out


@pytest.mark.parametrize(
    "options",
    [*({"rescaled": each} for each in (in_place, by_a_quotient, under_a_mask)), {"crowded": True, "keys": 64}],
)
def test_a_rescale_by_one_is_skipped_however_it_is_written(hopper, options):
    kernel = gt.compile(attention(**options), target=hopper, pass_configs=FAST)
    checked(kernel, 64, 128, 64)
    assert {"rescales-skipped", "rows-skipped"} <= codes(kernel)


def test_skipping_changes_no_bit(hopper):
    on, off = (
        gt.compile(attention(), target=hopper, pass_configs={"gt.skip_rescales": each}) for each in (True, False)
    )
    np.testing.assert_array_equal(checked(on, 64, 96, 64), checked(off, 64, 96, 64))
    assert "rescales-skipped" in codes(on) - codes(off)


@pytest.mark.parametrize(
    "options", [{"rescaled": by_a_decay}, {"rescaled": by_a_clamped_gate}, {"length": 64}, {"width": 32}]
)
def test_a_rescale_that_would_not_repay_a_branch_stays(options):
    assert "rescales-skipped" not in codes(gt.compile(attention(**options), target="sim:sm_90a", pass_configs=FAST))


def test_equal_maxima_give_a_factor_of_exactly_one():
    """A fused multiply-add would leave the rounding error of `peak * GAIN` as the exponent."""
    source = gt.compile(attention(), target="sim:sm_90a").stages["source"]
    assert re.search(r"exp2f\(fmaf\(peak\[i1\] \* \S+, -1.0f, old\[i1\] \* ", source)


def test_a_wide_output_is_rescaled_ahead_of_the_turn(hopper):
    kernel = gt.compile(attention(rows=128, width=256, keys=64), target=hopper, pass_configs=FAST)
    checked(kernel, 128, 192, 256)
    assert {"ping-pong", "short-turns", "rescales-skipped"} <= codes(kernel)
    narrow = gt.compile(attention(rows=128, width=128, keys=128), target="sim:sm_90a", pass_configs=FAST)
    assert codes(narrow) & {"ping-pong", "short-turns"} == {"ping-pong"}


def test_warpgroups_that_ping_pong_store_their_results_with_no_common_barrier():
    kernel = gt.compile(attention(rows=128, width=128, keys=128, blocks=500), target="sim:sm_90a", pass_configs=FAST)
    assert "warpgroup-stores" in codes(kernel)
    lines = kernel.stages["place_barriers"].splitlines()
    after = lines[next(at for at, line in enumerate(lines) if "role(0, 128" in line) :]
    assert not [line for line in after if "count=256" in line and "ping_pong" not in line]
