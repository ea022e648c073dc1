"""A tile that a pipelined loop reads straight from a tensor, such as a bias, goes through shared memory.

    for i, j in parallel(128, 64):                 copy(Bias[row :+ 128, k * 64 :+ 64], Bias_tile)
        s[i, j] += Bias[row + i, k * 64 + j]  ->   for i, j in parallel(128, 64):
                                                       s[i, j] += Bias_tile[i, j]

The producer then loads it ahead with the loop's other tiles. As written, the threads would wait for global memory
between two products, and fill half of each sector, since a lane holds only two neighbours of an accumulator.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from glasstile import ir
from glasstile.analysis.dependence import bound_within, box_of, storage, storage_of, writes, writes_fragment
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.analysis.resources import free_shared_bytes
from glasstile.analysis.uniformity import Uniformity, is_static
from glasstile.diagnostics import remark
from glasstile.layout import Swizzled
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.lower.tma import why_not_tma
from glasstile.passes.normalize.simplify import inline_lets
from glasstile.passes.schedule.loads.channels import governing_loop, is_scheduled_by_hand
from glasstile.passes.tile_opts.tiles import copy_loop, temporary

_LEAST_BYTES = 4096  # a smaller tile does not repay its barriers


@dataclass
class _Kernel:
    """Facts about the whole kernel, found only if some load needs them."""

    body: ir.Body

    @cached_property
    def written(self) -> set[ir.Buffer]:
        return writes(*self.body)

    @cached_property
    def varying(self) -> set[ir.Var]:
        return Uniformity(self.body).vars


def _as_fragment_loop(stmt: ir.Stmt) -> ir.Parallel | None:
    if isinstance(stmt, ir.Copy) and stmt.dst.buffer.scope is ir.Scope.FRAGMENT and stmt.engine is ir.Engine.THREADS:
        stmt = copy_loop(stmt)
    if not (isinstance(stmt, ir.Parallel) and len(stmt.vars) == 2 and is_static(stmt) and writes_fragment(stmt)):
        return None
    return replace(stmt, body=inline_lets(stmt.body))


def _tiles_read(loop: ir.Parallel, place: Place, whole: _Kernel) -> dict[ir.Expr, ir.Region]:
    """The loads that cover a box of a tensor, at a place that all threads agree on, where nothing writes."""
    found: dict[ir.Expr, ir.Region] = {}
    for load in ir.loads(*(expr for stmt in ir.walk(loop.body) for expr in ir.expressions(stmt))):
        if load.buffer.scope is not ir.Scope.GLOBAL or math.prod(loop.dims) * load.dtype.bytes < _LEAST_BYTES:
            continue
        box = box_of(loop, load.buffer, load.indices, place.facts)
        if box is None or not whole.written.isdisjoint({storage(load.buffer), *storage_of(box.origin)}):
            continue
        varying = whole.varying | bound_within(loop.body)
        if all(varying.isdisjoint(start.vars) for start in box.origin):
            found[load] = box
    return found


@kernel_pass(needs={"choose_pipelined_loops"}, before={"plan_products"})
def load_through_shared(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give a shared tile to each large box that a pipelined loop of products reads straight from a tensor."""
    options = context.options
    if not (context.chip.has("tma") and options.read_ahead and options.warp_specialize) or is_scheduled_by_hand(kernel):
        return kernel
    whole, free_bytes = _Kernel(kernel.body), free_shared_bytes(kernel, context.chip)

    def rule(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        nonlocal free_bytes
        outer = governing_loop(place.parents)
        if outer is None or not outer.stages or outer.pins or (loop := _as_fragment_loop(stmt)) is None:
            return None
        if not any(isinstance(each, ir.Gemm) for each in ir.walk(outer.body)):
            return None
        copies, staged = [], dict[ir.Expr, ir.Expr]()
        for load, box in _tiles_read(loop, place, whole).items():
            layout = Swizzled.widest(loop.dims, box.buffer.dtype.bytes)
            tile = replace(temporary(box.buffer, "tile", ir.Scope.SHARED, loop.dims, layout), loc=stmt.loc)
            copy, size_bytes = ir.Copy(box, ir.Region.whole(tile), loc=stmt.loc), tile.size_bytes * max(outer.stages, 2)
            obstacle = why_not_tma(copy, place.facts, context)
            if obstacle or size_bytes > free_bytes:
                why = obstacle or "shared memory has no room for it; use smaller tiles"
                message = f"the threads wait for `{box.buffer.name}` in each iteration: {why}"
                remark("pipeline", "not-pipelined", message, stmt.loc, slow=True)
                continue
            remark("pipeline", "read-ahead", f"`{box.buffer.name}` is loaded ahead, through shared memory", stmt.loc)
            free_bytes -= size_bytes
            copies.append(copy)
            staged[load] = ir.Load(tile, loop.vars)
        return (*copies, ir.map_exprs(loop, lambda expr: staged.get(expr, expr))) if copies else None

    return rewrite_kernel(kernel, rule)
