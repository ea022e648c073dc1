"""The kernels that take a Llama-style model from one token to the next. `generate.py` runs them.

Each launch is a few microseconds long, so the weights are annotated constant: they load while the launch before ends.
"""

import math

import glasstile.language as T

BF16, F32, Scalar = "bfloat16", "float32", T.Tensor((1,), "int32")


def embed(c):
    @T.prim_func
    def lookup(Token: Scalar, Table: T.Tensor((c.vocab, c.hidden), BF16), X: T.Tensor((c.hidden,), F32)):
        with T.Kernel(1, threads=256):
            T.copy(Table[Token[0], :], X)

    return lookup


@T.macro
def products(W, row_of, X, out, Gain=None, eps=0.0):
    """out[i] = W[row_of(i)] . X. With a `Gain`, X is RMS-normalised: the scale comes last, so no load waits for it."""
    rows, depth, threads = out.shape[0], X.shape[0], T.get_thread_extent()
    terms, total = T.alloc_fragment((rows, depth), F32), T.alloc_fragment((rows,), F32)
    x, squares, energy = (T.alloc_fragment((count,), F32) for count in (depth, depth, 1))
    if depth % (8 * threads) == 0:  # a thread holds its columns of every row, so a block reads X once
        T.annotate_layout({terms: T.Fragment((rows, depth), forward_thread_fn=lambda i, j: j // 8 % threads)})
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
def add_product(H, W, X, rows, name):
    with T.Kernel(T.ceildiv(X.shape[0], rows), threads=256 if H.shape[0] > 1024 else 128, name=name) as block:
        y = T.alloc_shared((rows,), F32)
        products(W, lambda i: block * rows + i, H, y)
        for i in T.Parallel(rows):
            X[block * rows + i] += y[i]


@T.macro
def attend(Q, K, V, Pos, A, span):
    """Each block takes `span` cached tokens of one group of heads, and a second launch merges their results."""
    (kv_heads, group, d), splits = Q.shape, K.shape[1] // span
    Part, Mass = (T.alloc_global((kv_heads, group, splits, count), F32) for count in (d, 2))
    with T.Kernel(splits, kv_heads, threads=128, name="attend") as (part, kv):
        q, weight, k, v = (T.alloc_shared(shape, BF16) for shape in ((16, d), (16, span), (span, d), (span, d)))
        score, mix, peak, mass = (T.alloc_fragment(shape, F32) for shape in ((16, span), (16, d), (16,), (16,)))
        pos, gain = Pos[0], math.log2(math.e) / math.sqrt(d)
        if part * span <= pos:
            T.copy(Q[kv, 0:16, :], q)  # rows past the group read as zero
            T.copy(K[kv, part * span, 0], k)
            T.copy(V[kv, part * span, 0], v)  # slots past `pos` must be finite
            T.gemm(q, k, score, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(16, span):
                score[i, j] = T.if_then_else(part * span + j <= pos, score[i, j] * gain, -T.infinity(F32))
            T.reduce_max(score, peak, dim=1)
            for i, j in T.Parallel(16, span):
                score[i, j] = T.exp2(score[i, j] - peak[i])
            T.reduce_sum(score, mass, dim=1)
            T.copy(score, weight)
            for i in T.Parallel(16):
                Mass[kv, i, part, 0], Mass[kv, i, part, 1] = peak[i], mass[i]
            T.gemm(weight, v, mix, clear_accum=True)
            T.copy(mix, Part[kv, 0:16, part, :])
    with T.Kernel(group, kv_heads, threads=d, name="merge") as (i, kv):
        j, last = T.get_thread_binding(), Pos[0] // span
        peaks = [T.if_then_else(s <= last, Mass[kv, i, s, 0], -T.infinity(F32)) for s in range(splits)]
        shares = [T.exp2(each - max(peaks)) for each in peaks]
        total = sum(w * Mass[kv, i, T.min(s, last), 1] for s, w in enumerate(shares))
        A[(kv * group + i) * d + j] = sum(w * Part[kv, i, T.min(s, last), j] for s, w in enumerate(shares)) / total


def layer(c, capacity, rows=4, span=64):
    """Six launches. A block takes `rows` rows of a matrix."""
    d, half, pairs, group, heads = c.head_dim, c.head_dim // 2, rows // 2, c.heads // c.kv_heads, c.heads
    assert capacity % span == half % pairs == c.mlp % pairs == 0 and group <= 16
    Norm, Cache = T.Tensor((c.hidden,), BF16), T.Tensor((c.kv_heads, capacity, d), BF16)

    @T.prim_func
    def decode(
        X: T.Tensor((c.hidden,), F32), Pos: Scalar, Rope: T.Tensor((capacity, 2, half), F32), K: Cache, V: Cache,
        Norm1: Norm, Wqkv: T.Tensor(((heads + 2 * c.kv_heads) * d, c.hidden), BF16),
        Wo: T.Tensor((c.hidden, heads * d), BF16), Norm2: Norm, Wup: T.Tensor((2 * c.mlp, c.hidden), BF16),
        Wdown: T.Tensor((c.hidden, c.mlp), BF16),
    ):  # fmt: skip
        T.annotate_constant(Rope, Norm1, Wqkv, Wo, Norm2, Wup, Wdown)
        Q = T.alloc_global((c.kv_heads, group, d), BF16)
        A, H = T.alloc_global((heads * d,), F32), T.alloc_global((c.mlp,), F32)
        with T.Kernel(half // pairs, heads + 2 * c.kv_heads, threads=128, name="qkv") as (part, head):
            y, pos = T.alloc_shared((rows,), F32), Pos[0]
            products(Wqkv, lambda i: head * d + i // pairs * half + part * pairs + i % pairs, X, y, Norm1, c.eps)
            for side, i in T.Parallel(2, pairs):
                j, mine = part * pairs + i, y[side * pairs + i]
                turned = mine * Rope[pos, 0, j] + (2 * side - 1) * y[(1 - side) * pairs + i] * Rope[pos, 1, j]
                if head < heads:
                    Q[head // group, head % group, side * half + j] = turned
                elif head < heads + c.kv_heads:
                    K[head - heads, pos, side * half + j] = turned
                else:
                    V[head - heads - c.kv_heads, pos, side * half + j] = mine
        attend(Q, K, V, Pos, A, span)
        add_product(A, Wo, X, rows, "out")
        with T.Kernel(c.mlp // pairs, threads=128, name="gate") as block:
            y = T.alloc_shared((rows,), F32)
            products(Wup, lambda i: i // pairs * c.mlp + block * pairs + i % pairs, X, y, Norm2, c.eps)
            for i in T.Parallel(pairs):
                H[block * pairs + i] = y[i] * T.sigmoid(y[i]) * y[pairs + i]
        add_product(H, Wdown, X, rows, "down")

    return decode
