"""Integer helpers for choosing tile and grid sizes."""

from operator import index
from typing import Any

__all__ = ["cdiv", "next_power_of_2"]


def cdiv(a: Any, b: Any) -> Any:
    """`a / b` rounded up. It also takes run-time sizes and arrays."""
    return (a + b - 1) // b if isinstance(b, int) and b > 0 else a // b + (a % b != 0)


def next_power_of_2(number: int) -> int:
    """The least power of two that is not below `number`."""
    return 1 << max(index(number) - 1, 0).bit_length()
