"""One thread's share of a parallel loop."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from glasstile import ir
from glasstile.arith import Facts
from glasstile.diagnostics import Location
from glasstile.diagnostics.frozen import frozen

Loops = tuple[tuple[ir.Var, int], ...]


@frozen
class Nest:
    """Short loops whose iterations are independent, outermost first, around `body`.

    changing      What any part of the kernel writes.
    asynchronous  The body is a copy that `cp.async` may make.
    spare_bytes   The registers that are free for values that several iterations share.
    """

    loops: Loops
    body: ir.Body
    loc: Location
    changing: set[ir.Buffer]
    asynchronous: bool = False
    spare_bytes: int = 0

    def in_batches(self, size: int, facts: Facts) -> tuple[tuple[ir.Var, int], Nest, Facts]:
        """Cut the outermost loop into batches of `size`. Return the loop over them, one batch, and the facts in it."""
        (var, extent), *rest = self.loops
        batch = ir.Var("batch"), extent // size
        body = ir.substitute(self.body, {var: batch[0] * size + (var if size > 1 else 0)})
        one = replace(self, loops=((var, size), *rest)[size == 1 :], body=body)
        return batch, one, facts.ranging(batch, (var, size))

    def with_loads(self, held: Mapping[ir.Expr, ir.Expr]) -> Nest:
        """Return the nest with the loads in `held` taken from their registers."""
        return replace(self, body=from_registers(self.body, held))


def from_registers(body: ir.Body, held: Mapping[ir.Expr, ir.Expr]) -> ir.Body:
    """Replace loads, from the outside in, so that one whose index is itself a load is still recognised."""
    done = dict(held)

    def replaced(expr: ir.Expr) -> ir.Expr:
        if expr not in done:
            done[expr] = expr.with_args(tuple(map(replaced, expr.args))) if expr.buffers else expr
        return done[expr]

    return ir.rewrite(body, lambda stmt: ir.map_operands(stmt, replaced)) if held else body
