"""Which integer operations of a kernel may overflow on the way to an index or an extent, or divide by zero.

Integers wrap, and a hash relies on that. So only the arithmetic that an index is computed from is checked, back to the
first operation that keeps just some of the bits: `&`, `^`, `%`, a cast to a type that is no wider, or an unsigned `>>`.
A tree of `+`, `-`, `*` and `<<` is checked at its root, where it is right if its exact value fits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from glasstile import ir
from glasstile.analysis.positions import Positions
from glasstile.arith import Facts

_LastStores = dict[ir.Buffer, ir.Stmt]
_KEEPS_MAGNITUDE = (*ir.POLYNOMIAL, "floordiv", "truncdiv", "ceildiv", "min", "max", "abs", "or", "shl", "select")


@dataclass
class IntegerChecks:
    """`exact` has, for each expression that may overflow, the same one in a wider type.

    `divisions` may divide by zero. `sums` are the reductions and scans whose totals an index is computed from.
    """

    exact: dict[ir.Expr, ir.Expr] = field(default_factory=dict)
    divisions: set[ir.Expr] = field(default_factory=set)
    sums: set[ir.Stmt] = field(default_factory=set)

    def covers(self, expr: ir.Expr) -> bool:
        """Whether `expr` or a part of it is checked."""
        if not self.exact and not self.divisions:
            return False
        return any(node in self.exact or node in self.divisions for node in ir.subexpressions(expr))


def drops_high_bits(node: ir.Op) -> bool:
    """Whether an integer result is as good when an operand has wrapped."""
    if not node.dtype.is_integer:
        return False
    if node.name == "bitcast":  # as a value passes through a shuffle
        return not node.args[0].dtype.is_integer
    if node.name == "cast":
        source = node.args[0].dtype
        return source.is_integer and source.bits >= node.dtype.bits and not _narrows_offset(node)
    return node.dtype.kind == "uint" if node.name == "shr" else node.name not in _KEEPS_MAGNITUDE


def _narrows_offset(node: ir.Op) -> bool:
    return node.name == "cast" and (node.args[0].dtype, node.dtype) == (ir.INT64, ir.INT32)


def _may_wrap(expr: ir.Expr, is_shifted_back: bool) -> bool:
    """Whether it may overflow. A left shift that is shifted back extends a sign, and is meant to lose bits."""
    if not isinstance(expr, ir.Op) or not expr.dtype.is_integer or expr.dtype == ir.UINT64:
        return False
    if expr.name == "shl":
        return not is_shifted_back and ir.as_int(expr.args[1]) in range(expr.dtype.bits)
    return expr.name in ir.POLYNOMIAL or _narrows_offset(expr)


def _widened(root: ir.Expr, is_shifted_back: bool) -> tuple[ir.Expr, list[ir.Expr]]:
    """Return the exact value of a tree of wrapping operations, and the tree's leaves.

    For an int64 tree it is a float64, which is near enough to tell a result that is off by 2^64.
    """
    is_long = root.dtype == ir.INT64
    dtype = ir.FLOAT64 if is_long else ir.INT64
    wide: dict[ir.Expr, ir.Expr] = {}
    leaves = []
    for node in ir.subexpressions(
        root, within=lambda e: _may_wrap(e, is_shifted_back) and (e.dtype == ir.INT64) == is_long
    ):
        assert isinstance(node, ir.Op)
        leaves += [arg for arg in node.args if arg not in wide]
        args = [wide[arg] if arg in wide else ir.cast(arg, dtype) for arg in node.args]
        if node.name == "shl":
            wide[node] = args[0] * ir.Const(1 << (ir.as_int(node.args[1]) or 0), dtype)
        else:
            wide[node] = args[0] if node.name == "cast" else ir.op(node.name, *args)
    return wide[root], leaves


def _indices(stmt: ir.Stmt) -> Iterator[ir.Expr]:
    """Yield the statement's indices and addresses, and the extents of its loops and regions."""
    extents = (stmt.extent,) if isinstance(stmt, ir.For) else stmt.extents if isinstance(stmt, ir.Parallel) else ()
    for numbers in (extents, *(part for effect in stmt.effects() for part in (effect.origin, effect.extents))):
        yield from (each for each in numbers or () if isinstance(each, ir.Expr))
    for node in ir.subexpressions(*ir.expressions(stmt), within=lambda each: each.buffers):
        if isinstance(node, ir.Element):
            yield from node.indices
    if isinstance(stmt, ir.Call):
        yield from (
            each for at, each in enumerate(stmt.inputs) if each.dtype == ir.UINT64 and stmt.instruction.modes(at)
        )


def _with_last_stores(body: ir.Body, last: _LastStores) -> Iterator[tuple[ir.Stmt, _LastStores]]:
    """Yield each statement, with the store that each variable is sure to have its value from, where there is one."""
    for stmt in body:
        written = ir.roots_written(stmt)
        unchanged = {root: store for root, store in last.items() if root not in written} if written else last
        yield stmt, unchanged if isinstance(stmt, ir.While) else last
        for nested in ir.bodies(stmt):
            yield from _with_last_stores(nested, unchanged)
        is_variable = isinstance(stmt, ir.Store) and stmt.buffer.scope is ir.Scope.LOCAL
        is_variable = is_variable and all(math.prod(root.dims) == 1 for root in written)
        last = unchanged | dict.fromkeys(written, stmt) if is_variable else unchanged


def _definitions(kernel: ir.Kernel) -> dict[ir.Var | ir.Buffer, list[tuple[Any, ir.Stmt]]]:
    """Return the values, or whole roots, that each name and each of the block's buffers gets, and where."""
    found: dict[ir.Var | ir.Buffer, list[tuple[Any, ir.Stmt]]] = {}
    for stmt in ir.walk(kernel.body):
        match stmt:
            case ir.Let(var, value):
                found[var] = [(value, stmt)]
            case ir.Call(instruction, inputs, (ir.Var() as var,)) if instruction.warp_wide:
                found[var] = [(each, stmt) for each in inputs]
            case ir.Store(buffer, _, value) | ir.Fill(ir.Region(buffer), value):
                found.setdefault(buffer.root, []).append((value, stmt))
            case ir.Copy(src=src, dst=dst) | ir.Reduce(src=src, dst=dst) | ir.Scan(src=src, dst=dst):
                found.setdefault(dst.buffer.root, []).append((src.buffer.root, stmt))
    return {key: each for key, each in found.items() if isinstance(key, ir.Var) or key.scope is not ir.Scope.GLOBAL}


def _index_arithmetic(kernel: ir.Kernel) -> tuple[dict[ir.Expr, ir.Expr], set[ir.Stmt]]:
    """Return each tree that an index is computed from, through names and the block's buffers, with its exact value.

    Return also the sums of tiles that it is computed from.
    """
    definitions, last_stores = _definitions(kernel), dict(_with_last_stores(kernel.body, {}))
    pending: list[tuple[Any, ir.Stmt, bool]] = [(each, stmt, False) for stmt in last_stores for each in _indices(stmt)]
    masks = Positions(kernel.body).in_mask
    for stmt in last_stores:
        pending += [(side, stmt, False) for node in ir.subexpressions(*ir.expressions(stmt)) for side in masks(node)]
    found, seen = {}, set()
    while pending:
        node, stmt, is_shifted_back = item = pending.pop()
        if item in seen or not node.dtype.is_integer:
            continue
        seen.add(item)
        if _may_wrap(node, is_shifted_back):
            found[node], leaves = _widened(node, is_shifted_back)
            pending += [(each, stmt, is_shifted_back) for each in leaves]
        elif isinstance(node, ir.Op) and not drops_high_bits(node):
            pending += [(each, stmt, is_shifted_back or node.name == "shr") for each in node.args]
        else:
            key = node.buffer.root if isinstance(node, ir.Load) else node
            only = last_stores[stmt].get(key)
            pending += [(value, at, is_shifted_back) for value, at in definitions.get(key, ()) if only in (None, at)]
    adding = (stmt for _, stmt, _ in seen if isinstance(stmt, ir.Reduce | ir.Scan) and stmt.op.endswith("sum"))
    return found, {stmt for stmt in adding if (stmt.src.buffer.root, stmt, False) in seen}


def _with_ranges(body: ir.Body, facts: Facts) -> Iterator[tuple[ir.Stmt, Facts]]:
    """Yield each statement, with the ranges of loops and names. Conditions are ignored: they may have overflowed."""
    for stmt in body:
        yield stmt, facts
        for nested in ir.bodies(stmt):
            yield from _with_ranges(nested, facts.inside(stmt) if ir.loop_vars(stmt) else facts)
        facts = facts.after(stmt) if isinstance(stmt, ir.Let) else facts


def integer_checks(kernel: ir.Kernel, scalars: Mapping[ir.Var, Any] | None = None) -> IntegerChecks:
    """Return the operations that ranges do not prove safe: for any arguments, or for these `scalars`."""
    known = {var: ir.Const(value, var.dtype) for var, value in (scalars or {}).items() if var.dtype.is_integer}
    facts = Facts.of(replace(kernel, grid=ir.substitute(kernel.grid, known)))
    facts = facts.given(*(ir.eq(var, value) for var, value in known.items()))
    trees, sums = _index_arithmetic(kernel)
    checks = IntegerChecks(sums=sums)
    for stmt, here in _with_ranges(kernel.body, facts):
        for node in ir.subexpressions(*ir.expressions(stmt)):
            if node in trees:
                low, high = here.interval(here.poly(node if node.dtype == ir.INT64 else trees[node]))
                least, most = ir.finite_range(node.dtype)
                if high > most or (low < least and node.dtype.kind == "int"):
                    checks.exact[node] = trees[node]
            elif isinstance(node, ir.Op) and node.dtype.is_integer and node.name in (*ir.DIVISIONS, "ceildiv", "fmod"):
                low, high = here.bounds(node.args[1])
                if low <= 0 <= high:
                    checks.divisions.add(node)
    return checks
