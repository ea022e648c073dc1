"""Where one warpgroup computes the scores and two share the output, the second adds its half a step late.

That product then runs beside the next step's softmax, for which the tensor cores would otherwise stand idle. A tile
that is both keys and values is cut into the two warpgroups' halves, with a ring each, so that two slots are enough:

    first warpgroup                             second warpgroup
    mix[:, left] += weight @ left[t - 1]
    score = q @ left[t]; release(left[t - 1])
    score += q @ right[t]
    barrier                                     barrier
    softmax(score)                              mix[:, right] += weight @ right[t - 1]; release(right[t - 1])
    weight = score

`with_outputs_in_halves` cuts the tile and the products, and `staggered_schedule` orders the loop.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import in_memory, is_pinned, touches, writes
from glasstile.analysis.groups import Group
from glasstile.analysis.products import is_async_mma
from glasstile.diagnostics import remark
from glasstile.isa.chips import WARPGROUP
from glasstile.layout import Swizzled
from glasstile.passes.context import Context
from glasstile.passes.gemm.halves import half_of
from glasstile.passes.gemm.plan import MmaPlan
from glasstile.passes.schedule.model.steps import Acquire, LoopSchedule, Phase, Release, Step
from glasstile.passes.schedule.ordering.overlap import LoopBody
from glasstile.passes.tile_opts.tiles import temporary

_FIRST, _SECOND = Group(0, WARPGROUP), Group(WARPGROUP, WARPGROUP)


def _alone(product: ir.Gemm) -> ir.Role:
    group = product.plan.tiling.group
    return ir.Role(group.first, group.count, (product,), implicit=True, loc=product.loc)


def _products_of(stmt: ir.Stmt, group: Group) -> list[ir.Gemm]:
    """Return the body of an implicit role of `group` that only multiplies, and nothing for any other statement."""
    if not isinstance(stmt, ir.Role) or not stmt.implicit or (stmt.first, stmt.count) != group:
        return []
    products = [each for each in stmt.body if is_async_mma(each)]
    return products if len(products) == len(stmt.body) else []


def _is_shared_by_columns(output: ir.Gemm) -> bool:
    """Whether two warpgroups each multiply all of A by half of the columns of a whole tile."""
    tiling, tile = output.plan.tiling, output.b.buffer
    if output.plan.kind != "wgmma" or output.plan.swapped or output.sparse or output.transpose_b:
        return False
    whole = output.b.is_whole and output.c.is_whole and tile.base is None and len(tile.shape) == 2
    halved = tiling.grid == (1, 2) and 2 * tiling.share[1] == tiling.mnk[1] and output.a.buffer.root is not tile
    if not (whole and halved and isinstance(tile.layout, Swizzled)):
        return False
    return tiling.share[1] % max(tile.layout.panel_columns, tiling.atom.mnk[2]) == 0


def _sum_over_tile(scores: Sequence[ir.Gemm], tile: ir.Buffer) -> bool:
    """Whether the products are the terms of one sum, of which exactly one has all of `tile` as its keys."""
    keyed = [each for each in scores if tile in touches(each)]
    if len(keyed) != 1 or any(each.c != scores[0].c or each.clear is not ir.FALSE for each in scores[1:]):
        return False
    (product,) = keyed
    plain = not (product.transpose_a or product.sparse or product.plan.a or product.a.buffer.root is tile)
    return plain and product.transpose_b and product.b == ir.Region.whole(tile)


def _with_stores_apart(stmt: ir.Stmt) -> ir.Body:
    """Cut a role before its first store to memory, so that the barrier for that store follows its arithmetic."""
    if not isinstance(stmt, ir.Role):
        return (stmt,)
    at = next((at for at, each in enumerate(stmt.body) if any(map(in_memory, writes(each)))), 0)
    return tuple(replace(stmt, body=part) for part in (stmt.body[:at], stmt.body[at:]) if part)


def _in_halves(loop: ir.For, kernel: ir.Kernel, produced: Collection[ir.Buffer]) -> ir.For | None:
    *earlier, output = loop.body
    multiplying = [stmt for stmt in earlier if any(isinstance(each, ir.Gemm) for each in ir.walk((stmt,)))]
    if not isinstance(output, ir.Gemm) or not _is_shared_by_columns(output) or len(multiplying) != 1:
        return None
    tile, scores = output.b.buffer, _products_of(multiplying[0], _FIRST)
    if tile not in produced or not _sum_over_tile(scores, tile) or any(map(is_pinned, loop.body)):
        return None
    load, *users = (s for s in ir.walk(kernel.body) if any(each.buffer.root is tile for each in ir.own_effects(s)))
    if not isinstance(load, ir.Copy) or load not in earlier or load.dst != output.b or load.window or len(users) != 2:
        return None
    if load.unpacks or load.src.axes[-1] != len(load.src.origin) - 1:
        return None
    shape = tile.dims[0], tile.dims[1] // 2
    layout = replace(tile.layout, shape=shape)
    halves = [ir.Region.whole(temporary(tile, name, tile.scope, shape, layout)) for name in ("left", "right")]

    def load_of(half: int) -> ir.Copy:
        """The right half's slot is free for only half of a step, too short for a load from memory."""
        return replace(load, src=half_of(load.src, -1, half), dst=halves[half], prefetched=half == 1)

    def scores_of(product: ir.Gemm, half: int) -> ir.Gemm:
        rows, columns, depth = product.mnk
        plan = MmaPlan.tiled(replace(product.plan.tiling, mnk=(rows, columns, depth // 2)), False, False)
        clear = ir.FALSE if half else product.clear
        return replace(product, a=half_of(product.a, -1, half), b=halves[half], clear=clear, plan=plan)

    def output_of(half: int, group: Group) -> ir.Gemm:
        rows, columns, depth = output.mnk
        tiling = replace(output.plan.tiling, mnk=(rows, columns // 2, depth), grid=(1, 1), group=group)
        plan = MmaPlan.tiled(tiling, bool(output.plan.a), False)
        return replace(output, b=halves[half], c=half_of(output.c, -1, half), plan=plan)

    body: list[ir.Stmt] = []
    for stmt in earlier:
        if stmt is load:
            body += (load_of(0), load_of(1))
        elif stmt is multiplying[0]:  # the right half comes last, since its slot is refilled last
            body += (_alone(scores_of(each, 0) if each in users else each) for each in scores)
            body += (_alone(scores_of(each, 1)) for each in scores if each in users)
        else:
            body += _with_stores_apart(stmt)
    return replace(loop, body=(*body, _alone(output_of(0, _FIRST)), _alone(output_of(1, _SECOND))))


def with_outputs_in_halves(kernel: ir.Kernel, produced: Collection[ir.Buffer], context: Context) -> ir.Kernel:
    """Cut each loop that can be staggered. A producer loads the tiles in `produced` by TMA."""
    options = context.options
    if not (options.stagger_outputs and options.overlap_products) or kernel.threads != 2 * WARPGROUP:
        return kernel

    def cut(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.For) and stmt.stages > 1 and stmt.body and not stmt.pins:
            return _in_halves(stmt, kernel, produced) or stmt
        return stmt

    return replace(kernel, body=ir.rewrite(kernel.body, cut))


def staggered_schedule(body: LoopBody) -> LoopSchedule | None:
    """Return the schedule of a loop that `with_outputs_in_halves` has cut, if its slots and dependences allow it.

    The first warpgroup's products leave their roles, so that they stay in flight. `with_products_in_roles` ends that.
    """
    steps, positions = body.steps, range(len(body.steps))
    firsts, seconds = ([at for at in positions if _products_of(steps[at], group)] for group in (_FIRST, _SECOND))
    depths = [stmt.channel.depth for stmt in steps if isinstance(stmt, Acquire)]
    if len(seconds) != 1 or body.early or body.guards or min(depths, default=0) < 2:
        return None
    (*scores, left), (right,) = firsts, seconds
    softmax = next(at for at in positions[scores[-1] + 1 :] if not isinstance(steps[at], Release))
    late = frozenset(positions[left:])
    sequence = (*positions[left:right], *positions[:softmax], *positions[right:], *positions[softmax:left])
    before = body.orders.predecessors(late)
    if any(not before[at].issubset(sequence[:placed]) for placed, at in enumerate(sequence)):
        return None
    loc = steps[right].loc
    turn = ir.Barrier(reason="the second warpgroup multiplies beside the softmax", ping_pong=True, loc=loc)
    added = [(scores[0], ir.WaitGemm(1, loc=loc)), (scores[-1], turn)]  # the wait frees the left half's slot
    bare = tuple(_products_of(stmt, _FIRST)[0] if at in firsts else stmt for at, stmt in enumerate(steps))
    trip: list[Step] = []
    for at in sequence:
        trip.append(Step(bare[at], int(at in late)))
        trip += (Step(stmt, phases=Phase.STEADY) for after, stmt in added if after == at)
    message = "the second warpgroup adds its half of this product a step late, beside the first one's softmax"
    remark("overlap", "staggered-output", message, loc)
    graph = replace(body.orders.graph, steps=bare)
    return LoopSchedule(body.dependences, tuple(trip), before=body.before, graph=graph, staggered=True)


def with_products_in_roles(expanded: ir.Body) -> ir.Body:
    """Give each product of the first warpgroup in a staggered loop its role again, once the waits are placed."""
    return ir.rewrite(expanded, lambda s: _alone(s) if is_async_mma(s) and s.plan.tiling.group == _FIRST else s)
