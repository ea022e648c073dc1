"""The kernels after a model's last layer: the logits, and the likeliest token."""

from products import BF16, F32, OPTIONS, Scalar, products, tilings

import glasstile.language as T


@T.macro
def largest(Source, first, count, value, index):
    """The largest of `count` elements from `first` on, and its place among them. Of equal ones the first wins."""
    x = T.alloc_fragment((count,), F32)
    for j in T.Parallel(count):
        x[j] = T.if_then_else(first + j < Source.shape[0], Source[first + j], -T.infinity(F32))
    T.reduce_argmax(x, index, dim=0, values=value)


def head(c, rows=None, chunk=2048):
    """The token and its position advance on the device, so one captured graph generates a whole text."""
    chunks, (rows, threads, lanes, *_) = -(-c.vocab // chunk), tilings(c, rows)[-1]

    @T.prim_func
    def choose(
        X: T.Tensor((c.hidden,), F32),
        Gain: T.Tensor((c.hidden,), BF16),
        W: T.Tensor((c.vocab, c.hidden), BF16),
        Logits: T.Tensor((c.vocab,), F32),
        Token: Scalar,
        Pos: Scalar,
    ):
        T.annotate_pass_configs(OPTIONS)
        T.annotate_constant(Gain, W)
        Values, Ids = T.alloc_global((chunks,), F32), T.alloc_global((chunks,), "int32")
        with T.Kernel(T.ceildiv(c.vocab, rows), threads=threads, name="logits") as block:
            y = T.alloc_fragment((rows,), F32)
            products(W, lambda i: block * rows + i, X, y, lanes, Gain, c.eps)
            T.copy(y, Logits[block * rows])
        with T.Kernel(chunks, threads=256, name="candidates") as block:
            value, index = T.alloc_fragment((1,), F32), T.alloc_fragment((1,), "int32")
            largest(Logits, block * chunk, chunk, value, index)
            for i in T.Parallel(1):
                Values[block], Ids[block] = value[i], block * chunk + index[i]
        with T.Kernel(1, threads=64, name="winner"):
            value, index = T.alloc_fragment((1,), F32), T.alloc_fragment((1,), "int32")
            largest(Values, 0, chunks, value, index)
            for i in T.Parallel(1):
                Token[0], Pos[0] = Ids[index[i]], Pos[0] + 1

    return choose
