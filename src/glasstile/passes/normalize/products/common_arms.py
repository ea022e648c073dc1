"""What both arms of a branch in a loop do is done once, outside it. Its products can then stay in flight and rotate.

    if k == last:                             gemm(q, k, score)
        gemm(q, k, score)                     if k == last:
        mask(score)              becomes          mask(score)
        gemm(score, v, mix)                   gemm(score, v, mix)
    else:
        gemm(q, k, score)
        gemm(score, v, mix)

Each path runs the same statements in the same order as before. Two products that differ only in whether they clear
their sum count as one.
"""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

from glasstile import ir
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.arith import Facts, rewrite_with_facts
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass


class _Differ(Exception):
    """No one statement does what both do."""


class _Merger:
    """Joins the statements of two arms. `names` has, for the second arm's variables, the first arm's."""

    def __init__(self, condition: ir.Expr, facts: Facts) -> None:
        self.condition, self.arms = condition, (facts.given(condition), facts.given(~condition))
        self.names: dict[ir.Var, ir.Expr] = {}

    def common(self, a: ir.Stmt, b: ir.Stmt) -> ir.Stmt | None:
        """Return the statement that does `a` where the condition holds and `b` elsewhere, if there is one."""
        names = dict(self.names)
        try:
            return self._statement(a, b)
        except _Differ:
            self.names = names
            return None

    def _statement(self, a: ir.Stmt, b: ir.Stmt) -> ir.Stmt:
        mine, theirs = ((*each.defines(), *ir.loop_vars(each)) for each in (a, b))
        if type(a) is not type(b) or [var.dtype for var in mine] != [var.dtype for var in theirs]:
            raise _Differ
        self.names.update(zip(theirs, mine))
        if isinstance(a, ir.Gemm) and isinstance(b, ir.Gemm) and a.clear is not b.clear:
            clear = (self.condition & a.clear) | (~self.condition & ir.substitute(b.clear, self.names))
            a, b = replace(a, clear=clear), replace(b, clear=clear)
        parts = (each.name for each in fields(a) if each.name != "loc")
        return replace(a, **{name: self._part(getattr(a, name), getattr(b, name)) for name in parts})

    def _part(self, a: Any, b: Any) -> Any:
        if isinstance(a, ir.Stmt) and isinstance(b, ir.Stmt):
            return self._statement(a, b)
        if type(a) is tuple and type(b) is tuple and len(a) == len(b):
            return tuple(map(self._part, a, b))
        if isinstance(a, ir.Region) and isinstance(b, ir.Region) and replace(b, origin=a.origin) == a:
            return replace(a, origin=self._part(a.origin, b.origin))
        if isinstance(a, ir.Expr) and isinstance(b, ir.Expr):
            return self._value(a, ir.substitute(b, self.names))
        if a != b:
            raise _Differ
        return a

    def _value(self, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        """Each arm has been simplified by its condition, so `A[k]` may have become `A[0]` in one."""
        if a is b:
            return a
        for facts, general in zip(self.arms, (b, a)):
            if a.dtype == b.dtype and facts.simplify(a) is facts.simplify(b):
                return general
        raise _Differ


def _multiplies(stmt: ir.Stmt) -> bool:
    return any(isinstance(each, ir.Gemm) for each in ir.walk((stmt,)))


def _loads_tile(stmt: ir.Stmt) -> bool:
    from_tensor = any(root.scope is ir.Scope.GLOBAL for root in ir.roots_read(stmt))
    return from_tensor and any(root.scope is ir.Scope.SHARED for root in ir.roots_written(stmt))


def _factored(branch: ir.If, facts: Facts) -> ir.Body | None:
    """Return the statements that replace a branch, unless a product, or a load that a ring could hide, stays in it."""
    loc, named = branch.loc, ir.Let(ir.Var("taken", ir.BOOL), branch.condition, loc=branch.loc)
    result: list[ir.Stmt] = [named] if branch.condition.buffers else []
    condition = named.var if result else branch.condition
    merger = _Merger(condition, facts)
    then: list[ir.Stmt] = []
    otherwise, rest = list(branch.otherwise), list[ir.If]()

    def keep(count: int) -> None:
        """Put what is left over of the first arm, and so many statements of the second, under the branch."""
        arms = tuple(then), ir.substitute(tuple(otherwise[:count]), merger.names)
        if any(arms):
            rest.append(ir.If(condition, *arms, loc=loc) if then else ir.If(~condition, arms[1], loc=loc))
            result.append(rest[-1])
        del then[:], otherwise[:count]

    for stmt in branch.then:
        reach = next((at + 1 for at, each in enumerate(otherwise) if _multiplies(each)), len(otherwise))
        matches = ((at, merger.common(stmt, other)) for at, other in enumerate(otherwise[:reach]))
        if (match := next(((at, both) for at, both in matches if both is not None), None)) is None:
            then.append(stmt)
            continue
        keep(match[0])
        result.append(match[1])
        del otherwise[0]
    keep(len(otherwise))
    left = [stmt for each in rest for stmt in (*each.then, *each.otherwise)]
    confined = {var for stmt in left for var in stmt.defines()}
    outlives = any(not confined.isdisjoint(ir.free_vars((stmt,))) for stmt in result)
    return None if outlives or any(_multiplies(stmt) or _loads_tile(stmt) for stmt in left) else tuple(result)


@kernel_pass(needs={"structure_control", "recognize_copies"}, before={"choose_pipelined_loops"})
def merge_arms(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Take the products that both arms of a loop's branch have, and all else in common, out of the branch."""

    def merged(stmt: ir.Stmt, facts: Facts) -> ir.Stmt | ir.Body:
        if not isinstance(stmt, ir.If) or not all(any(map(_multiplies, arm)) for arm in ir.bodies(stmt)):
            return stmt
        if (body := _factored(stmt, facts)) is None:
            return stmt
        remark("control", "arms-merged", "the products that both arms have in common run outside the branch", stmt.loc)
        return body

    def rule(stmt: ir.Stmt, place: Place) -> ir.Stmt | None:
        if not isinstance(stmt, ir.For):
            return None
        is_pinned = any(isinstance(each, ir.For) and each.pins for each in ir.walk((stmt,)))  # it counts statements
        return (
            None if is_pinned else replace(stmt, body=rewrite_with_facts(stmt.body, place.inside(stmt).facts, merged))
        )

    branches = (stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.If) and stmt.otherwise)
    return rewrite_kernel(kernel, rule) if context.options.merge_arms and any(map(_multiplies, branches)) else kernel
