"""Copies that signal a barrier as they land are fenced by the role that waits for them."""

import glasstile.language as T

TARGETS = ["sim:sm_90a"]


@T.prim_func
def main(In: T.Tensor((64, 16), "float16"), Out: T.Tensor((64, 64), "float32")):
    with T.Kernel(1, threads=256):
        s, full = T.alloc_shared((64, 16), "float16"), T.alloc_barrier(128)
        c, tx = T.alloc_fragment((64, 64), "float32"), T.get_thread_binding()
        if tx >= 128:
            row, column = (tx - 128) // 2, tx % 2 * 8
            T.ptx_cp_async(T.access_ptr(s[row, column]), T.access_ptr(In[row, column]), 8)
            T.cp_async_barrier_noinc(full)
        else:
            T.barrier_wait(full, 0)
            T.gemm(s, s, c, transpose_B=True, clear_accum=True)
            T.copy(c, Out)
