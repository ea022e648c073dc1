"""In a TileLang program, warp reductions and shuffles span 32 lanes on AMD too."""

import numpy as np

import glasstile as gt


def check(target):
    with gt.as_tilelang(target=target):
        import tilelang
        import tilelang.language as T

        @T.prim_func
        def kernel(X: T.Tensor((128,), "float32"), Sums: T.Tensor((4,), "float32"), First: T.Tensor((128,), "float32")):
            with T.Kernel(1, threads=128):
                t = T.get_thread_binding()
                total = T.warp_reduce_sum(X[t])
                if t % 32 == 0:
                    Sums[t // 32] = total
                First[t] = T.shfl_sync(X[t], 0)

        x = np.arange(128, dtype=np.float32)
        sums, first = tilelang.compile(kernel, out_idx=[1, 2], target=target)(x)
    np.testing.assert_array_equal(sums, x.reshape(4, 32).sum(1))
    np.testing.assert_array_equal(first, x[::32].repeat(32))
