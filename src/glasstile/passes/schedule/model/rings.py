"""Multi-buffering: a shared tile as a ring of slots, so that one can be filled while another is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.isa.nvidia.copies import TMA_ALIGNMENT_BYTES
from glasstile.layout import Swizzled
from glasstile.passes.lower.tma import slot_shape

NO_RING = "its buffer is used by address, through a view of a part, or in a layout of its own"


def can_be_ring(root: ir.Buffer, kernel: ir.Kernel) -> bool:
    """Raw addresses, views of a part and hand-made layouts know nothing of versions."""
    exprs = (expr for stmt in ir.walk(kernel.body) for expr in ir.expressions(stmt))
    by_address = any(each.root is root for expr in exprs for each in ir.addressed_buffers(expr))
    in_part = any(each.root is root and not each.covers_root for each in kernel.buffers)
    return isinstance(root.layout, Swizzled | None) and not by_address and not in_part


def fill_tile(parts: Sequence[ir.Region | None]) -> bool:
    """Whether the parts hold each element of their tile exactly once. Then no slot needs what an earlier one held."""
    if not parts or parts[0] is None or not parts[0].buffer.covers_root:
        return False
    counts = np.zeros(parts[0].buffer.dims, np.uint8)
    for part in parts:
        if part is None or part.buffer is not parts[0].buffer:
            return False
        starts, ends = ([ir.as_int(each) for each in side] for side in (part.origin, part.extents))
        box = [slice(a, a + n) for a, n in zip(starts, ends) if a is not None and n is not None and a >= 0]
        if len(box) != counts.ndim:
            return False
        counts[tuple(box)] += 1
    return bool((counts == 1).all())


def keeps_alignment(root: ir.Buffer) -> bool:
    return slot_shape(root) != root.dims or root.size_bytes % TMA_ALIGNMENT_BYTES == 0


class Ring:
    """The tile with a leading dimension of `depth` slots, and likewise each of its views."""

    def __init__(self, root: ir.Buffer, depth: int) -> None:
        self.root, self.depth = root, depth
        layout = root.layout and replace(root.layout, shape=(depth, *root.layout.shape))
        self.buffer = replace(root, shape=(depth, *slot_shape(root)), layout=layout)
        self.views = {root: self.buffer}

    def _view(self, buffer: ir.Buffer) -> ir.Buffer:
        if buffer not in self.views:
            slot_bytes = self.buffer.size_bytes // self.depth
            within = buffer.strides if slot_bytes == self.root.size_bytes else buffer.steps
            strides = within and (slot_bytes // buffer.dtype.bytes, *within)
            self.views[buffer] = replace(buffer, shape=(self.depth, *buffer.shape), strides=strides, base=self.buffer)
        return self.views[buffer]

    def resized(self, depth: int) -> dict[ir.Buffer, ir.Buffer]:
        """What takes the place of this ring's buffers in one of another depth."""
        other = Ring(self.root, depth)
        return {view: other._view(buffer) for buffer, view in self.views.items()}

    def at(self, slot: ir.Expr, body: ir.Body) -> ir.Body:
        """`body`, on the version in `slot`."""

        def element(expr: ir.Expr) -> ir.Expr:
            if isinstance(expr, ir.Load) and expr.buffer.root is self.root:
                return ir.Load(self._view(expr.buffer), (slot, *expr.indices))
            return expr

        def value(each: object) -> object:
            if isinstance(each, ir.Region) and each.buffer.root is self.root:
                return ir.Region(self._view(each.buffer), (slot, *each.origin), (1, *each.extents))
            if isinstance(each, ir.Buffer) and each.root is self.root:
                return self._view(each)
            return (
                tuple(map(value, each))
                if type(each) is tuple and not any(isinstance(s, ir.Stmt) for s in each)
                else each
            )

        def statement(stmt: ir.Stmt) -> ir.Stmt:
            if all(effect.buffer.root is not self.root for effect in ir.own_effects(stmt)):
                return stmt
            stmt = ir.map_operands(stmt, lambda expr: ir.rewrite_expr(expr, element, lambda each: each.buffers))
            changes: dict[str, Any] = {each.name: value(getattr(stmt, each.name)) for each in fields(stmt)}
            if isinstance(stmt, ir.Store | ir.Atomic) and stmt.buffer.root is self.root:
                changes["indices"] = (slot, *stmt.indices)
            if isinstance(stmt, ir.Reduce | ir.Scan) and stmt.src.buffer.root is self.root:
                changes["dim"] = stmt.dim + 1
            return replace(stmt, **changes)

        return ir.rewrite(body, statement)
