"""What the rules for a loop of products ask about its body, which is one *step*."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from glasstile import ir
from glasstile.analysis.groups import rewrite_kernel


def steps(kernel: ir.Kernel) -> Iterator[ir.For]:
    """Yield the loops that have both a product and a parallel loop in their own body."""
    for loop in (each for each in ir.walk(kernel.body) if isinstance(each, ir.For) and not each.pins):
        if all(any(isinstance(stmt, kind) for stmt in loop.body) for kind in (ir.Gemm, ir.Parallel)):
            yield loop


def fixed_roots(kernel: ir.Kernel) -> set[ir.Buffer]:
    """Return the roots that have a view, or a layout of the user's."""
    viewed = {each.root for each in kernel.buffers if each.base or each.layout is not None}
    return viewed | {buffer.root for buffer, _ in kernel.layout_hints}


def sums_of(loop: ir.For) -> set[ir.Buffer]:
    """Return the accumulators of a step's products."""
    return {each.c.buffer for each in loop.body if isinstance(each, ir.Gemm)}


def own_loads(loop: ir.Parallel) -> set[ir.Buffer]:
    """Return the buffers of which each iteration reads its own element."""
    return {each.buffer for each in ir.all_effects(loop) if each.mode is ir.Mode.READ and each.origin == loop.vars}


def is_elementwise(loop: ir.Stmt) -> bool:
    """Whether it only gives values to whole fragments, of which each iteration touches its own element alone."""
    if not isinstance(loop, ir.Parallel) or loop.layout is not None:
        return False
    if not all(isinstance(each, ir.Let | ir.Store) for each in loop.body):
        return False
    written = ir.roots_written(loop)
    if not written or any(each.scope is not ir.Scope.FRAGMENT or each.shape != loop.extents for each in written):
        return False
    effects = (each for each in ir.all_effects(loop) if each.buffer.root in written)
    return all(each.buffer in written and each.origin == loop.vars for each in effects)


def decodes(loop: ir.Parallel) -> bool:
    """Whether it stores values that it computes from a tile or a tensor of integers, other than by indexing."""
    values = (stmt.value for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Let | ir.Store))
    loads = ir.loads(*values)
    data = set(loads).difference(ir.loads(*(index for each in loads for index in each.indices)))
    return any(each.dtype.is_integer and len(each.vars.intersection(loop.vars)) > 1 for each in data)


def has_free_steps(kernel: ir.Kernel) -> bool:
    """Whether it has steps, and leaves their order to the compiler."""
    by_hand = any(isinstance(stmt, ir.Role | ir.WaitGemm) for stmt in ir.walk(kernel.body))
    return not by_hand and kernel.implicit_barriers and any(steps(kernel))


def each_step(kernel: ir.Kernel, change: Callable[[ir.For], ir.For]) -> ir.Kernel:
    new: dict[ir.Stmt, ir.For] = {each: loop for each in steps(kernel) if (loop := change(each)) is not each}
    return rewrite_kernel(kernel, lambda stmt, _: new.get(stmt)) if new else kernel
