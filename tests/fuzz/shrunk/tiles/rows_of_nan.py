"""A reduction starts from its identity, to which every NaN loses."""

import glasstile.language as T

TARGETS = ["sim:sm_80"]


@T.prim_func
def main(Out: T.Tensor((3, 4), "float32")):
    with T.Kernel(1):
        f, r = T.alloc_fragment((4, 64), "float32"), T.alloc_fragment(4, "float32")
        T.fill(f, float("nan"))
        T.reduce_max(f, r, dim=1)
        T.copy(r, Out[0, :])
        T.reduce_min(f, r, dim=1)
        T.copy(r, Out[1, :])
        T.reduce_absmax(f, r, dim=1)
        T.copy(r, Out[2, :])
