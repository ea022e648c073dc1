"""What is known at a point of a program, from its loops, branches and assumptions.

The queries are `bounds`, `alignment`, `prove` and `simplify`. "Not proved" never means false: it keeps a guard or
narrows a vector.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from glasstile import ir
from glasstile.arith.normal import SIGNED, Interval, Normalizer
from glasstile.arith.poly import Poly

_PROOF_DEPTH = 3
_starts: ContextVar[dict[Hashable, Facts] | None] = ContextVar("starts", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Within this, what one pass has worked out about a kernel is not worked out again by the next."""
    starts: dict[Hashable, Facts] = {}
    token = _starts.set(starts)
    try:
        yield
    finally:
        _starts.reset(token)
        ir.forget_recent_operations()
        pending = list(starts.values())
        while pending:  # without its cycles the tree is freed at once, and the collector need not search it
            extended = pending.pop()._extended
            pending += extended.values()
            extended.clear()


class Facts(Normalizer):
    """Immutable: each method that adds knowledge returns a new object."""

    def __init__(
        self,
        ranges: dict[ir.Expr, Interval] | None = None,
        divisors: dict[ir.Expr, int] | None = None,
        nonnegative: tuple[Poly, ...] = (),
        true: frozenset[ir.Expr] = frozenset(),
    ) -> None:
        super().__init__(ranges or {}, divisors or {})
        self.nonnegative = nonnegative  # relations between several atoms
        self.true = true  # conditions that are no inequality
        self._simplified: dict[ir.Expr, ir.Expr] = {}
        self._extended: dict[Hashable, Facts] = {}
        self._earlier: Facts | None = None  # answers for expressions without any of the variables `_news`
        self._news: set[ir.Var] = set()

    @staticmethod
    def of(kernel: ir.Kernel) -> Facts:
        """What holds at the start of a kernel's body."""
        known, key = _starts.get(), (kernel.threads, kernel.grid)
        if known is not None and key in known:
            return known[key]
        ranges: dict[ir.Expr, Interval] = {ir.SM_COUNT: (1, 1 << 16), ir.THREAD: (0, kernel.threads - 1)}
        for var, extent, most in zip(ir.BLOCK, kernel.grid, ir.MAX_GRID):
            ranges[var] = 0, max(min(Facts(ranges).bounds(extent)[1], most) - 1, 0)
        facts = Facts(ranges)
        for var, extent in zip(ir.BLOCK, kernel.grid):
            facts = facts if ir.as_int(extent) else facts.given(var < extent)
        return facts if known is None else known.setdefault(key, facts)

    def _then(self, key: Hashable, about: Iterable[ir.Expr | int], facts: Facts) -> Facts:
        """Remember that `facts` are these with news `about` some expressions, and so about all related to those."""
        news = {var for each in about if isinstance(each, ir.Expr) for var in each.vars}
        apart = [poly.vars for poly in facts.nonnegative]
        while related := [each for each in apart if not news.isdisjoint(each)]:
            apart = [each for each in apart if news.isdisjoint(each)]
            news.update(*related)
        facts._earlier, facts._news = self, news
        self._extended[key] = facts
        return facts

    def _deciding(self, expr: ir.Expr) -> Facts:
        """The earliest facts that know as much about `expr`, and so the likeliest to have met it."""
        facts = self
        while facts._earlier is not None and facts._news.isdisjoint(expr.vars):
            facts = facts._earlier
        return facts

    def poly(self, expr: ir.Expr | int) -> Poly:
        if isinstance(expr, int):
            return Poly.of(expr)
        found = self._polys.get(expr)
        return Normalizer.poly(self._deciding(expr), expr) if found is None else found

    def ranging(self, *loops: tuple[ir.Var, ir.Expr | int]) -> Facts:
        """Return these facts and `0 <= var < extent` for each pair."""
        if loops in self._extended or not loops:
            return self._extended.get(loops, self)
        ranges, relations = dict(self.ranges), self.nonnegative
        for var, extent in loops:
            ranges[var] = 0, max(self.bounds(extent)[1] - 1, 0)
            if ir.as_int(extent) is None and not ir.as_expr(extent).buffers:
                relations += tuple(count - Poly.of(var) - 1 for count in self._when_positive(self.poly(extent)))
        return self._then(loops, (var for var, _ in loops), Facts(ranges, self.divisors, relations, self.true))

    def _when_positive(self, count: Poly) -> list[Poly]:
        """Upper bounds on a loop's count that hold if it runs at all: `max(a, b) - b` is then `a - b`."""
        for monomial, factor in count.terms.items():
            match monomial, factor:
                case (ir.Op("max", args),), 1:
                    sides = [count - Poly({monomial: 1}) + self.poly(arg) for arg in args]
                    if len(positive := [side for side in sides if self.interval(side)[1] > 0]) == 1:
                        return [count, *self._when_positive(positive[0])]
        return [count]

    def given(self, *conditions: ir.Expr) -> Facts:
        """Return these facts and the conditions. A condition that reads memory is ignored, since memory may change."""
        parts = tuple(part for each in conditions for part in ir.conjuncts(self.simplify(each)) if not part.buffers)
        if parts in self._extended or not parts:
            return self._extended.get(parts, self)
        ranges, divisors, relations, true = dict(self.ranges), dict(self.divisors), self.nonnegative, self.true
        for condition in parts:
            true |= {condition}
            match condition:
                case ir.Op("eq", (ir.Op("floormod", (value, ir.Const(divisor))), ir.Const(0))) if divisor > 0:
                    terms = self.poly(value).terms
                    if len(terms) == 1 and len(monomial := next(iter(terms))) == 1:
                        needed = divisor // math.gcd(divisor, terms[monomial])
                        divisors[monomial[0]] = math.lcm(divisors.get(monomial[0], 1), needed)
            for poly in self._inequalities(condition) or ():
                if not self._narrow(ranges, poly):
                    relations += (poly,)
        return self._then(parts, parts, Facts(ranges, divisors, relations, true))

    def _narrow(self, ranges: dict[ir.Expr, Interval], poly: Poly) -> bool:
        """Turn `factor * atom + constant >= 0` into the atom's range."""
        variable = [(monomial, factor) for monomial, factor in poly.terms.items() if monomial]
        if len(variable) != 1 or len(variable[0][0]) != 1:
            return not variable
        (atom,), factor = variable[0]
        low, high = ranges.get(atom) or self.atom_interval(atom)
        low, high = (
            (max(low, -(poly.constant // factor)), high) if factor > 0 else (low, min(high, poly.constant // -factor))
        )
        ranges[atom] = low, max(low, high)
        return True

    def inside(self, stmt: ir.Stmt, branch: int = 0) -> Facts:
        """What holds at the start of a statement's body; `branch` 1 is the `else` of an `If`."""
        match stmt:
            case ir.For(var, extent):
                return self.ranging((var, extent))
            case ir.Parallel(variables, extents):
                return self.ranging(*zip(variables, extents))
            case ir.If(condition):
                return self.given(~condition if branch else condition)
            case ir.Role(first, count):
                return self.given(first <= ir.THREAD, first + count > ir.THREAD)
        return self

    def after(self, stmt: ir.Stmt) -> Facts:
        """What holds for the statements that follow `stmt` in its body."""
        if isinstance(stmt, ir.Assume):
            return self.given(stmt.condition)
        if isinstance(stmt, ir.Let) and stmt.var.dtype.is_integer:
            bounds, divisor = self.bounds(stmt.value), self.alignment(stmt.value)
            if (key := (stmt.var, bounds, divisor)) in self._extended:
                return self._extended[key]
            if bounds != ir.finite_range(stmt.var.dtype) or divisor > 1:
                divisors = {**self.divisors, stmt.var: divisor} if divisor > 1 else self.divisors
                facts = Facts({**self.ranges, stmt.var: bounds}, divisors, self.nonnegative, self.true)
                return self._then(key, (stmt.var,), facts)
        return self

    def _inequalities(self, condition: ir.Expr) -> list[Poly] | None:
        """Polynomials that are all nonnegative exactly when a comparison of integers holds."""
        if not isinstance(condition, ir.Op) or condition.name not in ("lt", "le", "eq"):
            return None
        if not condition.args[0].dtype.is_integer:
            return None
        a, b = map(self.poly, condition.args)
        return [b - a - 1] if condition.name == "lt" else [b - a] if condition.name == "le" else [b - a, a - b]

    def is_nonnegative(self, poly: Poly, depth: int = _PROOF_DEPTH) -> bool:
        low, high = self.interval(poly)
        if low >= 0:
            return True
        if high < 0 or not depth or (len(poly.terms) < 2 + (() in poly.terms) and not self.nonnegative):
            return False
        variable = poly - poly.constant
        divisor = math.gcd(*(self._term_divisor(monomial, factor) for monomial, factor in variable.terms.items()))
        poly = variable + poly.constant // divisor * divisor  # among multiples of g, x > -g means x >= 0
        return any(
            self.is_nonnegative(weaker + (divisor - 1) * scale, depth - 1) for weaker, scale in self._lower(poly)
        )

    def _lower(self, poly: Poly) -> Iterator[tuple[Poly, int]]:
        """Pairs `(p, s)` with `p <= s * poly`, each with one atom replaced by a bound on it."""
        for monomial, factor in poly.terms.items():
            for known in self.nonnegative if monomial else ():
                other = known.terms.get(monomial, 0)
                if other * factor > 0:
                    yield poly * abs(other) - known * abs(factor), abs(other)
            atom = monomial[0] if len(monomial) == 1 else None
            if not isinstance(atom, ir.Op) or atom.dtype not in SIGNED:
                continue
            rest = poly - Poly({monomial: factor})
            if atom.name == ("min" if factor < 0 else "max"):
                yield from ((rest + self.poly(arg) * factor, 1) for arg in atom.args)
            elif atom.name == "floordiv" and (divisor := ir.as_int(atom.args[1]) or 0) > 0:
                numerator = self.poly(atom.args[0])
                spacing = math.gcd(self.alignment((numerator - numerator.constant).to_expr(atom.dtype)), divisor)
                least = numerator.constant % spacing  # the least remainder that the division can leave
                remainder = least if factor < 0 else divisor - spacing + least
                yield rest * divisor + (numerator - remainder) * factor, divisor

    def prove(self, condition: ir.Expr) -> bool:
        return self.simplify(condition) is ir.TRUE

    def simplify(self, expr: ir.Expr) -> ir.Expr:
        """An equal expression, with its indices in normal form and the conditions that are decided folded."""
        if isinstance(expr, ir.Const):
            return expr
        facts = self._deciding(expr)
        found = facts._simplified.get(expr)
        if found is None:
            found = facts.poly(expr).to_expr(expr.dtype) if expr.dtype in SIGNED else facts.simplify_opaque(expr)
            facts._simplified[expr] = found
        return found

    def simplify_opaque(self, expr: ir.Expr) -> ir.Expr:
        if not expr.args:
            return ir.TRUE if expr in self.true else expr
        if isinstance(expr, ir.Op) and expr.name == "not" and expr.dtype == ir.BOOL:
            return self._negated(expr.args[0])
        if isinstance(expr, ir.Load) and expr.buffer.scope is ir.Scope.FRAGMENT:
            # Under `if j == 0`, `x[i, j]` still tells that the iteration's own thread holds the element.
            tested = {var for each in self.true for var in each.vars}
            return expr.with_args(tuple(each if each in tested else self.simplify(each) for each in expr.args))
        result = expr.with_args(tuple(map(self.simplify, expr.args)))
        if result.dtype != ir.BOOL or not isinstance(result, ir.Op):
            return result
        if result in self.true:
            return ir.TRUE
        if result.name == "ne" and result.args[0].dtype.is_integer:
            equal = self.simplify(ir.eq(*result.args))
            return ~equal if isinstance(equal, ir.Const) else result
        polys = self._inequalities(result)
        if polys and all(self.is_nonnegative(poly) for poly in polys):
            return ir.TRUE
        return ir.FALSE if polys and any(self.is_nonnegative(poly * -1 - 1) for poly in polys) else result

    def _negated(self, condition: ir.Expr) -> ir.Expr:
        match condition:
            case ir.Op("not", (inner,)):
                return self.simplify(inner)
            case ir.Op("and" | "or" as name, (a, b)):
                return ir.op("or" if name == "and" else "and", self._negated(a), self._negated(b))
            case ir.Op("lt" | "le" as name, (a, b)) if a.dtype.is_integer:
                return self.simplify(ir.op("le" if name == "lt" else "lt", b, a))
            case ir.Op("eq" | "ne" as name, (a, b)):
                return self.simplify(ir.op("ne" if name == "eq" else "eq", a, b))
        return ~self.simplify(condition)


def walk_with_facts(body: ir.Body, facts: Facts) -> Iterator[tuple[ir.Stmt, Facts]]:
    """`ir.walk`, with what holds just before each statement."""
    for stmt in body:
        yield stmt, facts
        for branch, nested in enumerate(ir.bodies(stmt)):
            if nested:
                yield from walk_with_facts(nested, facts.inside(stmt, branch))
        facts = facts.after(stmt)


def rewrite_with_facts(
    body: ir.Body, facts: Facts, rule: Callable[[ir.Stmt, Facts], ir.Stmt | Iterable[ir.Stmt]]
) -> ir.Body:
    """`ir.rewrite`, where the rule also gets what holds just before the statement."""
    result: list[ir.Stmt] = []
    for stmt in body:
        if nested := ir.bodies(stmt):
            rewritten = [
                rewrite_with_facts(inner, facts.inside(stmt, branch), rule) if inner else inner
                for branch, inner in enumerate(nested)
            ]
            stmt = ir.with_bodies(stmt, rewritten)
        for new in ir.as_body(rule(stmt, facts)):
            result.append(new)
            facts = facts.after(new)
    return tuple(result)
