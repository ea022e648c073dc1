"""A running total kept in an object's attribute is carried round a run-time loop, or the assignment is refused."""

import numpy as np

import glasstile as gt
import glasstile.language as T


class Totals:
    pass


def make():
    @T.prim_func
    def kernel(A: T.Tensor((6, 32), "int32"), B: T.Tensor((6, 32), "int32")):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            totals = Totals()
            totals.so_far = 0
            for row in T.serial(6):
                totals.so_far += A[row, lane]
                B[row, lane] = totals.so_far

    return kernel


def check(target):
    a = np.random.default_rng(1).integers(1, 9, (6, 32)).astype(np.int32)
    try:
        run = gt.compile(make(), out_idx=-1, target=target)
    except gt.CompileError as error:  # as for a plain name
        assert error.kind == "scope" and error.locations, error
        return
    np.testing.assert_array_equal(run(a), a.cumsum(0))
