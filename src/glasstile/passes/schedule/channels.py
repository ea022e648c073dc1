"""Which loads a producer can run ahead of the rest of the block, and what it must compute to do so."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from glasstile import ir
from glasstile.analysis.dependence import storage
from glasstile.analysis.groups import Place, walk_places
from glasstile.analysis.repeatable import Repeatable
from glasstile.passes.context import Context
from glasstile.passes.lower.tma import why_not_tma
from glasstile.passes.schedule.rings import NO_RING, can_be_ring, keeps_alignment

PRODUCER_THREADS = (32, 128)  # a warp, or a warpgroup that can hand its registers to the consumers


def is_load(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Copy) and stmt.engine is ir.Engine.THREADS and stmt.src.buffer.scope is ir.Scope.GLOBAL


def loaded_root(stmt: ir.Stmt) -> ir.Buffer | None:
    return stmt.dst.buffer.root if isinstance(stmt, ir.Copy) and is_load(stmt) else None


def loaded_within(stmt: ir.Stmt) -> set[ir.Buffer | None]:
    return set(map(loaded_root, ir.walk((stmt,))))


@dataclass
class Channels:
    """`stages` has the shared roots that a producer can fill; `refused` has the pipelined loads that it cannot."""

    stages: dict[ir.Buffer, int] = field(default_factory=dict)
    refused: list[tuple[ir.Stmt, str]] = field(default_factory=list)


def _kernel_obstacle(kernel: ir.Kernel, context: Context) -> str | None:
    if not (context.options.warp_specialize and context.options.tma):
        return "it is switched off"
    if (
        kernel.threads % context.chip.warp_size
        or kernel.threads + min(PRODUCER_THREADS) > context.chip.threads_per_block
    ):
        return f"no warp can be added to a block of {kernel.threads} threads"
    for stmt in ir.walk(kernel.body):
        by_hand = isinstance(stmt, ir.Call) and stmt.instruction.synchronizes
        if by_hand or isinstance(stmt, ir.Role | ir.GridBarrier | ir.Return) or not kernel.implicit_barriers:
            return "the kernel schedules its own threads"
    return None


def _stray_reads(body: ir.Body, filled: frozenset[ir.Buffer], roots: set[ir.Buffer]) -> Iterator[ir.Buffer]:
    """The roots that are read anywhere but after a load in the same body, or loaded again while in use."""
    here: set[ir.Buffer] = set()
    for stmt in body:
        if (root := loaded_root(stmt)) is not None and root in roots:
            yield from {root} & filled
            here.add(root)
        elif isinstance(stmt, ir.TileOp) or not ir.bodies(stmt):
            yield from (ir.roots_read(stmt) & roots) - filled - here
        else:
            yield from ({effect.buffer.root for effect in ir.own_effects(stmt)} & roots) - filled - here
            here -= loaded_within(stmt)
            for inner in ir.bodies(stmt):
                yield from _stray_reads(inner, filled | here, roots)


def _load_obstacle(copy: ir.Copy, place: Place, repeatable: Repeatable, context: Context) -> str | None:
    if not copy.allow_tma:
        return "it asks for no TMA"
    if not copy.dst.is_whole or not keeps_alignment(copy.dst.buffer.root):
        return "it fills only part of its buffer, or a buffer of an odd size"
    if storage(copy.src.buffer) in repeatable.storage:
        return f"the kernel also writes `{copy.src.buffer.name}`"
    if not repeatable.holds(*ir.expressions(copy)) or not all(map(repeatable.controls, place.parents)):
        return "where or whether it loads depends on what the block computes"
    return why_not_tma(copy, place.facts, context)


def find_channels(kernel: ir.Kernel, context: Context) -> Channels:
    """Empty unless some load is in a loop that asks for stages."""
    found = Channels()
    if not context.chip.has("tma"):
        return found
    repeatable, shared_obstacle = Repeatable(kernel), _kernel_obstacle(kernel, context)
    obstacles: dict[ir.Buffer, str] = {}
    pipelined: dict[ir.Stmt, ir.Buffer] = {}
    for stmt, place in walk_places(kernel.body, Place.of(kernel)):
        if isinstance(stmt, ir.Copy) and (root := loaded_root(stmt)) is not None:
            stages = next((each.stages for each in reversed(place.parents) if isinstance(each, ir.For)), 0)
            found.stages[root] = max(found.stages.get(root, 1), stages)
            pipelined.update({stmt: root} if stages else {})
            if obstacle := shared_obstacle or _load_obstacle(stmt, place, repeatable, context):
                obstacles[root] = obstacle
        elif not ir.bodies(stmt):
            obstacles.update({root: f"other lines write `{root.name}` too" for root in ir.roots_written(stmt)})
    for root in _stray_reads(kernel.body, frozenset(), set(found.stages)):
        obstacles.setdefault(root, f"`{root.name}` is read outside the iteration that loads it")
    for root in list(found.stages):
        if root in obstacles or not can_be_ring(root, kernel):
            del found.stages[root]
    found.refused = [(s, obstacles.get(r, NO_RING)) for s, r in pipelined.items() if r not in found.stages]
    if len(found.refused) == len(pipelined):
        found.stages.clear()
    return found


def producer_slice(body: ir.Body, keep: set[ir.Stmt], repeatable: Repeatable) -> ir.Body:
    """The statements in `keep`, with the control flow around them and the values that they need."""
    needed_vars: set[ir.Var] = set()
    needed_locals: set[ir.Buffer] = set()

    def visit(body: ir.Body) -> ir.Body:
        kept = []
        for stmt in reversed(body):
            if stmt not in keep and not isinstance(stmt, ir.Assume):
                if isinstance(stmt, ir.If | ir.For | ir.While):
                    stmt = ir.map_bodies(stmt, visit)
                    if not any(ir.bodies(stmt)):
                        continue
                elif needed_vars.isdisjoint(stmt.defines()) and not (
                    isinstance(stmt, ir.Store) and stmt.buffer.root in needed_locals
                ):
                    continue
            elif isinstance(stmt, ir.Assume) and not repeatable.holds(stmt.condition):
                continue
            kept.append(stmt)
            for expr in ir.expressions(stmt):
                needed_vars.update(expr.vars)
                needed_locals.update(each.root for each in expr.buffers if each.scope is ir.Scope.LOCAL)
        return tuple(reversed(kept))

    known = -1
    while known != len(needed_locals):
        known, sliced = len(needed_locals), visit(body)
    return sliced
