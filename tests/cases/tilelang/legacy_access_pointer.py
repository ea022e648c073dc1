"""`T.tvm_access_ptr(T.type_annotation(t), buffer.data, offset, count, mask)` is the address of a flat element."""

import numpy as np

import glasstile as gt
import glasstile.language as T

NEEDS = "cp.async"


def make():
    @T.prim_func
    def kernel(X: T.Tensor((32, 4), "float32"), Y: T.Tensor((32, 4), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32, 4), "float32")
            at = 4 * T.get_thread_binding()
            to = T.tvm_access_ptr(T.type_annotation("float32"), tile.data, at, 4, 2)
            T.ptx_cp_async(to, T.tvm_access_ptr(T.type_annotation("float32"), X.data, at, 4, 1), 4)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.sync_threads()
            T.copy(tile, Y)

    return kernel


def check(target):
    x = np.arange(128, dtype=np.float32).reshape(32, 4)
    np.testing.assert_array_equal(gt.compile(make(), out_idx=-1, target=target)(x), x)
