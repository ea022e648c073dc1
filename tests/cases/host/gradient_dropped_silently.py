"""A derivative through a plain kernel is right or refused. That of x + x**3 at 1 is 4."""

import torch

import glasstile as gt
import glasstile.language as T

Vector = T.Tensor((4,), "float32")


@T.prim_func
def cube(X: Vector, Y: Vector):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(4):
            Y[i] = X[i] * X[i] * X[i]


def check(target):
    x = torch.ones(4, device="cpu" if target.startswith("sim") else "cuda", requires_grad=True)
    total = (x + gt.compile(cube, out_idx=1, target=target)(x)).sum()
    assert total.item() == 8
    try:
        total.backward()
    except (gt.Error, RuntimeError):
        return
    assert x.grad.tolist() == [4] * 4, x.grad
