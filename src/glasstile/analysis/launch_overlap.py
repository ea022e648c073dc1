"""What a launch touches in global memory, as far as another launch that overlaps it is concerned."""

from __future__ import annotations

from collections.abc import Iterator

from glasstile import ir
from glasstile.isa.nvidia.copies import PrefetchTensorMap, PrefetchToL2, TmaLoad, TmaPrefetch
from glasstile.isa.nvidia.dependent_launch import WaitForLaunch


def tensors_touched(stmt: ir.Stmt, kernel: ir.Kernel) -> dict[ir.Buffer, bool]:
    """Return the tensors that a statement itself names or reaches by TMA, each with whether it may write it."""
    if ir.is_call(stmt, PrefetchTensorMap, PrefetchToL2, TmaPrefetch):
        return {}
    alone = ir.map_bodies(stmt, lambda _: ())
    written, used = ir.roots_written(alone), {var for each in ir.expressions(stmt) for var in each.vars}
    named = {each.root: each.root in written for each in ir.buffers_in((alone,)) if each.scope is ir.Scope.GLOBAL}
    return named | {each.buffer.root: not ir.is_call(stmt, TmaLoad) for each in kernel.tensor_maps if each.var in used}


def ahead_of_wait(body: ir.Body) -> Iterator[ir.Stmt]:
    """Yield the statements that a thread may reach before it has waited for the launch ahead."""
    for stmt in body:
        if ir.is_call(stmt, WaitForLaunch):
            return
        yield stmt
        for inner in ir.bodies(stmt):
            yield from ahead_of_wait(inner)
