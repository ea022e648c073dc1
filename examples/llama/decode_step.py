"""The kernels that take a Llama-style model from one token to the next. `generate.py` runs them.

Each launch is a few microseconds long, so the weights are annotated constant: they load while the launch before ends.
"""

import math

from products import BF16, F32, OPTIONS, Scalar, add_product, begin, is_narrow, products, tilings

import glasstile.language as T

MOST_MERGED = 32768  # bytes of attention that each block of a product merges for itself, which saves a launch


def silu(x):
    return x * T.sigmoid(x)


def embed(c, capacity):
    """It also looks up the position's rotation, which saves each layer a load that waits for another."""
    Angles = T.Tensor((2, c.head_dim // 2), F32)

    @T.prim_func
    def lookup(
        Token: Scalar, Pos: Scalar, Table: T.Tensor((c.vocab, c.hidden), BF16),
        Rope: T.Tensor((capacity, 2, c.head_dim // 2), F32), X: T.Tensor((c.hidden,), F32), Turn: Angles,
    ):  # fmt: skip
        with T.Kernel(2, threads=256) as block:
            if block == 0:
                T.copy(Table[Token[0], :], X)
            else:
                T.copy(Rope[Pos[0], :, :], Turn)

    return lookup


@T.macro
def attend(q, k, v, seen, Part, LogMass, kv, part):
    """Attention of one group of heads to the first `seen` tokens of one part of the cache, and that part's weight."""
    (span, d), gain = k.shape, math.log2(math.e) / math.sqrt(k.shape[1])
    score, mix, peak, mass = (T.alloc_fragment(shape, F32) for shape in ((16, span), (16, d), (16,), (16,)))
    weight = T.alloc_shared((16, span), BF16)
    T.gemm(q, k, score, transpose_B=True, clear_accum=True)
    for i, j in T.Parallel(16, span):
        score[i, j] = T.if_then_else(j < seen, score[i, j] * gain, -1e30)  # a part with no tokens gets no weight
    T.reduce_max(score, peak, dim=1)
    for i, j in T.Parallel(16, span):
        score[i, j] = T.exp2(score[i, j] - peak[i])
    T.copy(score, weight)
    T.reduce_sum(score, mass, dim=1)
    T.gemm(weight, v, mix, clear_accum=True)  # the slots that are not seen must be finite
    for i, j in T.Parallel(16, d):
        Part[kv, i, part, j] = mix[i, j] / mass[i]  # rows past the group are dropped
    for i in T.Parallel(16):
        LogMass[kv, i, part] = peak[i] + T.log2(mass[i])


@T.macro
def merged(Part, LogMass, head, j):
    """Element `j` of a head's attention to the whole cache."""
    _, group, parts, _ = Part.shape
    masses = [LogMass[head // group, head % group, part] for part in range(parts)]
    shares = [T.exp2(each - max(masses)) for each in masses]
    return sum(share * Part[head // group, head % group, part, j] for part, share in enumerate(shares)) / sum(shares)


def layer(c, capacity, rows=None):
    """Five launches, or six for a long cache. A block takes some rows of a matrix, or `span` cached tokens."""
    d, half, group, heads = c.head_dim, c.head_dim // 2, c.heads // c.kv_heads, c.heads
    qkv, out, gate, down, _ = tilings(c, rows)
    span, attenders, mixed, mixed_bytes = (128, 128, F32, 4) if is_narrow(c) else (16384 // d, 256, BF16, 2)
    width, parts, pairs, gates = heads * d, -(-capacity // span), qkv.rows // 2, gate.rows // 2
    assert half % pairs == c.mlp % gates == 0 and group <= 16
    Norm, Cache = T.Tensor((c.hidden,), BF16), T.Tensor((c.kv_heads, capacity, d), BF16)

    @T.prim_func
    def decode(
        X: T.Tensor((c.hidden,), F32), Pos: Scalar, Turn: T.Tensor((2, half), F32), K: Cache, V: Cache,
        Norm1: Norm, Wqkv: T.Tensor(((heads + 2 * c.kv_heads) * d, c.hidden), BF16),
        Wo: T.Tensor((c.hidden, width), BF16), Norm2: Norm, Wup: T.Tensor((2 * c.mlp, c.hidden), BF16),
        Wdown: T.Tensor((c.hidden, c.mlp), BF16),
    ):  # fmt: skip
        T.annotate_pass_configs(OPTIONS)
        T.annotate_constant(Norm1, Wqkv, Wo, Norm2, Wup, Wdown)
        Q, H = T.alloc_global((c.kv_heads, group, d), BF16), T.alloc_global((c.mlp,), F32)
        Part = T.alloc_global((c.kv_heads, group, parts, d), mixed)
        LogMass = T.alloc_global((c.kv_heads, group, parts), F32)
        with T.Kernel(half // pairs, heads + 2 * c.kv_heads, threads=qkv.threads, name="qkv") as (part, head):
            begin(qkv)
            y, pos, first = T.alloc_shared((qkv.rows,), F32), Pos[0], part * pairs
            cos, sin = T.alloc_fragment((2, pairs), F32), T.alloc_fragment((2, pairs), F32)
            for side, i in T.Parallel(2, pairs):  # here they load beside X
                cos[side, i], sin[side, i] = Turn[0, first + i], Turn[1, first + i]
            products(Wqkv, lambda i: head * d + i // pairs * half + first + i % pairs, X, y, qkv.lanes, Norm1, c.eps)
            for side, i in T.Parallel(2, pairs):
                j, mine = side * half + first + i, y[side * pairs + i]
                turned = mine * cos[side, i] + (2 * side - 1) * y[(1 - side) * pairs + i] * sin[side, i]
                if head < heads:
                    Q[head // group, head % group, j] = turned
                elif head < heads + c.kv_heads:
                    K[head - heads, pos, j] = turned
                else:
                    V[head - heads - c.kv_heads, pos, j] = mine
        with T.Kernel(parts, c.kv_heads, threads=attenders, name="attend") as (part, kv):
            q, k, v = (T.alloc_shared((count, d), BF16) for count in (16, span, span))
            seen = Pos[0] + 1 - part * span
            T.copy(Q[kv, 0:16, :], q)  # rows past the group read as zero
            T.copy(K[kv, part * span, 0], k)
            T.copy(V[kv, part * span, 0], v)
            attend(q, k, v, seen, Part, LogMass, kv, part)
        if width * parts * mixed_bytes <= MOST_MERGED:
            with T.Kernel(T.ceildiv(c.hidden, out.rows), threads=out.threads, name="out") as block:
                begin(out)
                mix = T.alloc_shared((width,), F32)
                for head, j in T.Parallel(heads, d):
                    mix[head * d + j] = merged(Part, LogMass, head, j)
                add_product(mix, Wo, X, out, block)
        else:
            A = T.alloc_global((width,), F32)
            with T.Kernel(heads, threads=d, name="merge") as head:
                begin(out)
                for j in T.Parallel(d):
                    A[head * d + j] = merged(Part, LogMass, head, j)
            with T.Kernel(T.ceildiv(c.hidden, down.rows), threads=down.threads, name="out") as block:
                begin(down)
                add_product(A, Wo, X, down, block)
        with T.Kernel(c.mlp // gates, threads=gate.threads, name="gate") as block:
            begin(gate)
            y = T.alloc_shared((gate.rows,), F32)
            products(Wup, lambda i: i // gates * c.mlp + block * gates + i % gates, X, y, gate.lanes, Norm2, c.eps)
            for i in T.Parallel(gates):
                H[block * gates + i] = silu(y[i]) * y[gates + i]
        with T.Kernel(T.ceildiv(c.hidden, down.rows), threads=down.threads, name="down") as block:
            begin(down)
            add_product(H, Wdown, X, down, block)

    return decode
