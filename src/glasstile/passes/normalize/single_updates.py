"""An update of memory with a fragment's element happens once, as the fragment is one tile for all its threads."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.groups import Place, rewrite_kernel, walk_places
from glasstile.analysis.uniformity import Uniformity
from glasstile.passes.context import Context, kernel_pass


def _is_update(stmt: ir.Stmt, context: Context) -> bool:
    if not isinstance(stmt, ir.Store) or stmt.buffer.scope not in (ir.Scope.SHARED, ir.Scope.GLOBAL):
        return False
    read = ir.roots_read(stmt)
    may_overlap = context.overlapping and stmt.buffer.scope is ir.Scope.GLOBAL
    return stmt.buffer.root in read or (may_overlap and any(each.scope is ir.Scope.GLOBAL for each in read))


def _has_update(body: ir.Body, context: Context) -> bool:
    serial = (stmt for stmt in body if not isinstance(stmt, ir.Parallel))
    return any(
        _is_update(stmt, context) or any(_has_update(each, context) for each in ir.bodies(stmt)) for stmt in serial
    )


def _inputs(stmt: ir.Stmt) -> set[ir.Var | ir.Buffer]:
    return {*ir.roots_read(stmt), *(var for expr in ir.expressions(stmt) for var in expr.vars)}


def _from_fragments(kernel: ir.Kernel) -> set[ir.Var | ir.Buffer]:
    """Return the fragments, and the names and local buffers that are computed from their elements."""
    found: set[ir.Var | ir.Buffer] = {buffer for buffer in kernel.buffers if buffer.scope is ir.Scope.FRAGMENT}
    flows = [stmt for stmt in ir.walk(kernel.body) if not ir.bodies(stmt)]
    while reached := [stmt for stmt in flows if not found.isdisjoint(_inputs(stmt))]:
        for stmt in reached:
            found.update(stmt.defines(), (root for root in ir.roots_written(stmt) if root.scope is ir.Scope.LOCAL))
        flows = [stmt for stmt in flows if stmt not in reached]
    return found


@kernel_pass(needs={"find_roles"})
def update_once(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give one thread an update of shared or global memory that all would make alike, from a fragment's element.

    running[3] += total[0]      ->      for _ in Parallel(1):
                                            running[3] += total[0]
    """
    if not _has_update(kernel.body, context):
        return kernel
    uniformity, from_fragments = Uniformity(kernel.body), _from_fragments(kernel)

    def all_reach(place: Place) -> bool:
        return not any(map(uniformity.diverges, place.parents))

    if not all(all_reach(at) for stmt, at in walk_places(kernel.body, Place.of(kernel)) if isinstance(stmt, ir.Return)):
        return kernel

    def rule(stmt: ir.Stmt, place: Place) -> ir.Stmt | None:
        if isinstance(stmt, ir.Parallel):
            return stmt
        if not _is_update(stmt, context) or place.group.count == 1 or from_fragments.isdisjoint(_inputs(stmt)):
            return None
        if any(map(uniformity.varies, ir.expressions(stmt))) or not all_reach(place):
            return None
        return ir.Parallel((ir.Var("once"),), (1,), (stmt,), loc=stmt.loc)

    return rewrite_kernel(kernel, rule)
