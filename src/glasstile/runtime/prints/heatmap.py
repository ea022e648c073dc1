"""A captured tile as an HTML table, coloured by value. It has no script, so every notebook viewer shows it."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_ALONG_AXIS = 32  # a longer axis shows half as many at each end
_MOST_PLANES = 4
_TABLE = "border-collapse:collapse;font:11px ui-monospace,monospace;margin:4px 0"
_CELL = "padding:2px 5px;text-align:right;white-space:nowrap"
_LABEL = f"{_CELL};opacity:.6;font-weight:400"


def _shown(extent: int) -> list[int | None]:
    """`None` stands for what is left out."""
    edge = _MOST_ALONG_AXIS // 2
    return [*range(extent)] if extent <= _MOST_ALONG_AXIS else [*range(edge), None, *range(extent - edge, extent)]


def _background(number: float, scale: float) -> str:
    """Translucent, so that it suits light and dark notebooks."""
    if not np.isfinite(number):
        return "rgba(220,40,60,.6)"
    return f"rgba({'240,140,30' if number > 0 else '50,130,240'},{0.6 * abs(number) / scale:.2f})"


def tile_html(
    title: str,
    values: NDArray[Any],
    origin: Sequence[int] = (),
    owners: NDArray[Any] | None = None,
    unwritten: NDArray[np.bool_] | None = None,
) -> str:
    """Rows and columns are labelled from `origin`, whose last entries are the coordinates of the first element."""
    values = np.asarray(values)
    shape = (1, 1, *values.shape)[-max(values.ndim, 2) :]
    *planes, first_row, first_column = (*[0] * len(shape), *origin)[-len(shape) :]
    missing = np.broadcast_to(False if unwritten is None else unwritten, values.shape).reshape(shape)
    holders = None if owners is None else np.reshape(owners, shape)
    is_float, values = values.dtype.kind not in "iub", values.reshape(shape)
    with np.errstate(invalid="ignore"):
        numbers = values.astype(np.float64)
    scale = float(np.abs(numbers[np.isfinite(numbers) & ~missing]).max(initial=0)) or 1
    columns = _shown(shape[-1])

    def label(index: int | None, first: int) -> str:
        return f'<th style="{_LABEL}">{"&hellip;" if index is None else first + index}</th>'

    def cell(at: tuple[Any, ...]) -> str:
        if None in at or missing[at]:
            return f'<td style="{_LABEL}">{"&hellip;" if None in at else "?"}</td>'
        text = f"{numbers[at]:.4g}" if is_float else str(values[at])
        owner = "" if holders is None else f'<sub style="opacity:.6"> t{holders[at]}</sub>'
        return f'<td style="{_CELL};background:{_background(numbers[at], scale)}">{text}{owner}</td>'

    parts = [f"<code>{escape(title)}</code>"]
    for plane in islice(np.ndindex(*shape[:-2]), _MOST_PLANES):
        corner = ", ".join(str(first + index) for first, index in zip(planes, plane))
        rows = [f'<th style="{_LABEL}">{corner}</th>' + "".join(label(each, first_column) for each in columns)]
        for row in _shown(shape[-2]):
            rows.append(label(row, first_row) + "".join(cell((*plane, row, each)) for each in columns))
        parts.append(f'<table style="{_TABLE}">{"".join(f"<tr>{each}</tr>" for each in rows)}</table>')
    if (rest := int(np.prod(shape[:-2])) - _MOST_PLANES) > 0:
        parts.append(f"<code>and {rest} more planes</code>")
    return f'<div style="overflow-x:auto">{"".join(parts)}</div>'
