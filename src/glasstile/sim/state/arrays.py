"""Small array operations, in the forms that cost NumPy least at a few hundred elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from glasstile.isa.machine import Array


def greatest(values: Array) -> Any:
    return values.item(values.argmax())


def least(values: Array) -> Any:
    return values.item(values.argmin())


def either(a: Any, b: Any) -> Any:
    """Return the union of two taints, each of which may be `None`."""
    return b if a is None else a if b is None else np.maximum(a, b)


def expanded(value: Any, shape: tuple[int, ...]) -> Array:
    """Broadcast a value to a contiguous array."""
    if value.shape == shape:
        return value
    full = np.empty(shape, value.dtype)
    full[...] = value
    return full


def spread(value: Any, shape: tuple[int, ...], mask: Any = None) -> Array:
    """Return the value of each lane in `mask`, as a flat array."""
    return expanded(value, shape).ravel() if mask is None else expanded(value, shape)[expanded(mask, shape)]
