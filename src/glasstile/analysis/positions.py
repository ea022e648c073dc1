"""Which of a kernel's integers are positions, whose arithmetic must not overflow. All other arithmetic wraps.

- What leads to an index, an extent or a loop's count through `+ - * //`, `min`, `max`, a select or a left shift by a
  constant. `%` and the other bit operations end the trail, since they are how a hash is cut down to size.
- A side of a mask, such as `start + i < end`, that follows a loop, block or thread and is made of those same values.

The compiler reasons about positions as exact numbers, and the simulator names one that overflows.
"""

from __future__ import annotations

import math

from glasstile import ir
from glasstile.arith.normal import SIGNED

_TO_AN_INDEX = ir.OVERFLOWING | {"floordiv", "truncdiv", "ceildiv", "min", "max", "select", "cast"}
_LARGEST_SCALE = 1 << 12  # a larger factor or offset in a comparison is more likely a hash's than a tile's


def position_operands(expr: ir.Expr) -> tuple[ir.Expr, ...]:
    """The operands that are positions if `expr` is one."""
    if not isinstance(expr, ir.Op) or expr.name not in _TO_AN_INDEX or expr.dtype not in SIGNED:
        return ()
    if expr.name == "shl" and not isinstance(expr.args[1], ir.Const):
        return ()
    return tuple(arg for arg in expr.args if arg.dtype in SIGNED)


def own_positions(stmt: ir.Stmt) -> set[ir.Expr]:
    """The operands of a statement that are indices, extents or counts."""
    found = [each for effect in stmt.effects() for each in (*(effect.origin or ()), *(effect.extents or ()))]
    found += [stmt.extent] if isinstance(stmt, ir.For) else stmt.extents if isinstance(stmt, ir.Parallel) else ()
    return {each for each in found if isinstance(each, ir.Expr)}


class Positions:
    """Which of a kernel's integers are positions."""

    def __init__(self, body: ir.Body) -> None:
        statements = list(ir.walk(body))
        self._definitions = {stmt.var: stmt.value for stmt in statements if isinstance(stmt, ir.Let)}
        self._moving: set[ir.Var] = {ir.THREAD, *ir.BLOCK, *(var for stmt in statements for var in ir.loop_vars(stmt))}
        self._indices: set[ir.Expr] = {*self._moving}
        pending = [each for stmt in statements for each in own_positions(stmt)]
        operands = (expr for stmt in statements for expr in ir.expressions(stmt))
        for node in ir.subexpressions(*operands, within=lambda each: each.buffers):
            pending += () if isinstance(node, ir.Op) else node.args
        while pending:
            if (each := pending.pop()) not in self._indices:
                self._indices.add(each)
                named = self._definitions.get(each) if isinstance(each, ir.Var) else None
                pending += position_operands(each) if named is None else (named,)
        self._scales: dict[ir.Expr, float] = {}
        for var, value in self._definitions.items():  # in program order, so that no query recurses through names
            self._scales[var] = self._scale(value) if var.dtype in SIGNED else math.inf
            if not self._moving.isdisjoint(value.vars) and not isinstance(value, ir.Load):
                self._moving.add(var)

    def _scale(self, expr: ir.Expr) -> float:
        """The largest constant in `expr` as a linear function of the kernel's indices. Infinite if it is none."""
        if isinstance(expr, ir.Const):
            return abs(expr.value)
        if expr not in self._scales:
            scales = [self._scale(each) for each in position_operands(expr)] or [math.inf]
            match expr:
                case _ if expr in self._indices:
                    self._scales[expr] = 1
                case ir.Op("mul", (ir.Const(), _) | (_, ir.Const())):
                    self._scales[expr] = math.prod(scales)
                case ir.Op("shl", (_, ir.Const(count))):
                    self._scales[expr] = scales[0] * 2.0 ** min(count, 64)
                case _:
                    self._scales[expr] = math.inf if isinstance(expr, ir.Op) and expr.name == "mul" else max(scales)
        return self._scales[expr]

    def in_mask(self, expr: ir.Expr) -> tuple[ir.Expr, ...]:
        """The sides of a comparison that are positions."""
        if not isinstance(expr, ir.Op) or expr.name not in ir.COMPARISONS or expr.args[0].dtype not in SIGNED:
            return ()
        sides = tuple(arg for arg in expr.args if self._scale(arg) <= _LARGEST_SCALE)
        follows = any(var in self._moving for side in sides for var in _outside_loads(side))
        return sides if follows else ()


def _outside_loads(expr: ir.Expr) -> list[ir.Expr]:
    return ir.subexpressions(expr, within=lambda each: not isinstance(each, ir.Load))
