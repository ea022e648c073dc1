"""A box that is taken from a slice ends with that slice, as the last tile of a packed sequence must."""

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(X: T.Tensor((40, 8), "float32"), Ends: T.Tensor((3,), "int32"), Y: T.Tensor((5, 40, 8), "float32")):
    with T.Kernel(1, threads=32):
        tile = T.alloc_shared((8, 8), "float32")
        start, end = Ends[0], Ends[1]
        source, target = X[start:end, :], Y[0, start:end, :]
        for step in T.serial(T.ceildiv(end - start, 8)):
            rows = slice(step * 8, step * 8 + 8)
            T.copy(source[step * 8, 0], tile)
            T.copy(tile, Y[1, start + step * 8, 0])
            T.copy(X[start + step * 8, 0], tile)
            part = target[rows, :]
            T.copy(tile, part)
            T.copy(tile, Y[2, start:end, :][step * 8, 0])
            T.fill(Y[3, start:end, :][rows, :], 5)
            T.atomic_add(Y[4, start:end, :][0:32, :][rows, :], tile)


@T.prim_func
def windows(Y: T.Tensor((2, 32), "float32"), in_tensor: T.int32, in_tile: T.int32):
    with T.Kernel(1, threads=32):
        tile = T.alloc_shared((32,), "float32")
        T.clear(tile)
        T.fill(Y[0, 4:12][in_tensor : in_tensor + 4], 1)
        T.fill(tile[4:12][in_tile : in_tile + 4], 2)
        T.copy(tile, Y[1, :])


def check(target):
    x, y = np.random.default_rng(0).integers(1, 99, (40, 8)).astype(np.float32), np.full((5, 40, 8), -7, np.float32)
    want = y.copy()
    want[:3, 3:22], want[1, 22:27], want[3, 3:22], want[4, 3:22] = x[3:22], 0, 5, x[3:22] - 7
    compiled = gt.compile(kernel, target=target)
    compiled(x, np.array([3, 22, 40], np.int32), y)
    np.testing.assert_array_equal(y, want)
    assert "assert" not in compiled.stages["traced"].lower()

    fills, y = gt.compile(windows, target=target), np.full((2, 32), -7, np.float32)
    want = np.stack([y[0], np.zeros(32)])
    want[0, 10:12], want[1, 8:12] = 1, 2
    fills(y, 6, 4)
    np.testing.assert_array_equal(y, want)
    for starts, words in ((-1, 0), "starts before"), ((0, -1), "starts before"), ((0, 5), "ends after"):
        with pytest.raises(gt.KernelFault, match=words):
            fills(y, *starts)
