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


def tilings(c, rows=None):
    """Return each product's tiling, as measured on an H200. The simulator is quicker with many `rows`."""
    if c.hidden <= 1024:  # latency decides, so a thread takes few weights
        sizes = {"qkv": (8, 256, 32), "out": (9, 288, 32), "gate": (8, 256, 32), "down": (4, 256, 64)}
        sizes["logits"] = 16, 128, 32
    else:  # bandwidth decides, so a thread holds its columns of several rows
        sizes = {"qkv": (4, 128, 128), "out": (4, 256, 256), "gate": (4, 128, 128), "down": (2, 256, 256)}
        sizes["logits"] = 4, 128, 128
    return {name: Tiling(rows, 128, 32) if rows else Tiling(*each) for name, each in sizes.items()}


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
