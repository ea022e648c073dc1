"""A kernel that overwrites a tensor which autograd has saved makes `backward` raise, as in-place operations do."""

import torch

import glasstile as gt
import glasstile.language as T


@T.prim_func
def double(X: T.Tensor((4,), "float32")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(4):
            X[i] *= 2


def check(target):
    device = "cpu" if target.startswith("sim") else "cuda"
    weight, x = torch.ones(4, device=device, requires_grad=True), torch.ones(4, device=device)
    loss = (weight * x).sum()
    gt.compile(double, target=target)(x)
    try:
        loss.backward()
    except RuntimeError:
        return
    assert weight.grad.tolist() == [1] * 4, weight.grad
