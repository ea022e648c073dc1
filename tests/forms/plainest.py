"""The plainest spelling of three kernels, at tilings that are fast on Hopper. test_loop_forms.py edits their text.

The constants at the top of each are those that `loop_fuzzer.checking` runs a program with.
"""

MATMUL = """
import glasstile.language as T

SIZES = {"m": 136, "k": 320, "n": 512}
SIZES_ON_GPU = {"m": 20000}
RANGES = {"Table": (0, 3)}
SIMULATOR = {"sm_count": 2}
m, n, k = T.dynamic("m"), 512, T.dynamic("k")
tm, tn, threads = 128, 256, 256


@T.prim_func
def main(
    A: T.Tensor((m, k), "float16"),
    B: T.Tensor((n, k), "float16"),
    Table: T.Tensor((1024,), "int32"),
    Out: T.Tensor((m, n), "float16"),
):
    with T.Kernel(T.ceildiv(n, tn), T.ceildiv(m, tm), threads=threads) as (x, y):
        a = T.alloc_shared((tm, 64), "float16")
        b = T.alloc_shared((tn, 64), "float16")
        total = T.alloc_fragment((tm, tn), "float32")
        T.clear(total)
        for step in T.Pipelined(T.ceildiv(k, 64), num_stages=3):
            T.copy(A[y * tm, step * 64], a)
            T.copy(B[x * tn, step * 64], b)
            T.gemm(a, b, total, transpose_B=True)
        T.copy(total, Out[y * tm, x * tn])
"""

ATTENTION = """
import glasstile.language as T

SIZES = {"heads": 1, "length": 256}
SIZES_ON_GPU = {"heads": 300}
RANGES = {"Table": (0, 3)}
OPTIONS = {"gt.fast_math": True}
SIMULATOR = {"sm_count": 1}
TOLERANCE = 0.005
heads, length = T.dynamic("heads"), 256
hidden, rows = -T.infinity("float32"), T.GemmWarpPolicy.FullRow


@T.prim_func
def main(
    Q: T.Tensor((heads, length, 128), "float16"),
    K: T.Tensor((heads, length, 128), "float16"),
    V: T.Tensor((heads, length, 128), "float16"),
    Table: T.Tensor((1024,), "int32"),
    Out: T.Tensor((heads, length, 128), "float16"),
):
    with T.Kernel(T.ceildiv(length, 128), heads, threads=256) as (band, head):
        q = T.alloc_shared((128, 128), "float16")
        k = T.alloc_shared((64, 128), "float16")
        v = T.alloc_shared((64, 128), "float16")
        score = T.alloc_fragment((128, 64), "float32")
        weight = T.alloc_fragment((128, 64), "float16")
        mix = T.alloc_fragment((128, 128), "float32")
        peak, old, shrink, added, mass = (T.alloc_fragment((128,), "float32") for _ in range(5))
        T.copy(Q[head, band * 128, 0], q)
        T.clear(mix)
        T.clear(mass)
        T.fill(peak, -2000)
        for step in T.Pipelined(T.ceildiv(T.min(length, (band + 1) * 128), 64), num_stages=2):
            T.copy(K[head, step * 64, 0], k)
            T.copy(V[head, step * 64, 0], v)
            T.clear(score)
            T.gemm(q, k, score, transpose_B=True, policy=rows)
            for i, j in T.Parallel(128, 64):
                score[i, j] = T.if_then_else(step * 64 + j <= band * 128 + i, score[i, j], hidden)
            T.copy(peak, old)
            T.reduce_max(score, peak, dim=1, clear=False)
            for i in T.Parallel(128):
                shrink[i] = T.exp2(old[i] * 0.125 - peak[i] * 0.125)
            for i, j in T.Parallel(128, 64):
                score[i, j] = T.exp2(score[i, j] * 0.125 - peak[i] * 0.125)
            T.reduce_sum(score, added, dim=1)
            for i in T.Parallel(128):
                mass[i] = mass[i] * shrink[i] + added[i]
            for i, j in T.Parallel(128, 128):
                mix[i, j] *= shrink[i]
            T.copy(score, weight)
            T.gemm(weight, v, mix, policy=rows)
        for i, j in T.Parallel(128, 128):
            mix[i, j] /= T.max(mass[i], 0.5)
        T.copy(mix, Out[head, band * 128, 0])
"""

INT4 = """
import glasstile.language as T

RANGES = {"W": (0, 255)}
m, n, k, group = 16, 128, 512, 128


@T.prim_func
def main(
    A: T.Tensor((m, k), "float16"),
    W: T.Tensor((n, k // 2), "uint8"),
    Scale: T.Tensor((n, k // group), "float16"),
    Out: T.Tensor((m, n), "float16"),
):
    with T.Kernel(n // 64, threads=128) as x:
        a = T.alloc_shared((m, 128), "float16")
        packed = T.alloc_shared((64, 64), "uint8")
        w = T.alloc_fragment((64, 128), "float16")
        total = T.alloc_fragment((64, m), "float32")
        T.clear(total)
        for step in T.Pipelined(k // 128, num_stages=3):
            T.copy(A[0, step * 128], a)
            T.copy(W[x * 64, step * 64], packed)
            for i, j in T.Parallel(64, 128):
                nibble = (T.cast(packed[i, j // 2], "int32") >> (j % 2 * 4)) & 15
                w[i, j] = T.cast(nibble - 8, "float16") * Scale[x * 64 + i, (step * 128 + j) // group]
            T.gemm(w, a, total, transpose_B=True)
        for i, j in T.Parallel(64, m):
            Out[j, x * 64 + i] = total[i, j]
"""
