"""Loops whose iterations only add to fragments, so that they may be summed in any grouping."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.dependence import overwritten, touches, users, writes


def _is_carried(root: ir.Buffer, body: ir.Body) -> bool:
    """Whether `body` may read what a root held before it."""
    first, *others = (stmt for stmt in body if root in touches(stmt))
    if root in overwritten(first):
        return False
    if isinstance(first, ir.Store) and not root.shape:
        return root in ir.roots_read(first)
    if others or any(effect.buffer.root is root for effect in ir.own_effects(first)):
        return True
    return any(_is_carried(root, inner) for inner in ir.bodies(first) if root in touches(*inner))


def _only_adds(stmt: ir.Stmt, total: ir.Buffer, step: ir.Var) -> bool:
    """A product may also overwrite the total in the first iteration."""
    match stmt:
        case ir.Gemm(a, b, c) if c.buffer is total and total not in (a.buffer.root, b.buffer.root):
            apart = all(total not in each.buffers for each in ir.expressions(stmt))
            return apart and stmt.clear in (ir.FALSE, ir.eq(step, 0))
        case ir.Store(buffer, indices, ir.Op("add" | "fma" as name, terms)) if buffer is total:
            old = ir.Load(total, indices)
            others = [each for each in (*terms, *indices) if each is not old]
            is_added = terms.count(old) == 1 and (name == "add" or terms[2] is old)
            return is_added and all(each.root is not total for other in others for each in other.buffers)
    return False


def accumulators(loop: ir.For, after: ir.Body) -> list[ir.Buffer] | None:
    """Return the fragments that a loop adds to, or `None` if anything else outlives an iteration.

    `after` is all that follows the loop.
    """
    written, needed, totals = writes(*loop.body), touches(*after), []
    if any(root.scope is ir.Scope.GLOBAL for root in written):
        return None
    for root in (each for each in ir.buffers_in(loop.body) if each in written):
        if root.scope is ir.Scope.FRAGMENT and all(_only_adds(s, root, loop.var) for s in users(root, loop.body)):
            totals.append(root)
        elif root in needed or _is_carried(root, loop.body):
            return None
    return totals
