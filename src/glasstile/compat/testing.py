"""What `tilelang.testing` gives: marks for pytest, and comparisons."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from glasstile.compat import placement
from glasstile.runtime import cache

_TIMING_PREFIX = "regression_"


class Requirement:
    """A decorator that skips a test unless `holds()`. The simulator stands in for a GPU, so none needs a real one."""

    def __init__(self, what: str, holds: Callable[[], bool]) -> None:
        self._what, self._holds = what, holds

    def marks(self, support_required: str = "compile-and-run") -> list[Any]:
        return [import_module("pytest").mark.skipif(not self._holds(), reason=f"needs {self._what}")]

    def __call__(self, func: Any = None, *, support_required: str = "compile-and-run") -> Any:
        return self if func is None else self.marks()[0](func)


def requires_chip(what: str, *prefixes: str) -> Requirement:
    return Requirement(what, lambda: placement.chip().name.startswith(prefixes))


def requires_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> Requirement:
    def holds() -> bool:
        compare = getattr(operator, mode)
        return placement.chip().vendor == "nvidia" and compare(placement.capability(), (major_version, minor_version))

    return Requirement(f"a compute capability {mode} {major_version}.{minor_version}", holds)


def requires_package(*names: str) -> Requirement:
    return Requirement(", ".join(names), lambda: all(find_spec(name.partition(".")[0]) for name in names))


@contextmanager
def without_kernel_cache() -> Iterator[None]:
    was_enabled = cache.is_enabled()
    cache.disable_cache()
    try:
        yield
    finally:
        if was_enabled:
            cache.enable_cache()


def run_tests() -> None:
    """Run the calling file under pytest."""
    sys.exit(import_module("pytest").main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def print_latency(func: Callable[..., float], name: str | None = None, /, **keywords: Any) -> None:
    """Call a function that returns a time, and print that under `name`, or else under the name of its module."""
    print(f"{(name or func.__module__).removeprefix(_TIMING_PREFIX)}: {float(func(**keywords))}")


def run_timings(prefixes: Sequence[str] = (_TIMING_PREFIX,), verbose: bool = True) -> None:
    """Call each of the calling file's functions whose name starts so, in alphabetical order."""
    for name, function in sorted(sys._getframe(1).f_globals.items()):
        if name.startswith(tuple(prefixes)) and callable(function):
            function()


def assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    base_name: str = "LHS",
    ref_name: str = "RHS",
    **attributes_to_check: bool,
) -> bool:
    """Two PyTorch tensors agree, but for at most that share of their elements."""
    if tensor_a.shape != tensor_b.shape:
        raise AssertionError(f"{base_name} has the shape {tensor_a.shape}, but {ref_name} has {tensor_b.shape}")
    got, wanted = tensor_a.detach().double(), tensor_b.detach().to(tensor_a.device).double()
    wrong = ~got.isclose(wanted, rtol=rtol, atol=atol, equal_nan=equal_nan)
    count = int(wrong.sum())
    if count > wrong.numel() * max_mismatched_ratio:
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{count} of {wrong.numel()} elements differ by more than rtol={rtol} and atol={atol}; "
            f"at {first}, {base_name} is {got[first].item()} and {ref_name} is {wanted[first].item()}"
        )
    return True
