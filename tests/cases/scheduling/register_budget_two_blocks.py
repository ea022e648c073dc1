"""A register budget is dropped if the pool of two resident blocks cannot grant it, since `setmaxnreg` would hang."""

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(X: T.Tensor((384,), "float32"), Y: T.Tensor((384,), "float32")):
    with T.Kernel(1, threads=384):
        T.annotate_min_blocks_per_sm(2)
        t = T.get_thread_binding()
        with T.ws(0):
            T.dec_max_nreg(24)
            Y[t] = X[t]
        with T.ws(1, 2):
            T.inc_max_nreg(240)
            Y[t] = X[t] * 2


def check(target):
    sass = gt.compile(kernel, target="cuda:sm_90a").stages["sass"]
    assert not [line for line in sass.splitlines() if "USETMAXREG" in line and "0xf0" in line]
