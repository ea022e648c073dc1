"""`resources` counts a fragment that lies in local memory as spilled."""

import glasstile as gt
import glasstile.language as T

V, n = 128256, T.dynamic("n")


@T.prim_func
def kernel(X: T.Tensor((n, V), "bfloat16"), Q: T.Tensor((n, V), "float8_e4m3fn")):
    with T.Kernel(n, threads=256) as r:
        x, top = T.alloc_fragment((V,), "float32"), T.alloc_fragment((1,), "float32")
        T.copy(X[r, :], x)
        T.reduce_absmax(x, top, dim=0)
        for j in T.Parallel(V):
            Q[r, j] = x[j] / top[0]


def check(target):
    compiled = gt.compile(kernel, target="cuda:sm_90a")
    assert "STL" not in compiled.stages["sass"] or compiled.resources[0].spill_bytes, compiled.resources
