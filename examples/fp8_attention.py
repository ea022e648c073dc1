"""Attention's forward pass in fp8, with one scale for each head of Q, K and V.

Tensors are (batch, head, position, width). wgmma sums 8-bit operands only along their last dimension, so a first
launch transposes V.
"""

import math

import ml_dtypes
import numpy as np

import glasstile as gt
import glasstile.language as T

FP8 = "float8_e4m3fn"
RANGE = 256  # the weights are multiplied by it, so that small ones do not vanish in fp8


def key_at(j):
    """A thread holds columns 0, 1, 8 and 9 of the scores, but must give columns 0 to 3 of an 8-bit operand.

    A sum may take its terms in any order. With both the weights and V in this one, no weight changes threads.
    """
    return j // 16 * 16 + j % 4 // 2 * 8 + j % 16 // 4 * 2 + j % 2


def fp8_attention(batch, heads, length, width, causal, tile=(128, 128), stages=2, threads=256):
    tq, tk = tile
    assert tk % 32 == 0
    shape, padded = (batch, heads, length, width), math.ceil(length / 128) * 128
    by_rows = T.GemmWarpPolicy.FullRow

    @T.macro
    def transpose(V, Turned):
        with T.Kernel(padded // 128, heads, batch, threads=256) as (band, head, item):
            v = T.alloc_shared((128, width), FP8)
            T.copy(V[item, head, band * 128 : (band + 1) * 128, :], v)
            for i, j in T.Parallel(width, 128):
                Turned[item, head, i, band * 128 + j] = v[key_at(j), i]

    @T.macro
    def attend(Q, K, Turned, Scales, Out):
        with T.Kernel(T.ceildiv(length, tq), heads, batch, threads=threads) as (band, head, item):
            q = T.alloc_shared((tq, width), FP8)
            k = T.alloc_shared((tk, width), FP8)
            v = T.alloc_shared((width, tk), FP8)
            score = T.alloc_fragment((tq, tk), "float32")
            weight = T.alloc_fragment((tq, tk), FP8)
            mix = T.alloc_fragment((tq, width), "float32")
            top, peak, shrink, added, mass = (T.alloc_fragment((tq,), "float32") for _ in range(5))
            gain = Scales[0, item, head] * Scales[1, item, head] * (math.log2(math.e) / math.sqrt(width))

            T.copy(Q[item, head, band * tq : (band + 1) * tq, :], q)
            T.clear(mix)
            T.clear(mass)
            T.fill(peak, -T.infinity("float32"))
            visible = T.min(length, (band + 1) * tq) if causal else length
            for step in T.Pipelined(T.ceildiv(visible, tk), num_stages=stages):
                T.copy(K[item, head, step * tk : (step + 1) * tk, :], k)
                T.copy(Turned[item, head, :, step * tk : (step + 1) * tk], v)
                T.gemm(q, k, score, transpose_B=True, policy=by_rows, clear_accum=True)
                for i, j in T.Parallel(tq, tk):
                    last = band * tq + i if causal else length - 1
                    score[i, j] = T.if_then_else(step * tk + j <= last, score[i, j], -T.infinity("float32"))
                T.reduce_max(score, top, dim=1)
                for i in T.Parallel(tq):
                    top[i] = T.max(top[i] * gain - math.log2(RANGE), peak[i])
                    shrink[i] = T.exp2(peak[i] - top[i])
                    peak[i] = top[i]
                for i, j in T.Parallel(tq, tk):
                    score[i, j] = T.exp2(score[i, j] * gain - peak[i])
                T.reduce_sum(score, added, dim=1)
                for i in T.Parallel(tq):
                    mass[i] = mass[i] * shrink[i] + added[i]
                for i, j in T.Parallel(tq, width):
                    mix[i, j] *= shrink[i]
                for i, j in T.Parallel(tq, tk):
                    weight[i, j] = score[i, key_at(j)]
                T.gemm(weight, v, mix, transpose_B=True, policy=by_rows)
            for i in T.Parallel(tq):
                shrink[i] = Scales[2, item, head] / mass[i]
            for i, j in T.Parallel(tq, width):
                Out[item, head, band * tq + i, j] = mix[i, j] * shrink[i]

    @T.prim_func
    def attend_in_fp8(
        Q: T.Tensor(shape, FP8),
        K: T.Tensor(shape, FP8),
        V: T.Tensor(shape, FP8),
        Scales: T.Tensor((3, batch, heads), "float32"),  # positive: what Q, K and V are to be multiplied by
        Out: T.Tensor(shape, "float16"),
    ):
        Turned = T.alloc_global((batch, heads, width, padded), FP8)
        transpose(V, Turned)
        attend(Q, K, Turned, Scales, Out)

    return attend_in_fp8


def check(target):
    rng = np.random.default_rng(0)
    q, k, v = operands = (rng.standard_normal((3, 1, 2, 150, 64)) * 4).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.uniform(0.2, 0.3, (3, 1, 2)).astype(np.float32)
    wide_q, wide_k, wide_v = operands.astype(float) * scales[..., None, None]
    for causal in (False, True):
        out = np.full(q.shape, np.nan, np.float16)
        gt.compile(fp8_attention(*q.shape, causal, (64, 64), threads=128), target=target)(q, k, v, scales, out)
        weight = np.exp(wide_q @ wide_k.swapaxes(-1, -2) / 8) * (np.tri(150) if causal else 1)
        weight /= weight.sum(-1, keepdims=True)
        assert (abs(out - weight @ wide_v) <= weight @ abs(wide_v) / 16 + 2e-3).all()  # a weight keeps 4 bits
        assert np.linalg.norm(out - weight @ wide_v) < 0.03 * np.linalg.norm(weight @ wide_v)


if __name__ == "__main__":
    check("auto")
    print("the results match the reference")
