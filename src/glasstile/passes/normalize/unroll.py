"""Short inner loops of tile operations are unrolled, and operations on adjacent parts of a tile are joined.

    for k in range(n):                                                   for k in range(n):
      for half in unrolled(2):                                becomes      gemm(a, b, c)
        gemm(a[:, half * 32 :+ 32], b[half * 32 :+ 32, :], c)

The loop around them is then one straight list of tile operations, which is what the scheduler orders.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import depends, leaves_loop, overwritten, storage, storage_of, writes
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.simplify import simplify_body

_MAX_TRIPS = 16
_MAX_STATEMENTS = 64  # after unrolling


def _uses_engines(stmt: ir.Stmt) -> bool:
    return any(
        isinstance(each, ir.Gemm) or (isinstance(each, ir.Copy) and each.src.buffer.scope is ir.Scope.GLOBAL)
        for each in ir.walk((stmt,))
    )


def _is_inner_step(loop: ir.For) -> bool:
    """Whether it is part of one step of the loop around it. One that loads whole tiles is a pipeline of its own."""
    statements = list(ir.walk(loop.body))
    loads = (each for each in statements if any(root.scope is ir.Scope.GLOBAL for root in ir.roots_read(each)))
    refills = any(root.scope is ir.Scope.SHARED for each in loads for root in overwritten(each))
    return _uses_engines(loop) and not (loop.stages or loop.pins or refills or leaves_loop(loop.body))


def _joined_along(first: ir.Region, second: ir.Region, axis: int, facts: Facts) -> ir.Region | None:
    """One box, if `second` starts where `first` ends along `axis`, and is the same otherwise."""
    axis %= len(first.extents)
    if first.buffer is not second.buffer or not all(isinstance(n, int) for n in (*first.extents, *second.extents)):
        return None
    for dim, (start, other) in enumerate(zip(first.origin, second.origin)):
        gap = first.extents[dim] if dim == axis else 0
        if ir.as_int(facts.simplify(other - start)) != gap or (
            dim != axis and first.extents[dim] != second.extents[dim]
        ):
            return None
    extents = (*first.extents[:axis], first.extents[axis] + second.extents[axis], *first.extents[axis + 1 :])
    return replace(first, extents=extents)


def _joined(first: ir.Stmt, second: ir.Stmt, facts: Facts) -> ir.Stmt | None:
    """One operation that does the work of two neighbours."""
    if type(first) is not type(second) or not isinstance(first, ir.Gemm | ir.Copy):
        return None
    if not storage_of((*ir.expressions(first), *ir.expressions(second))).isdisjoint(writes(first)):
        return None
    if isinstance(first, ir.Gemm) and isinstance(second, ir.Gemm):
        kinds = {(each.c, each.transpose_a, each.transpose_b, each.policy, each.wait) for each in (first, second)}
        apart = first.c.buffer.root not in (first.a.buffer.root, first.b.buffer.root)
        a = _joined_along(first.a, second.a, -2 if first.transpose_a else -1, facts)
        b = _joined_along(first.b, second.b, -1 if first.transpose_b else -2, facts)
        if (
            a
            and b
            and apart
            and len(kinds) == 1
            and first.wait
            and not (first.scales or second.scales)
            and second.clear is ir.FALSE
        ):
            return replace(first, a=a, b=b)
    if isinstance(first, ir.Copy) and isinstance(second, ir.Copy):
        routes = {(each.engine, each.allow_tma, each.adds, each.src.axes, each.dst.axes) for each in (first, second)}
        apart = storage(first.src.buffer) is not storage(first.dst.buffer)
        if apart and len(routes) == 1 and first.engine is ir.Engine.THREADS:
            for source_axis, target_axis in zip(first.src.axes, first.dst.axes):
                src = _joined_along(first.src, second.src, source_axis, facts)
                if src and (dst := _joined_along(first.dst, second.dst, target_axis, facts)):
                    return replace(first, src=src, dst=dst)
    return None


def _is_plain_copy(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Copy) and stmt.engine is ir.Engine.THREADS


def _with_parts_joined(body: ir.Body, facts: Facts) -> ir.Body:
    """A copy may move up past other copies that it is independent of, to join its neighbour."""
    result: list[ir.Stmt] = []
    for stmt in body:
        for position in reversed(range(len(result))):
            earlier = result[position]
            if joined := _joined(earlier, stmt, facts):
                result[position] = joined
                break
            if not (_is_plain_copy(stmt) and _is_plain_copy(earlier)) or depends(stmt, earlier):
                result.append(stmt)
                break
        else:
            result.append(stmt)
    return tuple(result)


@kernel_pass(needs={"simplify"})
def unroll_inner_loops(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Unroll the short loops of copies and products within a loop, and join what then works on adjacent parts."""

    def rule(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if not _uses_engines(stmt):
            return (stmt,)
        if not isinstance(stmt, ir.For):
            return None
        return (stmt if stmt.pins else replace(stmt, body=flattened(stmt.body, place.facts.inside(stmt))),)

    def flattened(body: ir.Body, facts: Facts) -> ir.Body:
        result: list[ir.Stmt] = []
        for stmt in body:
            if ir.bodies(stmt) and _uses_engines(stmt) and not (isinstance(stmt, ir.For) and stmt.pins):
                stmt = ir.with_bodies(
                    stmt, [flattened(b, facts.inside(stmt, n)) for n, b in enumerate(ir.bodies(stmt))]
                )
            result += unrolled(stmt, facts) if isinstance(stmt, ir.For) and _is_inner_step(stmt) else (stmt,)
        return _with_parts_joined(tuple(result), facts)

    def unrolled(loop: ir.For, facts: Facts) -> ir.Body:
        trips = ir.as_int(loop.extent)
        if trips is None or trips > _MAX_TRIPS or trips * len(list(ir.walk(loop.body))) > _MAX_STATEMENTS:
            message = f"this inner loop stays a loop: only one of at most {_MAX_TRIPS} short iterations is unrolled"
            remark("unroll", "not-unrolled", message, loop.loc)
            return (loop,)
        copies = (ir.iteration(loop, loop.body, ir.Const(index, loop.var.dtype)) for index in range(trips))
        return simplify_body(tuple(stmt for each in copies for stmt in each), facts)

    return rewrite_kernel(kernel, rule) if kernel.implicit_barriers else kernel
