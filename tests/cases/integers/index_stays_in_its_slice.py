"""Outside a slice of a tensor, a run-time index loads the safe value and stores nothing. In a tile it is a fault."""

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(X: T.Tensor((32, 8), "float32"), Ends: T.Tensor((2,), "int32"), Y: T.Tensor((10, 32, 8), "float32")):
    with T.Kernel(1, threads=32):
        T.annotate_safe_value({X: -3})
        t, row = T.get_thread_binding(), T.alloc_fragment((8,), "float32")
        Y[0, t, 0] = X[4:12, 0][t - 2]
        Y[1, 4:12, 0][t - 2] = X[t, 0]
        T.atomic_add(Y[2, Ends[0] : Ends[1], 0][t], X[t, 0])
        part = X[Ends[0] : Ends[1], :][2:30, :]
        for i, j in T.Parallel(32, 8):
            Y[3, i, j] = part[i, :][j]
        for k in T.serial(10):
            T.copy(X[4:12, :][k, :], row)
            T.copy(row, Y[4, k, :])
            T.copy(X[k, :], row)
            T.copy(row, Y[5, 4:12, :][k, 0])
            T.fill(Y[6, 4:12, :][k, :], 5)
        if t < 2:
            Y[7, 0, t * 4 : t * 4 + 4] = X[0, 0:6][t * 4 : t * 4 + 4]
            Y[8, 0, 0:6][t * 4 : t * 4 + 4] = X[0, t * 4 : t * 4 + 4]
        if t < 4:
            T.atomic_addx2(Y[9, 0, 0:5][t * 2], X[0, t * 2])


@T.prim_func
def of_tiles(X: T.Tensor((32,), "float32"), count: T.int32, length: T.int32, Y: T.Tensor((3, 32), "float32")):
    with T.Kernel(1, threads=32):
        tile, held = T.alloc_shared((32,), "float32"), T.alloc_fragment((32,), "float32")
        T.copy(X, tile)
        T.copy(X, held)
        for i in T.Parallel(32):
            if i < count:
                Y[0, i] = tile[4:12][i]
                held[0:8][i] += 1
                Y[1, i] = held[0:8][i] - 1
                Y[2, i] = tile[4 : 4 + length][i]


def check(target):
    x, y = np.random.default_rng(0).integers(1, 99, (32, 8)).astype(np.float32), np.full((10, 32, 8), -7, np.float32)
    want = y.copy()
    want[0, :, 0] = want[3] = want[4, :10] = want[7, 0] = -3
    want[0, 2:10, 0], want[1, 4:12, 0], want[2, 3:22, 0] = x[4:12, 0], x[2:10, 0], x[:19, 0] - 7
    want[3, :17], want[4, :8], want[5, 4:12], want[6, 4:12], want[7:9, 0, :6] = x[5:22], x[4:12], x[:8], 5, x[0, :6]
    want[9, 0, :5] += x[0, :5]
    gt.compile(kernel, target=target)(x, np.array([3, 22], np.int32), y)
    np.testing.assert_array_equal(y, want)

    tiles, x, y = gt.compile(of_tiles, target=target), x[:, 0].copy(), np.full((3, 32), -7, np.float32)
    tiles(x, 8, 8, y)
    np.testing.assert_array_equal(y[:, :8], [x[4:12], x[:8], x[4:12]])
    if target.startswith("sim"):
        for count, length in (9, 9), (8, 7):
            with pytest.raises(gt.KernelFault, match="index 32 is outside dimension 0"):
                tiles(x, count, length, y)
