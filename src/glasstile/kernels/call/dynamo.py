"""Keeps `torch.compile` out of our code, so that a plain call of a kernel is a break in its graph.

It would otherwise trace the launcher, the compiler and the simulator, and fail there. `torch.compiler.disable` needs
PyTorch to be imported and slows each call, so the functions' code objects get the mark that it leaves on skipped code.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_unmarked: list[Any] = []


def opaque(function: _Function) -> _Function:
    """`torch.compile` will trace neither `function` nor anything that it calls."""
    vars(function)["_torchdynamo_disable"] = True
    _unmarked.append(function)
    mark()
    return function


def mark() -> None:
    """Call it before an opaque function may run, since PyTorch may have been imported after that was defined."""
    if _unmarked and (torch := sys.modules.get("torch")):
        with suppress(AttributeError, TypeError, IndexError):  # no public part of PyTorch; or another thread was first
            frames = torch._C._dynamo.eval_frame
            while _unmarked:
                if hasattr(frames, "set_code_exec_strategy"):
                    skip = frames._FrameAction.SKIP
                    frames.set_code_exec_strategy(_unmarked.pop().__code__, frames._FrameExecStrategy(skip, skip))
                else:
                    _disable_in_place(_unmarked.pop(), torch)


def _disable_in_place(function: FunctionType, torch: Any) -> None:
    """Before PyTorch 2.7 a mark does not reach what a function calls. Others hold `function`, so its code changes."""

    def forward(*args: Any, _disabled: Any, **named: Any) -> Any:
        return _disabled(*args, **named)

    copy = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    function.__kwdefaults__ = {"_disabled": torch.compiler.disable(copy)}
    function.__code__, function.__defaults__ = forward.__code__, None
    torch._C._dynamo.eval_frame.skip_code(function.__code__)
