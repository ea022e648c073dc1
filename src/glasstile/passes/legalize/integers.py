"""Chooses the machine's form of each integer operation, so that the printer has only to spell it.

| Before                                  | After                                                    |
|-----------------------------------------|----------------------------------------------------------|
| `x // 8`, `x % 8`                       | `x >> 3`, `x & 7`                                        |
| `x // y`, `x % y`, with neither below 0 | `udiv(x, y)`, `urem(x, y)`                               |
| `x * y + z`, which may overflow         | `wrapped(x * y + z)`, which is printed in unsigned types |

Signed arithmetic that is left unmarked cannot overflow, and C is free to build on that. Any other division is printed
as a function that is defined for all operands.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.arith import Facts
from glasstile.arith.normal import SIGNED, Interval
from glasstile.isa.records import Precondition
from glasstile.passes.context import Context, kernel_pass

_LARGEST_OFFSET = 1 << 48  # in elements, of a tensor whose size is known only at run time


def _is_polynomial(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Op) and expr.name in ir.POLYNOMIAL and expr.dtype in SIGNED


def _offsets(buffer: ir.Buffer) -> Interval | None:
    """Where the index of an access lies, given that the access happens."""
    size = ir.as_int(buffer.shape[0]) if len(buffer.shape) == 1 else 0
    return (0, size or _LARGEST_OFFSET) if buffer.physical else None


class _Legalizer:
    """For the expressions of the statements at which `facts` hold."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._done: dict[tuple[ir.Expr, Interval | None], ir.Expr] = {}

    def _exact(self, expr: ir.Expr) -> Interval:
        """The interval of the value before it wraps."""
        return self._facts.interval(self._facts.poly(expr))

    def _cannot_overflow(self, expr: ir.Expr, within: Interval | None) -> bool:
        """Whether no step of a sum of products does. That the whole lies `within` an interval bounds its terms too."""
        if not _is_polynomial(expr):
            return True
        assert isinstance(expr, ir.Op)
        (low, high), (least, greatest) = self._exact(expr), ir.finite_range(expr.dtype)
        if within is not None:
            low, high = max(low, within[0]), min(high, within[1])
        if low < least or high > greatest:
            return False
        size = max(-low, high)
        for arg, other in zip(expr.args, expr.args[::-1]):
            if _is_polynomial(arg):
                a, b = self._exact(other)
                if expr.name == "mul":
                    part = (-size, size) if a > 0 or b < 0 else None
                elif expr.name == "add":
                    part = low - b, high - a
                elif expr.name == "sub":
                    part = (low + a, high + b) if arg is expr.args[0] else (a - high, b - low)
                else:
                    part = -high, -low
                if not self._cannot_overflow(arg, part if arg is not other else None):
                    return False
        return True

    def _terms(self, expr: ir.Expr) -> ir.Expr:
        """A sum of products with its atoms legalized."""
        return expr.with_args(tuple(map(self._terms, expr.args))) if _is_polynomial(expr) else self.expr(expr)

    def expr(self, expr: ir.Expr, within: Interval | None = None) -> ir.Expr:
        if not expr.args:
            return expr
        if (expr, within) not in self._done:
            self._done[expr, within] = self._legalized(expr, within)
        return self._done[expr, within]

    def _legalized(self, expr: ir.Expr, within: Interval | None) -> ir.Expr:
        match expr:
            case ir.Op() if _is_polynomial(expr):
                return self._terms(expr) if self._cannot_overflow(expr, within) else ir.wrapped(self._terms(expr))
            case ir.Op("wrapped", (value,)):
                return ir.wrapped(self._terms(value))
            case ir.Op(name, (a, b)) if name in ir.DIVISIONS and expr.dtype.is_integer:
                return self._division(name, a, b)
            case ir.Bounded(index, buffer, dim):
                return expr.with_args((self.expr(index, (0, buffer.dims[dim])),))
            case ir.Element(buffer) | ir.Registers(buffer):
                return expr.with_args(tuple(self.expr(index, _offsets(buffer)) for index in expr.args))
        args = tuple(map(self.expr, expr.args))
        return expr if args == expr.args else expr.with_args(args)

    def _division(self, name: str, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        (low, high), least_divisor, divisor = self._exact(a), self._facts.bounds(b)[0], ir.as_int(b) or 0
        above, below, is_quotient = self.expr(a), self.expr(b), name.endswith("div")
        rounds_down = name.startswith("floor") or (name != "ceildiv" and low >= 0)
        is_power = divisor > 0 and divisor.bit_count() == 1
        if rounds_down and is_power and not is_quotient:
            return above & divisor - 1
        match a:  # the normal form of `ceildiv(n, 128)` and of `(n - 1) // 128` holds `n + 127`, which may not fit
            case ir.Op("add", (rest, ir.Const(extra))) if 0 < extra < divisor and high > ir.finite_range(a.dtype)[1]:
                if rounds_down and low < 0:
                    remainder = self._division("floormod", rest, b)
                    if not is_quotient:
                        return ir.op("urem", ir.wrapped(remainder + extra), b)
                    return self._division("floordiv", rest, b) + ir.cast(remainder >= divisor - extra, a.dtype)
                is_power = False
        if rounds_down and is_power:
            return above >> divisor.bit_length() - 1
        if low < 0 or least_divisor < 0 or (name == "ceildiv" and (a.dtype not in SIGNED or not least_divisor)):
            return ir.op(name, above, below)
        if name == "ceildiv":
            above = ir.wrapped(above + (below - 1))
        result = ir.op("udiv" if is_quotient else "urem", above, below if least_divisor else ir.maximum(below, 1))
        return ir.select(ir.eq(below, 0), 0, result) if is_quotient and not least_divisor else result

    def statement(self, stmt: ir.Stmt) -> ir.Stmt:
        if ir.is_call(stmt, Precondition):  # the host evaluates it
            return stmt
        places = stmt.indices if isinstance(stmt, ir.Store | ir.Atomic) else ()
        within = _offsets(stmt.buffer) if isinstance(stmt, ir.Store | ir.Atomic) else None
        return ir.map_operands(stmt, lambda expr: self.expr(expr, within if expr in places else None))


@kernel_pass(needs={"clean_up"})
def legalize_integers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Turn divisions into shifts or unsigned ones where that is safe, and mark all arithmetic that may overflow."""
    legalizers: dict[Facts, _Legalizer] = {}

    def visit(body: ir.Body, facts: Facts) -> ir.Body:
        result = []
        for stmt in body:
            nested = [inner and visit(inner, facts.inside(stmt, n)) for n, inner in enumerate(ir.bodies(stmt))]
            legalizer = legalizers.get(facts) or legalizers.setdefault(facts, _Legalizer(facts))
            result.append(legalizer.statement(ir.with_bodies(stmt, nested)))
            facts = facts.after(stmt)
        return tuple(result)

    return replace(kernel, body=visit(kernel.body, Facts.of(kernel)))
