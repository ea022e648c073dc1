"""A fragment's rows cannot be peeled, since a register cannot be chosen at run time. Shared memory shifts them."""

from __future__ import annotations

import math
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import bound_within, is_pinned, load_conditions, storage, writes
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.analysis.resources import free_shared_bytes
from glasstile.analysis.uniformity import is_static
from glasstile.arith import Facts, Poly
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.layouts.alignment import offset_of, remainder, vector_elements
from glasstile.passes.layouts.coalesce import misaligned_streams, widest_run
from glasstile.passes.layouts.exchange import redirected
from glasstile.passes.layouts.reorder import reordered

_MIN_BYTES, _MAX_BYTES = 2048, 32768  # of one tile
_WORD_BYTES = 4  # accesses of this size fill a cache line for each warp, and are left alone


def _mirror(loop: ir.Parallel, axis: int, element: ir.Load, facts: Facts) -> ir.Load:
    """Return the place of `element` in a shared tile whose rows are as far from a boundary as the tensor's are."""
    width, var, columns = vector_elements(element.buffer), loop.vars[axis], loop.dims[axis]
    rows = [(each, extent) for each, extent in zip(loop.vars, loop.dims) if each is not var and extent > 1]
    start = offset_of(element.buffer, ir.substitute(element.indices, {var: ir.ZERO}), facts)
    pitch = ir.ceildiv(columns + width - 1, width) * width
    if len(rows) == 1 and rows[0][0] not in (first := start - Poly.of(rows[0][0]) * columns).vars:
        pitch, start = columns, first  # the rows are adjacent, and stay so
    extents = [extent for _, extent in rows]
    row = sum(each * step for (each, _), step in zip(rows, ir.row_major(extents)))
    size = math.prod(extents) * pitch + width
    tile = ir.Buffer(f"{element.buffer.name}_tile", element.dtype, (size,), ir.Scope.SHARED, loc=loop.loc)
    return ir.Load(tile, (row * pitch + var + remainder(start, width, facts),))


def _is_certain_and_alone(loop: ir.Parallel, effect: ir.Effect) -> bool:
    """Whether each iteration makes this access, to an element of its own, and no other to that memory."""
    element = ir.Load(effect.buffer, effect.origin or ())
    others = {each for each in ir.all_effects(loop) if storage(each.buffer) is storage(effect.buffer)} - {effect}
    moving = {var for var, extent in zip(loop.vars, loop.dims) if extent > 1}
    is_known = bound_within(loop.body).isdisjoint(element.vars) and not any(each.buffers for each in element.indices)
    if others or not is_known or not moving <= element.vars or ir.THREAD in element.vars:
        return False
    if effect.mode is ir.Mode.READ:
        return load_conditions(loop.body)[element] is ir.TRUE and storage(effect.buffer) not in writes(loop)
    return any(isinstance(stmt, ir.Store) and effect in stmt.effects() for stmt in loop.body)


@kernel_pass(needs={"fuse_taps"}, before={"infer_layouts"})
def stage_odd_tiles(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Move a tile of 8- or 16-bit elements with misaligned rows between a fragment and a tensor through shared memory.

        for i, j in parallel(16, 197):      ->      for i, j in parallel(16, 197): X_tile[i * 197 + j] = X[top + i, j]
          x[i, j] = X[top + i, j]                   for i, j in parallel(16, 197): x[i, j] = X_tile[i * 197 + j]

    The first loop touches no fragment, so it can be reordered into 16-byte accesses. Loops within a serial loop are
    left alone, as the barriers would keep its iterations from overlapping; so are kernels with products.
    """
    if not context.options.vectorize or any(isinstance(each, ir.Gemm | ir.Role) for each in ir.walk(kernel.body)):
        return kernel
    free_bytes = min(free_shared_bytes(kernel, context.chip), 2 * _MAX_BYTES)

    def rule(loop: ir.Stmt, place: Place) -> ir.Body | None:
        nonlocal free_bytes
        if isinstance(loop, ir.For | ir.While):
            return (loop,)
        if not isinstance(loop, ir.Parallel) or not is_static(loop) or loop.layout or is_pinned(loop):
            return None
        run, facts = widest_run((loop,), context), place.facts.inside(loop)
        if run is None or not any(each.buffer.scope is ir.Scope.FRAGMENT for each in ir.all_effects(loop)):
            return None
        before: list[ir.Stmt] = []
        after: list[ir.Stmt] = []
        changed: ir.Stmt = loop
        for effect, width in dict(misaligned_streams(loop, run[0], facts)).items():
            if width * effect.buffer.dtype.bytes >= _WORD_BYTES or not _is_certain_and_alone(loop, effect):
                continue
            element = ir.Load(effect.buffer, effect.origin or ())
            held, is_read = _mirror(loop, run[0], element, facts), effect.mode is ir.Mode.READ
            source, target = (element, held) if is_read else (held, element)
            store = ir.Store(target.buffer, target.indices, source, loc=loop.loc)
            copy = replace(loop, body=(store,), vector=None)
            fits = _MIN_BYTES <= held.buffer.size_bytes <= min(free_bytes, _MAX_BYTES)
            if fits and reordered(copy, place.facts, context) is not None:
                (before if is_read else after).extend(ir.with_fresh_vars((copy,)))
                changed = redirected(changed, effect.buffer, {element.indices: held}.get)
                free_bytes -= held.buffer.size_bytes
                message = f"`{effect.buffer.name}` has misaligned rows, which go through shared memory in wide accesses"
                remark("vectorize", "staged-rows", message, loop.loc)
        return (*before, changed, *after)

    staged = rewrite_kernel(kernel, rule)
    is_changed = len(staged.buffers) > len(kernel.buffers)  # other blocks must then fill the waits at its barriers
    return replace(staged, lean_registers=kernel.lean_registers or is_changed)
