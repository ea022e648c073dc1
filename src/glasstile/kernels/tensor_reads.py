"""Which PyTorch tensors a trace takes numbers from, as in `float(layer.gain)` or `(2 * lengths).tolist()`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_GIVE_NUMBERS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__contains__"}
_GIVE_NUMBERS |= {"__float__", "__int__", "__index__", "__bool__", "__complex__", "__format__"}


def _tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, sys.modules["torch"].Tensor):
        yield value
    elif isinstance(value, tuple | list):
        yield from (tensor for each in value for tensor in _tensors_in(each))


@cache
def _watcher() -> Any:
    class Watcher(sys.modules["torch"].overrides.TorchFunctionMode):  # type: ignore[misc, name-defined]
        """`sources` has, by id, each tensor that was computed and those that it was computed from."""

        def __init__(self, read: dict[int, Any]) -> None:
            super().__init__()
            self.read, self.sources = read, dict[int, dict[int, Any]]()

        def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
            result, used = function(*args, **(keywords or {})), dict[int, Any]()
            for tensor in _tensors_in([*args, *(keywords or {}).values()]):
                used |= {id(tensor): tensor, **self.sources.get(id(tensor), {})}
            if getattr(function, "__name__", "") in _GIVE_NUMBERS:
                self.read.update(used)
            for tensor in _tensors_in(result):
                self.sources[id(tensor)] = {id(tensor): tensor, **used}
            return result

    return Watcher


@contextmanager
def noting_reads(read: dict[int, Any]) -> Iterator[None]:
    """Add to `read`, by id, each tensor whose elements reach Python meanwhile, also through other tensors."""
    if "torch" not in sys.modules:
        yield
        return
    with _watcher()(read):
        yield
