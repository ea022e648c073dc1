"""Host code can list parameters: `.params` and `.buffer_map` of a traced function, `.params` of a compiled one."""

import numpy as np

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(X: T.Tensor((32,), "int32"), Y: T.Tensor((32,), "float32")):
    with T.Kernel(1, threads=32):
        T.copy(X, Y)


def check(target):
    np.testing.assert_equal([str(kernel.buffer_map[each].dtype) for each in kernel.params], ["int32", "float32"])
    np.testing.assert_equal([list(each.shape) for each in gt.compile(kernel, target=target).params], [[32], [32]])
