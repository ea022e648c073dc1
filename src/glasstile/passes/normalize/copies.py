"""A parallel loop that only moves a box between a tensor and shared memory becomes a copy, which TMA can make.

    for i, j in parallel(64, 32):
      a[i, j] = select(row + i < m, A[row + i, k + j], 0)     becomes     copy(A[row :+ 64, k :+ 32], a)

A guard that repeats the tensor's edge goes, since loads past it give zero and stores are dropped. A loop that fills
several tiles is split, and a gather of a few pages becomes one copy for each page.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import reads, storage, writes
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.analysis.uniformity import Uniformity
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.simplify import inline_lets

_MOST_PIECES = 16  # each is an instruction of the producer, and a load from the table
_LEAST_PIECE_BYTES = 1024  # eight rows of 128 bytes, which is the period of the widest swizzle


def _is_safe(expr: ir.Expr, facts: Facts) -> bool:
    """Whether every element that it reads may be read in every iteration."""
    return all(
        _has_edges(load.buffer)
        or facts.prove(ir.all_of([(at >= 0) & (at < size) for at, size in zip(load.indices, load.buffer.shape)]))
        for load in ir.loads(expr)
    )


def _has_edges(buffer: ir.Buffer) -> bool:
    return buffer.scope is ir.Scope.GLOBAL and not buffer.physical


def _beyond_edges(condition: ir.Expr, element: ir.Load, facts: Facts) -> ir.Expr:
    """`condition`, less the parts that fail only where `element` lies outside its tensor."""
    if not all(map(_has_edges, element.buffers)):
        return condition
    edges = [edge for at, size in zip(element.indices, element.buffer.shape) for edge in (at < 0, at >= size)]
    parts = ir.conjuncts(facts.simplify(condition))
    kept = [part for part in parts if part.buffers or not any(map(facts.given(~part).prove, edges))]
    return ir.all_of(kept) if len(kept) < len(parts) else condition


def _uncast(value: ir.Expr) -> ir.Expr:
    return value.args[0] if isinstance(value, ir.Op) and value.name == "cast" else value


def _is_zero(value: ir.Expr) -> bool:
    return value is ir.Const(0, value.dtype)


def _unguarded(stmt: ir.Stmt, facts: Facts) -> ir.Stmt:
    """A store without the conditions that only repeat a tensor's edge, if it then has none."""
    match stmt:
        case ir.If(condition, (ir.Store() as store,), ()) if _is_safe(store.value, facts):
            element = ir.Load(store.buffer, store.indices)
            if _beyond_edges(condition, element, facts) is ir.TRUE:
                return store
        case ir.Store(value=value) if isinstance(choice := _uncast(value), ir.Op) and choice.name == "select":
            condition, then, otherwise = choice.args
            condition, then, otherwise = (~condition, otherwise, then) if _is_zero(then) else choice.args
            if isinstance(load := _uncast(then), ir.Load) and _is_zero(otherwise):
                zero_outside = load.buffer.safe_value is None and load.buffer.root.safe_value is None
                if zero_outside and _beyond_edges(condition, load, facts) is ir.TRUE:
                    return replace(stmt, value=ir.cast(then, value.dtype))
    return stmt


def _moved(stmt: ir.Stmt) -> tuple[ir.Load, ir.Load] | None:
    """The source and the target of a store that only moves an element between a tensor and shared memory."""
    if not isinstance(stmt, ir.Store) or not isinstance(source := _uncast(stmt.value), ir.Load):
        return None
    crosses = {source.buffer.scope, stmt.buffer.scope} == {ir.Scope.GLOBAL, ir.Scope.SHARED}
    return (source, ir.Load(stmt.buffer, stmt.indices)) if crosses else None


def _with_digits(
    extents: dict[ir.Var, int], sides: tuple[ir.Expr, ...], facts: Facts
) -> tuple[dict[ir.Var, int], tuple[ir.Expr, ...]]:
    """Split each variable that an index divides by a constant into its quotient and its remainder."""
    for expr in ir.subexpressions(*sides):
        match expr:
            case ir.Op("floordiv" | "floormod", (value, ir.Const(radix))) if radix > 1:
                var = next((v for v, n in extents.items() if v in value.vars and n > radix and n % radix == 0), None)
                if var is not None:
                    high = ir.Var(var.name, var.dtype)
                    extents = {**extents, high: extents[var] // radix, var: radix}
                    inside = facts.ranging(*extents.items())
                    sides = tuple(map(inside.simplify, ir.substitute(sides, {var: high * radix + var})))
                    return _with_digits(extents, sides, facts)
    return extents, sides


def _counted(element: ir.Expr, variables: list[ir.Var], facts: Facts) -> dict[ir.Var, int]:
    """For each variable that counts in steps of 1 along one dimension of an access, that dimension."""
    found = {}
    for var in variables:
        dims = [dim for dim, index in enumerate(element.args) if var in index.vars]
        if len(dims) == 1 and var not in facts.simplify(element.args[dims[0]] - var).vars:
            found[var] = dims[0]
    return found


def _as_copies(loop: ir.Parallel, store: ir.Stmt, facts: Facts, uniformity: Uniformity, tma: bool) -> ir.Body | str:
    """The copies that do the work of one store of a loop, or why there are none."""
    if (moved := _moved(store)) is None:
        return "it does more than move elements"
    extents = {var: extent for var, extent in zip(loop.vars, loop.dims)}
    extents, sides = _with_digits(extents, moved, facts)
    inside, variables = facts.ranging(*extents.items()), [var for var, extent in extents.items() if extent > 1]
    source_dims, target_dims = (_counted(side, variables, inside) for side in sides)
    axes = sorted((var for var in variables if var in source_dims and var in target_dims), key=target_dims.__getitem__)
    if any(dims[a] >= dims[b] for dims in (source_dims, target_dims) for a, b in itertools.pairwise(axes)):
        return "its indices transpose the tile"
    pieces = [var for var in variables if var not in axes]
    if not axes or any(var not in sides[1].vars for var in pieces):
        return "its indices do not count along a box"
    count, piece_bytes = (
        math.prod(extents[v] for v in pieces),
        math.prod(extents[v] for v in axes) * moved[1].dtype.bytes,
    )
    is_load = moved[0].buffer.scope is ir.Scope.GLOBAL
    if pieces and not (tma and is_load and count <= _MOST_PIECES and piece_bytes >= _LEAST_PIECE_BYTES):
        return f"it moves {count} separate pieces of {piece_bytes} bytes"
    copies = []
    for position in itertools.product(*(range(extents[var]) for var in pieces)):
        at = {var: ir.Const(0, var.dtype) for var in extents} | {
            v: ir.Const(n, v.dtype) for v, n in zip(pieces, position)
        }
        regions = []
        for element, side, dims in zip(moved, sides, (source_dims, target_dims)):
            origin = tuple(facts.simplify(index) for index in ir.substitute(side.args, at))
            lengths = {dims[var]: extents[var] for var in axes}
            if any(map(uniformity.varies, origin)) or not all(
                _has_edges(b) or b.scope is ir.Scope.LOCAL for index in origin for b in index.buffers
            ):
                return "its indices differ between threads, or come from a tile"
            regions.append(ir.Region(element.buffer, origin, tuple(lengths.get(d, 1) for d in range(len(origin)))))
        copies.append(ir.Copy(regions[0], regions[1], loc=store.loc))
    return tuple(copies)


def _is_load(stmt: ir.Stmt) -> bool:
    if not isinstance(stmt, ir.Store) or stmt.buffer.scope is not ir.Scope.SHARED:
        return False
    return any(buffer.scope is ir.Scope.GLOBAL for buffer in stmt.value.buffers)


@kernel_pass(needs={"merge_stores"}, before={"plan_products"})
def recognize_copies(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Turn element-wise loads and stores into copies, in kernels that have a product or a pipelined loop."""
    overlaps = (isinstance(s, ir.Gemm) or (isinstance(s, ir.For) and s.stages) for s in ir.walk(kernel.body))
    candidates = {
        stmt
        for stmt in ir.walk(kernel.body)
        if isinstance(stmt, ir.Parallel) and stmt.layout is None and stmt.vector is None and not stmt.asynchronous
        if all(isinstance(extent, int) for extent in stmt.extents)
        if any(each.scope is not ir.Scope.FRAGMENT for each in writes(stmt))
    }
    if not candidates or not kernel.implicit_barriers or not any(overlaps):
        return kernel
    uniformity, tma = Uniformity(kernel.body), context.chip.has("tma") and context.options.tma

    def rule(loop: ir.Stmt, place: Place) -> ir.Body | None:
        if loop not in candidates or not isinstance(loop, ir.Parallel):
            return None
        inside, written = place.facts.inside(loop), writes(loop)
        steady = frozenset(root for root in ir.roots_read(loop) if storage(root) not in written)
        body = tuple(_unguarded(stmt, inside) for stmt in _with_loads_inlined(inline_lets(loop.body, steady), written))
        if not all(isinstance(stmt, ir.Store) for stmt in body):
            return None
        separable = len(written) == len(body) and written.isdisjoint(reads(*body))
        if not separable or not any(_moved(stmt) or _is_load(stmt) for stmt in body):
            return (replace(loop, body=body),) if any(isinstance(each, ir.If) for each in loop.body) else None
        result: list[ir.Stmt] = []
        for store in body:
            copies = _as_copies(loop, store, place.facts, uniformity, tma)
            if isinstance(copies, str):
                if tma and _is_load(store) and any(isinstance(each, ir.For) for each in place.parents):
                    remark("copy", "not-a-copy", f"TMA cannot make this load: {copies}", store.loc)
                copies = ir.with_fresh_vars((replace(loop, body=(store,)),))
            result += copies
        return tuple(result)

    return rewrite_kernel(kernel, rule)


def _with_loads_inlined(body: ir.Body, written: set[ir.Buffer]) -> ir.Body:
    """`x = A[i]; a[i] = x` as one store, where the name has one use and no store of the loop changes its value."""
    for position, stmt in enumerate(body):
        if isinstance(stmt, ir.Let) and written.isdisjoint(reads(stmt)):
            later = body[position + 1 :]
            match [each for each in later if stmt.var in ir.free_vars((each,))]:
                case [ir.Store(value=value)] if _uncast(value) is stmt.var:
                    return _with_loads_inlined(body[:position] + ir.substitute(later, {stmt.var: stmt.value}), written)
    return body
