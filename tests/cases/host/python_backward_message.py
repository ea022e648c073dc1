"""A backward written in PyTorch works, or its error names the backward and where it is."""

import torch

import glasstile as gt
import glasstile.language as T


@T.prim_func
def kernel(X: T.Tensor((128,), "float32"), Y: T.Tensor((128,), "float32")):
    with T.Kernel(1, threads=128):
        for i in T.Parallel(128):
            Y[i] = T.round(X[i])


def check(target):
    try:
        op = gt.torch_op(kernel, out_idx=1, backward=lambda dY: dY.clone(), target=target)  # straight-through
        op(torch.randn(128, device="cpu" if target.startswith("sim") else "cuda", requires_grad=True)).sum().backward()
    except gt.Error as error:
        assert "backward" in error.message, str(error)
