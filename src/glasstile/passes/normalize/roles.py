"""A branch on a range of threads that holds tile operations is a role: only those threads share them."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.analysis.dependence import in_memory, jumps, reads, writes
from glasstile.analysis.groups import Group
from glasstile.analysis.uniformity import has_tile_ops
from glasstile.diagnostics import CompileError
from glasstile.isa.nvidia.sync import MbarrierWait, SetMaxRegisters
from glasstile.passes.context import Context, kernel_pass

_JOIN = "other threads use, in a later branch, the memory of this one"


def _blocks(body: ir.Body) -> bool:
    """Whether the threads may wait here for others, so that a block-wide barrier must not be put among them."""
    return any(
        ir.is_call(stmt, MbarrierWait, SetMaxRegisters) or (isinstance(stmt, ir.Barrier) and stmt.count is not None)
        for stmt in ir.walk(body)
    )


def _runs(mask: Any, first: int) -> list[Group]:
    runs = []
    for chosen, members in itertools.groupby(mask.tolist()):
        count = len(list(members))
        runs += [Group(first, count)] * chosen
        first += count
    return runs


class _Finder:
    def __init__(self, kernel: ir.Kernel, warp_size: int) -> None:
        self.warp_size, self.block = warp_size, Group(0, kernel.threads)
        self.forks: dict[ir.Stmt, tuple[ir.Body, bool]] = {}  # by a barrier after them: roles, and whether they repeat
        self.loops = 0  # around the current statement
        self.values: dict[ir.Var, Any] = {ir.THREAD: np.arange(kernel.threads)}  # of what depends on the thread alone

    def value(self, expr: ir.Expr) -> Any:
        try:
            return ir.evaluate(expr, self.values) if expr.vars <= self.values.keys() else None
        except ir.NotAnIndex:
            return None

    def body(self, body: ir.Body, group: Group) -> ir.Body:
        result: list[ir.Stmt] = []
        for stmt in body:
            if isinstance(stmt, ir.Let) and (value := self.value(stmt.value)) is not None:
                self.values[stmt.var] = value
            if isinstance(stmt, ir.Parallel):
                result.append(stmt)
            elif isinstance(stmt, ir.If) and (roles := self.branch(stmt, group)) is not None:
                result += roles
                if roles and group == self.block and not jumps(roles):
                    result.append(join := ir.Barrier(reason=_JOIN, between=(stmt.loc, stmt.loc), loc=stmt.loc))
                    self.forks[join] = roles, self.loops > 0
            else:
                self.loops += isinstance(stmt, ir.For | ir.While)
                inner = Group(stmt.first, stmt.count) if isinstance(stmt, ir.Role) else group
                result.append(ir.map_bodies(stmt, lambda nested, inner=inner: self.body(nested, inner)))  # type: ignore[misc]
                self.loops -= isinstance(stmt, ir.For | ir.While)
        return tuple(result)

    def branch(self, stmt: ir.If, group: Group) -> ir.Body | None:
        if not has_tile_ops(stmt) and not _blocks((stmt,)):
            return None
        mask, others = np.ones(group.count, bool), []
        for condition in ir.conjuncts(stmt.condition):
            value = self.value(condition)
            if np.ndim(value):
                mask &= value[group.first : group.first + group.count]
            else:
                others.append(condition)
        if mask.all():
            return None
        taken, skipped = _runs(mask, group.first), _runs(~mask, group.first)
        if not has_tile_ops(stmt) and any(bound % self.warp_size for run in taken for bound in run):
            return None
        then = (ir.If(ir.all_of(others), stmt.then, stmt.otherwise, loc=stmt.loc),) if others else stmt.then
        return (*self.roles(taken, then, stmt), *self.roles(skipped, stmt.otherwise, stmt))

    def roles(self, runs: list[Group], body: ir.Body, stmt: ir.If) -> ir.Body:
        if not body:
            return ()
        bodies = [self.body(ir.with_fresh_vars(body) if position else body, run) for position, run in enumerate(runs)]
        shared = [{each.loc for each in ir.walk(inner) if isinstance(each, ir.TileOp)} for inner in bodies]
        for one, other in itertools.combinations(shared, 2):
            if one & other:
                message = "the threads that reach this tile operation are not one range"
                raise CompileError(
                    "divergent_barrier", message, min(one & other), stmt.loc, fix="test a range of thread indices"
                )
        return tuple(ir.Role(run.first, run.count, inner, loc=stmt.loc) for run, inner in zip(runs, bodies))


def _meet(one: ir.Body, other: ir.Body) -> bool:
    """Whether a role of each, which nothing else would order, may meet in memory. Parts of a result do not."""
    for a, b in itertools.product(*([s for s in ir.walk(each) if isinstance(s, ir.Role)] for each in (one, other))):
        mine, theirs = Group(a.first, a.count), Group(b.first, b.count)
        common = (writes(a) & reads(b)) | (writes(b) & reads(a))
        common |= {root for root in writes(a) & writes(b) if root.scope is ir.Scope.SHARED}
        if not mine.contains(theirs) and not theirs.contains(mine) and any(map(in_memory, common)):
            return True
    return False


def _orders_itself(kernel: ir.Kernel, forks: list[ir.Body]) -> bool:
    """Whether threads may wait for others in ways of the user's own, so that a barrier of ours could hang them."""
    spins = any(isinstance(stmt, ir.While) for roles in forks for stmt in ir.walk(roles))
    by_hand = _blocks(kernel.body) or any(isinstance(stmt, ir.Role) for stmt in ir.walk(kernel.body))
    return spins or by_hand or not kernel.implicit_barriers


@kernel_pass(needs={"bind_chip"})
def find_roles(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """The arms of one branch run side by side. One branch follows another, unless the user orders the threads."""
    finder = _Finder(kernel, context.chip.warp_size)
    body, forks = finder.body(kernel.body, finder.block), finder.forks
    if not forks:
        return replace(kernel, body=body)
    by_hand = _orders_itself(kernel, [roles for roles, _ in forks.values()])
    order = list(forks)

    def is_needed(join: ir.Stmt) -> bool:
        roles, repeats = forks[join]
        later = [each for each in order if order.index(each) > order.index(join) or (repeats and forks[each][1])]
        return not by_hand and any(_meet(roles, forks[each][0]) for each in later)

    return replace(kernel, body=ir.rewrite(body, lambda stmt: () if stmt in forks and not is_needed(stmt) else stmt))
