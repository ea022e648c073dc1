"""Attention's forward pass for training, which also saves each row's log-sum-exp for attention_backward.py.

Tensors are (batch, head, position, width).
"""

import math

import numpy as np
from running_softmax import advance_softmax, start_softmax

import glasstile as gt
import glasstile.language as T

BY_ROWS = T.GemmWarpPolicy.FullRow


def attention_forward(batch, heads, length, width, causal, tile=(64, 64), stages=2, threads=128, dtype="float16"):
    tq, tk = tile
    shape = (batch, heads, length, width)
    gain = math.log2(math.e) / math.sqrt(width)

    @T.prim_func
    def attend(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        Out: T.Tensor(shape, dtype),
        LogMass: T.Tensor(shape[:3], "float32"),  # to base 2
    ):
        with T.Kernel(T.ceildiv(length, tq), heads, batch, threads=threads) as (band, head, item):
            q = T.alloc_shared((tq, width), dtype)
            k = T.alloc_shared((tk, width), dtype)
            v = T.alloc_shared((tk, width), dtype)
            score = T.alloc_fragment((tq, tk), "float32")
            weight = T.alloc_fragment((tq, tk), dtype)
            mix = T.alloc_fragment((tq, width), "float32")
            peak = T.alloc_fragment((tq,), "float32")
            mass = T.alloc_fragment((tq,), "float32")
            shrink = T.alloc_fragment((tq,), "float32")
            added = T.alloc_fragment((tq,), "float32")

            T.copy(Q[item, head, band * tq : (band + 1) * tq, :], q)
            start_softmax(mix, peak, mass)
            visible = T.min(length, (band + 1) * tq) if causal else length
            for step in T.Pipelined(T.ceildiv(visible, tk), num_stages=stages):
                T.copy(K[item, head, step * tk : (step + 1) * tk, :], k)
                for i, j in T.Parallel(tq, tk):
                    last = band * tq + i if causal else length - 1
                    score[i, j] = T.if_then_else(step * tk + j <= last, 0, -T.infinity("float32"))
                T.gemm(q, k, score, transpose_B=True, policy=BY_ROWS)
                advance_softmax(score, mix, peak, mass, shrink, added, gain)
                T.copy(score, weight)
                T.copy(V[item, head, step * tk : (step + 1) * tk, :], v)
                T.gemm(weight, v, mix, policy=BY_ROWS)
            for i, j in T.Parallel(tq, width):
                mix[i, j] /= mass[i]
            T.copy(mix, q)
            T.copy(q, Out[item, head, band * tq : (band + 1) * tq, :])
            for i in T.Parallel(tq):
                LogMass[item, head, band * tq + i] = T.log2(mass[i]) + peak[i] * gain

    return attend


def check(target):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 100, 64)).astype(np.float16)
    out, log_mass = gt.compile(attention_forward(*q.shape, causal=False), out_idx=[3, 4], target=target)(q, k, v)
    weight = np.exp(q.astype(float) @ k.swapaxes(-1, -2) / 8)
    np.testing.assert_allclose(out, weight / weight.sum(-1, keepdims=True) @ v, rtol=1e-2, atol=5e-3)
    np.testing.assert_allclose(log_mass, np.log2(weight.sum(-1)), atol=1e-3)


if __name__ == "__main__":
    check("auto")
    print("the results match the reference")
