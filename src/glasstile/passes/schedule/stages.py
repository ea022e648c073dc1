"""Which loops are pipelined, and with how many stages, where the user has left that open."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.blocks import depends_on_block_order
from glasstile.analysis.cost import load_cycles, total_cycles
from glasstile.analysis.groups import Place, walk_places
from glasstile.analysis.products import is_async_mma
from glasstile.analysis.resources import choose_budget, resident_blocks
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.memory.allocate import plan_shared
from glasstile.passes.schedule.loads.channels import governing_loop, is_scheduled_by_hand
from glasstile.passes.schedule.loads.prefetch import MOST_WAITING_REGISTERS
from glasstile.passes.schedule.model.uses import loaded_root
from glasstile.passes.schedule.ordering.pins import pinned_depth
from glasstile.passes.schedule.roles.shared_budget import may_deepen

_MOST_UNASKED = 4  # stages, which cover a miss in L2
_BARRIER_BYTES = 1024  # ample for the mbarriers and the padding


def _own_statements(body: ir.Body) -> Iterator[ir.Stmt]:
    """Yield the statements of a loop's body, its branches and its unrolled loops, but not of other inner loops."""
    for stmt in body:
        yield stmt
        if isinstance(stmt, ir.If) or (isinstance(stmt, ir.For) and stmt.kind is not ir.LoopKind.SERIAL):
            for inner in ir.bodies(stmt):
                yield from _own_statements(inner)


@kernel_pass(needs={"simplify"}, before={"plan_products"})
def choose_pipelined_loops(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Mark each serial loop of loads and products for pipelining, unless it has `num_stages=0`.

    It gets one stage here, so that the products leave registers for a producer, and more once its needs are known.
    """

    def mark(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.For) or stmt.asked or stmt.kind is not ir.LoopKind.SERIAL:
            return stmt
        own = list(_own_statements(stmt.body))
        wanted = any(isinstance(each, ir.Gemm) for each in own) and any(map(loaded_root, own))
        return replace(stmt, stages=1) if wanted and ir.as_int(stmt.extent) != 1 else stmt

    # Blocks that wait for each other may need to fit on the chip all at once.
    if is_scheduled_by_hand(kernel) or depends_on_block_order(kernel):
        return kernel
    return replace(kernel, body=ir.rewrite(kernel.body, mark))


def tile_depth(loop: ir.For | None, root: ir.Buffer) -> int:
    """The slots that a loop asks for, for a tile that it loads."""
    return 1 if loop is None else (pinned_depth(loop, root) if loop.pins else None) or max(loop.stages, 1)


def tile_depths(kernel: ir.Kernel) -> dict[ir.Buffer, int]:
    """The most slots that any loop asks for, for each tile that is loaded."""
    depths: dict[ir.Buffer, int] = {}
    for stmt, place in walk_places(kernel.body, Place.of(kernel)):
        if place.parallel is None and (root := loaded_root(stmt)) is not None:
            depths[root] = max(depths.get(root, 1), tile_depth(governing_loop(place.parents), root))
    return depths


def _with_stages(kernel: ir.Kernel, loop: ir.For, stages: int) -> ir.Kernel:
    def rule(stmt: ir.Stmt) -> ir.Stmt:
        return replace(stmt, stages=stages) if isinstance(stmt, ir.For) and stmt.var is loop.var else stmt

    return replace(kernel, body=ir.rewrite(kernel.body, rule))


def with_free_stages(kernel: ir.Kernel, produced: Collection[ir.Buffer], context: Context) -> ir.Kernel:
    """Give each loop of one stage as many as hide its loads, as far as that costs no resident block.

    A loop that asked for one gets a second, and only for a producer. `produced` holds the tiles that it loads.
    """
    chip = context.chip
    loops = [each for each in ir.walk(kernel.body) if isinstance(each, ir.For) and each.stages == 1 and not each.pins]
    if not loops:
        return kernel
    base_bytes = plan_shared(kernel, context)[1] + _BARRIER_BYTES * bool(produced)

    def blocks(trial: ir.Kernel, registers: int = 0) -> int:
        in_shared = tile_depths(trial).items() if chip.has("cp.async") else ()
        size_bytes = base_bytes + sum(root.size_bytes * (depth - 1) for root, depth in in_shared)
        if size_bytes > chip.shared_bytes_per_block:
            return 0
        return (
            choose_budget(kernel, size_bytes, chip).blocks
            if produced
            else resident_blocks(kernel, size_bytes, chip, registers)
        )

    for loop in loops:
        own = list(_own_statements(loop.body))
        roots = set(filter(None, map(loaded_root, own)))
        if loop.asked and not (may_deepen(kernel, context) and roots <= set(produced) and any(map(is_async_mma, own))):
            continue
        size_bytes, work = sum(root.size_bytes for root in roots), total_cycles(loop.body, chip)
        hiding = 1 + math.ceil(load_cycles(size_bytes, chip) / max(work.tensor + work.threads, 1))
        most = min(hiding, _MOST_UNASKED) if chip.has("cp.async") and not loop.asked else 2
        waiting = 0 if chip.has("cp.async") else min(size_bytes // (4 * kernel.threads), MOST_WAITING_REGISTERS)
        before = max(blocks(kernel), 1)
        trials = ((count, _with_stages(kernel, loop, count)) for count in range(most, 1, -1))
        stages, kernel = next(((n, trial) for n, trial in trials if blocks(trial, waiting) >= before), (1, kernel))
        if stages > 1 and roots:
            message = f"the loop gets {stages} stages, which cost no resident block"
            remark("pipeline", "more-stages", message, loop.loc)
        elif not loop.asked:
            message = (
                "no load runs ahead, since a second stage would cost a resident block; `num_stages=2` overrules that"
            )
            remark("pipeline", "not-pipelined", message, loop.loc, slow=True)
    return kernel
