"""Attention's gradients, from the log-sum-exp that attention_forward.py saves.

Tensors are (batch, head, position, width). The weights are recomputed, and never stored.
"""

import math

import numpy as np
from attention_forward import attention_forward

import glasstile as gt
import glasstile.language as T

BY_ROWS = T.GemmWarpPolicy.FullRow


def attention_backward(batch, heads, length, width, causal, tile=(64, 64), stages=2, threads=128, dtype="float16"):
    """A block owns `tk` keys and walks over the queries, so only the queries' gradient needs atomics."""
    tq, tk = tile
    shape = (batch, heads, length, width)
    scale = 1 / math.sqrt(width)
    gain = math.log2(math.e) * scale
    band_rows = 32

    @T.macro
    def prepare(Out, dOut, Delta, dQSum):
        with T.Kernel(T.ceildiv(length, band_rows), heads, batch, threads=128) as (band, head, item):
            product = T.alloc_fragment((band_rows, width), "float32")
            delta = T.alloc_fragment((band_rows,), "float32")
            for i, j in T.Parallel(band_rows, width):
                row = band * band_rows + i
                product[i, j] = T.cast(Out[item, head, row, j], "float32") * dOut[item, head, row, j]
                dQSum[item, head, row, j] = 0
            T.reduce_sum(product, delta, dim=1)
            T.copy(delta, Delta[item, head, band * band_rows : (band + 1) * band_rows])

    @T.macro
    def accumulate(Q, K, V, LogMass, dOut, Delta, dQSum, dK, dV):
        with T.Kernel(T.ceildiv(length, tk), heads, batch, threads=threads) as (band, head, item):
            k = T.alloc_shared((tk, width), dtype)
            v = T.alloc_shared((tk, width), dtype)
            q = T.alloc_shared((tq, width), dtype)
            dout = T.alloc_shared((tq, width), dtype)
            log_mass = T.alloc_shared((tq,), "float32")
            delta = T.alloc_shared((tq,), "float32")
            dscore_staged = T.alloc_shared((tk, tq), dtype)
            dq_staged = T.alloc_shared((tq, width), "float32")
            score = T.alloc_fragment((tk, tq), "float32")  # a row for each key
            dweight = T.alloc_fragment((tk, tq), "float32")
            weight = T.alloc_fragment((tk, tq), dtype)
            dscore = T.alloc_fragment((tk, tq), dtype)
            dq = T.alloc_fragment((tq, width), "float32")
            dk = T.alloc_fragment((tk, width), "float32")
            dv = T.alloc_fragment((tk, width), "float32")

            T.copy(K[item, head, band * tk : (band + 1) * tk, :], k)
            T.copy(V[item, head, band * tk : (band + 1) * tk, :], v)
            T.clear(dk)
            T.clear(dv)
            first = band * tk // tq if causal else 0
            for step in T.Pipelined(first, T.ceildiv(length, tq), num_stages=stages):
                T.copy(Q[item, head, step * tq : (step + 1) * tq, :], q)
                T.gemm(k, q, score, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                T.copy(dOut[item, head, step * tq : (step + 1) * tq, :], dout)
                T.gemm(v, dout, dweight, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                T.copy(LogMass[item, head, step * tq : (step + 1) * tq], log_mass)
                for i, j in T.Parallel(tk, tq):
                    score[i, j] = T.exp2(score[i, j] * gain - log_mass[j])
                if causal or length % tk:
                    for i, j in T.Parallel(tk, tq):
                        last = step * tq + j if causal else length - 1
                        score[i, j] = T.if_then_else(band * tk + i <= last, score[i, j], 0)
                T.copy(Delta[item, head, step * tq : (step + 1) * tq], delta)
                for i, j in T.Parallel(tk, tq):
                    dscore[i, j] = score[i, j] * (dweight[i, j] - delta[j])  # `scale` is left until after the sums
                T.copy(score, weight)
                T.gemm(weight, dout, dv, policy=BY_ROWS)
                T.copy(dscore, dscore_staged)
                T.gemm(dscore_staged, k, dq, transpose_A=True, clear_accum=True)
                T.gemm(dscore, q, dk, policy=BY_ROWS)
                T.copy(dq, dq_staged)
                T.atomic_add(dQSum[item, head, step * tq : (step + 1) * tq, :], dq_staged)
            for i, j in T.Parallel(tk, width):
                k[i, j] = dk[i, j] * scale
            T.copy(dv, v)
            T.copy(k, dK[item, head, band * tk : (band + 1) * tk, :])
            T.copy(v, dV[item, head, band * tk : (band + 1) * tk, :])

    @T.macro
    def narrow(dQSum, dQ):
        with T.Kernel(T.ceildiv(length, band_rows), heads, batch, threads=128) as (band, head, item):
            for i, j in T.Parallel(band_rows, width):
                dQ[item, head, band * band_rows + i, j] = dQSum[item, head, band * band_rows + i, j] * scale

    @T.prim_func
    def attend_backward(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        Out: T.Tensor(shape, dtype),
        LogMass: T.Tensor(shape[:3], "float32"),
        dOut: T.Tensor(shape, dtype),
        Delta: T.Tensor(shape[:3], "float32"),  # working space, as is the next
        dQSum: T.Tensor(shape, "float32"),
        dV: T.Tensor(shape, dtype),
        dK: T.Tensor(shape, dtype),
        dQ: T.Tensor(shape, dtype),
    ):
        prepare(Out, dOut, Delta, dQSum)
        accumulate(Q, K, V, LogMass, dOut, Delta, dQSum, dK, dV)
        narrow(dQSum, dQ)

    return attend_backward


def check(target):
    rng = np.random.default_rng(0)
    q, k, v, dout = rng.standard_normal((4, 1, 1, 100, 64)).astype(np.float16)
    out, dq, dk, dv = np.full((4, *q.shape), np.nan, np.float16)
    log_mass, delta = np.full((2, 1, 1, 100), np.nan, np.float32)
    dq_sum = np.full(q.shape, np.nan, np.float32)
    gt.compile(attention_forward(*q.shape, causal=True), target=target)(q, k, v, out, log_mass)
    backward = gt.compile(attention_backward(*q.shape, causal=True), target=target)
    backward(q, k, v, out, log_mass, dout, delta, dq_sum, dv, dk, dq)

    q, k, v, dout = (each[0, 0].astype(float) for each in (q, k, v, dout))
    weight = np.exp(q @ k.T / 8) * np.tri(100)
    weight /= weight.sum(-1, keepdims=True)
    dweight = dout @ v.T
    dscore = weight * (dweight - (weight * dweight).sum(-1, keepdims=True)) / 8
    for actual, expected in ((out, weight @ v), (dq, dscore @ k), (dk, dscore.T @ q), (dv, weight.T @ dout)):
        np.testing.assert_allclose(actual[0, 0], expected, rtol=1e-2, atol=1e-2)


if __name__ == "__main__":
    check("auto")
    print("the results match the reference")
