"""However a running softmax and its mask are written, they give the right result and the same instructions."""

import functools

import numpy as np
import pytest
from lowering import expect, integers
from spellings import FAST, codes, counted, instructions, said

import glasstile as gt
import glasstile.language as T

LENGTH, TILE, WIDTH, WINDOW, SCALE = 200, 64, 32, 150, 32**-0.5
SEEN = {
    "causal": lambda query, key, length: key <= query,
    "window": lambda query, key, length: (key <= query) & (key > query - WINDOW),
    "band": lambda query, key, length: (abs(query - key) <= WINDOW) & (key < length),
    "prefix": lambda query, key, length: (key <= query) | (key < 70),
    "blocks": lambda query, key, length: (key // 24 <= query // 24) & (key < length),
    "length": lambda query, key, length: (key < length) & (query >= 0),
}


def attention(mask="select", total="plain", seen="causal", hidden=-np.inf, length=LENGTH, run_time=False):
    shape = (length, WIDTH)

    @T.prim_func
    def attend(
        Q: T.Tensor(shape, "float16"),
        K: T.Tensor(shape, "float16"),
        V: T.Tensor(shape, "float16"),
        given: T.float32,
        Out: T.Tensor(shape, "float32"),
    ):
        with T.Kernel(T.ceildiv(length, TILE), threads=128) as band:
            q, k, v = (T.alloc_shared((TILE, WIDTH), "float16") for _ in range(3))
            score = T.alloc_fragment((TILE, TILE), "float32")
            weight = T.alloc_fragment((TILE, TILE), "float16")
            mix = T.alloc_fragment((TILE, WIDTH), "float32")
            peak, top, shrink, added, mass = (T.alloc_fragment((TILE,), "float32") for _ in range(5))
            scale = given if run_time else SCALE
            T.copy(Q[band * TILE, 0], q)
            T.clear(mix)
            T.clear(mass)
            T.fill(peak, hidden)
            for step in T.Pipelined(T.ceildiv(length, TILE), num_stages=2):

                def visible(i, j, step=step):
                    return SEEN[seen](band * TILE + i, step * TILE + j, length)

                T.copy(K[step * TILE, 0], k)
                T.copy(V[step * TILE, 0], v)
                if mask != "overwritten":
                    T.clear(score)
                if mask == "before":
                    for i, j in T.Parallel(TILE, TILE):
                        if not visible(i, j):
                            score[i, j] = hidden
                T.gemm(
                    q, k, score, transpose_B=True, policy=T.GemmWarpPolicy.FullRow, clear_accum=mask == "overwritten"
                )
                if mask in ("before", "two loops"):
                    for i, j in T.Parallel(TILE, TILE):
                        score[i, j] *= scale
                for i, j in T.Parallel(TILE, TILE):
                    if mask in ("select", "overwritten"):
                        score[i, j] = T.if_then_else(visible(i, j), score[i, j] * scale, hidden)
                    elif mask == "branch":
                        if visible(i, j):
                            score[i, j] = scale * score[i, j]
                        else:
                            score[i, j] = hidden
                    elif mask == "named":
                        scaled = score[i, j] / (1 / scale)
                        score[i, j] = T.if_then_else(not visible(i, j), hidden, scaled)
                    elif mask == "added":
                        score[i, j] = score[i, j] * scale + T.if_then_else(visible(i, j), 0.0, hidden)
                    elif mask == "two loops" and not visible(i, j):
                        score[i, j] = hidden
                T.reduce_max(score, top, dim=1)
                for i in T.Parallel(TILE):
                    top[i] = T.max(top[i], peak[i])
                    shrink[i] = T.exp(peak[i] - top[i])
                    peak[i] = top[i]
                if total == "two steps":
                    for i, j in T.Parallel(TILE, TILE):
                        score[i, j] -= peak[i]
                for i, j in T.Parallel(TILE, TILE):
                    if total == "exp2":
                        score[i, j] = T.exp2((score[i, j] - peak[i]) * 1.44269504)
                    else:
                        score[i, j] = T.exp(score[i, j] if total == "two steps" else score[i, j] - peak[i])
                T.reduce_sum(score, added, dim=1)
                for i in T.Parallel(TILE):
                    mass[i] = T.fma(mass[i], shrink[i], added[i]) if total == "fma" else mass[i] * shrink[i] + added[i]
                    if total == "mixed":
                        top[i] = shrink[i]
                for i, j in T.Parallel(TILE, WIDTH):
                    mix[i, j] *= top[i] if total == "mixed" else shrink[i]
                T.copy(score, weight)
                T.gemm(weight, v, mix, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(TILE, WIDTH):
                Out[band * TILE + i, j] = mix[i, j] / mass[i]

    return attend


def check(func, target, seen="causal", scale=SCALE, size=1.0):
    q, k, v = np.random.default_rng(0).standard_normal((3, LENGTH, WIDTH)).astype(np.float16)
    q, k, out = q * np.float16(size), k * np.float16(size), np.full((LENGTH, WIDTH), np.nan, np.float32)
    kernel = gt.compile(func, target=target, pass_configs=FAST)
    kernel(q, k, v, scale, out)
    visible = SEEN[seen](*np.ogrid[:LENGTH, :LENGTH], LENGTH)
    score = np.where(visible, q.astype(float) @ k.astype(float).T * scale, -np.inf)
    weight = np.exp(score - score.max(1, keepdims=True))
    np.testing.assert_allclose(out, weight / weight.sum(1, keepdims=True) @ v, rtol=1e-2, atol=5e-3)
    return kernel


@functools.cache
def plainest():
    return instructions(attention(), pass_configs=FAST)


def test_the_scale_and_the_base_cost_one_fused_multiply_add_for_each_element(target):
    check(attention(), target)
    counts, per_thread = plainest(), TILE * TILE // 128
    assert counts["sub.f32"] <= 4 and counts["mul.f32"] < 2 * per_thread, counts
    assert {"scale-moved", "mask-elided", "deferred-sum", "rotated"} <= codes(attention(), pass_configs=FAST)


@pytest.mark.parametrize(
    "spelling",
    [{"mask": each} for each in ("branch", "named", "two loops", "overwritten")]
    + [{"total": each} for each in ("exp2", "two steps", "fma", "mixed")],
    ids=str,
)
def test_each_spelling_gives_the_instructions_of_the_plainest(hopper, spelling):
    assert counted(check(attention(**spelling), hopper)) == plainest()


@pytest.mark.parametrize(("mask", "also"), [("added", "rotated"), ("before", "folded-clear")])
def test_an_added_mask_costs_nothing_where_it_hides_nothing(hopper, mask, also):
    assert {"scale-moved", "mask-elided", also} <= said(check(attention(mask), hopper))


@pytest.mark.parametrize("seen", list(SEEN)[1:])
def test_masks_of_any_shape_are_elided(hopper, seen):
    """A window hides whole rows of its first tile, which a finite stand-in for infinity must survive."""
    func = attention("branch", seen=seen, hidden=-1e30, length=T.dynamic("length"))
    assert {"scale-moved", "mask-elided"} <= said(check(func, hopper, seen))


def test_the_most_negative_number_can_mask(hopper):
    func = attention(seen="window", hidden=float(np.finfo(np.float32).min))
    assert {"mask-elided", "scale-not-moved"} <= said(check(func, hopper, "window"))


def test_huge_scores_do_not_overflow_the_exponential(hopper):
    check(attention(run_time=True), hopper, scale=3.3, size=1e4)


def test_a_run_time_scale_may_have_any_sign(hopper):
    func = attention(run_time=True)
    for scale in (0.2, -0.2, 0.0):
        assert {"scale-moved", "mask-elided"} <= said(check(func, hopper, scale=scale))


def test_without_fast_math_no_scale_moves():
    assert {"mask-elided", "scale-moved"} & codes(attention()) == {"mask-elided"}


@pytest.mark.parametrize("factor", [0.25, -0.25])
def test_every_reader_of_a_scaled_maximum_sees_its_true_value(target, factor):
    @T.prim_func
    def peaks(X: T.Tensor((3, 32, 64), "float32"), Out: T.Tensor((3, 32), "float32")):
        with T.Kernel(1, threads=64):
            x = T.alloc_fragment((32, 64), "float32")
            peak, first = T.alloc_fragment((32,), "float32"), T.alloc_fragment((32,), "float32")
            T.fill(peak, 0.75)
            for step in T.serial(3):
                T.copy(X[step, :, :], x)
                for i, j in T.Parallel(32, 64):
                    x[i, j] = T.if_then_else(j < 2, x[i, j] * factor, -3.0)
                T.reduce_max(x, peak, dim=1, clear=False)
                if step == 0:
                    T.copy(peak, first)
            for i in T.Parallel(32):
                Out[0, i] = peak[i] + 1
                Out[1, i] = T.if_then_else(peak[i] == 0.75, 1, 0)
                Out[2, i] = peak[i] - first[i]

    x = integers(3, 32, 64)
    running = np.maximum.accumulate(np.maximum((x[..., :2] * factor).max(2), 0.75))
    expected = np.stack([running[2] + 1, running[2] == 0.75, running[2] - running[0]]).astype(np.float32)
    kernel = expect(peaks, target, [x], expected, pass_configs=FAST)
    assert target == "sim" or ("scale-moved" in said(kernel)) == (factor > 0)


def test_stores_under_a_branch_keep_their_order_and_their_condition(target):
    @T.prim_func
    def branches(X: T.Tensor((32, 32), "float32"), Out: T.Tensor((3, 32, 32), "float32")):
        with T.Kernel(1, threads=64):
            x, y, fresh = (T.alloc_fragment((32, 32), "float32") for _ in range(3))
            T.copy(X, x)
            T.fill(y, 7)
            for i, j in T.Parallel(32, 32):
                old = x[i, j]
                if x[i, j] > 0:
                    x[i, j] = -1
                    y[i, j] = old
                if i < j:
                    fresh[i, j] = 1
                if y[i, j] > 3:
                    y[i, j] = 0
                else:
                    x[i, j] += 10
            for i, j in T.Parallel(32, 32):
                Out[0, i, j] = x[i, j]
                Out[1, i, j] = y[i, j]
                Out[2, i, j] = T.if_then_else(i < j, fresh[i, j], 0)

    x = integers(32, 32)
    y = np.where(x > 0, x, 7)
    expected = [np.where(x > 0, -1, x) + 10 * (y <= 3), np.where(y > 3, 0, y), 1 - np.tri(32)]
    expect(branches, target, [x], np.stack(expected).astype(np.float32))


def test_tanh_is_one_instruction_under_fast_math(target):
    @T.prim_func
    def squash(X: T.Tensor((256,), "float32"), Out: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=256):
            for i in T.Parallel(256):
                Out[i] = T.tanh(X[i])

    x, out = np.random.default_rng(0).standard_normal(256).astype(np.float32) * 3, np.full(256, np.nan, np.float32)
    x[:4] = np.inf, -np.inf, 0, -200
    gt.compile(squash, target=target, pass_configs=FAST)(x, out)
    np.testing.assert_allclose(out, np.tanh(x), rtol=2**-10, atol=1e-6)
    assert "tanh.approx" in gt.compile(squash, target="sim:sm_80", pass_configs=FAST).stages["ptx"]
    assert "tanh.approx" not in gt.compile(squash, target="sim:sm_80").stages["ptx"]


def two_products(mask="select", update="in place"):
    @T.prim_func
    def main(Q: T.Tensor((64, 16), "float16"), K: T.Tensor((192, 16), "float16"), Out: T.Tensor((64, 16), "float32")):
        with T.Kernel(1, threads=128):
            q, k = (T.alloc_shared((64, 16), "float16") for _ in range(2))
            score, other = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            weight, mix = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 16), "float32")
            query, key = (T.alloc_fragment((64,), "int32") for _ in range(2))
            seen = T.alloc_fragment((64, 64), "bool")
            T.copy(Q, q)
            T.clear(mix)
            for i in T.Parallel(64):
                query[i] = 70 + i
            for step in T.Pipelined(3, num_stages=2):
                T.copy(K[step * 64, 0], k)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True)
                for j in T.Parallel(64):
                    key[j] = step * 64 + j
                for i, j in T.Parallel(64, 64):
                    seen[i, j] = key[j] <= query[i]
                for i, j in T.Parallel(64, 64):
                    if mask == "select":
                        score[i, j] = T.if_then_else(step * 64 + j <= 70 + i, score[i, j], -99)
                    elif mask == "arithmetic":
                        score[i, j] += (1 - T.cast(key[j] <= query[i], "float32")) * -99
                    else:
                        score[i, j] = T.if_then_else(seen[i, j], score[i, j], -99)
                if mask == "moving":
                    for i in T.Parallel(64):
                        query[i] += 5
                T.reduce_max(score, T.alloc_fragment((64,), "float32"), dim=1)
                new = score if update in ("in place", "same loop", "changed after") else other
                for i, j in T.Parallel(64, 64):
                    new[i, j] = T.max(score[i, j], 0)
                    if update in ("same loop", "both", "changed after"):
                        weight[i, j] = new[i, j]
                    if update == "changed after":
                        new[i, j] += 1
                if update in ("in place", "another fragment"):
                    T.copy(new, weight)
                if update == "old one read":
                    for i, j in T.Parallel(64, 64):
                        weight[i, j] = T.if_then_else(score[i, j] < 0, -1, other[i, j])
                T.gemm(weight, k, mix)
            T.copy(mix, Out)

    return main


@pytest.mark.parametrize(
    ("mask", "update", "is_plain"),
    [
        ("fragments", "another fragment", True),
        ("select", "same loop", True),
        ("select", "both", True),
        ("arithmetic", "changed after", False),
        ("moving", "old one read", False),
    ],
)
def test_scores_and_positions_may_be_kept_in_fragments_of_their_own(hopper, mask, update, is_plain):
    q, k = integers(64, 16, dtype=np.float16, most=2), integers(192, 16, dtype=np.float16, most=2)
    query, key = np.ogrid[70:134, :192]
    score = np.where(key <= query + (mask == "moving") * 5 * (key // 64), np.float32(q) @ k.T, -99)
    weight = np.maximum(score, -1 if update == "old one read" else 0)
    kernel = expect(two_products(mask, update), hopper, (q, k), weight @ np.float32(k))
    assert ("mask-elided" in said(kernel)) == (mask != "moving")
    if is_plain:
        assert counted(kernel) == instructions(two_products()) and "other[" not in kernel.stages["infer_layouts"]


@pytest.mark.parametrize("fast_math", [False, True])
def test_small_constant_powers_are_not_calls(target, fast_math):
    exponents = (2.0, -1.0, 3.0, -2.0, 0.5, -0.5, 1.5)

    @T.prim_func
    def powers(X: T.Tensor(64, "float32"), Y: T.Tensor((7, 64), "float32")):
        with T.Kernel(1, threads=32):
            for row, exponent in enumerate(exponents):
                for i in T.Parallel(64):
                    Y[row, i] = T.pow(X[i], exponent)

    x, y = np.random.default_rng(0).normal(0, 5, 64).astype(np.float32), np.full((7, 64), 99, np.float32)
    options = {"gt.fast_math": fast_math}
    gt.compile(powers, target=target, pass_configs=options)(x, y)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, x.astype(float) ** np.array(exponents)[:, None], rtol=1e-5)
    expanded = gt.compile(powers, target="sim:sm_90a", pass_configs=options).stages["expand_powers"]
    assert expanded.count("pow(") == (1 if fast_math else 5)
