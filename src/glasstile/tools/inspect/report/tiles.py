"""The numbers behind each layout's picture. A tile is drawn with its last axis across, and all the others down."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.layout import Layout
from glasstile.tools.inspect import banks
from glasstile.tools.inspect.report.places import Places

_MOST_FRAGMENT = (256, 512)  # rows and columns; a larger tile shows its first corner
_MOST_SHARED = (32, 256)


def _corner(shape: tuple[int, ...], most: tuple[int, int]) -> tuple[Any, ...]:
    """The coordinates of the elements that are drawn: the last as one row, and the others as columns."""
    rows = np.arange(min(math.prod(shape[:-1]), most[0]))[:, None]
    return (*ir.unravel(rows, shape[:-1]), np.arange(min(shape[-1], most[1]))[None]) if shape else ()


def _grid(values: Any, coordinates: tuple[Any, ...]) -> Any:
    return np.broadcast_to(values, np.broadcast_shapes((1, 1), *(each.shape for each in coordinates)))


def _by_row_and_column(grid: Any) -> list[list[int]]:
    """Each axis has digits of its own, so an element's thread or slot is its row's term plus its column's."""
    return [grid[:, 0].tolist(), (grid[0] - grid[0, 0]).tolist()]


def _fragment(layout: Layout) -> dict[str, Any]:
    at = _corner(layout.shape, _MOST_FRAGMENT)
    threads = np.arange(layout.threads) + layout.first
    return {
        "thread": _by_row_and_column(_grid(layout.owner(at), at)),
        "register": _by_row_and_column(_grid(layout.slot_of(at), at)),
        "replicas": np.unique(layout.replica_offset(threads)).tolist(),
        "registers": layout.slots,
        "threads": layout.threads,
    }


def _shared(buffer: ir.Buffer) -> dict[str, Any]:
    at = _corner(buffer.dims, _MOST_SHARED)
    return {
        "offsets": _grid(buffer.offset(at), at).tolist(),
        "itemBytes": buffer.dtype.bytes,
        "startBytes": buffer.offset_bytes or 0,
        "banks": banks.BANKS,
        "bankBytes": banks.BANK_BYTES,
    }


def pictures(buffers: list[ir.Buffer], places: Places) -> list[dict[str, Any]]:
    """mbarriers are no tiles, and a fragment has no picture until it has a layout."""
    return [
        {
            "name": each.name,
            "scope": each.scope.value,
            "dtype": str(each.dtype),
            "shape": each.dims,
            "layout": str(each.layout or "row-major"),
            "place": places.number(each.loc),
            **(_fragment(each.layout) if each.scope is ir.Scope.FRAGMENT else _shared(each)),
        }
        for each in buffers
        if (isinstance(each.layout, Layout) if each.scope is ir.Scope.FRAGMENT else not each.arrivals)
        and 0 not in each.dims
    ]
