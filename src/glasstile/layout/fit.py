"""From a table of who holds what, back to digits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glasstile.layout.fragment import Digit, Layout, slot, thread


def _runs(walk: NDArray[np.int64]) -> list[tuple[int, int, NDArray[np.int64]]] | None:
    """Split a sequence of coordinates `[count, dimension]` into digits `(extent, step, change)`, fastest first."""
    digits, step = [], 1
    while step < len(walk):
        moved = walk[::step] - walk[0]
        straight = (moved == np.arange(len(moved))[:, None] * moved[1]).all(axis=1)
        extent = len(moved) if straight.all() else int(straight.argmin())
        if len(moved) % extent:
            return None
        digits.append((extent, step, moved[1]))
        step *= extent
    return digits


def fit(shape: Sequence[int], coordinates: Sequence[Any], size: tuple[int, int], first: int = 0) -> Layout | None:
    """Return the layout in which thread `first + t` holds the elements `coordinates[..][:, t]`, or `None` if there is
    none.

    The coordinates broadcast to `size`, which is `(rows, threads)`. A thread may list an element more than once. A
    dimension that the table covers only in part is filled up with slots.
    """
    table = np.stack([np.broadcast_to(each, size) for each in coordinates], axis=-1).astype(np.int64)
    across, down = _runs(table[0]), _runs(table[:, 0])
    if across is None or down is None:
        return None
    weighted: list[list[tuple[int, Digit]]] = [[] for _ in shape]
    for extent, step, change in across:
        (moving,) = np.nonzero(change)
        if len(moving) > 1 or (change < 0).any():
            return None
        if len(moving):
            weighted[moving[0]].append((int(change[moving[0]]), thread(extent, step)))
    dims = []
    for extent, found in zip(shape, weighted):
        digits, covered = [], 1
        for weight, digit in sorted(found):
            if weight % covered:
                return None
            digits += [slot(weight // covered), digit]
            covered = weight * digit.extent
        dims.append([slot(-(-extent // covered)), *reversed(digits)])
    layout = Layout(shape, dims, size[1], first)
    threads = np.arange(size[1]) + first
    inside = all((each >= 0).all() and (each < most).all() for each, most in zip(table.T, layout.padded_shape))
    owned = inside and np.all(layout.owner(list(np.moveaxis(table, -1, 0))) == threads - layout.replica_offset(threads))
    return layout if owned else None


def fit_owners(owners: NDArray[np.int64], threads: int, first: int = 0) -> Layout | None:
    """Return the layout in which each element's lowest holder is the one in `owners`, or `None` if there is none."""
    dims = []
    for axis in range(owners.ndim):
        runs = _runs(np.moveaxis(owners, axis, 0).reshape(owners.shape[axis], -1)[:, :1])
        if runs is None or any(change[0] < 0 for _, _, change in runs):
            return None
        dims.append([Digit(extent, int(change[0]) or None) for extent, _, change in reversed(runs)])
    reached = 1
    for step, extent in sorted((each.step, each.extent) for digits in dims for each in digits if each.step):
        if step % reached:
            return None
        reached = step * extent
    if threads % reached:
        return None
    layout = Layout(owners.shape, dims, threads, first)
    return layout if np.all(layout.owner(np.indices(owners.shape, sparse=True)) == owners) else None
