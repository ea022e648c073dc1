"""Which values may differ between the threads of a group."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.dependence import jumps
from glasstile.analysis.groups import Group

MAX_EVEN_TRIPS = 1 << 16  # to reach a barrier in a loop, a thread makes up to this many trips that do nothing
_BLOCK = Group(0, 1 << 30)


def is_static(loop: ir.Parallel) -> bool:
    return all(isinstance(extent, int) for extent in loop.extents)


def has_tile_ops(*body: ir.Stmt) -> bool:
    return any(isinstance(stmt, ir.TileOp | ir.Role) for stmt in ir.walk(body))


def _changed_by_some(body: ir.Body) -> set[ir.Buffer]:
    """The local buffers that a role writes, and that a group with other threads in it reads."""
    groups: dict[tuple[ir.Buffer, bool], set[Group]] = {}

    def visit(body: ir.Body, group: Group) -> None:
        for stmt in body:
            for effect in ir.own_effects(stmt):
                if effect.buffer.scope is ir.Scope.LOCAL:
                    groups.setdefault((effect.buffer.root, effect.mode is ir.Mode.READ), set()).add(group)
            for inner in ir.bodies(stmt):
                visit(inner, Group(stmt.first, stmt.count) if isinstance(stmt, ir.Role) else group)

    visit(body, _BLOCK)
    return {
        root
        for root, _ in groups
        for writers in groups.get((root, False), ())
        for readers in groups.get((root, True), ())
        if writers.overlaps(readers) and not writers.contains(readers)
    }


class Uniformity:
    """A branch or loop that holds a tile operation is uniform by that operation's rule, whatever its condition.

    So is a loop with a barrier of the whole block in each iteration.
    """

    def __init__(self, body: ir.Body) -> None:
        self.vars: set[ir.Var] = {ir.THREAD}
        self.locals: set[ir.Buffer] = _changed_by_some(body)
        known = -1
        while known != len(self.vars) + len(self.locals):
            known = len(self.vars) + len(self.locals)
            self._visit(body, False)

    def varies(self, expr: ir.Expr) -> bool:
        return not self.vars.isdisjoint(expr.vars) or any(buffer.root in self.locals for buffer in expr.buffers)

    def diverges(self, stmt: ir.Stmt) -> bool:
        """Whether threads may take different paths through a branch or a loop."""
        match stmt:
            case ir.If(condition):
                varying = self.varies(condition)
            case ir.For(extent=limit) | ir.While(condition=limit):
                meets = any(isinstance(each, ir.Barrier) and each.count is None for each in stmt.body)
                varying = not meets and (self.varies(limit) or self._leaves_unevenly(stmt.body))
            case _:
                return isinstance(stmt, ir.Parallel)
        return varying and not has_tile_ops(stmt)

    def _leaves_unevenly(self, body: ir.Body) -> bool:
        """A thread that returns does not count, since no barrier waits for it."""
        return any(
            jumps((stmt,)) and (self.varies(stmt.condition) or self._leaves_unevenly(stmt.then + stmt.otherwise))
            for stmt in body
            if isinstance(stmt, ir.If)
        )

    def _visit(self, body: ir.Body, divergent: bool) -> None:
        for stmt in body:
            if nested := ir.bodies(stmt):
                if isinstance(stmt, ir.Parallel):
                    self.vars.update(stmt.vars)
                for inner in nested:
                    self._visit(inner, divergent or self.diverges(stmt))
                continue
            opaque = isinstance(stmt, ir.Atomic | ir.Call)
            varying = opaque or any(map(self.varies, ir.expressions(stmt)))
            if varying:
                self.vars.update(stmt.defines())
            if varying or divergent:
                self.locals.update(root for root in ir.roots_written(stmt) if root.scope is ir.Scope.LOCAL)


def may_split_tile_ops(body: ir.Body) -> bool:
    """Whether threads might break a tile operation's rule: that all of them reach it, with the same operands."""
    if not has_tile_ops(*body):
        return False
    uniformity = Uniformity(body)

    def splits(stmt: ir.Stmt) -> bool:
        matters = has_tile_ops(stmt) or any(isinstance(s, ir.Break | ir.Continue | ir.Return) for s in ir.walk((stmt,)))
        if not matters or isinstance(stmt, ir.Parallel):
            return False
        nested = (each for inner in ir.bodies(stmt) for each in inner)
        return any(map(uniformity.varies, ir.expressions(stmt))) or any(map(splits, nested))

    return any(map(splits, body))


def is_unit(stmt: ir.Stmt) -> bool:
    """A tile operation, or as much per-thread code as can be taken together."""
    return isinstance(stmt, ir.TileOp) or not has_tile_ops(stmt)
