"""A mask is skipped in the tiles where it hides nothing.

    for i, j in parallel(64, 64):                        if step * 64 + 63 > band * 64:
      s[i, j] = select(step * 64 + j <= band * 64 + i,     for i, j in parallel(64, 64):
                       s[i, j], -inf)                        s[i, j] = select(..., s[i, j], -inf)

If the loop does more than mask, the other arm of the branch is the loop without its mask.
"""

from __future__ import annotations

import math
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import bound_within, is_pinned, storage, writes
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.analysis.uniformity import Uniformity
from glasstile.arith import Facts
from glasstile.arith.poly import Poly
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.elementwise import is_idle

_MIN_SLOTS = 8  # elements of a thread, below which a second copy of a loop saves less than its branch costs


class Iterations:
    """Answers questions about all iterations of a parallel loop, in values that the group's threads agree on."""

    def __init__(self, loop: ir.Parallel, facts: Facts, uniformity: Uniformity) -> None:
        self.facts, self.uniformity = facts, uniformity
        self.extents = dict(zip(loop.vars, loop.extents))
        self.inner, self.written = bound_within((loop,)), writes(loop)
        self.provisos: list[ir.Expr] = []  # under which the bounds found so far hold
        self.undecided: list[ir.Expr] = []  # the conditions that no bound was found for

    def is_fixed(self, expr: ir.Expr) -> bool:
        """Whether it has one value throughout the loop, and is safe to evaluate before it."""
        readable = all(
            storage(load.buffer) not in self.written and (load.buffer.scope is ir.Scope.GLOBAL or not load.indices)
            for load in ir.loads(expr)
        )
        in_fragment = any(buffer.scope is ir.Scope.FRAGMENT for buffer in expr.buffers)
        return readable and not in_fragment and self.inner.isdisjoint(expr.vars) and not self.uniformity.varies(expr)

    def _extreme(self, expr: ir.Expr, greatest: bool) -> ir.Expr | None:
        """A bound on an integer over all iterations."""
        if self.is_fixed(expr):
            return expr
        return self._extreme_of_sum(self.facts.poly(expr), greatest, expr.dtype)

    def _extreme_of_sum(self, poly: Poly, greatest: bool, dtype: ir.DType) -> ir.Expr | None:
        total: ir.Expr = ir.Const(0, dtype)
        for monomial, factor in poly.terms.items():
            varying = [atom for atom in monomial if not self.is_fixed(atom)]
            rest = Poly({tuple(atom for atom in monomial if atom not in varying): factor})
            term = rest.to_expr(dtype)
            if varying:
                low, high = self.facts.interval(rest)
                if len(varying) > 1 or low < 0 < high:
                    return None
                if (bound := self._extreme_of_atom(varying[0], greatest == (low >= 0))) is None:
                    return None
                term *= ir.cast(bound, dtype)
            total += term
        return total

    def _extreme_of_atom(self, atom: ir.Expr, greatest: bool) -> ir.Expr | None:
        match atom:
            case ir.Var() if atom in self.extents:
                return ir.as_expr(self.extents[atom] - 1 if greatest else 0)
            case ir.Op("floordiv", (a, b)) if self.is_fixed(b) and self.facts.bounds(b)[0] > 0:
                bound = self._extreme(a, greatest)
                return None if bound is None else bound // b
            case ir.Op("min" | "max" as name, (a, b)):
                x, y = self._extreme(a, greatest), self._extreme(b, greatest)
                return None if x is None or y is None else ir.op(name, x, y)
            case ir.Op("wrapped", (a,)) if a.dtype == ir.INT32 and self.facts.fits(self.facts.poly(a), ir.INT64):
                low, high = (self._extreme_of_sum(self.facts.poly(a), each, ir.INT64) for each in (False, True))
                if low is not None and high is not None:
                    self.provisos += low >= ir.finite_range(a.dtype)[0], high <= ir.finite_range(a.dtype)[1]
                    return ir.cast(high if greatest else low, a.dtype)
            case ir.Op("abs", (a,)):
                return self._extreme_of_atom(ir.maximum(a, -a), greatest)
            case ir.Op("floormod", (_, ir.Const(divisor))) if divisor > 0:
                return ir.Const(divisor - 1 if greatest else 0, atom.dtype)
        return None

    def _always(self, condition: ir.Expr) -> ir.Expr:
        if self.is_fixed(condition):
            return condition
        match condition:
            case ir.Op("and" | "or" as name, (a, b)):
                return ir.op(name, self._always(a), self._always(b))
            case ir.Op("select", (which, a, b)):
                return self._always(self.facts.simplify((which & a) | (~which & b)))
            case ir.Op("lt" | "le" | "eq" | "ne" as name, (a, b)) if a.dtype in (ir.INT32, ir.INT64):
                if name in ("eq", "ne"):
                    return self._always((a <= b) & (b <= a) if name == "eq" else (a < b) | (b < a))
                if (ordered := self._ordered(name, self.facts.poly(a), self.facts.poly(b), a.dtype)) is not None:
                    return ordered
        self.undecided.append(condition)
        return ir.FALSE

    def _ordered(self, name: str, left: Poly, right: Poly, dtype: ir.DType) -> ir.Expr | None:
        """Each side keeps its own terms, less those that cancel, so that no sum overflows where the user's did not."""
        same = Poly({each: factor for each, factor in left.terms.items() if right.terms.get(each) == factor})
        most, least = self._extreme_of_sum(left - same, True, dtype), self._extreme_of_sum(right - same, False, dtype)
        return None if most is None or least is None else ir.op(name, most, least)

    def always(self, condition: ir.Expr) -> ir.Expr:
        """A condition outside the loop under which `condition` holds in every iteration. It may be just `ir.FALSE`."""
        self.provisos.clear()
        always = self._always(self.facts.simplify(condition))
        return self.facts.simplify(ir.all_of([*self.provisos, always]))


def _visible_arm(select: ir.Op, old: set[ir.Expr]) -> int | None:
    """The position of the operand that a mask lets through, or `None` for a select that is no mask."""

    def rank(arm: ir.Expr) -> int:
        if isinstance(arm, ir.Const):
            return {1: 2, 0: 1}.get(arm.value, 0)  # what a product, and else a sum, leaves as it is
        if isinstance(arm, ir.Op) and arm.name == "select":
            return max(map(rank, arm.args[1:]))
        return 4 if arm in old else 3

    then, otherwise = map(rank, select.args[1:])
    return None if then == otherwise else 1 if then > otherwise else 2


def _without_masks(loop: ir.Parallel, iterations: Iterations, fast_math: bool) -> tuple[ir.Expr, ir.Body]:
    """A uniform condition, and what the loop's body comes to where that holds."""
    old: set[ir.Expr] = {ir.Load(s.buffer, s.indices) for s in ir.walk(loop.body) if isinstance(s, ir.Store)}
    needed: list[ir.Expr] = []

    def unmasked(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Op) or expr.dtype == ir.BOOL or iterations.is_fixed(expr):
            return expr
        if expr.name == "select" and (arm := _visible_arm(expr, old)) is not None:
            visible = expr.args[0] if arm == 1 else ~expr.args[0]
            if (always := iterations.always(visible)) is not ir.FALSE:
                needed.append(always)
                return unmasked(expr.args[arm])
        args = tuple(map(unmasked, expr.args))
        # Adding 0 turns -0 into +0, which only fast math may ignore.
        neutral = {"mul": 1, "add": 0 if fast_math or not expr.dtype.is_float else None}.get(expr.name)
        for position, arg in enumerate(args):
            if isinstance(arg, ir.Const) and arg.value == neutral and arg is not expr.args[position]:
                return args[1 - position]
        return expr.with_args(args)

    def rule(stmt: ir.Stmt) -> ir.Body:
        if isinstance(stmt, ir.Store | ir.Let):
            stmt = replace(stmt, value=unmasked(stmt.value))
        return () if is_idle(stmt) else (stmt,)

    body = ir.rewrite(loop.body, rule)
    return iterations.facts.simplify(ir.all_of(needed)), body


def _beside_products(place: Place) -> bool:
    """Whether the innermost loop around a statement has a product. Elsewhere a kernel waits for memory anyway."""
    loop = next((each for each in reversed(place.parents) if isinstance(each, ir.For | ir.While)), None)
    return loop is not None and any(isinstance(each, ir.Gemm) for each in ir.walk(loop.body))


def _has_select(loop: ir.Parallel) -> bool:
    values = (stmt.value for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Store | ir.Let))
    return any(isinstance(each, ir.Op) and each.name == "select" for each in ir.subexpressions(*values))


@kernel_pass(needs={"infer_layouts"}, before={"fold_clear"})
def elide_masks(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Branch around the masks of a loop over fragments, on a uniform condition under which they hide nothing."""
    masked = {
        stmt
        for stmt in ir.walk(kernel.body)
        if isinstance(stmt, ir.Parallel) and stmt.layout is not None and _has_select(stmt) and not is_pinned(stmt)
        if all(root.scope is ir.Scope.FRAGMENT for root in ir.roots_written(stmt))
    }
    if not masked or not context.options.fold_clear:
        return kernel
    uniformity = Uniformity(kernel.body)

    def rule(loop: ir.Stmt, place: Place) -> ir.Body | None:
        if loop not in masked or not isinstance(loop, ir.Parallel):
            return None
        iterations = Iterations(loop, place.facts, uniformity)
        clear, body = _without_masks(loop, iterations, context.options.fast_math)
        matters = _beside_products(place) and math.prod(loop.layout.slot_shape) >= _MIN_SLOTS
        if matters and any(
            not each.buffers and each.vars & iterations.inner <= set(loop.vars) for each in iterations.undecided
        ):
            message = "this mask is applied to every tile; compare sums of indices, and it is skipped where it can be"
            remark("fold_clear", "mask-kept", message, loop.loc, slow=True)
        if clear is ir.FALSE or (body and not matters) or (clear is ir.TRUE and _has_select(replace(loop, body=body))):
            return None
        remark("fold_clear", "mask-elided", "this mask is skipped wherever it hides nothing", loop.loc)
        plain = ir.with_fresh_vars((replace(loop, body=body),)) if body else ()
        return plain if clear is ir.TRUE else (ir.If(place.facts.simplify(~clear), (loop,), plain, loc=loop.loc),)

    return rewrite_kernel(kernel, rule)
