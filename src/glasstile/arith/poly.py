"""The normal form of an index: a sum of coefficient times monomial, where a monomial is a product of atoms.

An atom is any expression that is not itself a sum or a product: a variable, a floor division, a remainder, a
minimum, a maximum, or something opaque such as a load.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache, reduce

from glasstile import ir

Monomial = tuple[ir.Expr, ...]


def _atom_order(atom: ir.Expr) -> tuple[int, int]:
    return atom.order, atom.serial if isinstance(atom, ir.Var) else id(atom)


class Poly:
    """Treated as immutable. The monomial `()` holds the constant."""

    __slots__ = ("terms",)

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms if all(terms.values()) else {each: factor for each, factor in terms.items() if factor}

    @staticmethod
    def of(value: ir.Expr | int) -> Poly:
        """A constant, or a single atom."""
        return Poly({(): value} if isinstance(value, int) else {(value,): 1})

    @property
    def constant(self) -> int:
        return self.terms.get((), 0)

    @property
    def is_constant(self) -> bool:
        return len(self.terms) <= (() in self.terms)

    @property
    def atom(self) -> ir.Expr | None:
        """The atom that the whole polynomial is, if it is one."""
        if len(self.terms) == 1:
            ((monomial, factor),) = self.terms.items()
            if factor == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    @property
    def vars(self) -> frozenset[ir.Var]:
        return frozenset().union(*(atom.vars for monomial in self.terms for atom in monomial))

    def __add__(self, other: Poly | int, sign: int = 1) -> Poly:
        if not (other.terms if isinstance(other, Poly) else other):
            return self
        terms = self.terms.copy()
        for monomial, factor in other.terms.items() if isinstance(other, Poly) else (((), other),):
            if total := terms.get(monomial, 0) + sign * factor:
                terms[monomial] = total
            else:
                del terms[monomial]
        return Poly(terms)

    def __sub__(self, other: Poly | int) -> Poly:
        return self.__add__(other, -1)

    def __mul__(self, other: Poly | int) -> Poly:
        if isinstance(other, Poly) and other.is_constant:
            other = other.constant
        if not isinstance(other, Poly):
            return Poly({monomial: factor * other for monomial, factor in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right, key=_atom_order)) if left and right else left or right
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Poly(terms)

    def split(self, chosen: Callable[[Monomial, int], bool]) -> tuple[Poly, Poly]:
        """The chosen terms, and the rest."""
        first = {monomial: factor for monomial, factor in self.terms.items() if chosen(monomial, factor)}
        return Poly(first), Poly({m: factor for m, factor in self.terms.items() if m not in first})

    def divmod(self, divisor: int) -> tuple[Poly, Poly]:
        """`(q, r)` with `self == divisor * q + r`: `q` takes the terms that divide exactly, and its share of the
        constant."""
        quotient, rest = {}, {}
        for monomial, factor in self.terms.items():
            if monomial and factor % divisor == 0:
                quotient[monomial] = factor // divisor
            elif left := factor if monomial else factor % divisor:
                rest[monomial] = left
        if whole := self.constant // divisor:
            quotient[()] = whole
        return Poly(quotient), Poly(rest)

    def to_expr(self, dtype: ir.DType = ir.INT32) -> ir.Expr:
        """Larger coefficients first and the constant last, computed in `dtype` or a wider type that an atom needs."""
        return _sum(frozenset(self.terms.items()), dtype)


def _term_order(term: tuple[Monomial, int]) -> tuple[object, ...]:
    monomial, factor = term
    return not monomial, factor < 0, -abs(factor), [_atom_order(atom) for atom in monomial]


@lru_cache(maxsize=1 << 12)
def _sum(terms: frozenset[tuple[Monomial, int]], dtype: ir.DType) -> ir.Expr:
    low, high = ir.finite_range(dtype)
    if dtype != ir.INT64 and any(not low <= factor <= high for _, factor in terms):
        return ir.cast(_sum(terms, ir.INT64), dtype)
    total: ir.Expr | None = None
    for monomial, factor in sorted(terms, key=_term_order):
        subtract = total is not None and factor < 0
        parts = [ir.cast(atom, dtype) for atom in monomial]
        if not parts or factor != (-1 if subtract else 1):
            parts.append(ir.Const(-factor if subtract else factor, dtype))
        product = reduce(operator.mul, parts)
        total = product if total is None else total - product if subtract else total + product
    return ir.Const(0, dtype) if total is None else total
