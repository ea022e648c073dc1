"""The numbers behind each layout's picture. A tile is drawn with its last axis across, and all the others down."""

from __future__ import annotations

from typing import Any

import numpy as np

from glasstile import ir
from glasstile.layout import Layout
from glasstile.tools.inspect import banks
from glasstile.tools.inspect.report.places import Places


def _fragment(layout: Layout) -> dict[str, Any]:
    """Describe a fragment by its `digits`, from which the page works out each element's thread and register."""
    threads = np.arange(layout.threads) + layout.first
    return {
        "digits": layout.dims,
        "firstThread": layout.first,
        "replicas": np.unique(layout.replica_offset(threads)).tolist(),
        "registers": layout.slots,
        "threads": layout.threads,
    }


def _runs(buffer: ir.Buffer) -> tuple[list[int], list[int]]:
    """Return the row-major index at which each run of adjacent elements starts, and its offset in storage."""
    if buffer.layout is None:
        return [0], [0]
    offsets = np.broadcast_to(buffer.offset(np.indices(buffer.dims, sparse=True)), buffer.dims).ravel()
    starts = np.flatnonzero(np.append(True, np.diff(offsets) != 1))
    return starts.tolist(), offsets[starts].tolist()


def _shared(buffer: ir.Buffer) -> dict[str, Any]:
    return {
        "runs": _runs(buffer),
        "itemBytes": buffer.dtype.bytes,
        "startBytes": buffer.offset_bytes or 0,
        "banks": banks.BANKS,
        "bankBytes": banks.BANK_BYTES,
    }


def pictures(buffers: list[ir.Buffer], places: Places) -> list[dict[str, Any]]:
    """Describe the tiles to draw. mbarriers are none, and a fragment has no picture until it has a layout."""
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
