"""What any thread of a block could compute for itself, such as a producer warp that runs ahead of the others."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.dependence import leaves_loop, storage, writes


class Repeatable:
    """The values that any thread can compute for itself: from indices and from tensors that the kernel only reads.

    With a block index as `apart`, they are those that neighbours along that axis have in common too.
    """

    def __init__(self, kernel: ir.Kernel, *apart: ir.Var) -> None:
        # `vars` and `storage` hold what is not repeatable.
        self.vars: set[ir.Var] = {ir.THREAD, *apart}
        self.storage = {each for each in writes(*kernel.body) if each.scope is not ir.Scope.LOCAL}
        known = -1
        while known != len(self.vars) + len(self.storage):
            known = len(self.vars) + len(self.storage)
            self._visit(kernel.body, True)

    def holds(self, *exprs: ir.Expr) -> bool:
        return all(self.vars.isdisjoint(e.vars) and self.storage.isdisjoint(map(storage, e.buffers)) for e in exprs)

    def controls(self, stmt: ir.Stmt) -> bool:
        """Whether any thread can follow the path through a branch or a loop."""
        match stmt:
            case ir.If(condition):
                return self.holds(condition)
            case ir.For(extent=limit, body=body) | ir.While(condition=limit, body=body):
                return self.holds(limit) and not leaves_loop(body)
        return False

    def _visit(self, body: ir.Body, followed: bool) -> None:
        for stmt in body:
            if nested := ir.bodies(stmt):
                inside = followed and self.controls(stmt)
                self.vars.update(() if inside else ir.loop_vars(stmt))
                for inner in nested:
                    self._visit(inner, inside)
            elif not (followed and isinstance(stmt, ir.Let | ir.Store) and self.holds(*ir.expressions(stmt))):
                self.vars.update(stmt.defines())
                self.storage |= writes(stmt)
