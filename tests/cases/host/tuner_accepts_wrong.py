"""With default tolerances, the tuner drops a candidate that zeroes the last 256 of 128256 columns."""

import os
import tempfile

import glasstile as gt
import glasstile.language as T


def double(V, chunk):
    @T.prim_func
    def kernel(X: T.Tensor((V,), "float32"), Y: T.Tensor((V,), "float32")):
        with T.Kernel(T.ceildiv(V, chunk)) as b:
            for i in T.Parallel(chunk):
                Y[b * chunk + i] = X[b * chunk + i] * 2 if b < V // chunk else 0  # wrong unless chunk divides V

    return kernel


def check(target):
    with tempfile.TemporaryDirectory() as folder:
        tune = gt.autotune(
            configs={"chunk": [256, 1024]},
            ref_prog=lambda x: 2 * x,
            warmup=1,
            rep=1,
            workers=1,
            file=os.path.join(folder, "t.json"),
        )
        kernel = tune(gt.jit(double, out_idx=1, target=target))(128256)
    assert [t.status for t in kernel.trials] == ["ok", "wrong"], kernel.trials
