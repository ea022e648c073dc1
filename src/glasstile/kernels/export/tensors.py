"""What a call must know of a tensor, as expressions of the sizes."""

from __future__ import annotations

import operator
from functools import reduce

from glasstile import ir
from glasstile.kernels.export.arithmetic import wide
from glasstile.passes.context import VECTOR_BYTES


def span_bytes(buffer: ir.Buffer) -> ir.Expr:
    """From a tensor's first byte to just past its last."""
    if buffer.strides is None:
        return reduce(operator.mul, map(wide, buffer.shape), wide(buffer.dtype.bytes))
    last = sum(((wide(extent) - 1) * wide(step) for extent, step in zip(buffer.shape, buffer.strides)), wide(0))
    return ir.select(_is_filled(buffer), (last + 1) * buffer.dtype.bytes, 0)


def _is_filled(buffer: ir.Buffer) -> ir.Expr:
    return ir.all_of([wide(extent) > 0 for extent in buffer.shape])


def is_regular(buffer: ir.Buffer) -> ir.Expr:
    """The part of being aligned, in the sense of `passes.context.Context`, that does not depend on the address."""
    conditions = [_is_filled(buffer)]
    for axis, step in enumerate(map(wide, buffer.steps), 1):
        if step.vars and axis == len(buffer.shape):
            conditions.append(ir.eq(step, 1))
        elif step.vars:
            conditions += [step > 0, ir.eq(step * buffer.dtype.bytes % VECTOR_BYTES, 0)]
    return ir.all_of(conditions)
