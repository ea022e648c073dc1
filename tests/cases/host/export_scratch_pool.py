"""An exported kernel takes its scratch from a pool that keeps its memory, and not from the default one."""

import tempfile

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(X: T.Tensor((128,), "float32"), Y: T.Tensor((128,), "float32")):
    Part = T.alloc_global((128,), "float32")
    with T.Kernel(1, threads=128):
        T.copy(X, Part)
    with T.Kernel(1, threads=128):
        T.copy(Part, Y)


def check(target):
    with tempfile.TemporaryDirectory() as folder:
        header, source, _ = gt.compile(kernel, target="cuda:sm_90a").export(folder, name="k")
        assert "workspace" in header.read_text() or "cuMemPool" in source.read_text(), (
            "cuMemAllocAsync on the default pool"
        )
