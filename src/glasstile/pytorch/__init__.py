"""Kernels as custom operators of PyTorch. Nothing here imports PyTorch: the user has."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from glasstile.diagnostics import CompileError
from glasstile.pytorch import gradients, operators
from glasstile.pytorch.sources import Source

__all__ = ["torch_op"]


def torch_op(kernel: Any = None, *, name: str | None = None, backward: Any = None, **options: Any) -> Any:
    """Make a kernel an operator that `torch.compile`, CUDA graphs and autograd understand.

    kernel    A compiled kernel, a `T.prim_func` or a family; an eager-style `gt.jit` function; or a plain function
              that is given a call's arguments and returns the kernel for their shapes.
    name      The operator's, as `"library::name"`. By default it is made from the kernel's.
    backward  Any of the same. Its parameters are named after the forward kernel's, and `dX` is the gradient of `X`.
    options   Those of `gt.compile`, for a kernel that is not yet compiled.
    """
    if kernel is None:
        return partial(torch_op, name=name, backward=backward, **options)
    if "torch" not in sys.modules:
        raise CompileError("option", "`gt.torch_op` needs PyTorch", fix="`import torch` before this line")
    operators.check_name(name)
    forward = Source(kernel, options)
    shared = {option: value for option, value in options.items() if option != "out_idx"}
    reverse = None if backward is None else Source(backward, shared, role="backward")
    if forward.fixed is None:
        return operators.choosing(forward, partial(gradients.differentiable, forward, reverse, name, False))
    op = gradients.differentiable(forward, reverse, name, True, forward.fixed, (), {})
    if reverse is None or reverse.fixed:
        return op
    # The operator's name cannot tell of a backward kernel that is yet to be made, so a stored graph might be stale.
    return operators.traced_through(lambda *args, **keywords: op(*args, **keywords), forward.fixed.program.name)
