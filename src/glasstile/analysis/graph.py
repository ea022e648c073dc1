"""The dependence graph of a loop: which of its statements must stay in order, within an iteration and across them.

Registers are compared as whole buffers. Global and shared memory are compared by regions, so that iteration `k + 1`
may read `X[k + 1, :]` before iteration `k` has written `X[k, :]`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cached_property

from glasstile import ir
from glasstile.analysis.dependence import (
    bound_within,
    in_memory,
    is_pinned,
    storage,
    storage_of,
    touches,
    writes,
)
from glasstile.analysis.groups import Place
from glasstile.analysis.uniformity import Uniformity
from glasstile.arith import Facts
from glasstile.diagnostics.frozen import frozen

_Ranges = tuple[tuple[ir.Var, ir.Expr | int], ...]
_MOST_PAIRS = 16  # of accesses to one buffer that are compared by region; more are taken to overlap


def _accesses(stmt: ir.Stmt, ranges: _Ranges = ()) -> Iterator[tuple[ir.Effect, _Ranges]]:
    """Each effect, with the variables and extents of the loops around it that lie within `stmt`."""
    yield from ((effect, ranges) for effect in ir.own_effects(stmt))
    extents = stmt.extents if isinstance(stmt, ir.Parallel) else (stmt.extent,) if isinstance(stmt, ir.For) else ()
    for body in ir.bodies(stmt):
        for each in body:
            yield from _accesses(each, (*ranges, *zip(ir.loop_vars(stmt), extents)))


def _apart(
    a: ir.Effect, b: ir.Effect, mine: dict[ir.Var, ir.Expr], theirs: dict[ir.Var, ir.Expr], facts: Facts
) -> bool:
    """Whether two boxes of one buffer are provably disjoint, once each has had its variables replaced."""
    if a.buffer is not b.buffer or a.buffer.root.may_overlap or not (a.origin and a.extents and b.origin and b.extents):
        return False
    for axis in range(len(a.origin)):
        start, end = ir.substitute((a.origin[axis], a.origin[axis] + a.extents[axis]), mine)
        other, other_end = ir.substitute((b.origin[axis], b.origin[axis] + b.extents[axis]), theirs)
        if not (end.buffers or other_end.buffers) and (facts.prove(end <= other) or facts.prove(other_end <= start)):
            return True
    return False


class LoopDependences:
    """Answers questions about the statements of one loop, which stands at `place` in `kernel`."""

    def __init__(self, loop: ir.For, place: Place, kernel: ir.Kernel) -> None:
        self.loop, self.place, self.kernel = loop, place, kernel

    @cached_property
    def written_by_others(self) -> set[ir.Buffer]:
        """A loop that waits for other roles or blocks also sees what they write while it runs."""
        if not any(map(is_pinned, self.loop.body)):
            return set()
        written = {root for root in writes(*self.kernel.body) if root.scope is ir.Scope.GLOBAL}
        roles = (each for each in ir.walk(self.kernel.body) if isinstance(each, ir.Role))
        others = (role for role in roles if (role.first, role.count) != self.place.group)
        written |= set(filter(in_memory, writes(*others)))
        return written

    @cached_property
    def changing(self) -> set[ir.Buffer]:
        """All that may change while the loop runs."""
        return writes(*self.loop.body) | self.written_by_others

    @cached_property
    def bound(self) -> set[ir.Var]:
        return bound_within(self.loop.body)

    @cached_property
    def values(self) -> dict[ir.Var, ir.Expr]:
        """The named values that any iteration can compute for any other, in terms of the loop's variable."""
        values: dict[ir.Var, ir.Expr] = {}
        for stmt in ir.walk(self.loop.body):
            if isinstance(stmt, ir.Let) and self._is_known(value := ir.substitute(stmt.value, values)):
                values[stmt.var] = value
        return values

    def _is_known(self, inlined: ir.Expr) -> bool:
        return self.bound.isdisjoint(inlined.vars) and self.changing.isdisjoint(storage_of([inlined]))

    def is_known(self, expr: ir.Expr) -> bool:
        """Whether the loop's variable alone tells the value of `expr`, in any iteration."""
        return self._is_known(ir.substitute(expr, self.values))

    @cached_property
    def _varying(self) -> set[ir.Var]:
        return Uniformity(self.kernel.body).vars

    def conflicts(self, first: ir.Stmt, second: ir.Stmt, across: bool = False) -> set[ir.Buffer]:
        """The storage that both access and one writes. With `across`, `second` is of any later iteration."""
        shared = (writes(first) & touches(second)) | (writes(second) & touches(first))
        return {root for root in shared if not in_memory(root) or self._may_overlap(root, first, second, across)}

    def _may_overlap(self, root: ir.Buffer, first: ir.Stmt, second: ir.Stmt, across: bool) -> bool:
        ours, others = ([each for each in _accesses(s) if storage(each[0].buffer) is root] for s in (first, second))
        if len(ours) * len(others) > _MOST_PAIRS:
            return True
        var, facts = self.loop.var, self.place.inside(self.loop).facts
        # Another thread, or another iteration, has its own copy of these.
        own = (self._varying | (self.bound if across else bound_within((second,)))) - self.values.keys()
        renamed: dict[ir.Var, ir.Expr] = {each: ir.Var(each.name, each.dtype) for each in own}
        if across:
            renamed[var] = later = ir.Var(var.name, var.dtype)
            facts = facts.ranging((later, self.loop.extent)).given(var < later)
        theirs = renamed | {each: ir.substitute(value, renamed) for each, value in self.values.items()}
        for a, around_a in ours:
            for b, around_b in others:
                known = facts.ranging(*around_a, *ir.substitute(around_b, renamed))
                if (a.mode, b.mode) != (ir.Mode.READ, ir.Mode.READ) and not _apart(a, b, self.values, theirs, known):
                    return True
        return False


@frozen
class Graph:
    """By position in `steps`: `within[j]` must precede step `j` of the same iteration, and `across[j]` holds the steps
    of earlier iterations that must."""

    steps: ir.Body
    within: list[set[int]]
    across: list[set[int]]

    @staticmethod
    def of(steps: ir.Body, dependences: LoopDependences, versioned: Collection[ir.Buffer] = ()) -> Graph:
        """Each iteration has its own version of the `versioned` roots, so those order nothing across iterations."""
        # A promise holds for the steps after it, and has no effect that another iteration could meet.
        fixed = [is_pinned(stmt) and not isinstance(stmt, ir.Assume) for stmt in steps]
        used = [ir.free_vars((stmt,)) for stmt in steps]

        def ordered(i: int, j: int, across: bool) -> bool:
            if fixed[i] or fixed[j]:
                return True
            if not across and (isinstance(steps[i], ir.Assume) or not used[j].isdisjoint(steps[i].defines())):
                return True
            return bool(dependences.conflicts(steps[i], steps[j], across).difference(versioned if across else ()))

        positions = range(len(steps))
        within = [{i for i in range(j) if ordered(i, j, False)} for j in positions]
        return Graph(steps, within, [{i for i in positions if i != j and ordered(i, j, True)} for j in positions])

    def with_successors(self, seeds: Collection[int]) -> frozenset[int]:
        """`seeds`, and every step of the same iteration that must follow one of them."""
        found = set(seeds)
        for position, before in enumerate(self.within):
            if not found.isdisjoint(before):
                found.add(position)
        return frozenset(found)
