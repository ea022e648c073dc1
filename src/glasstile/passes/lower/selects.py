"""Selects in place of a branch for each element.

The C compilers turn `c ? f(x) : 0` into a branch once `f` is more than a few instructions. With one branch for each of
a thread's elements, nothing can overlap the latency of `f`, and a warp pays for both sides anyway unless all its lanes
agree. Here `f(x)` is computed first, whatever `c` is, and what could fault inside it stays under the condition.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import in_bounds, in_memory
from glasstile.arith import Facts
from glasstile.diagnostics import Location
from glasstile.passes.context import Context, kernel_pass

_FUNCTIONS = ir.MATH | ir.FAST_MATH | {"div", "pow", "atan2", "fmod"}
_CHEAP_OPERATIONS = 2  # the C compilers make a select of so few by themselves
_MAX_OPERATIONS = 96  # beyond this, skipping the work where a whole warp agrees is worth a branch


def _operations(*values: ir.Expr) -> list[ir.Op]:
    """Return the operators in `values`, apart from those in indices."""
    parts = ir.subexpressions(*values, within=lambda each: not isinstance(each, ir.Element))
    return [each for each in parts if isinstance(each, ir.Op)]


def _is_costly(value: ir.Expr) -> bool:
    found = _operations(value)
    is_long = len(found) > _CHEAP_OPERATIONS and value.dtype.is_float
    return len(found) <= _MAX_OPERATIONS and (is_long or any(each.name in _FUNCTIONS for each in found))


def _is_safe_register(buffer: ir.Buffer, indices: tuple[ir.Expr, ...], facts: Facts) -> bool:
    if in_memory(buffer) or any(_may_fault(each, facts) for each in ir.subexpressions(*indices)):
        return False
    return facts.prove(ir.all_of(in_bounds(buffer, indices)))


def _may_fault(expr: ir.Expr, facts: Facts) -> bool:
    if isinstance(expr, ir.Load):
        return not _is_safe_register(expr.buffer, expr.indices, facts)
    if isinstance(expr, ir.Op) and expr.name in ir.DIVISIONS:
        return not ir.as_int(expr.args[1])
    return isinstance(expr, ir.Bounded | ir.Address)


class _Speculator:
    """Rewrites the statements of unrolled loops. `varying` are the variables that differ between their iterations."""

    def __init__(self, facts: Facts, unrolled: frozenset[ir.Var], varying: set[ir.Var]) -> None:
        self.facts, self.unrolled, self.varying = facts, unrolled, varying

    def is_per_element(self, condition: ir.Expr) -> bool:
        """Whether a condition differs between iterations, and is not a constant once they are unrolled."""
        is_constant = condition.vars <= self.unrolled and not condition.buffers
        return not is_constant and not self.varying.isdisjoint(condition.vars)

    def named(self, value: ir.Expr, name: str, before: list[ir.Stmt], loc: Location) -> ir.Expr:
        if not value.args and not value.buffers:  # a variable is named too, since a branch may set its own condition
            return value
        before.append(ir.Let(var := ir.Var(name, value.dtype), value, loc=loc))
        self.varying.add(var)
        return var

    def value(self, expr: ir.Expr, when: ir.Expr, before: list[ir.Stmt], loc: Location) -> ir.Expr:
        """Return a value that is safe to compute anywhere and equals `expr` where `when` holds.

        The statements that name its parts are added to `before`.
        """
        done: dict[ir.Expr, ir.Expr] = {}

        def visit(node: ir.Expr) -> ir.Expr:
            if node not in done:
                done[node] = rewritten(node)
            return done[node]

        def rewritten(node: ir.Expr) -> ir.Expr:
            match node:
                case ir.Op("select", (test, *arms)) if any(map(_is_costly, arms)) and self.is_per_element(test):
                    test = self.named(visit(test), "chosen", before, loc)
                    sides = (self.value(arm, when & path, before, loc) for arm, path in zip(arms, (test, ~test)))
                    return ir.select(test, *[self.named(side, "side", before, loc) for side in sides])
                case ir.Op("select" | "and" | "or", (test, *lazy)) if test.dtype == ir.BOOL:
                    parts = ir.subexpressions(*lazy)
                    if when is ir.TRUE or not any(_may_fault(each, self.facts) for each in parts):
                        return node.with_args((visit(test), *lazy))
                case ir.Op() if not _may_fault(node, self.facts):
                    return node.with_args(tuple(map(visit, node.args)))
                case _ if when is ir.TRUE or not _may_fault(node, self.facts):
                    return node
            return self.named(ir.select(when, node, ir.Const(0, node.dtype)), "if_chosen", before, loc)

        return visit(expr)

    def only_sets_registers(self, body: ir.Body) -> bool:
        stmts = list(ir.walk(body))
        return len(_operations(*(expr for each in stmts for expr in ir.expressions(each)))) <= _MAX_OPERATIONS and all(
            isinstance(each, ir.Let | ir.If)
            or (isinstance(each, ir.Store) and _is_safe_register(each.buffer, each.indices, self.facts))
            for each in stmts
        )

    def statement(self, stmt: ir.Stmt, when: ir.Expr) -> Iterator[ir.Stmt]:
        """Yield statements that do what `stmt` does where `when` holds, and change nothing elsewhere."""
        before: list[ir.Stmt] = []
        if isinstance(stmt, ir.If):
            test = self.named(self.value(stmt.condition, when, before, stmt.loc), "chosen", before, stmt.loc)
            yield from before
            for arm, path in ((stmt.then, test), (stmt.otherwise, ~test)):
                yield from (new for each in arm for new in self.statement(each, when & path))
            return
        assert isinstance(stmt, ir.Let | ir.Store)
        value = self.value(stmt.value, when, before, stmt.loc)
        if isinstance(stmt, ir.Store) and when is not ir.TRUE:
            value = ir.select(when, self.named(value, "side", before, stmt.loc), ir.Load(stmt.buffer, stmt.indices))
        yield from (*before, replace(stmt, value=value))

    def body(self, body: ir.Body) -> Iterator[ir.Stmt]:
        for stmt in body:
            if any(not self.varying.isdisjoint(expr.vars) for expr in ir.expressions(stmt)):
                self.varying.update(stmt.defines())
            if not self.unrolled:
                yield self.nested(stmt)
            elif (
                isinstance(stmt, ir.If) and self.is_per_element(stmt.condition) and self.is_worthwhile(stmt)
            ) or isinstance(stmt, ir.Let | ir.Store):
                yield from self.statement(stmt, ir.TRUE)
            elif isinstance(stmt, ir.Call) and stmt.instruction.pure:
                before: list[ir.Stmt] = []
                inputs = tuple(self.value(each, ir.TRUE, before, stmt.loc) for each in stmt.inputs)
                yield from (*before, replace(stmt, inputs=inputs))
            else:
                yield self.nested(stmt)
            self.facts = self.facts.after(stmt)

    def is_worthwhile(self, branch: ir.If) -> bool:
        values = (each.value for each in ir.walk((branch,)) if isinstance(each, ir.Let | ir.Store))
        return len(_operations(*values)) > _CHEAP_OPERATIONS - 1 and self.only_sets_registers((branch,))

    def nested(self, stmt: ir.Stmt) -> ir.Stmt:
        is_unrolled = isinstance(stmt, ir.For) and stmt.kind in (ir.LoopKind.UNROLLED, ir.LoopKind.INDEPENDENT)
        own = set(ir.loop_vars(stmt) if is_unrolled else ())
        inner = (
            _Speculator(self.facts.inside(stmt, branch), self.unrolled | own, self.varying | own).body(body)
            for branch, body in enumerate(ir.bodies(stmt))
        )
        return ir.with_bodies(stmt, inner)


@kernel_pass(needs={"lower_to_threads"}, before={"flatten"})
def select_per_element(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Compute both sides of a condition that differs between a thread's elements, and select one.

        if keep[j]:                       ->      side = exp(x[j])
          y[j] = exp(x[j])                        y[j] = keep[j] ? side : y[j]

    A branch that writes memory stays a branch, and a load from memory keeps its condition.
    """
    if not context.options.vectorize:
        return kernel
    return replace(kernel, body=tuple(_Speculator(Facts.of(kernel), frozenset(), set()).body(kernel.body)))
