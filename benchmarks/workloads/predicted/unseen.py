"""Kernels that played no part in building the time model. `UNSEEN` maps each to its tilings."""

from functools import partial

import glasstile.language as T


def gated(tm, tn, stages, threads, m=2048, n=5632, k=2048):
    @T.prim_func
    def main(
        X: T.Tensor((m, k), "float16"),
        Gate: T.Tensor((n, k), "float16"),
        Up: T.Tensor((n, k), "float16"),
        Y: T.Tensor((m, n), "float16"),
    ):
        with T.Kernel(T.ceildiv(n, tn), T.ceildiv(m, tm), threads=threads) as (col, row):
            x = T.alloc_shared((tm, 64), "float16")
            gate, up = T.alloc_shared((tn, 64), "float16"), T.alloc_shared((tn, 64), "float16")
            g, u = T.alloc_fragment((tm, tn), "float32"), T.alloc_fragment((tm, tn), "float32")
            T.clear(g)
            T.clear(u)
            for step in T.Pipelined(k // 64, num_stages=stages):
                T.copy(X[row * tm, step * 64], x)
                T.copy(Gate[col * tn, step * 64], gate)
                T.copy(Up[col * tn, step * 64], up)
                T.gemm(x, gate, g, transpose_B=True)
                T.gemm(x, up, u, transpose_B=True)
            for i, j in T.Parallel(tm, tn):
                Y[row * tm + i, col * tn + j] = g[i, j] * T.sigmoid(g[i, j]) * u[i, j]

    return main


def product(m, n, k, dtype, tm, tn, tk, stages, threads):
    sums = "int32" if dtype == "int8" else "float32"

    @T.prim_func
    def main(A: T.Tensor((m, k), dtype), B: T.Tensor((n, k), dtype), C: T.Tensor((m, n), sums)):
        with T.Kernel(T.ceildiv(n, tn), T.ceildiv(m, tm), threads=threads) as (x, y):
            a, b = T.alloc_shared((tm, tk), dtype), T.alloc_shared((tn, tk), dtype)
            total = T.alloc_fragment((tm, tn), sums)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, tk), num_stages=stages):
                T.copy(A[y * tm, step * tk], a)
                T.copy(B[x * tn, step * tk], b)
                T.gemm(a, b, total, transpose_B=True)
            T.copy(total, C[y * tm, x * tn])

    return main


def sigmoid_attention(tq, tk, threads, heads=48, length=2048, width=64):
    shape = (heads, length, width)

    @T.prim_func
    def main(
        Q: T.Tensor(shape, "float16"),
        K: T.Tensor(shape, "float16"),
        V: T.Tensor(shape, "float16"),
        Y: T.Tensor(shape, "float16"),
    ):
        with T.Kernel(length // tq, heads, threads=threads) as (band, head):
            q = T.alloc_shared((tq, width), "float16")
            k, v = T.alloc_shared((tk, width), "float16"), T.alloc_shared((tk, width), "float16")
            score, weight = T.alloc_fragment((tq, tk), "float32"), T.alloc_fragment((tq, tk), "float16")
            mix = T.alloc_fragment((tq, width), "float32")
            T.copy(Q[head, band * tq, 0], q)
            T.clear(mix)
            for step in T.Pipelined(length // tk, num_stages=2):
                T.copy(K[head, step * tk, 0], k)
                T.copy(V[head, step * tk, 0], v)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                for i, j in T.Parallel(tq, tk):
                    weight[i, j] = T.sigmoid(score[i, j] * 0.125 - 7)
                T.gemm(weight, v, mix, policy=T.GemmWarpPolicy.FullRow)
            T.copy(mix, Y[head, band * tq, 0])

    return main


def normalised(tm, threads, rows=12000, cols=2560):
    @T.prim_func
    def main(
        X: T.Tensor((rows, cols), "float16"),
        Skip: T.Tensor((rows, cols), "float16"),
        W: T.Tensor((cols,), "float16"),
        Y: T.Tensor((rows, cols), "float16"),
    ):
        with T.Kernel(T.ceildiv(rows, tm), threads=threads) as band:
            x, square = T.alloc_fragment((tm, cols), "float32"), T.alloc_fragment((tm, cols), "float32")
            total = T.alloc_fragment((tm,), "float32")
            for i, j in T.Parallel(tm, cols):
                x[i, j] = T.cast(X[band * tm + i, j], "float32") + Skip[band * tm + i, j]
                square[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(square, total, dim=1)
            for i, j in T.Parallel(tm, cols):
                Y[band * tm + i, j] = x[i, j] * T.rsqrt(total[i] / cols + 1e-6) * W[j]

    return main


def column_sums(tm, tn, threads, rows=8192, cols=8192):
    @T.prim_func
    def main(X: T.Tensor((rows, cols), "float32"), Y: T.Tensor((cols,), "float32")):
        with T.Kernel(cols // tn, threads=threads) as band:
            parts, total = T.alloc_fragment((tm, tn), "float32"), T.alloc_fragment((tn,), "float32")
            T.clear(parts)
            for step in T.serial(rows // tm):
                for i, j in T.Parallel(tm, tn):
                    parts[i, j] += X[step * tm + i, band * tn + j]
            T.reduce_sum(parts, total, dim=0)
            T.copy(total, Y[band * tn])

    return main


def blurred(tm, tn, threads, side=6144):
    @T.prim_func
    def main(X: T.Tensor((side + 2, side + 2), "float32"), Y: T.Tensor((side, side), "float32")):
        with T.Kernel(side // tn, side // tm, threads=threads) as (x, y):
            for i, j in T.Parallel(tm, tn):
                taps = [X[y * tm + i + down, x * tn + j + right] for down in range(3) for right in range(3)]
                Y[y * tm + i, x * tn + j] = sum(taps) / 9

    return main


def distances(tm, tn, threads, points=4096, width=64):
    @T.prim_func
    def main(
        A: T.Tensor((width, points), "float32"),
        B: T.Tensor((width, points), "float32"),
        D: T.Tensor((points, points), "float32"),
    ):
        with T.Kernel(points // tn, points // tm, threads=threads) as (x, y):
            a, b = T.alloc_shared((width, tm), "float32"), T.alloc_shared((width, tn), "float32")
            total = T.alloc_fragment((tm, tn), "float32")
            T.copy(A[0, y * tm], a)
            T.copy(B[0, x * tn], b)
            T.clear(total)
            for k in T.serial(width):
                for i, j in T.Parallel(tm, tn):
                    total[i, j] += T.abs(a[k, i] - b[k, j])
            T.copy(total, D[y * tm, x * tn])

    return main


def quantised(rows, tm, threads, cols=4096):
    @T.prim_func
    def main(X: T.Tensor((rows, cols), "bfloat16"), Q: T.Tensor((rows, cols), "int8")):
        with T.Kernel(cols // 128, T.ceildiv(rows, tm), threads=threads) as (x, y):
            tile, peak = T.alloc_fragment((tm, 128), "float32"), T.alloc_fragment((tm,), "float32")
            T.copy(X[y * tm, x * 128], tile)
            T.reduce_absmax(tile, peak, dim=1)
            for i, j in T.Parallel(tm, 128):
                Q[y * tm + i, x * 128 + j] = T.round(tile[i, j] * (127 / peak[i]))

    return main


def _each(kernel, *tilings):
    return [partial(kernel, *each) for each in tilings]


UNSEEN = {
    "gated product": _each(gated, (128, 128, 3, 256), (128, 64, 4, 128), (64, 64, 2, 128)),
    "int8 product": _each(
        partial(product, 4096, 3072, 8192, "int8"),
        (128, 256, 128, 3, 256),
        (128, 128, 128, 4, 128),
        (64, 64, 64, 3, 128),
    ),
    "small product": _each(
        partial(product, 768, 768, 3072, "float16"), (128, 128, 64, 3, 128), (64, 64, 64, 4, 128), (32, 32, 64, 2, 64)
    ),
    "thin product": _each(
        partial(product, 65536, 64, 512, "float16"), (128, 64, 64, 3, 128), (256, 64, 32, 2, 256), (32, 64, 32, 2, 128)
    ),
    "sigmoid attention": _each(sigmoid_attention, (128, 128, 256), (64, 64, 128), (128, 32, 128)),
    "residual norm": _each(normalised, (1, 128), (4, 256), (8, 128)),
    "column sums": _each(column_sums, (64, 32, 256), (16, 64, 128), (8, 256, 256)),
    "blur": _each(blurred, (8, 128, 128), (32, 32, 256), (1, 256, 256)),
    "distances": _each(distances, (64, 64, 128), (128, 128, 256), (32, 32, 256)),
    "quantise": _each(partial(quantised, 16384), (32, 128), (8, 128), (128, 256)),
    "quantise few rows": _each(partial(quantised, 256), (32, 128), (4, 64), (128, 128)),
}
