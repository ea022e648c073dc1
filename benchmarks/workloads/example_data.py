"""The examples' kernels and random arguments for them, which two suites share."""

import importlib
import math

import torch
from fp8_block_scaled import BLOCK
from harness import normal
from int4_matmul import GROUP


def example(module, name=None):
    """A kernel's factory, imported when it is called: another checkout that lacks it loses only its rows."""
    return lambda *args, **options: getattr(importlib.import_module(module), name or module)(*args, **options)


def half(*shape):
    return normal(*shape, dtype="float16")


def int4_weights(n, k):
    """The packed weights, their scales, and what the two stand for."""
    w = torch.randint(0, 256, (n, k // 2), device="cuda", dtype=torch.uint8)
    scale = half(n, k // GROUP) * 0.05
    return w, scale, (torch.stack([w & 15, w >> 4], -1).view(n, k).half() - 8) * scale.repeat_interleave(GROUP, 1)


def block_scaled_operands(m, n, k):
    a, b = normal(m, k, dtype="float8_e4m3fn"), normal(n, k, dtype="float8_e4m3fn")
    scale_a = (torch.rand(k // BLOCK, m, device="cuda") + 0.5) / math.sqrt(k)
    scale_b = torch.rand(n // BLOCK, k // BLOCK, device="cuda") + 0.5
    return a, b, scale_a, scale_b, normal(m, n)
