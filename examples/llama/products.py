"""A block's rows of a matrix-vector product, and how many it takes."""

import math
from typing import NamedTuple

import glasstile.language as T

BF16, F32, Scalar = "bfloat16", "float32", T.Tensor((1,), "int32")
OPTIONS = {"gt.fast_math": True, "gt.wgmma": False}  # exact divisions and wgmma's fences lengthen these short launches


class Tiling(NamedTuple):
    rows: int  # of a block
    threads: int
    lanes: int  # the threads that share a row
    eager: bool = False  # the next launch may start, and load its weights, before this one's input is there
    resident: int = 1  # registers are left for so many blocks on a multiprocessor


def is_narrow(c):
    """Whether latency decides the time of its launches, and not bandwidth."""
    return c.hidden <= 1024


def tilings(c, rows=None):
    """Return the tilings of a layer's four products and the logits. The simulator is quicker with many `rows`.

    They are the best found on an H200 for the shapes of SmolLM2-135M and Llama-3.2-1B.
    """
    if is_narrow(c):
        best = (16, 512, 32), (9, 288, 32, True), (16, 256, 32), (1, 192, 192, True), (16, 128, 16)
    else:
        qkv, gate = (4, 128, 128, True, 6), (4, 128, 128, True, 5)
        best = qkv, (16, 512, 128, True), gate, (4, 512, 512, True, 2), (4, 128, 128)
    return [Tiling(rows, 128, 32, *each[3:4]) if rows else Tiling(*each) for each in best]


@T.macro
def begin(tiling):
    T.annotate_min_blocks_per_sm(tiling.resident)
    if tiling.eager:
        T.pdl_trigger()


@T.macro
def products(W, row_of, X, out, lanes, Gain=None, eps=0.0):
    """out[i] = W[row_of(i)] . X. With a `Gain`, X is RMS-normalised: the scale comes last, so no load waits for it."""
    rows, depth, abreast = out.shape[0], X.shape[0], T.get_thread_extent() // lanes
    terms, total = T.alloc_fragment((rows, depth), F32), T.alloc_fragment((rows,), F32)
    x, squares, energy = (T.alloc_fragment((count,), F32) for count in (depth, depth, 1))
    if depth % lanes == rows % abreast == 0:  # vectors that divide a row, so that no thread needs a guard
        wide = math.gcd(8, depth // lanes)
        spread = T.Fragment((rows, depth), forward_thread_fn=lambda i, j: i % abreast * lanes + j // wide % lanes)
        T.annotate_layout({terms: spread})
    for j in T.Parallel(depth):
        x[j], squares[j] = X[j] if Gain is None else X[j] * Gain[j], X[j] * X[j]
    for i, j in T.Parallel(rows, depth):
        terms[i, j] = W[row_of(i), j] * x[j]
    T.reduce_sum(terms, total, dim=1)
    if Gain is not None:
        T.reduce_sum(squares, energy, dim=0)
    for i in T.Parallel(rows):
        out[i] = total[i] if Gain is None else total[i] * T.rsqrt(energy[0] * (1 / depth) + eps)


@T.macro
def add_product(H, W, X, tiling, block):
    """X += W @ H, for one block's rows. The atomic saves waiting for a load: no other thread adds to that element."""
    y = T.alloc_fragment((tiling.rows,), F32)
    products(W, lambda i: block * tiling.rows + i, H, y, tiling.lanes)
    for i in T.Parallel(tiling.rows):
        T.atomic_add(X[block * tiling.rows + i], y[i])
