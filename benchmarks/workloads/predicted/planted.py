"""Kernels with one slowness each. `PLANTED` maps the code of its finding to the slow kernel and the fixed one."""

import glasstile.language as T


def matmul(m, n, k, tm, tn, stages, threads, row=None, tk=64):
    @T.prim_func
    def main(
        A: T.StridedTensor((m, k), (row or k, 1), "bfloat16"),
        B: T.StridedTensor((n, k), (row or k, 1), "bfloat16"),
        C: T.Tensor((m, n), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(n, tn), T.ceildiv(m, tm), threads=threads) as (x, y):
            a = T.alloc_shared((tm, tk), "bfloat16")
            b = T.alloc_shared((tn, tk), "bfloat16")
            total = T.alloc_fragment((tm, tn), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, tk), num_stages=stages):
                T.copy(A[y * tm, step * tk], a)
                T.copy(B[x * tn, step * tk], b)
                T.gemm(a, b, total, transpose_B=True)
            T.copy(total, C[y * tm, x * tn])

    return main


def doubled(by_rows, rows=65536, cols=256):
    @T.prim_func
    def main(X: T.Tensor((rows, cols), "float32"), Y: T.Tensor((rows, cols), "float32")):
        with T.Kernel(rows // 32, threads=256) as band:
            t = T.get_thread_binding()
            for step in T.serial(32):
                i, j = (t % 32, t // 32 * 32 + step) if by_rows else (step, t)
                Y[band * 32 + i, j] = 2 * X[band * 32 + i, j]

    return main


def scored(row_words, blocks=2048):
    """Each thread scores its own row of a shared tile against 16 queries."""

    @T.prim_func
    def main(
        X: T.Tensor((blocks, 128, 32), "float32"), Q: T.Tensor((16,), "float32"), Y: T.Tensor((blocks, 128), "float32")
    ):
        with T.Kernel(blocks, threads=128) as block:
            tile = T.alloc_shared((128 * row_words,), "float32")
            best = T.alloc_var("float32", init=0)
            t = T.get_thread_binding()
            for step in T.unroll(32):
                tile[(step * 4 + t // 32) * row_words + t % 32] = X[block, step * 4 + t // 32, t % 32]
            for query in T.serial(16):
                for j in T.unroll(16):
                    best = T.max(best, tile[t * row_words + (query * 5 + j * 3) % 32] * Q[query])
            Y[block, t] = best

    return main


def smoothed(blocks_per_sm, blocks=2112):
    @T.prim_func
    def main(X: T.Tensor((blocks, 64, 256), "float32"), Y: T.Tensor((blocks, 64, 256), "float32")):
        with T.Kernel(blocks, threads=256) as block:
            T.annotate_min_blocks_per_sm(blocks_per_sm)
            cells = T.alloc_local((64,), "float32")
            t = T.get_thread_binding()
            for j in T.unroll(64):
                cells[j] = X[block, j, t]
            for _ in T.serial(40):
                for j in T.unroll(64):
                    cells[j] = 0.5 * cells[j] + 0.25 * cells[(j + 17) % 64]
            for j in T.unroll(64):
                Y[block, j, t] = cells[j]

    return main


def looked_up(is_private, blocks=4096):
    @T.prim_func
    def main(
        X: T.Tensor((blocks, 16, 256), "float32"),
        Table: T.Tensor((128,), "float32"),
        Y: T.Tensor((blocks, 16, 256), "float32"),
    ):
        with T.Kernel(blocks, threads=256) as block:
            t = T.get_thread_binding()
            table = (T.alloc_local if is_private else T.alloc_shared)((128,), "float32")
            if is_private:
                for j in T.unroll(128):
                    table[j] = Table[j]
            else:
                T.copy(Table, table)
            for j in T.unroll(16):
                Y[block, j, t] = table[T.cast(X[block, j, t] * 100, "int32") & 127]

    return main


def added(blocks, length=2**24):
    @T.prim_func
    def main(X: T.Tensor((length,), "float32"), Z: T.Tensor((length,), "float32"), Y: T.Tensor((length,), "float32")):
        with T.Kernel(blocks, threads=256) as block:
            for step in T.serial(length // blocks // 2048):
                for i in T.Parallel(2048):
                    at = block * (length // blocks) + step * 2048 + i
                    Y[at] = X[at] + Z[at]

    return main


def iterated(blocks, length=132 * 12 * 1024):
    @T.prim_func
    def main(X: T.Tensor((length,), "float32"), Y: T.Tensor((length,), "float32")):
        with T.Kernel(blocks, threads=1024) as block:
            x = T.alloc_fragment((length // blocks,), "float32")
            T.copy(X[block * (length // blocks)], x)
            for _ in T.serial(1000):
                for i in T.Parallel(length // blocks):
                    x[i] = 0.999 * x[i] + 0.001
            T.copy(x, Y[block * (length // blocks)])

    return main


def summed(by_thread, length=2**20):
    @T.prim_func
    def main(X: T.Tensor((length,), "float32"), Total: T.Tensor((1,), "float32")):
        with T.Kernel(length // 1024, threads=256) as block:
            x = T.alloc_fragment((1024,), "float32")
            total = T.alloc_fragment((1,), "float32")
            T.copy(X[block * 1024], x)
            if by_thread:
                for i in T.Parallel(1024):
                    T.atomic_add(Total[0], x[i])
            else:
                T.reduce_sum(x, total, dim=0)
                if T.get_thread_binding() == 0:
                    T.atomic_add(Total[0], total[0])

    return main


def curved(is_accurate, length=2**25):
    @T.prim_func
    def main(X: T.Tensor((length,), "bfloat16"), Y: T.Tensor((length,), "bfloat16")):
        with T.Kernel(length // 2048, threads=256) as block:
            for i in T.Parallel(2048):
                x = T.abs(T.cast(X[block * 2048 + i], "float32")) + 0.5
                Y[block * 2048 + i] = T.pow(x, 2.2) if is_accurate else T.exp2(2.2 * T.__log2(x))

    return main


PLANTED = {
    "wasted-sectors": (lambda: doubled(True), lambda: doubled(False)),
    "bank-conflicts": (lambda: scored(32), lambda: scored(33)),
    "spills": (lambda: smoothed(6), lambda: smoothed(2)),
    "local-memory": (lambda: looked_up(True), lambda: looked_up(False)),
    "ragged-wave": (lambda: iterated(144), lambda: iterated(132)),
    "too-few-blocks": (lambda: added(16), lambda: added(8192)),
    "too-few-stages": (
        lambda: matmul(4096, 4096, 2048, 128, 256, 1, 256, tk=256),
        lambda: matmul(4096, 4096, 2048, 128, 256, 3, 256),
    ),
    "narrow-access": (
        lambda: matmul(2048, 2048, 2047, 128, 128, 3, 256),
        lambda: matmul(2048, 2048, 2047, 128, 128, 3, 256, row=2048),
    ),
    "small-tiles": (
        lambda: matmul(4096, 4096, 4096, 64, 32, 4, 128),
        lambda: matmul(4096, 4096, 4096, 128, 256, 4, 256),
    ),
    "contended-atomics": (lambda: summed(True), lambda: summed(False)),
    "slow-math": (lambda: curved(True), lambda: curved(False)),
}
GUIDE = [  # the steps of docs/speed.md
    lambda: matmul(2304, 2112, 4095, 64, 64, 3, 128),
    lambda: matmul(2304, 2112, 4095, 64, 64, 3, 128, row=4096),
    lambda: matmul(2304, 2112, 4095, 128, 256, 3, 256, row=4096),
    lambda: matmul(2304, 2112, 4095, 192, 192, 3, 384, row=4096),
]
