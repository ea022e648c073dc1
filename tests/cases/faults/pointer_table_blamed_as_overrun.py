"""A sound table of pointers to other arrays runs in the simulator, or the error says that such tables do not."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(Table: T.Tensor((2,), T.ptr), Y: T.Tensor((2, 32), "float32")):
    with T.Kernel(2, threads=32) as block:
        part = T.make_tensor(Table[block], (32,), "float32")
        for i in T.Parallel(32):
            Y[block, i] = part[i]


def check(target):
    parts = [np.full(32, n, np.float32) for n in (3, 5)]
    table = np.array([each.ctypes.data for each in parts], np.int64)
    try:
        y = gt.compile(kernel, out_idx=-1, target=target if target.startswith("sim") else "sim")(table)
    except gt.Error as error:
        assert "pointer" in error.message + error.fix, str(error)
    else:
        np.testing.assert_array_equal(y, parts)
