"""C = A @ W.T with 4-bit weights (zero at 8, scaled by group) that `prepack` has laid out for the tensor cores.

A thread multiplies columns 2q and 2q + 1 of every eight, for q from 0 to 3. `place` gives it whole words of those, with
each pair 16 bits apart, so that one wide load and one `lop3` a pair unpack them. int4_matmul.py needs no prepacking.
"""

import numpy as np

import glasstile as gt
import glasstile.language as T

GROUP, PANEL = 128, 64  # the columns of W that share a scale, and those that are packed together
TILINGS = {  # by the most rows of A: the tile, the stages and the threads, as predicted for 28672 x 8192 on Hopper
    8: ((8, 64, 256), 4, 128),
    16: ((16, 64, 256), 3, 128),
    32: ((32, 128, 256), 3, 256),
    64: ((64, 128, 128), 4, 256),
    128: ((128, 128, 128), 4, 256),
    192: ((192, 128, 64), 4, 256),
    256: ((256, 128, 64), 4, 256),
    384: ((192, 128, 64), 4, 256),
    None: ((256, 128, 64), 4, 256),
}


def place(n, k):
    """Return the index of the word that holds W[n, k], and the weight's lowest bit in it."""
    line, lane = n // 16 * 4 + n // 2 % 4, n % 2 * 4 + k // 2 % 4  # eight lanes read a line of 128 bytes
    return (k // PANEL, line, lane * 4 + k // 32 % 2 * 2 + n // 8 % 2), k // 8 % 4 * 4 + k % 2 * 16


def prepack(nibbles, scale):
    """Take weights from 0 to 15 of shape (cols, depth), and scales of shape (cols, depth // GROUP)."""
    cols, depth = nibbles.shape
    words = np.zeros((depth // PANEL, cols // 4, 32), np.uint32)
    for n, k in np.ndindex(16, PANEL):
        (_, line, word), shift = place(n, k)
        words[:, line::4, word] |= nibbles[n::16, k::PANEL].T.astype(np.uint32) << shift
    return words.view(np.int32), np.ascontiguousarray(scale.T)


def int4_linear(rows, cols, depth, tile=(64, 128, 128), stages=4, threads=256, dtype="float16"):
    tm, tn, tk = tile
    assert cols % 16 == depth % GROUP == tk % PANEL == 0 and max(tk, GROUP) % min(tk, GROUP) == 0

    @T.prim_func
    def quantized_linear(
        A: T.Tensor((rows, depth), dtype),
        W: T.Tensor((depth // PANEL, cols // 4, 32), "int32"),
        Scale: T.Tensor((depth // GROUP, cols), dtype),
        C: T.Tensor((rows, cols), dtype),
    ):
        with T.Kernel(T.ceildiv(cols, tn), T.ceildiv(rows, tm), threads=threads) as (col, row):
            a = T.alloc_shared((tm, tk), dtype)
            words = T.alloc_shared((tk // PANEL, tn // 4, 32), "int32")
            scale = T.alloc_shared((T.ceildiv(tk, GROUP), tn), dtype)
            w, total = T.alloc_fragment((tn, tk), dtype), T.alloc_fragment((tm, tn), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(depth, tk), num_stages=stages):
                T.copy(W[step * (tk // PANEL), col * (tn // 4), 0], words)
                T.copy(Scale[step * tk // GROUP, col * tn], scale)
                T.copy(A[row * tm, step * tk], a)
                for n, k in T.Parallel(tn, tk):
                    index, shift = place(n, k)
                    w[n, k] = T.cast((words[index] >> shift & 15) - 8, dtype) * scale[k // GROUP, n]
                T.gemm(a, w, total, transpose_B=True)
            T.copy(total, C[row * tm, col * tn])

    return quantized_linear


def any_batch(cols, depth, dtype="float16"):
    """One kernel that takes the tiling for its number of rows."""
    m = T.dynamic("m")
    variants = TILINGS.items()
    return gt.dispatch([({"m": most} if most else {}, int4_linear(m, cols, depth, *t, dtype)) for most, t in variants])


def check(target):
    rng = np.random.default_rng(0)
    nibbles, scale = rng.integers(0, 16, (144, 384)), rng.uniform(0.05, 0.2, (144, 3)).astype(np.float16)
    weights = (nibbles - 8.0) * scale.repeat(GROUP, 1)
    kernel = gt.compile(any_batch(144, 384), target=target)
    for rows in (1, 200):
        a = rng.standard_normal((rows, 384)).astype(np.float16)
        c = np.full((rows, 144), np.nan, np.float16)
        kernel(a, *prepack(nibbles, scale), c)
        np.testing.assert_allclose(c, a.astype(float) @ weights.T, rtol=1e-2, atol=5e-2)


if __name__ == "__main__":
    check("auto")
    print("the results match the reference")
