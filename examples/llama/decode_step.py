"""The kernels that take a Llama-style model from one token to the next. `generate.py` runs them.

Each launch is a few microseconds long, so the weights are annotated constant: they load while the launch before ends.
"""

import math

import glasstile.language as T

BF16, F32, Scalar = "bfloat16", "float32", T.Tensor((1,), "int32")
MOST_MERGED = 8192  # values of attention that each block of a product merges for itself, which saves a launch


def silu(x):
    return x * T.sigmoid(x)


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
def add_product(H, W, X, rows, block):
    """X += W @ H, for one block's rows. The atomic saves waiting for a load: no other thread adds to that element."""
    y = T.alloc_fragment((rows,), F32)
    products(W, lambda i: block * rows + i, H, y)
    for i in T.Parallel(rows):
        T.atomic_add(X[block * rows + i], y[i])


@T.macro
def attend(q, k, v, seen, Part, LogMass, kv, part):
    """Attention of one group of heads to the first `seen` tokens of one part of the cache, and that part's weight."""
    (span, d), gain = k.shape, math.log2(math.e) / math.sqrt(k.shape[1])
    score, mix, peak, mass = (T.alloc_fragment(shape, F32) for shape in ((16, span), (16, d), (16,), (16,)))
    weight, share = T.alloc_shared((16, span), BF16), T.alloc_shared((16,), F32)
    T.gemm(q, k, score, transpose_B=True, clear_accum=True)
    for i, j in T.Parallel(16, span):
        score[i, j] = T.if_then_else(j < seen, score[i, j] * gain, -1e30)  # a part with no tokens gets no weight
    T.reduce_max(score, peak, dim=1)
    for i, j in T.Parallel(16, span):
        score[i, j] = T.exp2(score[i, j] - peak[i])
    T.reduce_sum(score, mass, dim=1)
    T.copy(score, weight)
    for i in T.Parallel(16):
        LogMass[kv, i, part], share[i] = peak[i] + T.log2(mass[i]), 1 / mass[i]  # rows past the group are dropped
    T.gemm(weight, v, mix, clear_accum=True)  # the slots that are not seen must be finite
    for i, j in T.Parallel(16, d):
        Part[kv, i, part, j] = mix[i, j] * share[i]


@T.macro
def merged(Part, LogMass, at):
    """Element `at` of the attention of all heads to the whole cache."""
    _, group, parts, d = Part.shape
    kv, i, j = at // d // group, at // d % group, at % d
    peak = max(LogMass[kv, i, part] for part in range(parts))
    shares = [T.exp2(LogMass[kv, i, part] - peak) for part in range(parts)]
    return sum(share * Part[kv, i, part, j] for part, share in enumerate(shares)) / sum(shares)


def layer(c, capacity, rows=4, span=128):
    """Five launches, or six for a wide model. A block takes `rows` rows of a matrix, or `span` cached tokens."""
    d, half, pairs, group, heads = c.head_dim, c.head_dim // 2, rows // 2, c.heads // c.kv_heads, c.heads
    width, parts = heads * d, -(-capacity // span)
    assert half % pairs == c.mlp % pairs == 0 and group <= 16
    Norm, Cache = T.Tensor((c.hidden,), BF16), T.Tensor((c.kv_heads, capacity, d), BF16)

    @T.prim_func
    def decode(
        X: T.Tensor((c.hidden,), F32), Pos: Scalar, Rope: T.Tensor((capacity, 2, half), F32), K: Cache, V: Cache,
        Norm1: Norm, Wqkv: T.Tensor(((heads + 2 * c.kv_heads) * d, c.hidden), BF16),
        Wo: T.Tensor((c.hidden, width), BF16), Norm2: Norm, Wup: T.Tensor((2 * c.mlp, c.hidden), BF16),
        Wdown: T.Tensor((c.hidden, c.mlp), BF16),
    ):  # fmt: skip
        T.annotate_constant(Rope, Norm1, Wqkv, Wo, Norm2, Wup, Wdown)
        Q = T.alloc_global((c.kv_heads, group, d), BF16)
        Part, LogMass = (
            T.alloc_global((c.kv_heads, group, parts, d), F32),
            T.alloc_global((c.kv_heads, group, parts), F32),
        )
        H = T.alloc_global((c.mlp,), F32)
        with T.Kernel(half // pairs, heads + 2 * c.kv_heads, threads=128, name="qkv") as (part, head):
            y, pos = T.alloc_shared((rows,), F32), Pos[0]
            cos, sin = T.alloc_fragment((2, pairs), F32), T.alloc_fragment((2, pairs), F32)
            for side, i in T.Parallel(2, pairs):  # here they load beside the weights
                cos[side, i], sin[side, i] = Rope[pos, 0, part * pairs + i], Rope[pos, 1, part * pairs + i]
            products(Wqkv, lambda i: head * d + i // pairs * half + part * pairs + i % pairs, X, y, Norm1, c.eps)
            for side, i in T.Parallel(2, pairs):
                j, mine = part * pairs + i, y[side * pairs + i]
                turned = mine * cos[side, i] + (2 * side - 1) * y[(1 - side) * pairs + i] * sin[side, i]
                if head < heads:
                    Q[head // group, head % group, side * half + j] = turned
                elif head < heads + c.kv_heads:
                    K[head - heads, pos, side * half + j] = turned
                else:
                    V[head - heads - c.kv_heads, pos, side * half + j] = mine
        with T.Kernel(parts, c.kv_heads, threads=256, name="attend") as (part, kv):
            q, k, v = (T.alloc_shared((count, d), BF16) for count in (16, span, span))
            T.copy(Q[kv, 0:16, :], q)  # rows past the group read as zero
            T.copy(K[kv, part * span, 0], k)
            T.copy(V[kv, part * span, 0], v)
            attend(q, k, v, Pos[0] + 1 - part * span, Part, LogMass, kv, part)
        if width * parts <= MOST_MERGED:
            with T.Kernel(T.ceildiv(c.hidden, 2 * rows), threads=256, name="out") as block:
                mix = T.alloc_shared((width,), F32)
                for j in T.Parallel(width):
                    mix[j] = merged(Part, LogMass, j)
                add_product(mix, Wo, X, 2 * rows, block)
        else:
            A = T.alloc_global((width,), F32)
            with T.Kernel(heads, threads=d, name="merge") as head:
                for j in T.Parallel(d):
                    A[head * d + j] = merged(Part, LogMass, head * d + j)
            with T.Kernel(T.ceildiv(c.hidden, rows), threads=256, name="out") as block:
                add_product(A, Wo, X, rows, block)
        with T.Kernel(c.mlp // pairs, threads=128, name="gate") as block:
            y = T.alloc_shared((rows,), F32)
            products(Wup, lambda i: i // pairs * c.mlp + block * pairs + i % pairs, X, y, Norm2, c.eps)
            for i in T.Parallel(pairs):
                H[block * pairs + i] = silu(y[i]) * y[pairs + i]
        with T.Kernel(T.ceildiv(c.hidden, rows), threads=256 if c.mlp > 1024 else 128, name="down") as block:
            add_product(H, Wdown, X, rows, block)

    return decode
