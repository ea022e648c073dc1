"""Where an access starts in memory, and so how wide it can be."""

from __future__ import annotations

import math
from collections.abc import Sequence

from glasstile import ir
from glasstile.arith import Facts, Poly
from glasstile.passes.context import VECTOR_BYTES


def offset_of(buffer: ir.Buffer, indices: Sequence[ir.Expr], facts: Facts) -> Poly:
    """Return an element's offset in its buffer's storage, counted in elements.

    It is summed term by term, since a cast would hide an index or a stride that looks as if it might overflow.
    """
    wide = [ir.cast(index, ir.INT64) for index in indices]
    if buffer.root.layout is not None:
        return facts.poly(ir.as_expr(buffer.offset(wide)))
    indices = [index if index.dtype == ir.INT32 else cast for index, cast in zip(indices, wide)]
    return sum((facts.poly(index) * facts.poly(step) for index, step in zip(indices, buffer.steps)), Poly.of(0))


def vector_elements(buffer: ir.Buffer) -> int:
    """Return how many elements the widest access moves. That is 1 for a tensor whose address may be unaligned."""
    aligned = buffer.scope is ir.Scope.SHARED or buffer.root.aligned
    return VECTOR_BYTES // buffer.dtype.bytes if aligned else 1


def residue(offset: Poly, modulus: int, facts: Facts) -> Poly:
    """Return a short polynomial that equals `offset` modulo `modulus`. It has no terms if `offset` is a multiple.

    For example, modulo 8, `50257 * row + 4096 * x` is `row`, and `row + (7 * row) % 8` is nothing.
    """
    total = Poly.of(0)
    for monomial, factor in offset.terms.items():
        term = Poly.of(factor)
        for atom in monomial:
            match atom:
                case ir.Op("floormod", (value, ir.Const(divisor))) if divisor > 0 and divisor % modulus == 0:
                    term *= residue(facts.poly(value), modulus, facts)
                case _:
                    term *= Poly.of(atom)
        total += term
    reduced = Poly({monomial: factor % modulus for monomial, factor in total.terms.items()})
    return reduced.split(lambda monomial, factor: _divisor(Poly({monomial: factor}), facts) % modulus != 0)[0]


def remainder(offset: Poly, modulus: int, facts: Facts) -> ir.Expr:
    """Return `offset % modulus` as an int32 expression in which nothing can overflow."""
    total: ir.Expr = ir.ZERO
    for monomial, factor in residue(offset, modulus, facts).terms.items():
        total += math.prod((ir.cast(atom % modulus, ir.INT32) for atom in monomial), start=ir.as_expr(factor))
    return facts.simplify(total % modulus)


def _divisor(offset: Poly, facts: Facts) -> int:
    return facts.alignment(offset.to_expr(ir.INT64))


def aligned_elements(buffer: ir.Buffer, start: Poly, facts: Facts) -> int:
    """Return the most elements that one access can move from the offset `start`."""
    most = vector_elements(buffer)
    if (plain := math.gcd(most, _divisor(start, facts))) == most:
        return most
    return max(plain, math.gcd(most, _divisor(residue(start, most, facts), facts)))
