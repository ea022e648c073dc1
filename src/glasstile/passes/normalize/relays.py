"""A shared tile that only carries one product's result into the next product becomes a fragment.

    gemm(q, k, score)                 gemm(q, k, score)
    copy(score, weight)    becomes    copy(score, weight)     # `weight` is now in registers
    gemm(weight, v, mix)              gemm(weight, v, mix)

A warp that holds whole rows of an accumulator holds them in the layout of the next product's first operand. That saves
the stores, the barrier and the loads, and the second product no longer waits for the other warps.
"""

from __future__ import annotations

import math
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import overwritten, users
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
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


@kernel_pass(needs={"simplify"}, before={"add_threads", "plan_products"})
def keep_operands_in_registers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Where shared memory only relays an accumulator to the first operand of a product, leave it in registers."""
    while (tile := _next_relay(kernel, context)) is not None:
        kernel = replace_kernel_buffers(kernel, {tile: replace(tile, scope=ir.Scope.FRAGMENT)})
    return kernel
