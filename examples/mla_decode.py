"""One decoding step of multi-head latent attention. All heads share one cache, whose latents are keys and values.

A small batch has too few blocks for the chip, so each sequence is split, and a second launch merges the parts.
"""

import math

import numpy as np

import glasstile as gt
import glasstile.language as T

MULTIPROCESSORS = 132  # of an H100
LEAST_STEPS = 4  # of a part, to repay loading the queries and storing the result
HEADROOM = 8  # weights may grow to 2 ** HEADROOM before their row is rescaled


def mla_decode(batch, heads, length, latent=512, rope=64, tile=(64, 64), stages=2, threads=256, splits=None):
    th, tk = tile
    gain = math.log2(math.e) / math.sqrt(latent + rope)
    by_columns = T.GemmWarpPolicy.FullCol  # no warpgroup has the registers for a whole row of the result
    bands, steps = math.ceil(heads / th), math.ceil(length / tk)
    splits = splits or max(min(MULTIPROCESSORS // (bands * batch), steps // LEAST_STEPS), 1)
    span = math.ceil(steps / splits)
    splits = math.ceil(steps / span)  # so that no part is empty

    @T.macro
    def attend_to_parts(Q, QRope, Cache, KRope, Parts, LogMass):
        with T.Kernel(bands, splits, batch, threads=threads) as (band, part, item):
            q = T.alloc_shared((th, latent), "float16")
            q_rope = T.alloc_shared((th, rope), "float16")
            cached = T.alloc_shared((tk, latent), "float16")
            k_rope = T.alloc_shared((tk, rope), "float16")
            weight = T.alloc_shared((th, tk), "float16")
            score = T.alloc_fragment((th, tk), "float32")
            mix = T.alloc_fragment((th, latent), "float32")
            top, peak, shrink, added, mass = (T.alloc_fragment((th,), "float32") for _ in range(5))

            T.copy(Q[item, band * th : (band + 1) * th, :], q)
            T.copy(QRope[item, band * th : (band + 1) * th, :], q_rope)
            T.clear(mix)
            T.clear(mass)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(T.min(span, steps - part * span), num_stages=stages):
                start = (part * span + step) * tk
                T.copy(Cache[item, start : start + tk, :], cached)
                T.copy(KRope[item, start : start + tk, :], k_rope)
                T.gemm(q, cached, score, transpose_B=True, policy=by_columns, clear_accum=True)
                T.gemm(q_rope, k_rope, score, transpose_B=True, policy=by_columns)
                if length % tk:
                    for i, j in T.Parallel(th, tk):
                        score[i, j] = T.if_then_else(start + j < length, score[i, j], -T.infinity("float32"))
                T.reduce_max(score, top, dim=1)
                for i in T.Parallel(th):  # the peak lags behind the maximum, so that few steps rescale `mix`
                    top[i] = T.if_then_else(top[i] * gain > peak[i] + HEADROOM, top[i] * gain, peak[i])
                    shrink[i] = T.exp2(peak[i] - top[i])
                    peak[i] = top[i]
                for i, j in T.Parallel(th, tk):
                    score[i, j] = T.exp2(score[i, j] * gain - peak[i])
                T.reduce_sum(score, added, dim=1)
                for i in T.Parallel(th):
                    mass[i] = mass[i] * shrink[i] + added[i]
                T.copy(score, weight)
                for i, j in T.Parallel(th, latent):
                    if shrink[i] != 1:
                        mix[i, j] *= shrink[i]
                T.gemm(weight, cached, mix, policy=by_columns)
            for i, j in T.Parallel(th, latent):
                mix[i, j] /= mass[i]
            T.copy(mix, q)
            T.copy(q, Parts[item * splits + part, band * th : (band + 1) * th, :])
            if splits > 1:
                for i in T.Parallel(th):
                    LogMass[item, band * th + i, part] = T.log2(mass[i]) + peak[i]

    @T.macro
    def merge_parts(Parts, LogMass, Out):
        with T.Kernel(heads, batch, threads=128) as (head, item):
            mix = T.alloc_fragment((latent,), "float32")
            top = T.alloc_var("float32", init=-T.infinity("float32"))
            mass = T.alloc_var("float32", init=0)
            for part in T.unroll(splits):
                top = T.max(top, LogMass[item, head, part])
            T.clear(mix)
            for part in T.unroll(splits):
                share = T.exp2(LogMass[item, head, part] - top)
                mass += share
                for j in T.Parallel(latent):
                    mix[j] += share * Parts[item * splits + part, head, j]
            for j in T.Parallel(latent):
                Out[item, head, j] = mix[j] / mass

    @T.prim_func
    def attend_to_latents(
        Q: T.Tensor((batch, heads, latent), "float16"),
        QRope: T.Tensor((batch, heads, rope), "float16"),
        Cache: T.Tensor((batch, length, latent), "float16"),
        KRope: T.Tensor((batch, length, rope), "float16"),
        Out: T.Tensor((batch, heads, latent), "float16"),
    ):
        if splits == 1:
            attend_to_parts(Q, QRope, Cache, KRope, Out, None)
        else:
            Parts = T.alloc_global((batch * splits, heads, latent), "float16")
            LogMass = T.alloc_global((batch, heads, splits), "float32")  # to base 2
            attend_to_parts(Q, QRope, Cache, KRope, Parts, LogMass)
            merge_parts(Parts, LogMass, Out)

    return attend_to_latents


def check(target):
    rng = np.random.default_rng(0)
    q, q_rope = (rng.standard_normal((1, 48, width)).astype(np.float16) for width in (128, 32))
    cache, k_rope = (rng.standard_normal((1, 80, width)).astype(np.float16) for width in (128, 32))
    k_rope[:, 40:] *= 10  # so that some rows outgrow their peak, and others do not
    score = q[0].astype(float) @ cache[0].T + q_rope[0].astype(float) @ k_rope[0].T
    weight = np.exp(score / math.sqrt(160))
    for splits in (1, 2):
        out = np.full_like(q, np.nan)
        kernel = gt.compile(mla_decode(1, 48, 80, 128, 32, tile=(64, 32), splits=splits), target=target)
        kernel(q, q_rope, cache, k_rope, out)
        np.testing.assert_allclose(out[0], weight / weight.sum(-1, keepdims=True) @ cache[0], rtol=1e-2, atol=5e-3)


if __name__ == "__main__":
    check("auto")
    print("the results match the reference")
