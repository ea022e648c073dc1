"""Whether two accesses to memory need a barrier between them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.analysis.dependence import bound_within, storage, writes_fragment
from glasstile.analysis.groups import Group, Place
from glasstile.analysis.uniformity import Uniformity
from glasstile.arith import Facts, Poly, distinct
from glasstile.diagnostics import Location
from glasstile.diagnostics.frozen import frozen_by_identity
from glasstile.isa.nvidia.copies import CpAsync

_MAX_TABLE = 1 << 17
_KEY_BASE = 1 << 20
_POINTED = ir.Buffer("a tensor at a computed address", ir.UINT8, (), ir.Scope.GLOBAL)


@frozen_by_identity
class MemoryAccess:
    """One side of a comparison with another access.

    earlier     The loops of which it belongs to an earlier iteration than the other.
    ordered_in  The groups with a barrier between the two.
    """

    effect: ir.Effect
    stmt: ir.Stmt
    place: Place
    earlier: frozenset[ir.Stmt] = frozenset()
    ordered_in: frozenset[Group] = frozenset()

    @property
    def loc(self) -> Location:
        return self.stmt.loc

    def before(self, loop: ir.Stmt) -> MemoryAccess:
        return replace(self, earlier=self.earlier | {loop})


def through_pointers(stmt: ir.Stmt) -> set[ir.Effect]:
    """Return the plain accesses that an instruction makes at 64-bit addresses, which may be in any tensor."""
    if not isinstance(stmt, ir.Call) or not stmt.instruction.weak_access or any(map(ir.addressed_buffers, stmt.inputs)):
        return set()
    pointers = (at for at, each in enumerate(stmt.inputs) if each.dtype in (ir.INT64, ir.UINT64))
    return {ir.Effect(mode, _POINTED) for at in pointers for mode in stmt.instruction.modes(at)}


def share_bytes(a: ir.Buffer, b: ir.Buffer) -> bool:
    """Whether two buffers may overlap in memory."""
    if storage(a) is storage(b) or (_POINTED in (a, b) and a.scope is b.scope):
        return True
    a, b = a.root, b.root
    if a.offset_bytes is None or b.offset_bytes is None:
        return False
    return a.offset_bytes < b.offset_bytes + b.size_bytes and b.offset_bytes < a.offset_bytes + a.size_bytes


def common_group(a: MemoryAccess, b: MemoryAccess) -> Group | None:
    """Return the group that must order the two. Different roles order themselves, unless they are implicit."""
    one, other = a.place.group, b.place.group
    if one.contains(other) or other.contains(one):
        return one if one.contains(other) else other
    implicit = all(any(isinstance(each, ir.Role) and each.implicit for each in x.place.parents) for x in (a, b))
    if not implicit or a.effect.buffer.scope is not ir.Scope.SHARED:
        return None
    first = min(one.first, other.first)
    return Group(first, max(sum(one), sum(other)) - first)


def is_cp_async(stmt: ir.Stmt) -> bool:
    """Whether a statement is one `cp.async` instruction."""
    return ir.is_call(stmt, CpAsync)


def _are_other_stages(a: ir.Expr, b: ir.Expr, facts: Facts) -> bool:
    """Whether two indices are `k % n` and `(k + d) % n`, which differ though neither is always the greater."""
    match a, b:
        case ir.Op("floormod", (x, ir.Const(stages) as n)), ir.Op("floormod", (y, m)) if n is m and stages > 0:
            apart = facts.poly(x) - facts.poly(y)
            return a.dtype.kind == "int" and apart.is_constant and apart.constant % stages != 0
    return False


class Conflicts:
    """Decides whether two accesses may touch the same bytes from different threads, and keeps its answers."""

    def __init__(self, uniformity: Uniformity, implicit: bool) -> None:
        self.uniformity, self.implicit = uniformity, implicit
        self.known: dict[tuple[Any, ...], bool] = {}
        self._defined: dict[ir.Stmt, set[ir.Var]] = {}  # inside each loop

    def between(self, first: MemoryAccess, second: MemoryAccess) -> bool:
        a, b = first.effect, second.effect
        if (a.mode is b.mode and a.mode is not ir.Mode.WRITE) or not share_bytes(a.buffer, b.buffer):
            return False
        if is_cp_async(first.stmt) and is_cp_async(second.stmt):  # only a wait can order them, and it counts as a write
            return False
        if not self.implicit and (a.buffer.scope is ir.Scope.GLOBAL or a.buffer.root.by_hand):
            return False
        if a.buffer.scope is ir.Scope.GLOBAL and any(isinstance(x, ir.For) and x.over_blocks for x in first.earlier):
            return False
        group = common_group(first, second)
        if (
            group is None
            or group.count == 1
            or any(cut.contains(group) for cut in first.ordered_in | second.ordered_in)
        ):
            return False
        if a.buffer is not b.buffer or not a.origin or not b.origin:
            return not self._one_thread(first, second, [])
        key = a, b, first.stmt, second.stmt, first.earlier
        if key not in self.known:
            self.known[key] = not self._harmless(first, second)
        return self.known[key]

    def _harmless(self, first: MemoryAccess, second: MemoryAccess) -> bool:
        a, b = first.effect, second.effect
        assert a.origin and b.origin and a.extents and b.extents
        facts, renamed = self._joint_facts(first, second)
        comparable = []
        for axis, (mine, theirs) in enumerate(zip(a.origin, b.origin)):
            if mine.buffers or theirs.buffers:
                continue
            other = ir.substitute(mine, renamed)
            reach = ir.substitute(ir.as_expr(a.extents[axis]), renamed)
            if facts.prove(other + reach <= theirs) or facts.prove(theirs + b.extents[axis] <= other):
                return True
            if a.extents[axis] == b.extents[axis] == 1:
                if _are_other_stages(other, theirs, facts):
                    return True
                comparable.append((mine, theirs))
        return self._one_thread(first, second, comparable)

    def _stale(self, first: MemoryAccess) -> set[ir.Var]:
        """Return the variables that may have had other values when `first` happened."""
        for loop in first.earlier - self._defined.keys():
            self._defined[loop] = bound_within((loop,))
        return set().union(*(self._defined[loop] for loop in first.earlier))

    def _joint_facts(self, first: MemoryAccess, second: MemoryAccess) -> tuple[Facts, dict[ir.Var, ir.Expr]]:
        """Return what holds for both accesses, once the first has its own copy of each variable that they do not share,
        and those copies.
        """
        own = self._stale(first) | self.uniformity.vars
        box = (*(first.effect.origin or ()), *(first.effect.extents or ()))
        wanted = {var for expr in box for var in ir.as_expr(expr).vars}
        ranges = dict(second.place.facts.ranges)
        renamed: dict[ir.Var, ir.Expr] = {}
        for var in wanted:
            twin = ir.Var(var.name, var.dtype) if var in own else var
            renamed[var] = twin
            if var.dtype.is_integer:
                ranges.setdefault(twin, first.place.facts.bounds(var))
        known = second.place.facts
        facts = Facts(ranges, known.divisors, known.nonnegative)
        outermost = next((each for each in first.place.parents if each in first.earlier), None)
        if isinstance(outermost, ir.For) and outermost.var in renamed and outermost in second.place.parents:
            facts = facts.given(renamed[outermost.var] < outermost.var)
        return facts, renamed

    def _one_thread(self, first: MemoryAccess, second: MemoryAccess, indices: list[tuple[ir.Expr, ir.Expr]]) -> bool:
        """Whether, going by these pairs of indices alone, an element that both touch is touched by one thread.

        Each index is a part that can be tabulated plus a part that is the same in all threads. Where the latter
        differ by a multiple of g, the tables are compared modulo g.
        """
        tables = _Table.of(first), _Table.of(second)
        if tables[0] is None or tables[1] is None:
            return False
        stale = {var: ir.Var(var.name, var.dtype) for var in self._stale(first)}
        keys: list[Any] = [0, 0]
        for pair in indices:
            split = [table.split(index) for table, index in zip(tables, pair)]  # type: ignore[union-attr]
            if any(self.uniformity.varies(rest) for _, rest in split):
                continue
            period = second.place.facts.alignment(ir.substitute(split[0][1], stale) - split[1][1])
            keys = [key * _KEY_BASE + (part % period if period else part) for key, (part, _) in zip(keys, split)]
        pairs = [table.pairs(key) for table, key in zip(tables, keys)]  # type: ignore[union-attr]
        shared = np.intersect1d(distinct(pairs[0][0]), distinct(pairs[1][0]), assume_unique=True)
        both = np.concatenate([each[:, np.isin(each[0], shared)] for each in pairs], axis=1)
        both = both[:, np.argsort(both[0], kind="stable")]
        return not ((both[0, 1:] == both[0, :-1]) & (both[1, 1:] != both[1, :-1])).any()


class _Table:
    """Every execution of an access: the values of the thread and of the variables of short loops, as arrays."""

    def __init__(self, values: dict[ir.Var, Any], valid: Any, facts: Facts) -> None:
        self.values, self.valid, self.facts = values, valid, facts

    @staticmethod
    def of(access: MemoryAccess) -> _Table | None:
        place, loop = access.place, access.place.parallel
        if isinstance(access.stmt, ir.TileOp) or (loop is not None and loop.layout is None):
            return None
        values: dict[ir.Var, Any] = {ir.THREAD: np.arange(place.group.count) + place.group.first}
        valid: Any = np.ones(place.group.count, bool)
        if loop is not None:
            if loop.layout.slots * loop.layout.threads > _MAX_TABLE:
                return None
            coordinates, valid = loop.layout.table()
            threads = np.arange(loop.layout.threads) + loop.layout.first
            values = {ir.THREAD: threads, **dict(zip(loop.vars, coordinates))}
            if access.effect.mode is not ir.Mode.READ or not writes_fragment(loop):
                valid = valid & (loop.layout.replica_offset(threads) == 0)
        used = {var for index in access.effect.origin or () for var in index.vars}
        for parent in reversed(place.parents):
            trips = ir.as_int(parent.extent) if isinstance(parent, ir.For) and parent.var in used else None
            if isinstance(parent, ir.For) and trips and trips * valid.size <= _MAX_TABLE:
                values[parent.var] = np.arange(trips).reshape(-1, *[1] * valid.ndim)
                valid = np.broadcast_to(valid, (trips, *valid.shape))
        for condition in place.facts.true:
            if condition.vars <= values.keys():
                try:
                    valid = valid & ir.evaluate(condition, values)
                except ir.NotAnIndex:
                    continue
        return _Table(values, valid, place.facts)

    def split(self, index: ir.Expr) -> tuple[Any, ir.Expr]:
        """Return the tabulated part of an index, and the rest."""
        known, rest = self.facts.poly(index).split(lambda monomial, _: all(map(self._knows, monomial)))
        return ir.evaluate(known.to_expr(ir.INT64), self.values), Poly.to_expr(rest, ir.INT64)

    def _knows(self, atom: ir.Expr) -> bool:
        try:
            return atom.vars <= self.values.keys() and ir.evaluate(atom, dict.fromkeys(atom.vars, 1)) is not None
        except (ir.NotAnIndex, ZeroDivisionError):
            return False

    def pairs(self, key: Any) -> Any:
        """Return each execution's key and thread, as a `[2, executions]` array."""
        size = np.shape(self.valid)
        rows = [np.broadcast_to(each, size)[self.valid] for each in (key, self.values[ir.THREAD])]
        return np.stack(rows).reshape(2, math.prod(rows[0].shape))
