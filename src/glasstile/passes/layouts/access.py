"""One access of a parallel loop to a fragment, and what it says about their two layouts.

A plain access, whose indices are the loop's variables, is answered from the digits. Any other is answered by table.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.analysis.groups import Place
from glasstile.arith import distinct
from glasstile.diagnostics.frozen import frozen_by_identity
from glasstile.layout import Layout, fit, fit_owners

_MAX_TABLE = 1 << 21
_MAX_SLOTS = 256  # a derived layout that needs more registers than a thread has is no use, unless every layout does


@frozen_by_identity
class FragmentAccess:
    """`serial` holds the variables of the serial loops of known length around it, and `stmt` is where it stands."""

    loop: ir.Parallel
    buffer: ir.Buffer
    indices: tuple[ir.Expr, ...]
    writes: bool
    serial: dict[ir.Var, int]
    stmt: ir.Stmt

    @property
    def axes(self) -> list[int | None] | None:
        """For a plain access, the loop's axis along each dimension; `None` along one of extent 1."""
        axes: list[int | None] = []
        for index, extent in zip(self.indices, self.buffer.dims):
            if extent != 1 and index not in self.loop.vars:
                return None
            axes.append(None if extent == 1 else self.loop.vars.index(index))
        used = [axis for axis in axes if axis is not None]
        return axes if len(set(used)) == len(used) else None

    @property
    def is_injective(self) -> bool:
        """Whether the indices use every variable that has more than one value."""
        used = {var for index in self.indices for var in index.vars}
        return all(var in used or extent == 1 for var, extent in zip(self.loop.vars, self.loop.extents))

    def _tabulated(self, coordinates: list[Any], size: tuple[int, ...]) -> list[Any] | None:
        """Return the values of each index, with one leading axis for all the serial loops, or `None` for an index that
        is known only at run time.
        """
        used = [var for var in self.serial if any(var in index.vars for index in self.indices)]
        count = math.prod(self.serial[var] for var in used)
        if count * math.prod(size) > _MAX_TABLE:
            return None
        steps = np.arange(count).reshape(count, *[1] * len(size))
        values = dict(zip((*self.loop.vars, *used), (*coordinates, *ir.unravel(steps, [self.serial[v] for v in used]))))
        found: list[Any] = []
        for index in self.indices:
            try:
                found.append(np.broadcast_to(ir.evaluate(index, values), (count, *size)))
            except ir.NotAnIndex:
                found.append(None)
        return found

    def fragment_layout(self, loop: Layout) -> Layout | None:
        """Return alayout for the fragment in which each iteration's thread holds what it touches."""
        axes, shape = self.axes, self.buffer.dims
        if axes is not None and all(a <= b for a, b in zip(shape, loop.select(axes).padded_shape)):
            return loop.select(axes).with_shape(shape)
        table = self._tabulated(loop.table()[0], (loop.slots, loop.threads)) if shape else None
        if table is None or all(each is None for each in table):
            return None
        rows = [0 if each is None else each.reshape(-1, loop.threads) for each in table]
        most = max(_MAX_SLOTS, 2 * ir.ceildiv(math.prod(shape), loop.threads))
        found = fit(shape, rows, np.broadcast_shapes(*map(np.shape, rows)), loop.first)  # type: ignore[arg-type]
        return found if found and found.slots <= most and self.is_owned(loop, found) else None

    def loop_layout(self, fragment: Layout) -> Layout | None:
        """Return alayout for the loop in which each iteration runs where its element is held."""
        extents = self.loop.dims
        if not self.is_injective:
            return None
        if (axes := self.axes) is not None:
            turned = fragment.select([axes.index(axis) if axis in axes else None for axis in range(len(extents))])
            return turned.with_shape(extents) if all(a <= b for a, b in zip(extents, turned.padded_shape)) else None
        table = self._tabulated(list(np.indices(extents, sparse=True)), extents)
        if table is None:
            return None
        elements = [np.zeros(extents, int) if each is None else each[0] for each in table]
        if len(distinct(np.ravel_multi_index(elements, fragment.shape, mode="clip"))) < math.prod(extents):
            return None
        found = fit_owners(np.broadcast_to(fragment.owner(elements), extents), fragment.threads, fragment.first)
        return found if found and self.is_owned(found, fragment) else None

    def is_owned(self, loop: Layout, fragment: Layout) -> bool:
        """Whether each thread holds the elements that it touches, in slots that do not depend on the thread, and
        whether a write reaches every copy."""
        spread = self.writes and fragment.copies > loop.copies
        if spread and not self._same_in_all_copies():
            return False
        if (axes := self.axes) is not None and not (spread and loop.shape != loop.padded_shape):
            seen = loop.select(axes)
            if (seen.dims, seen.threads, seen.first) == (fragment.dims, fragment.threads, fragment.first):
                return True
        coordinates, valid = loop.table()
        table = self._tabulated(coordinates, valid.shape)
        if table is None or not fragment.first <= loop.first <= fragment.first + fragment.threads - loop.threads:
            return False
        if any(each is None and any(digit.step for digit in digits) for each, digits in zip(table, fragment.dims)):
            return False
        size = np.broadcast_shapes((1, *valid.shape), *(each.shape for each in table if each is not None))
        elements = [np.zeros(size, int) if each is None else each for each in table]
        valid = np.broadcast_to(valid, size)
        for index, extent in zip(elements, fragment.shape):
            valid = valid & (index >= 0) & (index < extent)
        threads = np.broadcast_to(np.arange(loop.threads) + loop.first, size)
        if ((fragment.owner(elements) != threads - fragment.replica_offset(threads)) & valid).any():
            return False
        slots = np.broadcast_to(fragment.slot_of(elements), size)
        if ((slots != slots[..., :1]) & valid).any():
            return False
        if not self.writes:
            return True
        flat = np.broadcast_to(sum(index * step for index, step in zip(elements, ir.row_major(fragment.shape))), size)
        flat = flat + np.arange(size[0])[:, None, None] * math.prod(fragment.shape)
        holders = distinct((flat * loop.threads + threads - loop.first)[valid])
        return len(holders) == len(distinct(flat[valid])) * fragment.copies

    def _same_in_all_copies(self) -> bool:
        """Whether the iterations that write the replicas of one element are sure to write the same value."""
        others = set(self.loop.vars).difference(self.indices)
        inner = {var for stmt in ir.walk(self.loop.body) for var in stmt.defines()}
        uses = {var for expr in ir.expressions(self.stmt) for var in expr.vars}
        return self.stmt in self.loop.body and uses.isdisjoint(others | inner)


def _trip_counts(stmts: tuple[ir.Stmt, ...], place: Place) -> dict[ir.Var, int]:
    return {each.var: max(place.facts.bounds(each.extent)[1], 1) for each in stmts if isinstance(each, ir.For)}


def accesses(loop: ir.Parallel, place: Place) -> list[FragmentAccess]:
    """Return the loop's accesses to fragments, in program order."""

    def visit(body: ir.Body, serial: dict[ir.Var, int]) -> Iterator[FragmentAccess]:
        for stmt in body:
            for effect in dict.fromkeys(ir.own_effects(stmt)):
                if effect.buffer.scope is ir.Scope.FRAGMENT and effect.origin is not None:
                    yield FragmentAccess(
                        loop, effect.buffer, effect.origin, effect.mode is not ir.Mode.READ, serial, stmt
                    )
            for inner in ir.bodies(stmt):
                yield from visit(inner, serial | _trip_counts((stmt,), place))

    return list(visit(loop.body, _trip_counts(place.parents, place)))
