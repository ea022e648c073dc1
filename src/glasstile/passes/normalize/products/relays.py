"""A shared tile that only carries one product's result into the next product becomes a fragment.

    gemm(q, k, score)                 gemm(q, k, score)
    copy(score, weight)    becomes    copy(score, weight)     # `weight` is now in registers
    gemm(weight, v, mix)              gemm(weight, v, mix)

A warp that holds whole rows of an accumulator holds them in the layout of the next product's first operand. That saves
the stores, the barrier and the loads, and the second product no longer waits for the other warps. Likewise for
quantised weights that are converted into a shared tile, on a chip whose wgmma can take them from registers.
"""

from __future__ import annotations

import math
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import overwritten, users
from glasstile.diagnostics import remark
from glasstile.isa.chips import WARPGROUP
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.simplify import only_store
from glasstile.passes.normalize.target import replace_kernel_buffers

_ROWS_PER_WARP = 16  # of a matrix instruction's first operand
_SPARE_REGISTERS = 40  # for addresses, row statistics and the like


def _source(stmt: ir.Stmt, tile: ir.Buffer) -> ir.Buffer | None:
    """The fragment from which a statement fills the whole tile, element by element."""
    match stmt:
        case ir.Copy(src, engine=ir.Engine.THREADS) if tile in overwritten(stmt) and src.is_whole:
            found = {src.buffer}
        case ir.Parallel(variables, body=(ir.Store(indices=indices, value=value),), layout=None):
            if indices != variables or tile not in overwritten(stmt):
                return None
            found = {each.buffer for each in ir.loads(value) if each.indices == variables}
        case _:
            return None
    return next(iter(found)) if len(found) == 1 and all(each.shape == tile.shape for each in found) else None


def _units(tile: ir.Buffer, body: ir.Body) -> list[ir.Stmt]:
    """The statements that use a tile, with a parallel loop standing for those within it."""
    loops = [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Parallel) and users(tile, stmt.body)]
    inner = {each for loop in loops for each in ir.walk(loop.body)}
    return loops + [stmt for stmt in users(tile, body) if stmt not in inner]


def _registers(buffer: ir.Buffer, kernel: ir.Kernel) -> int:
    return math.prod(buffer.dims) * buffer.dtype.bytes // (4 * kernel.threads)


def _next_relay(kernel: ir.Kernel, context: Context) -> ir.Buffer | None:
    products = [stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Gemm)]
    by_hand = any(isinstance(stmt, ir.Role | ir.WaitGemm) for stmt in ir.walk(kernel.body))
    if len(products) < 2 or by_hand or not kernel.implicit_barriers or context.chip.vendor != "nvidia":
        return None
    by_columns = {each.c.buffer for each in products if each.policy is ir.WarpPolicy.FULL_COL}
    accumulators = {each.c.buffer for each in products if each.c.buffer.scope is ir.Scope.FRAGMENT} - by_columns
    fixed = {buffer for buffer, _ in kernel.layout_hints} | {each.root for each in kernel.buffers if each.base}
    warps = kernel.threads // context.chip.warp_size
    for tile in dict.fromkeys(each.a.buffer for each in products):
        if tile.scope is not ir.Scope.SHARED or tile.root in fixed or tile.layout is not None or len(tile.shape) != 2:
            continue
        if not warps or tile.dtype.bytes != 2 or tile.dims[0] % (warps * _ROWS_PER_WARP):
            continue
        readers = [
            each
            for each in products
            if each.a == ir.Region.whole(tile) and not each.transpose_a and each.b.buffer is not tile
            if each.c.buffer in accumulators
        ]
        writers = [stmt for stmt in _units(tile, kernel.body) if stmt not in readers]
        if not writers or not all(_source(stmt, tile) in accumulators for stmt in writers):
            continue
        held = sum(_registers(each, kernel) for each in kernel.buffers if each.scope is ir.Scope.FRAGMENT)
        limit = context.chip.register_limit(kernel.threads, kernel.min_blocks)
        if held + _registers(tile, kernel) + _SPARE_REGISTERS > limit:
            remark("gemm", "relay-kept", f"`{tile.name}` stays in shared memory: registers are short", writers[0].loc)
            continue
        message = f"`{tile.name}` stays in registers, since it only passes from one product to the next"
        remark("gemm", "relay-in-registers", message, writers[0].loc)
        return tile
    return None


def _decodes(stmt: ir.Stmt, tile: ir.Buffer, before: ir.Body) -> bool:
    """Whether it fills the tile from a tile of integers on the chip, or copies what a statement `before` so fills."""
    if tile not in overwritten(stmt):
        return False
    if isinstance(stmt, ir.Copy) and stmt.src.buffer.scope is ir.Scope.FRAGMENT and stmt.src.is_whole:
        return any(_decodes(each, stmt.src.buffer, before[:at]) for at, each in enumerate(before))
    if not isinstance(stmt, ir.Parallel) or stmt.layout is not None or (store := only_store(stmt.body)) is None:
        return False
    loads = ir.loads(store.value)
    values = set(loads).difference(ir.loads(*(index for each in loads for index in each.indices)))
    return store.indices == stmt.vars and any(
        each.dtype.is_integer and each.buffer.scope is not ir.Scope.GLOBAL and each.vars.issuperset(stmt.vars)
        for each in values
    )


def _decoded_operand(kernel: ir.Kernel, context: Context) -> ir.Buffer | None:
    """Return the shared tile that only carries converted weights to the one product, if wgmma takes it in registers."""
    options, products = context.options, [stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Gemm)]
    by_hand = any(isinstance(stmt, ir.Role | ir.WaitGemm | ir.Barrier | ir.Reduce) for stmt in ir.walk(kernel.body))
    wanted = context.chip.has("wgmma") and options.wgmma and options.swap_operands and options.slice_operands
    if len(products) != 1 or by_hand or not kernel.implicit_barriers or not wanted or kernel.threads % WARPGROUP:
        return None
    (product,), (m, n, k) = products, products[0].mnk
    fixed = {buffer for buffer, _ in kernel.layout_hints} | {each.root for each in kernel.buffers if each.base}
    bodies = (body for stmt in ir.walk(kernel.body) for body in ir.bodies(stmt) if product in body)
    before = next((body[: body.index(product)] for body in bodies), ())
    sides = (product.a, product.b, not product.transpose_a, m, n), (product.b, product.a, product.transpose_b, n, m)
    for operand, other, k_major, rows, columns in sides:
        tile, sums = operand.buffer, product.c.buffer
        shared = tile.scope is other.buffer.scope is ir.Scope.SHARED and tile is not other.buffer.root
        plain = operand.is_whole and tile.layout is None and fixed.isdisjoint((tile.root, sums.root))
        if not (shared and plain and k_major and len(tile.shape) == 2 and sums.scope is ir.Scope.FRAGMENT):
            continue
        if tile.dtype.bytes != 2 or rows % (kernel.threads // 32 * _ROWS_PER_WARP) or columns % 8 or k % 32:
            continue
        held = _registers(sums, kernel) + _registers(tile, kernel) + _SPARE_REGISTERS
        writers = [stmt for stmt in _units(tile, kernel.body) if stmt is not product]
        fits = held <= context.chip.register_limit(kernel.threads, kernel.min_blocks)
        if fits and len(writers) == 1 and writers[0] in before and _decodes(writers[0], tile, before):
            message = f"`{tile.name}` stays in registers, since it only passes from its conversion to the product"
            remark("gemm", "relay-in-registers", message, writers[0].loc)
            return tile
    return None


@kernel_pass(needs={"simplify"}, before={"add_threads", "plan_products"})
def keep_operands_in_registers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Where shared memory only relays an accumulator, or converted weights, to a product, leave them in registers."""
    while (tile := _next_relay(kernel, context) or _decoded_operand(kernel, context)) is not None:
        kernel = replace_kernel_buffers(kernel, {tile: replace(tile, scope=ir.Scope.FRAGMENT)})
    return kernel
