"""The threads that share a tile operation, and where in a kernel a statement stands."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from glasstile import ir
from glasstile.arith import Facts
from glasstile.diagnostics.frozen import frozen


class Group(NamedTuple):
    """Threads `first` to `first + count - 1` of a block."""

    first: int
    count: int  # type: ignore[assignment]  # hides `tuple.count`

    def contains(self, other: Group) -> bool:
        return self.first <= other.first and other.first + other.count <= self.first + self.count

    def overlaps(self, other: Group) -> bool:
        return self.first < other.first + other.count and other.first < self.first + self.count

    @property
    def membership(self) -> ir.Expr:
        return (self.first <= ir.THREAD) & (self.first + self.count > ir.THREAD)


@frozen
class Place:
    """What surrounds a statement: the facts that hold, its group, and the enclosing statements, outermost first."""

    facts: Facts
    group: Group
    parents: tuple[ir.Stmt, ...] = ()

    @staticmethod
    def of(kernel: ir.Kernel) -> Place:
        return Place(Facts.of(kernel), Group(0, kernel.threads))

    def inside(self, stmt: ir.Stmt, branch: int = 0) -> Place:
        group = Group(stmt.first, stmt.count) if isinstance(stmt, ir.Role) else self.group
        return Place(self.facts.inside(stmt, branch), group, (*self.parents, stmt))

    def after(self, stmt: ir.Stmt) -> Place:
        facts = self.facts.after(stmt)
        return self if facts is self.facts else Place(facts, self.group, self.parents)

    @property
    def parallel(self) -> ir.Parallel | None:
        return next((each for each in self.parents if isinstance(each, ir.Parallel)), None)


def walk_places(body: ir.Body, place: Place) -> Iterator[tuple[ir.Stmt, Place]]:
    """`ir.walk`, with the place of each statement."""
    for stmt in body:
        yield stmt, place
        for branch, nested in enumerate(ir.bodies(stmt)):
            if nested:
                yield from walk_places(nested, place.inside(stmt, branch))
        place = place.after(stmt)


Rule = Callable[[ir.Stmt, Place], "ir.Stmt | Iterable[ir.Stmt] | None"]


def rewrite_places(body: ir.Body, place: Place, rule: Rule) -> ir.Body:
    """Rewrite from the outside in. Where the rule gives `None`, the statement stays and its bodies are rewritten."""
    result: list[ir.Stmt] = []
    for stmt in body:
        new = rule(stmt, place)
        if new is None and (nested := ir.bodies(stmt)):
            new = ir.with_bodies(
                stmt, [inner and rewrite_places(inner, place.inside(stmt, n), rule) for n, inner in enumerate(nested)]
            )
        for each in (stmt,) if new is None else ir.as_body(new):
            result.append(each)
            place = place.after(each)
    return tuple(result)


def rewrite_kernel(kernel: ir.Kernel, rule: Rule) -> ir.Kernel:
    return replace(kernel, body=rewrite_places(kernel.body, Place.of(kernel), rule))
