"""Tiles as text: a grid under its column numbers, with each row's coordinates before it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glasstile import ir

Cell = Callable[[tuple[int, ...]], str]
_GAP = "..."
_WHOLE_BELOW = 1e16  # as in Python, larger numbers get an exponent


def number(value: Any, dtype: ir.DType, spec: str = "") -> str:
    """Without a `spec`, a whole number in full, and any other in the fewest digits that tell it from its neighbours."""
    if spec:
        return format(float(value) if dtype.is_float else value.item(), spec)
    if not dtype.is_float:
        return str(value)
    wide = float(value)
    if not math.isfinite(wide) or dtype == ir.FLOAT64 or (wide.is_integer() and abs(wide) < _WHOLE_BELOW):
        return repr(wide)
    if isinstance(value, np.floating):
        return repr(float(np.format_float_scientific(value)))
    shorter = (float(f"{wide:.{digits}g}") for digits in itertools.count(1))
    if dtype == ir.FLOAT8_E8M0:  # it rounds up, but a reader rounds to nearest
        return repr(float(f"{wide:.3g}"))
    return repr(next(each for each in shorter if ir.representable(each, dtype) == wide))


def lines(shape: Sequence[int], origin: Sequence[int], cell: Cell, whole: bool = False) -> list[str]:
    """Unless it is wanted `whole`, a large tile is elided by NumPy's `threshold` and `edgeitems`."""
    if not shape:
        return [f"  {cell(())}"]
    options = np.get_printoptions()
    edge, elided = options["edgeitems"], not whole and math.prod(shape) > options["threshold"]

    def shown(extent: int) -> list[int | None]:
        return [*range(edge), None, *range(extent - edge, extent)] if elided and extent > 2 * edge else [*range(extent)]

    def rows(outer: tuple[int, ...]) -> list[list[str]]:
        if len(outer) == len(shape) - 1:
            label = ", ".join(str(start + at) for start, at in zip(origin, outer))
            return [[f"{label}:" * bool(outer), *(_GAP if at is None else cell((*outer, at)) for at in columns)]]
        return [row for at in shown(shape[len(outer)]) for row in ([[_GAP]] if at is None else rows((*outer, at)))]

    columns = shown(shape[-1])
    table = [["", *(_GAP if at is None else f"{origin[-1] + at}:" for at in columns)], *rows(())]
    widths = [max(map(len, column)) for column in itertools.zip_longest(*table, fillvalue="")]
    return ["  " + " ".join(text.rjust(width) for text, width in zip(row, widths)) for row in table]
