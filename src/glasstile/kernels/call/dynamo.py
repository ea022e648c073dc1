"""Keeps `torch.compile` out of our code, so that a plain call of a kernel is a break in its graph.

It would otherwise trace the launcher, the compiler and the simulator, and fail there. `torch.compiler.disable` needs
PyTorch to be imported and slows each call, so the functions' code objects get the mark that it leaves on skipped code.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_unmarked: list[CodeType] = []


def opaque(function: _Function) -> _Function:
    """`torch.compile` will trace neither `function` nor anything that it calls."""
    vars(function)["_torchdynamo_disable"] = True
    _unmarked.append(function.__code__)
    mark()
    return function


def mark() -> None:
    """Call it before an opaque function may run, since PyTorch may have been imported after that was defined."""
    if _unmarked and (torch := sys.modules.get("torch")):
        with suppress(AttributeError, TypeError, IndexError):  # no public part of PyTorch; or another thread was first
            frames = torch._C._dynamo.eval_frame
            skip = frames._FrameAction.SKIP
            while _unmarked:
                frames.set_code_exec_strategy(_unmarked.pop(), frames._FrameExecStrategy(skip, skip))
