"""Index arithmetic: one normal form, and the facts that hold at a point of a program. There is no solver."""

from glasstile.arith.facts import Facts, remembering, rewrite_with_facts, walk_with_facts
from glasstile.arith.poly import Poly
from glasstile.arith.tables import distinct

__all__ = ["Facts", "Poly", "distinct", "remembering", "rewrite_with_facts", "walk_with_facts"]
