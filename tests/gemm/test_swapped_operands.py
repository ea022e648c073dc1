"""A product of few rows, or with B in registers, runs on wgmma as its transpose."""

import numpy as np
import pytest
from lowering import codes, expect, integers

import glasstile.language as T


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize(("m", "n", "threads"), [(8, 64, 128), (16, 128, 128), (32, 64, 256), (96, 256, 256)])
def test_the_transposed_product(target, m, n, threads, transpose_b, held):
    shape = (n, 64) if transpose_b else (64, n)

    @T.prim_func
    def product(
        A: T.Tensor((3, m, 64), "float16"), B: T.Tensor((3, *shape), "float16"), C: T.Tensor((m, n), "float32")
    ):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((m, 64), "float16"), T.alloc_shared(shape, "float16")
            w, c = T.alloc_fragment(shape, "float16"), T.alloc_fragment((m, n), "float32")
            for i, j in T.Parallel(m, n):
                c[i, j] = i - j
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[k, :, :], a)
                T.copy(B[k, :, :], b)
                if held:
                    for i, j in T.Parallel(*shape):
                        w[i, j] = b[i, j] + 1
                T.gemm(a, w if held else b, c, transpose_B=transpose_b)
            T.copy(c, C)

    a, b = integers(3, m, 64), integers(3, *shape)
    expected = (a @ ((b.swapaxes(1, 2) if transpose_b else b) + held)).sum(0) + np.subtract.outer(range(m), range(n))
    kernel = expect(product, target, [np.float16(a), np.float16(b)], np.float32(expected))
    found = codes(kernel)
    assert target == "sim:sm_80" or ("swapped-operands" in found and found.isdisjoint({"no-wgmma", "staged-operand"}))
