"""A whole decode step as one persistent kernel, whose blocks wait for each other on counters in global memory.

Each phase has a counter, to which a block adds one when it has stored its share. A block starts to load its weights
before it waits for the phase before. docs/launches.md gives the memory orders that this needs.
"""

from decode_step import attend, merged, silu
from next_token import largest
from products import BF16, F32, OPTIONS, Scalar

import glasstile.language as T

QKV, ATTEND, OUT, UP, DOWN, LOGITS = range(6)
CHUNK, STAGES = 16384, 4  # the most weights in one copy, and the copies that a block has in flight


@T.macro
def signal(Counters, phase):
    T.sync_threads()  # the stores of every thread come before the release
    if T.get_thread_binding() == 0:
        T.atomic_add(Counters[phase, 0], 1, memory_order="release")


@T.macro
def wait(Counters, phase, count):
    if T.get_thread_binding() == 0:
        while T.atomic_load(Counters[phase, 0], memory_order="acquire") < count:
            pass
    T.sync_threads()  # and the loads of every thread come after the acquire


def share_of(rows, blocks):
    return -(-rows // (8 * blocks)) * 8


@T.macro
def project(ring, W, at, after, value_of, Out, adds=False, Gain=None, eps=0.0):
    """This block's rows of Out = W[at] @ values. With a `Gain`, they are RMS-normalised. It waits `after` its loads."""
    share, depth = share_of(W.shape[-2], T.get_block_extent(0)), W.shape[-1]
    rows = max(count for count in (1, 2, 4, 8, 16, 24) if count == 1 or (count * depth <= CHUNK and count <= share))
    first, chunks = T.get_block_binding(0) * share, -(-share // rows)
    stages = min(chunks, STAGES)
    w, values = T.Tensor((stages, rows, depth), BF16, ring.data), T.alloc_shared((depth,), F32)
    terms = T.alloc_fragment((rows, depth), F32)
    x, gain, squares, total, energy = (T.alloc_fragment((count,), F32) for count in (depth, depth, depth, rows, 1))

    def fetch(chunk):
        if chunk < chunks:
            T.async_copy(W[(*at, first + chunk * rows, 0)], w[chunk % stages, :, :])
        else:
            T.ptx_commit_group()

    for chunk in T.unroll(stages):
        fetch(chunk)
    for j in T.Parallel(depth):
        gain[j] = 1 if Gain is None else Gain[(*at, j)]
    wait(*after)
    for j in T.Parallel(depth):
        value = value_of(j)
        values[j], squares[j] = value * gain[j], value * value
    if Gain is not None:
        T.reduce_sum(squares, energy, dim=0)
    T.copy(values, x)
    for chunk in T.serial(chunks):
        T.ptx_wait_group(stages - 1)
        for i, j in T.Parallel(rows, depth):
            terms[i, j] = w[chunk % stages, i, j] * x[j]
        T.reduce_sum(terms, total, dim=1)
        fetch(chunk + stages)
        for i in T.Parallel(rows):
            y = total[i] if Gain is None else total[i] * T.rsqrt(energy[0] * (1 / depth) + eps)
            if chunk * rows + i < share:
                if adds:
                    T.atomic_add(Out[first + chunk * rows + i], y)
                else:
                    Out[first + chunk * rows + i] = y


def whole_step(c, capacity, blocks, span=128):
    d, half, group, width = c.head_dim, c.head_dim // 2, c.heads // c.kv_heads, c.heads * c.head_dim
    parts, projected, candidates = -(-capacity // span), width + 2 * c.kv_heads * d, share_of(c.vocab, blocks)
    assert group <= 16

    def stacked(*shape):
        return T.Tensor((c.layers, *shape), BF16)

    Table, Cache = T.Tensor((c.vocab, c.hidden), BF16), stacked(c.kv_heads, capacity, d)

    @T.prim_func
    def decode(
        Embed: Table, X: T.Tensor((c.hidden,), F32), Rope: T.Tensor((capacity, 2, half), F32), K: Cache, V: Cache,
        Norm1: stacked(c.hidden), Wqkv: stacked(projected, c.hidden), Wo: stacked(c.hidden, width),
        Norm2: stacked(c.hidden), Wup: stacked(2 * c.mlp, c.hidden), Wdown: stacked(c.hidden, c.mlp),
        Norm: T.Tensor((c.hidden,), BF16), Unembed: Table, Logits: T.Tensor((c.vocab,), F32),
        Token: Scalar, Pos: Scalar,
    ):  # fmt: skip
        T.annotate_pass_configs(OPTIONS)
        Counters, Ids = T.alloc_global((6, 32), "int32"), T.alloc_global((blocks,), "int32")  # a line for each counter
        Parts = [T.alloc_global((c.kv_heads, group, parts, *rest), F32) for rest in ([d], [])]  # and their weights
        Y, H, Values = (T.alloc_global((count,), F32) for count in (projected, 2 * c.mlp, blocks))
        with T.Kernel(blocks, threads=256) as block:
            q, k, v = (T.alloc_shared((count, d), BF16) for count in (16, span, span))
            ring, rope, pos = T.alloc_shared((STAGES * CHUNK,), BF16), T.alloc_shared((2, half), F32), Pos[0]
            value, index = T.alloc_fragment((1,), F32), T.alloc_fragment((1,), "int32")

            def turned(head, j):
                other = Y[head * d + (j + half) % d] * (j // half * 2 - 1)
                return Y[head * d + j] * rope[0, j % half] + other * rope[1, j % half]

            T.copy(Rope[pos, :, :], rope)
            if block == 0:
                T.clear(Counters)
                T.copy(Embed[Token[0], :], X)
            T.sync_grid()  # this also makes the launch cooperative: it fails unless all its blocks can be resident
            for n in T.serial(c.layers):
                done = (n + 1) * blocks
                project(ring, Wqkv, [n], (Counters, DOWN, n * blocks), lambda j: X[j], Y, Gain=Norm1, eps=c.eps)
                signal(Counters, QKV)
                for item in T.serial(block, c.kv_heads * parts, blocks):
                    kv, part = item // parts, item % parts
                    T.copy(K[n, kv, part * span, 0], k)  # no other block touches this part of the cache
                    T.copy(V[n, kv, part * span, 0], v)
                    wait(Counters, QKV, done)
                    for i, j in T.Parallel(16, d):
                        q[i, j] = T.if_then_else(i < group, turned(kv * group + i, j), 0)
                    if pos // span == part:
                        for j in T.Parallel(d):
                            k[pos % span, j] = K[n, kv, pos, j] = turned(c.heads + kv, j)
                            v[pos % span, j] = V[n, kv, pos, j] = Y[(c.heads + c.kv_heads + kv) * d + j]
                    attend(q, k, v, pos + 1 - part * span, *Parts, kv, part)
                signal(Counters, ATTEND)
                project(ring, Wo, [n], (Counters, ATTEND, done), lambda j: merged(*Parts, j // d, j % d), X, adds=True)
                signal(Counters, OUT)
                project(ring, Wup, [n], (Counters, OUT, done), lambda j: X[j], H, Gain=Norm2, eps=c.eps)
                signal(Counters, UP)
                project(ring, Wdown, [n], (Counters, UP, done), lambda j: silu(H[j]) * H[c.mlp + j], X, adds=True)
                signal(Counters, DOWN)
            last = Counters, DOWN, c.layers * blocks
            project(ring, Unembed, [], last, lambda j: X[j], Logits, Gain=Norm, eps=c.eps)
            largest(Logits, block * candidates, candidates, value, index)
            for i in T.Parallel(1):
                Values[block], Ids[block] = value[i], block * candidates + index[i]
            signal(Counters, LOGITS)
            if block == 0:
                wait(Counters, LOGITS, blocks)
                largest(Values, 0, blocks, value, index)
                for i in T.Parallel(1):
                    Token[0], Pos[0] = Ids[index[i]], pos + 1

    return decode
