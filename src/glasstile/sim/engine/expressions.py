"""Expressions become closures over a strand. Their taint is left in `strand.taint`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from glasstile import ir
from glasstile.isa import scalar
from glasstile.sim.checks.integers import IntegerChecks, drops_high_bits
from glasstile.sim.checks.jitter import Jitter
from glasstile.sim.engine import integers, memory, watch
from glasstile.sim.engine.strand import Strand, Value
from glasstile.sim.state.arrays import either, greatest
from glasstile.sim.state.storage import BoundBuffer, bits_differ, subscript

USED_AS_ADDRESS = "is used as an address"
_KEPT_VALUES = 48  # for each expression
_MEMOISED_SIZE = 4
_SHARED_SIZE = 8  # a repeated subexpression of this many nodes is evaluated once


class Located(NamedTuple):
    """Each lane's index in a place's storage. `inside` is set where some lanes are past a global tensor's edge."""

    index: Any
    inside: Any = None


def cached(compute: Value) -> Value:
    """Cache a value that depends only on which threads the strand's arrays run over."""
    known: dict[int, Any] = {}

    def value(strand: Strand) -> Any:
        found = known.get(strand.first)
        if found is None:
            suspect, strand.suspect = strand.suspect, False
            found = compute(strand)
            if isinstance(found, np.ndarray) and found.dtype.kind in "iub" and (found == found.flat[0]).all():
                found = found.flat[0]
            if not strand.suspect:
                known[strand.first] = found
            strand.suspect |= suspect
        return found

    return value


def memoised(compute: Value, variables: Sequence[ir.Var]) -> Value:
    """Cache a value that also depends on `variables`, wherever each of those is the same for all lanes."""
    known: dict[tuple[Any, ...], Any] = {}

    def value(strand: Strand) -> Any:
        env = strand.env
        try:
            key = (strand.first, *[env[var] for var in variables])
            found = known.get(key)
        except (KeyError, TypeError):  # a variable is tainted, or is an array
            return compute(strand)
        if found is None:
            suspect, strand.suspect = strand.suspect, False
            found = compute(strand)
            if not strand.suspect and len(known) < _KEPT_VALUES:
                known[key] = found
            strand.suspect |= suspect
        return found

    return value


def _beyond(index: Any, extent: int) -> Any:
    """Return the lanes whose int64 index is not within `extent`, or `None`."""
    if not index.ndim:
        return None if 0 <= index < extent else np.True_
    unsigned = index.view(np.uint64)
    return None if greatest(unsigned) < extent else unsigned >= extent


def overrun(strand: Strand, buffer: ir.Buffer, dim: int, indices: Sequence[Any], wrong: Any) -> None:
    """Raise if a running lane is among the `wrong`. `indices` are all of the element's, or only that of `dim`."""
    wrong = strand.narrowed(wrong)
    if not wrong.any():
        strand.suspect = True
        return
    at = np.broadcast_to(wrong, strand.shape).argmax()
    found = [int(np.broadcast_to(index, strand.shape).flat[at]) for index in indices]
    whole = len(found) == len(buffer.shape)
    raise strand.fault(
        "out_of_bounds",
        f"index {found[dim if whole else 0]} is outside dimension {dim} of `{buffer.name}`,"
        f" which has the shape {buffer.shape}",
        wrong,
        notes=[f"element: {subscript(buffer, found)}"] if whole else [],
        fix=f"keep that index from 0 to {buffer.shape[dim] - 1}: guard the access, or enlarge `{buffer.name}`",
    )


class Expressions:
    """`static` holds the variables that depend only on the thread and on the loops that run as arrays."""

    def __init__(self, check: bool, find_nan: bool, jitter: Jitter | None, integer_checks: IntegerChecks) -> None:
        self._integers = integer_checks
        self.static: set[ir.Var] = {ir.THREAD}
        self._check, self._find_nan, self._jitter = check, find_nan, jitter
        self._repeated: set[ir.Expr] = set()
        self._compiled: dict[tuple[ir.Expr, bool], Value] = {}

    def is_static(self, expr: ir.Expr) -> bool:
        if expr.buffers or not expr.vars <= self.static or self._integers.covers(expr):
            return False
        nodes = ir.subexpressions(expr)
        return not any(map(_short_circuits, nodes)) or not any(isinstance(node, ir.Bounded) for node in nodes)

    def _key(self, *exprs: ir.Expr) -> list[ir.Var] | None:
        """Return the variables under which these values can be memoised, if they can."""
        variables = {var for expr in exprs for var in expr.vars} - self.static
        if ir.loads(*exprs) or any(var.dtype.is_float for var in variables):
            return None
        return (
            None
            if any(each.scope is not ir.Scope.SHARED for expr in exprs for each in expr.buffers)
            else list(variables)
        )

    def value(self, expr: ir.Expr | int) -> Value:
        expr = ir.as_expr(expr)
        outer = self._repeated, self._compiled
        uses = Counter(
            arg for node in ir.subexpressions(expr, within=lambda node: node.size >= _SHARED_SIZE) for arg in node.args
        )
        repeated = (node for node, count in uses.items() if count > 1 and node.size >= _SHARED_SIZE)
        self._repeated, self._compiled = {node for node in repeated if not self._has_checks(node)}, {}
        compute, shares = self._node(expr, False), bool(self._repeated)
        worth_it = (expr.size >= _MEMOISED_SIZE or expr.buffers) and not self.is_static(expr)
        if worth_it and not expr.dtype.is_float and (key := self._key(expr)) is not None:
            compute = memoised(compute, key)
        self._repeated, self._compiled = outer
        if not shares:
            return compute

        def value(strand: Strand) -> Any:
            strand.memo = {}
            return compute(strand)

        return value

    def clean(self, expr: ir.Expr | int, use: str) -> Value:
        """Compile a value that is a fault if it is tainted. `use` says in the report what it was needed for."""
        compute = self.value(expr)
        if isinstance(expr, int) or self.is_static(expr):
            return compute

        def value(strand: Strand) -> Any:
            outer, strand.taint = strand.taint, None
            result = compute(strand)
            if strand.taint is not None:
                memory.require_clean(strand, strand.taint, None, use)
            strand.taint = outer
            return result

        return value

    def bytewise(self, expr: ir.Expr) -> Callable[[Strand], tuple[Any, Any]]:
        """Return the value, and its taint as `[..., 1]` or, where bits are only handed on, `[..., byte]`.

        So the written half of a packed pair stays clean.
        """
        compute, source = self.value(expr), expr
        while isinstance(source, ir.Op) and source.name == "bitcast":
            source = source.args[0]
        hands_on = isinstance(source, ir.Var | ir.Load)

        def value(strand: Strand) -> tuple[Any, Any]:
            found, taint = compute(strand), strand.take_taint()
            if taint is None:
                return found, None
            if hands_on and strand.taint_by_byte is not None:
                return found, (strand.taint_by_byte != 0) * taint[..., None]
            return found, taint[..., None]

        return value

    def _node(self, expr: ir.Expr, in_cache: bool) -> Value:
        if (expr, in_cache) not in self._compiled:
            caches = not in_cache and bool(expr.args) and self.is_static(expr)
            compute = self._build(expr, in_cache or caches)
            if expr in self._repeated:
                compute = _remembered(expr, compute)
            self._compiled[expr, in_cache] = cached(compute) if caches else compute
        return self._compiled[expr, in_cache]

    def _build(self, expr: ir.Expr, in_cache: bool) -> Value:
        match expr:
            case ir.Const(value):
                constant = expr.dtype.numpy.type(value)
                return lambda strand: constant
            case ir.Var():
                return _variable(expr)
            case ir.Load():
                return self._load(expr)
            case ir.Address():
                return self._address(expr)
            case ir.Bounded():
                index = self._node(expr.index, in_cache)
                return _bounded(expr, index) if self._check else index
        assert isinstance(expr, ir.Op), f"{expr!r} is no value"
        exact = self._integers.exact.get(expr)
        if exact is not None and exact.dtype.is_integer:
            return integers.overflow_checked(expr, self._node(exact, in_cache))
        args = [self._node(arg, in_cache) for arg in expr.args]
        if kept := _kept_bytes(expr):
            args[0] = _tainted_only_by(kept, args[0])
        function = scalar.meaning(expr)
        if self._jitter:
            function = self._jitter.operator(expr, function)
        if _short_circuits(expr) and not in_cache:
            lazy, is_safe = any(map(self._has_checks, expr.args[1:])), all(map(self.cannot_fault, expr.args[1:]))
            return _choice(expr, function, args, lazy, is_safe)
        if self._find_nan and expr.dtype.is_float and expr.name not in ("select", "bitcast"):
            return watch.nan_checked(expr.name, function, args)
        is_division = expr in self._integers.divisions
        compute = integers.division_checked(expr, function, *args) if is_division else _applied(function, args)
        if exact is not None:
            return integers.long_overflow_checked(expr, compute, self._node(exact, in_cache))
        forgives = self._integers.exact and not in_cache and drops_high_bits(expr)
        return integers.forgiving_overflow(compute) if forgives else compute

    def cannot_fault(self, expr: ir.Expr) -> bool:
        """Whether it may be evaluated where the program would not: it reads only registers, at constant indices."""
        return not self._find_nan and all(
            isinstance(node, ir.Const | ir.Var | ir.Op)
            or (
                isinstance(node, ir.Load)
                and node.buffer.scope is ir.Scope.LOCAL
                and not any(each.args or each.vars for each in node.args)
            )
            for node in ir.subexpressions(expr)
        )

    def _has_checks(self, expr: ir.Expr) -> bool:
        is_bounded = any(isinstance(node, ir.Bounded) for node in ir.subexpressions(expr))
        return bool(expr.buffers) or is_bounded or self._integers.covers(expr)

    def locate(
        self, buffer: ir.Buffer, indices: Sequence[ir.Expr], count: int = 0
    ) -> Callable[[Strand, BoundBuffer], Located]:
        """Return where the lanes' elements are. With a `count`, that many adjacent ones are one unguarded element."""
        values = [self.clean(index, USED_AS_ADDRESS) for index in indices]
        item, width = buffer.dtype.bytes, buffer.dtype.bytes * max(count, 1)
        by_address = buffer.scope in (ir.Scope.GLOBAL, ir.Scope.SHARED) and (buffer.physical or count > 0)
        guarded = buffer.scope is ir.Scope.GLOBAL and not by_address
        by_dimension = not by_address or (buffer.scope is ir.Scope.SHARED and not buffer.physical)

        def locate(strand: Strand, place: BoundBuffer) -> Located:
            at = [value(strand).astype(np.int64) for value in values]
            sized, inside = place.buffer, None
            for dim, index in enumerate(at if by_dimension else ()):
                wrong = _beyond(index, sized.dims[dim] - max(count - 1, 0) * (dim == len(at) - 1 and not by_address))
                if wrong is not None and guarded:
                    inside = ~wrong if inside is None else inside & ~wrong
                elif wrong is not None:
                    overrun(strand, sized, dim, at, wrong)
            if inside is not None:
                watch.past_edge(strand, sized, at, strand.narrowed(~inside))
            offset = at[0] if buffer.physical and len(at) == 1 else np.int64(0) + sized.offset(at)
            if by_address or (guarded and (place.address % width or place.overhangs)):
                mask = strand.mask if inside is None else strand.narrowed(inside)
                return Located(memory.checked_index(strand, place, offset * item + place.start, width, mask), inside)
            if place.pitch_bytes:
                return Located(_in_registers(strand, place, offset))
            return Located(offset + place.start // width, inside)

        if buffer.scope is ir.Scope.GLOBAL or (key := self._key(*indices)) is None:
            return locate
        known = memoised(lambda strand: locate(strand, strand.block.place(buffer)), key)
        return lambda strand, place: known(strand)

    def _load(self, expr: ir.Load) -> Value:
        buffer, dtype, locate = expr.buffer, expr.dtype.numpy, self.locate(expr.buffer, expr.indices)

        is_counter = buffer.scope is ir.Scope.LOCAL and not buffer.shape and not buffer.dtype.is_float

        def load(strand: Strand) -> Any:
            place = strand.block.place(buffer)
            index, inside = locate(strand, place)
            values, taint = memory.load(
                strand, place, index, dtype, strand.mask if inside is None else strand.narrowed(inside)
            )
            if taint is not None:
                strand.add_taint(taint.max(-1), taint)
            elif is_counter:
                return strand.unified(values)
            return values if inside is None else scalar.select(inside, values, place.safe_value)

        return load

    def _address(self, expr: ir.Address) -> Value:
        buffer, dtype = expr.buffer, expr.dtype.numpy
        values = [self.clean(index, USED_AS_ADDRESS) for index in expr.indices]

        def address(strand: Strand) -> Any:
            place = strand.block.place(buffer)
            offset = place.buffer.offset([value(strand).astype(np.int64) for value in values])
            return (np.int64(place.address) + offset * buffer.dtype.bytes).astype(dtype)

        return address

    def registers(self, operand: ir.Registers) -> Callable[[Strand, BoundBuffer], Any]:
        """Return the index of each register, `[register, ..., lane]`."""
        base, offsets = self.clean(operand.base, USED_AS_ADDRESS), np.array(operand.offsets, np.int64)
        buffer = operand.buffer

        def locate(strand: Strand, place: BoundBuffer) -> Any:
            first = base(strand).astype(np.int64)
            for index in (first + offsets.min(), first + offsets.max()):
                if (wrong := _beyond(index, buffer.dims[0])) is not None:
                    overrun(strand, buffer, 0, [index], wrong)
            return _in_registers(strand, place, first) + offsets.reshape(-1, *[1] * len(strand.shape))

        if (key := self._key(operand.base)) is None:
            return locate
        known = memoised(lambda strand: locate(strand, strand.block.place(buffer)), key)
        return lambda strand, place: known(strand)


def _in_registers(strand: Strand, place: BoundBuffer, offset: Any) -> Any:
    return offset + strand.threads.astype(np.int64) * (place.pitch_bytes // place.buffer.dtype.bytes)


def _kept_bytes(expr: ir.Op) -> list[int]:
    """Return the bytes of a loaded word that a constant mask or shift keeps, if it drops the others."""
    if expr.name not in ("and", "shl", "shr") or not isinstance(expr.args[0], ir.Load) or not expr.dtype.is_integer:
        return []
    if (constant := ir.as_int(expr.args[1])) is None or (expr.name != "and" and not 0 <= constant < expr.dtype.bits):
        return []
    whole = (1 << expr.dtype.bits) - 1
    mask = constant if expr.name == "and" else whole >> constant if expr.name == "shl" else whole << constant
    kept = [byte for byte in range(expr.dtype.bytes) if mask >> 8 * byte & 0xFF]
    return kept if len(kept) < expr.dtype.bytes else []


def _tainted_only_by(kept: list[int], load: Value) -> Value:
    """So the written half of a packed pair stays clean when it is unpacked."""

    def value(strand: Strand) -> Any:
        outer = strand.take_taint()
        found, taint = load(strand), strand.take_taint()
        if taint is not None and strand.taint_by_byte.shape[-1] > 1:
            taint = taint * strand.taint_by_byte[..., kept].any(-1)
        strand.taint = either(outer, taint if taint is not None and taint.any() else None)
        return found

    return value


def _short_circuits(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Op) and (expr.name == "select" or (expr.name in ("and", "or") and expr.dtype == ir.BOOL))


def _remembered(expr: ir.Expr, compute: Value) -> Value:
    def value(strand: Strand) -> Any:
        if strand.tainted or expr not in strand.memo:
            strand.memo[expr] = compute(strand)
        return strand.memo[expr]

    return value


def _variable(var: ir.Var) -> Value:
    def value(strand: Strand) -> Any:
        try:
            return strand.env[var]
        except KeyError:
            found, taint, by_byte = strand.tainted[var]
            strand.add_taint(taint, by_byte)
            return found

    return value


def _bounded(expr: ir.Bounded, compute: Value) -> Value:
    extent = expr.buffer.shape[expr.dim]
    if not isinstance(extent, int):
        return compute

    def value(strand: Strand) -> Any:
        index = compute(strand)
        if (wrong := _beyond(index.astype(np.int64), extent)) is not None:
            overrun(strand, expr.buffer, expr.dim, [index], wrong)
        return index

    return value


def _applied(function: scalar.Function, args: list[Value]) -> Value:
    if len(args) == 1:
        (only,) = args
        return lambda strand: function(only(strand))
    if len(args) == 2:
        left, right = args
        return lambda strand: function(left(strand), right(strand))
    return lambda strand: function(*[arg(strand) for arg in args])


def _choice(expr: ir.Op, function: scalar.Function, args: list[Value], lazy: bool, is_safe: bool) -> Value:
    """Compile `select`, `and` or `or`, whose later operands are evaluated only in the lanes that need them.

    `lazy` says that those have checks, and `is_safe` that no check of theirs can raise a fault.
    """
    first, *rest = args
    needed_if = (True, False) if expr.name == "select" else (expr.name == "and",)
    is_select = expr.name == "select"

    def overruled(strand: Strand, condition: Any, doubt: Any) -> Any:
        """Evaluate `and` or `or` on a tainted first operand, which is harmless where the second settles the result."""
        outer, lanes = strand.mask, strand.narrowed((condition == needed_if[0]) | (doubt != 0))
        strand.mask = None if lanes.all() else lanes
        second, taint = rest[0](strand), strand.take_taint()
        strand.mask = outer
        if taint is not None:
            strand.add_taint(taint)
        strand.add_taint(doubt * (second == needed_if[0]))
        return function(condition, second)

    def compare_sides(strand: Strand, doubt: Any) -> None:
        """Taint the lanes of a `select` whose condition is tainted, unless it chooses between equal values."""
        outer, strand.mask = strand.mask, strand.narrowed(doubt != 0)
        differ = bits_differ(rest[0](strand), rest[1](strand))
        strand.mask = outer
        strand.add_taint(doubt * differ)

    def value(strand: Strand) -> Any:
        if is_select and not is_safe:
            condition = first(strand)
        else:
            before = strand.take_taint()
            condition, doubt = first(strand), strand.take_taint()
            if doubt is not None and is_select:
                compare_sides(strand, doubt)
            elif doubt is not None:
                condition = overruled(strand, condition, doubt)
            strand.taint = either(before, strand.taint)
            if doubt is not None and not is_select:
                return condition
        if not condition.ndim:
            if is_select:
                return rest[0 if condition else 1](strand)
            return rest[0](strand) if condition == needed_if[0] else condition
        if not (lazy or strand.tainted or strand.block.settings.find_nan):
            return function(condition, *[arg(strand) for arg in rest])
        outer, sides = strand.mask, []
        for arg, wanted in zip(rest, needed_if):
            lanes = condition if wanted else ~condition
            lanes = lanes if outer is None else outer & lanes
            strand.mask = None if lanes.all() else lanes
            sides.append(arg(strand))
        strand.mask = outer
        return function(condition, *sides)

    return value
