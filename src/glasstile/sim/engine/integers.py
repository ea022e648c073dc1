"""Integer operations that taint their result if it overflows or divides by zero. `checks.integers` chooses them.

It is no fault until the result is used, since lanes of padding and sides of a choice compute with any values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.isa import scalar
from glasstile.sim.engine.strand import Strand, Value
from glasstile.sim.engine.taints import BadInteger
from glasstile.sim.state.arrays import either


def _taint(strand: Strand, wrong: Any, kind: str, shown: Any, describe: Callable[[int], str]) -> None:
    strand.suspect = True
    lanes = strand.narrowed(wrong) if strand.taint is None else strand.narrowed(wrong & (strand.taint == 0))
    if lanes.any():
        first = np.broadcast_to(shown, strand.shape).flat[np.broadcast_to(lanes, strand.shape).argmax()]
        strand.add_taint(lanes * strand.block.launch.origin(BadInteger(strand.site.loc, kind, describe(int(first)))))


def overflow_checked(expr: ir.Expr, exact: Value) -> Value:
    """Return the value of `expr`, given its `exact` one. An unsigned one below zero is past every edge either way."""
    dtype, is_signed = expr.dtype.numpy, expr.dtype.kind == "int"

    def value(strand: Strand) -> Any:
        wide = exact(strand)
        wrapped = wide.astype(dtype)
        if (wrong := wrapped != wide if is_signed else wrapped < wide).any():
            _taint(strand, wrong, "overflow", wide, lambda it: f"`{expr!r}` is {it}, which does not fit {expr.dtype}")
        return wrapped

    return value


def long_overflow_checked(expr: ir.Expr, wrapping: Value, estimate: Value) -> Value:
    """Return the value of an int64 `expr`, given an `estimate` of its exact one."""

    def value(strand: Strand) -> Any:
        wrapped, near = wrapping(strand), estimate(strand)
        if (wrong := abs(near - wrapped) >= 2.0**63).any():
            _taint(
                strand, wrong, "overflow", near, lambda it: f"`{expr!r}` is about {it:.3g}, which does not fit int64"
            )
        return wrapped

    return value


def sum_taint(strand: Strand, wrapped: Any, estimate: Any) -> Any:
    """Return the taint of a tile's sums, given an `estimate` of their exact values. It is `None` if they all fit."""
    wrong = abs(estimate - wrapped) >= 2.0 ** (8 * wrapped.itemsize - 1)
    if not wrong.any():
        return None
    strand.suspect, operation = True, f"the sum is {estimate[wrong][0]:.0f}, which does not fit {wrapped.dtype}"
    return wrong * strand.block.launch.origin(BadInteger(strand.site.loc, "overflow", operation))


def division_checked(expr: ir.Expr, function: scalar.Function, dividend: Value, divisor: Value) -> Value:
    def value(strand: Strand) -> Any:
        above, below = dividend(strand), divisor(strand)
        if not below.all():
            _taint(strand, below == 0, "division_by_zero", above, lambda it: f"`{expr!r}` divides {it} by 0")
        return function(above, below)

    return value


def forgiving_overflow(compute: Value) -> Value:
    """Clear the taint of an overflow from an operation that keeps only low bits, since those are right."""

    def value(strand: Strand) -> Any:
        outer = strand.take_taint()
        result, taint = compute(strand), strand.take_taint()
        if taint is not None:
            origins = strand.block.launch.origins
            stays = np.array(
                [False, *(not isinstance(each, BadInteger) or each.name != "overflow" for each in origins)]
            )
            taint = taint * stays[taint] if stays[taint].any() else None
        strand.taint = either(outer, taint)
        return result

    return value
