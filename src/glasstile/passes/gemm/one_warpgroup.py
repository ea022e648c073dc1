"""Scores too narrow to divide are computed by one warpgroup, while all of them share the output.

With 64 rows, as in MLA decoding, warpgroups can only divide a product by columns, and each then reads all of A from
shared memory. Below 64 columns each, those reads take longer than the product. So the first warpgroup takes the scores
and their softmax whole, and passes the weights and the rows' factors through shared memory:

    gemm(q, k, score)                   role 0..127:
    softmax(score, shrink)       ->         gemm(q, k, score); softmax(score, shrink)
    mix *= shrink                           shrink_shared = shrink; weight = score
    weight = score                      mix *= shrink_shared
    gemm(weight, v, mix)                gemm(weight, v, mix)

`with_narrow_products_whole` chooses the tilings, layout inference keeps what follows from the scores in the same
threads, and `gather_warpgroup_steps` makes the role.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import depends, is_pinned
from glasstile.analysis.groups import Group, Place, walk_places
from glasstile.analysis.resources import budget_for, free_shared_bytes
from glasstile.diagnostics import remark
from glasstile.isa.chips import WARPGROUP
from glasstile.isa.nvidia import wgmma
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.gemm.plan import Tiling, warpgroup_atom

_FIRST = Group(0, WARPGROUP)
_FULL_RATE_COLUMNS = 64  # from which a wgmma takes as long as shared memory does to deliver both of its operands
_SPARE_REGISTERS = 64  # beside the accumulators, for the weights, the rows' statistics and addresses

Tilings = dict[tuple[ir.Gemm, Group], Tiling]


def _is_narrow(gemm: ir.Gemm, tiling: Tiling) -> bool:
    in_shared = all(each.buffer.scope is ir.Scope.SHARED for each in (gemm.a, gemm.b))
    by_columns = tiling.atom.kind == "wgmma" and not tiling.swapped and tiling.grid[0] == 1 < tiling.grid[1]
    fits_one = tiling.mnk[1] in wgmma.column_counts(gemm.a.buffer.dtype) and gemm.c.buffer.root.layout is None
    # A tile with k as its last dimension can be read any number of rows at a time.
    return in_shared and by_columns and fits_one and gemm.transpose_b and tiling.share[1] < _FULL_RATE_COLUMNS


def _could_rotate(
    loop: ir.For, scores: list[ir.Gemm], others: list[ir.Gemm], kernel: ir.Kernel, context: Context
) -> bool:
    """Whether the tiles have the slots for the softmax to run beside a product, which gains more."""
    keys, values = ({each.b.buffer.root for each in products} for products in (scores, others))
    slots = 2 if keys.isdisjoint(values) else 3
    more_bytes = (slots - loop.stages) * sum(root.size_bytes for root in keys | values)
    return (loop.stages >= slots or not loop.asked) and more_bytes <= free_shared_bytes(kernel, context.chip)


def with_narrow_products_whole(tilings: Tilings, kernel: ir.Kernel, context: Context) -> Tilings:
    """Return `tilings`, with the first warpgroup alone on each narrow result whose rows a pipelined loop reduces."""
    narrow = [gemm for (gemm, _), tiling in tilings.items() if _is_narrow(gemm, tiling)]
    if not narrow or not context.options.whole_scores or not kernel.implicit_barriers:
        return tilings
    places = dict(walk_places(kernel.body, Place.of(kernel)))
    if any(isinstance(stmt, ir.Role | ir.WaitGemm) or (isinstance(stmt, ir.Gemm) and not stmt.wait) for stmt in places):
        return tilings
    result, block = dict(tilings), Place.of(kernel).group
    for score in dict.fromkeys(gemm.c.buffer for gemm in narrow):
        products = [gemm for gemm, _ in tilings if gemm.c.buffer.root is score.root]
        loop = next((each for each in reversed(places[products[0]].parents) if isinstance(each, ir.For)), None)
        if (
            loop is None
            or loop.pins
            or not set(products) <= set(narrow).intersection(inside := list(ir.walk(loop.body)))
        ):
            continue
        others = [gemm for gemm, _ in tilings if gemm in inside and gemm not in narrow]
        reduced = any(isinstance(stmt, ir.Reduce) and stmt.src.buffer is score and stmt.dim == 1 for stmt in inside)
        if not others or not reduced or _could_rotate(loop, products, others, kernel, context):
            continue
        for gemm in products:
            atom = warpgroup_atom(gemm.a.buffer.dtype, gemm.b.buffer.dtype, gemm.mnk[1])
            result[gemm, block] = Tiling(atom, gemm.mnk, (1, 1), _FIRST)
        sums = {gemm.c.buffer: tiling.result.slots for (gemm, _), tiling in result.items() if gemm in inside}
        if (
            sum(sums.values()) + _SPARE_REGISTERS
            > budget_for(kernel.threads, kernel.min_blocks, context.chip).registers
        ):
            result |= {(gemm, block): tilings[gemm, block] for gemm in products}
            continue
        message = f"one warpgroup computes all of `{score.name}`, since its share would be too narrow for wgmma"
        remark("gemm", "whole-scores", message, products[0].loc)
    return result


def _is_of_first(stmt: ir.Stmt) -> bool:
    """Whether only the first warpgroup has anything to do in a statement."""
    if isinstance(stmt, ir.If):
        arms = (*stmt.then, *stmt.otherwise)
        return bool(arms) and not stmt.condition.buffers and all(map(_is_of_first, arms))
    layout = stmt.plan.c if isinstance(stmt, ir.Gemm) else stmt.layout if isinstance(stmt, ir.Parallel) else None
    return layout is not None and Group(layout.first, layout.threads) == _FIRST


def _multiplies(stmt: ir.Stmt) -> bool:
    return any(isinstance(each, ir.Gemm) for each in ir.walk((stmt,)))


def _gathered(body: ir.Body) -> ir.Body:
    """Join the first warpgroup's statements into as few roles as the dependences allow.

    Products get roles of their own, so that no barrier or release that the arithmetic needs holds them up.
    """
    result: list[ir.Stmt] = []
    own: list[ir.Stmt] = []  # the role so far
    after: list[ir.Stmt] = []  # the block's statements that must follow it

    def passes(stmt: ir.Stmt, earlier: list[ir.Stmt]) -> bool:
        return not any(is_pinned(stmt) or is_pinned(each) or depends(stmt, each) for each in earlier)

    def close() -> None:
        result.extend((*(ir.Role(*_FIRST, tuple(own), implicit=True, loc=first.loc) for first in own[:1]), *after))
        own.clear()
        after.clear()

    for stmt in body:
        if _is_of_first(stmt):
            if not passes(stmt, after) or any(_multiplies(each) != _multiplies(stmt) for each in own[-1:]):
                close()
            own.append(stmt)
        else:
            stmt = stmt if isinstance(stmt, ir.Parallel) else ir.map_bodies(stmt, _gathered)
            (result if passes(stmt, own + after) else after).append(stmt)
    close()
    return tuple(result)


@kernel_pass(needs={"expand_reductions"}, before={"schedule_loops"})
def gather_warpgroup_steps(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Where one warpgroup computes a product for the block, make a role of it and of the arithmetic on its result."""
    statements = list(ir.walk(kernel.body)) if kernel.threads > WARPGROUP else []
    alone = any(isinstance(stmt, ir.Gemm) and _is_of_first(stmt) for stmt in statements)
    if not alone or any(isinstance(stmt, ir.Role) for stmt in statements):
        return kernel
    return replace(kernel, body=_gathered(kernel.body))
