"""A warp's argmax in which idle lanes never wrote their index. Those always lose, so no result depends on them.

The tie-break `a > b or (a == b and i < j)` between two idle lanes is in doubt, but a later round replaces the index.
"""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(X: T.Tensor((16,), "float32"), Y: T.Tensor((32,), "int32")):
    with T.Kernel(1, threads=32):
        lane = T.get_thread_binding()
        best = T.alloc_local((1,), "float32")
        where = T.alloc_local((1,), "int32")
        best[0] = -T.infinity("float32")
        if lane < 16:
            best[0] = X[lane]
            where[0] = lane
        for step in T.unroll(5):
            rival = T.shfl_xor(best[0], 1 << step)
            rival_at = T.shfl_xor(where[0], 1 << step)
            if rival > best[0] or (rival == best[0] and rival_at < where[0]):
                best[0] = rival
                where[0] = rival_at
        Y[lane] = where[0]


def check(target):
    x = np.random.default_rng(0).normal(size=16).astype(np.float32)
    np.testing.assert_array_equal(gt.compile(kernel, out_idx=-1, target=target)(x), np.full(32, x.argmax()))
