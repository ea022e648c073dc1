"""Ready-made layouts that a program can give to `T.annotate_layout`."""

from collections.abc import Callable
from typing import Any


class AnySwizzle:
    """Asks for whatever layout keeps a shared tile free of bank conflicts, which is what it gets unasked."""


def make_swizzled_layout(buffer: Any, k_major: bool = True, allow_pad: bool = True) -> AnySwizzle:
    """Ask for a layout of a shared tile that is free of bank conflicts. The compiler picks the swizzle."""
    return AnySwizzle()


def make_linear_layout(buffer: Any) -> Callable[..., tuple[Any, ...]]:
    """Ask for plain row-major order."""
    return lambda *indices: indices
