"""A block whose products overflow its threads' registers runs with twice the threads, where it cannot tell."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import in_memory
from glasstile.analysis.groups import Place, walk_places
from glasstile.analysis.registers import peak_registers
from glasstile.diagnostics import remark
from glasstile.isa.chips import WARPGROUP
from glasstile.isa.nvidia import wgmma
from glasstile.layout import blocked
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.tile_opts.tiles import copy_loop

_CONTROL = (ir.Let, ir.If, ir.For, ir.While, ir.Break, ir.Continue, ir.Assume)


def _counts_threads(stmt: ir.Stmt, place: Place) -> bool:
    """Whether the number of threads may show in what a statement does."""
    match stmt:
        case ir.Store() | ir.Atomic():
            return place.parallel is None and in_memory(stmt.buffer)
        case ir.Parallel():
            return stmt.layout is not None
        case ir.Copy():
            return stmt.engine is not ir.Engine.THREADS
        case ir.Barrier():
            return stmt.count is not None
    return not isinstance(stmt, (*_CONTROL, ir.Fill, ir.Gemm, ir.WaitGemm, ir.Reduce))


def _registers(kernel: ir.Kernel, threads: int) -> int:
    """What each thread needs if all fragments are spread evenly."""
    spread = {
        each: replace(each, layout=blocked(each.dims, threads))
        for each in kernel.buffers
        if each.scope is ir.Scope.FRAGMENT and each.base is None
    }
    loops = ir.rewrite(kernel.body, lambda stmt: copy_loop(stmt) if isinstance(stmt, ir.Copy) else stmt)
    return peak_registers(ir.replace_buffers(loops, spread))


@kernel_pass(needs={"simplify"}, before={"expand_scans", "plan_products"})
def add_threads(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """One warpgroup can use only half of a multiprocessor's registers. The second takes half of each product's rows."""
    most, doubled = context.chip.registers_per_thread, 2 * kernel.threads
    if kernel.threads != WARPGROUP or context.chip.vendor != "nvidia" or not context.options.add_threads:
        return kernel
    rows = [stmt.mnk[0] for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Gemm)]
    if not rows or any(each % (2 * wgmma.ROWS) for each in rows) or kernel.min_blocks > 1:
        return kernel
    if (needed := _registers(kernel, kernel.threads)) <= most or _registers(kernel, doubled) > most:
        return kernel
    if (
        ir.THREAD in kernel.free_vars
        or not kernel.implicit_barriers
        or any(each.scope is ir.Scope.FRAGMENT and each.layout is not None for each in kernel.buffers)
        or any(_counts_threads(stmt, place) for stmt, place in walk_places(kernel.body, Place.of(kernel)))
    ):
        message = f"each thread needs about {needed} registers and has {most}; `threads={doubled}` would fit"
        remark("threads", "too-few-threads", message, kernel.loc, slow=True)
        return kernel
    message = f"the block has {doubled} threads, since each of {kernel.threads} would need about {needed} registers"
    remark("threads", "more-threads", message, kernel.loc)
    return replace(kernel, threads=doubled)
