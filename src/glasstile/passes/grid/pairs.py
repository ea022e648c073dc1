"""Two neighbouring blocks share their `tcgen05` products, so that each loads and holds only half of B.

The scheduler sees a pair as one block, on a chip with half the multiprocessors. So pairs persist, and are put in order,
as blocks are.

    grid (n, m):                                 grid (2 * n, m / 2), in clusters of two, with rank = x % 2:
        copy(A[y, k], a)                             copy(A[2 * y + rank, k], a)
        copy(B[x * 256 :+ 256, k], b)      ->        copy(B[x // 2 * 256 + rank * 128 :+ 128, k], b)
        gemm(a, b, c)                                gemm(a, b, c, paired=True)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.blocks import observes_blocks
from glasstile.analysis.groups import Place, walk_places
from glasstile.analysis.products import MOST_PAIRED_LEAD, is_in_tensor_memory, operand_roots
from glasstile.analysis.repeatable import Repeatable
from glasstile.diagnostics import Location, collect_remarks, remark, repeat_remarks
from glasstile.isa.nvidia.tcgen05 import LANES, MOST_N, PAIR, n_step
from glasstile.layout import Swizzled
from glasstile.passes.context import Context
from glasstile.passes.grid.order import order_blocks
from glasstile.passes.normalize.target import split_promises


class _CannotPair(Exception):
    def __init__(self, reason: str, loc: Location) -> None:
        super().__init__(reason)
        self.loc = loc


def _n_axis(gemm: ir.Gemm) -> int:
    return 0 if gemm.transpose_b else 1


def _check_product(gemm: ir.Gemm) -> None:
    (m, n, _), b = gemm.plan.tiling.atom.mnk, gemm.b.buffer
    if gemm.scales or gemm.a.buffer.scope is not ir.Scope.SHARED:
        raise _CannotPair("this product is block-scaled, or its A is a fragment", gemm.loc)
    step = n_step(PAIR * LANES, b.dtype)
    if m != LANES or n != gemm.mnk[1] or n % step:
        raise _CannotPair(f"that takes tiles of {LANES} rows, and up to {MOST_N} columns in steps of {step}", gemm.loc)
    if b.base is not None or len(b.shape) != 2 or not gemm.b.is_whole or not isinstance(b.layout, Swizzled):
        raise _CannotPair(f"B is only a part or a view of `{b.root.name}`", gemm.loc)


def _check_uses(body: ir.Body, operands: set[ir.Buffer]) -> None:
    """Only the first block waits for the loads. So each must feed a product, for which both wait, and nothing else."""
    loaded: dict[ir.Buffer, ir.Stmt] = {}
    multiplied: set[ir.Buffer] = set()
    for stmt in body:
        used = {effect.buffer.root for effect in ir.own_effects(stmt)} & operands
        is_load = isinstance(stmt, ir.Copy) and stmt.src.buffer.scope is ir.Scope.GLOBAL
        if is_load and used.isdisjoint(loaded):
            loaded |= dict.fromkeys(used, stmt)
        elif isinstance(stmt, ir.Gemm) and used <= loaded.keys():
            multiplied |= used
        elif used:
            name = min(each.name for each in used)
            raise _CannotPair(f"`{name}` is not simply loaded and then multiplied, in each iteration", stmt.loc)
        for inner in ir.bodies(stmt):
            _check_uses(inner, operands)
    for root, load in loaded.items():
        if root not in multiplied:
            raise _CannotPair(f"no product follows this load of `{root.name}`", load.loc)


def _halved_tiles(products: list[ir.Gemm]) -> dict[ir.Buffer, tuple[ir.Buffer, int]]:
    """Return each B's half, and the axis along which it is cut."""
    halves: dict[ir.Buffer, tuple[ir.Buffer, int]] = {}
    for gemm in products:
        b, axis = gemm.b.buffer, _n_axis(gemm)
        shape = tuple(extent // PAIR if at == axis else extent for at, extent in enumerate(b.dims))
        layout = Swizzled.widest(shape, b.dtype.bytes, b.layout.width_bytes)
        if any(each.a.buffer.root is b or (each.b.buffer is b and _n_axis(each) != axis) for each in products):
            raise _CannotPair(f"another product reads `{b.name}` in another way", gemm.loc)
        if layout is None:
            raise _CannotPair(f"half of `{b.name}` is too small for tcgen05 to read", gemm.loc)
        halves[b] = replace(b, shape=shape, layout=layout), axis
    return halves


def _pair_axis(kernel: ir.Kernel, halved: set[ir.Buffer], loc: Location) -> int:
    """Return an axis of the grid along which neighbours make the same products, with the same B."""
    statements = list(walk_places(kernel.body, Place.of(kernel)))
    shared = [
        (stmt, place)
        for stmt, place in statements
        if isinstance(stmt, ir.Gemm) or (isinstance(stmt, ir.Copy) and stmt.dst.buffer.root in halved)
    ]

    def are_alike(axis: int) -> bool:
        common = Repeatable(kernel, ir.BLOCK[axis])
        return all(
            common.holds(*ir.expressions(stmt)) and all(map(common.controls, place.parents)) for stmt, place in shared
        )

    axes = [axis for axis, extent in enumerate(kernel.grid) if ir.as_int(extent) != 1 and are_alike(axis)]
    if not axes:
        raise _CannotPair("no neighbouring blocks make the same products with the same B", loc)
    facts = statements[len(split_promises(kernel.body)[0])][1].facts
    for axis in axes:
        if facts.alignment(kernel.grid[axis]) % PAIR == 0:
            return axis
    raise _CannotPair(f"the grid may have an odd number of blocks along {'xyz'[axes[0]]}", kernel.loc)


def _as_one_block(kernel: ir.Kernel, products: list[ir.Gemm], rank: ir.Var) -> ir.Kernel:
    """Return the kernel with a block for each pair. `rank` tells the two apart."""
    for gemm in products:
        _check_product(gemm)
    if observes_blocks(kernel) or ir.SM_COUNT in kernel.free_vars.union(*(each.vars for each in kernel.grid)):
        raise _CannotPair("the kernel prints, or asks the hardware for its blocks or multiprocessors", kernel.loc)
    _check_uses(kernel.body, operand_roots(kernel))
    halves = _halved_tiles(products)
    axis = _pair_axis(kernel, set(halves), products[0].loc)

    def rule(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Gemm):
            return replace(stmt, b=ir.Region.whole(halves[stmt.b.buffer][0]), paired=True)
        if not isinstance(stmt, ir.Copy) or stmt.dst.buffer.root not in halves:
            return stmt
        if stmt.dst != ir.Region.whole(stmt.dst.buffer.root) or stmt.src.shape != stmt.dst.shape or stmt.window:
            raise _CannotPair(f"this is no plain copy into all of `{stmt.dst.buffer.root.name}`", stmt.loc)
        half, cut = halves[stmt.dst.buffer]
        origin, extents, along = list(stmt.src.origin), list(stmt.src.extents), stmt.src.axes[cut]
        origin[along] += rank * half.dims[cut]
        extents[along] = half.dims[cut]
        return replace(stmt, src=ir.Region(stmt.src.buffer, tuple(origin), tuple(extents)), dst=ir.Region.whole(half))

    promises, body = split_promises(kernel.body)
    body = ir.substitute(ir.rewrite(body, rule), {ir.BLOCK[axis]: ir.BLOCK[axis] * PAIR + rank})
    x, y, z = (extent // PAIR if at == axis else extent for at, extent in enumerate(kernel.grid))
    ranged = ir.Assume((rank >= 0) & (rank < PAIR), loc=kernel.loc)
    hints = tuple(each for each in kernel.layout_hints if each[0] not in halves)
    return replace(kernel, grid=(x, y, z), body=(*promises, ranged, *body), layout_hints=hints, paired=True)


def _check_schedule(scheduled: ir.Kernel, products: list[ir.Gemm]) -> None:
    operands, loc = operand_roots(scheduled), products[0].loc
    writers = [s for s in ir.walk(scheduled.body) if not ir.bodies(s) and not operands.isdisjoint(ir.roots_written(s))]
    barriers = [each.barrier for each in writers if isinstance(each, ir.Copy) and each.barrier is not None]
    if len(barriers) < len(writers):
        raise _CannotPair("no producer warp loads all the operands by TMA", loc)
    stages = max(each.buffer.dims[0] for each in barriers)
    if stages * len(products) > MOST_PAIRED_LEAD:
        raise _CannotPair(f"its products have more than {MOST_PAIRED_LEAD} stages together", loc)


def _as_two_blocks(kernel: ir.Kernel, rank: ir.Var) -> ir.Kernel:
    pairs, (x, y, z) = {ir.SM_COUNT: ir.maximum(ir.SM_COUNT // PAIR, 1)}, kernel.grid
    body = tuple(stmt for stmt in kernel.body if not (isinstance(stmt, ir.Assume) and stmt.condition.vars == {rank}))
    body = ir.substitute(body, {ir.BLOCK[0]: ir.BLOCK[0] // PAIR, rank: ir.BLOCK[0] % PAIR, **pairs})
    return replace(kernel, grid=(ir.substitute(x, pairs) * PAIR, y, z), body=body, cluster=PAIR)


def with_pairs(kernel: ir.Kernel, schedule: Callable[[ir.Kernel, Context], ir.Kernel], context: Context) -> ir.Kernel:
    """Return what `schedule` makes of the kernel, in pairs of blocks where it fits. A remark says why it does not."""
    chip, rank = context.chip, ir.Var("pair_rank")
    products = [stmt for stmt in ir.walk(kernel.body) if is_in_tensor_memory(stmt)]
    if not (products and chip.has("tcgen05_pairs") and context.options.pair_blocks):
        return schedule(kernel, context)
    halved = replace(context, chip=replace(chip, sm_count=chip.sm_count // PAIR))
    try:
        with collect_remarks() as remarks:
            scheduled = schedule(_as_one_block(kernel, products, rank), halved)
            _check_schedule(scheduled, products)
            (ordered,) = order_blocks.run(ir.Program(kernel.name, (), (scheduled,)), halved).kernels
    except _CannotPair as why:
        remark("pairs", "no-pairs", f"blocks do not share their products in pairs: {why}", why.loc)
        return schedule(kernel, context)
    repeat_remarks([each for each in remarks if each.code != "no-multicast"])
    names = ", ".join(dict.fromkeys(f"`{each.b.buffer.name}`" for each in products))
    remark("pairs", "pairs", f"pairs of blocks share their products, and each loads half of {names}", products[0].loc)
    return _as_two_blocks(ordered, rank)
