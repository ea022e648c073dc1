"""Storing a result keeps the tuning file's permissions."""

import os
import tempfile
from pathlib import Path

import glasstile as gt
import glasstile.language as T


def double(length, tile):
    @T.prim_func
    def kernel(X: T.Tensor((length,), "float32")):
        with T.Kernel(T.ceildiv(length, tile), threads=128) as block:
            for i in T.Parallel(tile):
                X[block * tile + i] *= 2

    return kernel


def check(target):
    umask = os.umask(0o022)
    try:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "tuning.json")
            tuned = gt.autotune(configs={"tile": [128, 256]}, file=file, warmup=1, rep=1, workers=1)(
                gt.jit(double, target=target)
            )
            tuned(256)
            file.chmod(0o600)
            tuned(512)
            assert file.stat().st_mode & 0o777 == 0o600, oct(file.stat().st_mode)
    finally:
        os.umask(umask)
