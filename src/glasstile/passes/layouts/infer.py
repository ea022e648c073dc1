"""Choose layouts: seed them from annotations and products, pass them on both ways, and coalesce what is left.

A choice here may clash with a later use. `convert.py` mends that, so nothing here can make a program wrong.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from glasstile import ir
from glasstile.analysis.groups import Group, Place
from glasstile.analysis.uniformity import Uniformity, is_static, is_unit
from glasstile.layout import Layout, blocked, replicated
from glasstile.passes.context import Context
from glasstile.passes.layouts.access import FragmentAccess, accesses
from glasstile.passes.layouts.coalesce import coalesced, memory_rank

_MAX_TRIALS = 12  # free choices that one kernel follows to their end
_SPARE_SLOTS = 64  # what each thread may hold in addition, to spare a trip through shared memory
_MAX_REPLICATED = 32  # elements of a fragment that per-thread code reads and that every thread may therefore hold


def units(body: ir.Body, place: Place) -> Iterator[tuple[ir.Stmt, Place]]:
    """Yield the tile operations and the runs of per-thread code in a body, each with its place."""
    for stmt in body:
        if is_unit(stmt):
            yield stmt, place
        else:
            for branch, inner in enumerate(ir.bodies(stmt)):
                yield from units(inner, place.inside(stmt, branch))
        place = place.after(stmt)


def fragments_of(stmt: ir.Stmt) -> list[ir.Buffer]:
    """Return the fragments that a statement touches, in order of first use."""
    return list(dict.fromkeys(e.buffer.root for e in ir.all_effects(stmt) if e.buffer.scope is ir.Scope.FRAGMENT))


def holders(layout: Layout) -> Group:
    """Return the threads that take part in a layout."""
    return Group(layout.first, layout.threads)


def product_layouts(gemm: ir.Gemm) -> list[tuple[str, ir.Buffer, Layout]]:
    """Return the fragment operands of a product, each with its field's name and the layout that the plan needs."""
    wanted = ((name, getattr(gemm, name).buffer, getattr(gemm.plan, name)) for name in "cab")
    return [each for each in wanted if each[2] is not None]


def reduced_layout(stmt: ir.Reduce, source: Layout) -> Layout:
    """Return the layout in which a reduction leaves its result: that of its source, without the reduced axis."""
    kept = iter(axis for axis, extent in enumerate(source.shape) if axis != stmt.dim and extent != 1)
    return source.select([None if extent == 1 else next(kept) for extent in stmt.dst.buffer.dims])


def writes_alike(stmt: ir.Stmt, fragment: ir.Buffer, uniformity: Uniformity) -> bool:
    """Whether per-thread code writes the same values to a fragment in every thread."""
    if fragment not in ir.roots_written(stmt):
        return True
    if nested := ir.bodies(stmt):
        inner = (each for body in nested for each in body)
        return not uniformity.diverges(stmt) and all(writes_alike(each, fragment, uniformity) for each in inner)
    return not any(map(uniformity.varies, ir.expressions(stmt)))


@dataclass(eq=False)
class _Loop:
    stmt: ir.Parallel
    group: Group
    accesses: list[FragmentAccess]
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = math.prod(self.stmt.dims)


class Inference:
    """The layouts chosen for a kernel: `fragments` and `loops`. Constructing it makes all the choices."""

    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self.context = context
        self.fragments: dict[ir.Buffer, Layout] = {}
        self.loops: dict[ir.Parallel, Layout] = {}
        self.origins: dict[ir.Buffer, ir.Stmt] = {}  # the statement that settled each fragment's layout
        self.units = list(units(kernel.body, Place.of(kernel)))
        self.uniformity = Uniformity(kernel.body)
        self.groups: dict[ir.Buffer, Group] = {}  # the smallest group that uses each fragment
        for stmt, place in self.units:
            for fragment in fragments_of(stmt):
                self.groups[fragment] = min(self.groups.get(fragment, place.group), place.group, key=lambda g: g.count)
        self._confine()
        found = [(s, place) for s, place in self.units if isinstance(s, ir.Parallel) and is_static(s)]
        self.accesses = {stmt: accesses(stmt, place) for stmt, place in found}
        loops = [_Loop(stmt, place.group, self.accesses[stmt]) for stmt, place in found]
        self._facts = {stmt: place.facts for stmt, place in found}
        self._trials = 0
        self._seed()
        self._propagate(sorted((each for each in loops if each.accesses), key=lambda each: -each.size))

    def _confine(self) -> None:
        """Where part of a group computes a product, what follows from its result stays in those threads too."""
        products = [(stmt, place) for stmt, place in self.units if isinstance(stmt, ir.Gemm)]
        self.confined = {s.c.buffer: holders(s.plan.c) for s, place in products if s.plan.c.threads < place.group.count}
        operands = {each for stmt, _ in products for each in fragments_of(stmt)}.difference(self.confined)
        known = 0
        while known != len(self.confined):
            known = len(self.confined)
            for stmt, _ in self.units:
                used, written = fragments_of(stmt), ir.roots_written(stmt)
                source = next((each for each in used if each in self.confined), None)
                if source and isinstance(stmt, ir.TileOp) and operands.isdisjoint(used):
                    free = (each for each in used if each in written and each.layout is None)
                    self.confined |= dict.fromkeys(free, self.confined[source])
        self.groups |= self.confined

    def _assign(self, fragment: ir.Buffer, layout: Layout | None, origin: ir.Stmt) -> bool:
        if layout is None or fragment in self.fragments or not self.groups[fragment].contains(holders(layout)):
            return False
        self.fragments[fragment], self.origins[fragment] = layout, origin
        return True

    def _seed(self) -> None:
        for stmt, _ in self.units:
            if isinstance(stmt, ir.Gemm):
                self._assign(stmt.c.buffer, stmt.plan.c, stmt)
        for stmt, _ in self.units:
            for fragment in fragments_of(stmt):
                self._assign(fragment, fragment.layout, stmt)
            if isinstance(stmt, ir.Gemm):
                for _, fragment, layout in product_layouts(stmt):
                    self._assign(fragment, layout, stmt)
        per_thread = [stmt for stmt, _ in self.units if not isinstance(stmt, ir.TileOp | ir.Print | ir.Breakpoint)]
        for stmt in per_thread:
            for fragment in fragments_of(stmt):
                alike = all(writes_alike(each, fragment, self.uniformity) for each in per_thread)
                if alike and math.prod(fragment.dims) <= _MAX_REPLICATED:
                    group = self.groups[fragment]
                    self._assign(fragment, replicated(fragment.dims, group.count, group.first), stmt)

    def _adopt(self, loop: _Loop, layout: Layout, pending: list[_Loop]) -> list[_Loop]:
        """Give a loop its layout, and return those that are still without one."""
        self.loops[loop.stmt] = layout
        for access in loop.accesses:
            if access.buffer not in self.fragments:
                self._assign(access.buffer, access.fragment_layout(layout), loop.stmt)
        return [each for each in pending if each is not loop]

    def _propagate(self, pending: list[_Loop], tried: Layout | None = None) -> None:
        """Give each pending loop a layout, from its fragments if it can.

        Larger loops go first, so that a row's values follow the tile that they belong to and not the reverse.

        While a layout is `tried`, no search is made.
        """
        reductions = [stmt for stmt, _ in self.units if isinstance(stmt, ir.Reduce)]
        while True:
            for stmt in reductions:
                if (source := self.fragments.get(stmt.src.buffer)) is not None:
                    self._assign(stmt.dst.buffer, reduced_layout(stmt, source), stmt)
            if not pending:
                break
            derived = ((each, layout) for each in pending if (layout := self._derived(each)) is not None)
            loop, layout = next(derived, None) or (self._like(tried, pending) if tried else self._best(pending))
            pending = self._adopt(loop, layout, pending)
        for unit, _ in self.units:
            for fragment in fragments_of(unit):
                if fragment not in self.fragments:
                    group = self.groups[fragment]
                    self._assign(fragment, blocked(fragment.dims, group.count, first=group.first), unit)

    def _derived(self, loop: _Loop) -> Layout | None:
        """Return, of the layouts that the loop's known fragments suggest, the one that suits most of them."""
        if loop.stmt.layout is not None and loop.group.contains(holders(loop.stmt.layout)):
            return loop.stmt.layout
        known = [(each, self.fragments[each.buffer]) for each in loop.accesses if each.buffer in self.fragments]
        known.sort(key=lambda pair: not pair[0].writes)
        suggested = dict.fromkeys(access.loop_layout(layout) for access, layout in known)
        options = [each for each in suggested if each is not None and loop.group.contains(holders(each))]
        if len(options) < 2:
            return options[0] if options else None
        return max(options, key=lambda option: sum(access.is_owned(option, layout) for access, layout in known))

    def _coalesced(self, loop: _Loop, pending: list[_Loop], together: dict[int, int] | None = None) -> Layout:
        peers = [each.stmt for each in pending if each is not loop and each.stmt.extents == loop.stmt.extents]
        groups = [self.groups[access.buffer] for access in loop.accesses]
        group = min((each for each in (loop.group, *groups) if loop.group.contains(each)), key=lambda each: each.count)
        reductions = (stmt for stmt, _ in self.units if isinstance(stmt, ir.Reduce))
        reduced = [stmt.dim for stmt in reductions if stmt.src.extents == loop.stmt.extents]
        return coalesced(loop.stmt, group, self.context, peers, together, reduced, self._facts)

    def _choices(self, pending: list[_Loop]) -> Iterator[tuple[_Loop, Layout]]:
        """Yield the free choices in order: the largest loop coalesced, the same with a short axis kept in slots, and
        then loops of other shapes.
        """
        ranked = sorted(pending, key=lambda each: (-each.size, -memory_rank(each.stmt)))
        loop = ranked[0]
        yield loop, self._coalesced(loop, pending)
        for axis, extent in enumerate(loop.stmt.extents):
            if isinstance(extent, int) and 1 < extent <= _MAX_REPLICATED:
                yield loop, self._coalesced(loop, pending, {axis: extent})
        shapes = {loop.stmt.extents}
        for other in ranked:
            if other.stmt.extents not in shapes:
                shapes.add(other.stmt.extents)
                yield other, self._coalesced(other, pending)

    def _like(self, tried: Layout, pending: list[_Loop]) -> tuple[_Loop, Layout]:
        loop, layout = next(self._choices(pending))
        return loop, tried if (tried.shape, holders(tried)) == (layout.shape, holders(layout)) else layout

    def _outcome(self, loop: _Loop, layout: Layout, pending: list[_Loop]) -> tuple[int, int]:
        """Return the elements to convert and the slots of all fragments, after this choice and the plainest
        later ones.
        """
        self._trials += 1
        trial = copy.copy(self)
        trial.fragments, trial.loops, trial.origins = dict(self.fragments), dict(self.loops), dict(self.origins)
        trial._propagate(trial._adopt(loop, layout, pending), layout)
        clashes = {
            (each, access.buffer)
            for each in pending
            for access in each.accesses
            if not access.is_owned(trial.loops[each.stmt], trial.fragments[access.buffer])
        }
        return sum(math.prod(buffer.dims) for _, buffer in clashes), sum(f.slots for f in trial.fragments.values())

    def _best(self, pending: list[_Loop]) -> tuple[_Loop, Layout]:
        """Return the first free choice, unless it leads to conversions that another avoids."""
        choices = self._choices(pending)
        best = next(choices)
        if self._trials >= _MAX_TRIALS or all(access.axes is not None for each in pending for access in each.accesses):
            return best
        least, slots = self._outcome(*best, pending)
        while least and self._trials < _MAX_TRIALS and (choice := next(choices, None)):
            converted, held = self._outcome(*choice, pending)
            if converted < least and held <= slots + _SPARE_SLOTS:
                best, least = choice, converted
        return best
