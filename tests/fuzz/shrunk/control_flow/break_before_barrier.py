"""A `break` skips the barriers after it, so what was written before it is still unordered after the loop."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]
SIZES = {"n": 3}


@T.prim_func
def main(In: T.Tensor((3, 128), "int32"), n: T.int32, Out: T.Tensor((128,), "int32")):
    with T.Kernel(1):
        s, f = T.alloc_shared(128, "int32"), T.alloc_fragment(128, "int32")
        T.clear(s)
        T.sync_threads()
        for k in T.serial(n):
            if k > 0:
                T.copy(In[k, :], s)
                if k == 2:
                    break
                for i in T.Parallel(128):
                    f[i] = s[127 - i]
                T.sync_threads()
        for i in T.Parallel(128):
            Out[i] = s[127 - i]
