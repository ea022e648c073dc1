"""Which of a kernel's integers are positions, whose arithmetic must not overflow. All other arithmetic wraps.

- What leads to an index, an extent or a loop's count through `+ - * //`, `min`, `max`, a select or a left shift by a
  constant. `%` and the other bit operations end the trail, since they are how a hash is cut down to size.
- A side of a mask, such as `start + i < end`, that follows a loop, block or thread and is made of those same values.

The compiler reasons about positions as exact numbers, and the simulator names one that overflows.
"""

from __future__ import annotations

from glasstile import ir
from glasstile.arith.normal import SIGNED

_TO_AN_INDEX = ir.OVERFLOWING | {"floordiv", "truncdiv", "ceildiv", "min", "max", "select", "cast"}
_LARGEST_STEP = 1 << 16  # a larger constant in a comparison is more likely a hash's than a tile's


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
        self._verdicts: dict[ir.Expr, bool] = {}
        for var, value in self._definitions.items():  # in program order, so that no query recurses through names
            self._verdicts[var] = var.dtype in SIGNED and self._is_position(value)
            if not self._moving.isdisjoint(value.vars) and not isinstance(value, ir.Load):
                self._moving.add(var)

    def _is_position(self, expr: ir.Expr) -> bool:
        if isinstance(expr, ir.Const):
            return abs(expr.value) < _LARGEST_STEP
        if expr not in self._verdicts:
            operands = position_operands(expr)
            scales = isinstance(expr, ir.Op) and expr.name in ("mul", "shl")
            linear = bool(operands) and not (scales and not any(isinstance(each, ir.Const) for each in operands))
            self._verdicts[expr] = expr in self._indices or (linear and all(map(self._is_position, operands)))
        return self._verdicts[expr]

    def in_mask(self, expr: ir.Expr) -> tuple[ir.Expr, ...]:
        """The sides of a comparison that are positions."""
        if not isinstance(expr, ir.Op) or expr.name not in ir.COMPARISONS or expr.args[0].dtype not in SIGNED:
            return ()
        sides = tuple(arg for arg in expr.args if self._is_position(arg))
        follows = any(var in self._moving for side in sides for var in _outside_loads(side))
        return sides if follows else ()


def _outside_loads(expr: ir.Expr) -> list[ir.Expr]:
    return ir.subexpressions(expr, within=lambda each: not isinstance(each, ir.Load))
