"""The iterations of a loop that touches no fragment may be numbered in whichever way makes its accesses widest."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.dependence import is_pinned
from glasstile.analysis.uniformity import is_static
from glasstile.arith import Facts
from glasstile.passes.context import Context
from glasstile.passes.layouts.alignment import offset_of
from glasstile.passes.layouts.coalesce import widest_run
from glasstile.passes.layouts.joined_rows import with_joined_rows
from glasstile.passes.layouts.peel import peeled, with_axis


def _storing_forwards(loop: ir.Parallel, axis: int, facts: Facts) -> ir.Parallel:
    """Return the loop reversed along `axis` if all its stores go backwards. Loads can be wide in either direction."""
    var = loop.vars[axis]
    stores = (
        each for each in ir.walk(loop.body) if isinstance(each, ir.Store) and each.buffer.scope is ir.Scope.GLOBAL
    )
    steps = {offset_of(each.buffer, each.indices, facts.inside(loop)).terms.get((var,)) for each in stores}
    return with_axis(loop, axis, loop.dims[axis], loop.dims[axis] - 1 - var) if steps == {-1} else loop


def reordered(loop: ir.Parallel, facts: Facts, context: Context) -> tuple[ir.Parallel, ...] | None:
    """Return loops that do the work of one without a layout in wider accesses, or `None` if it is best as it is."""
    if loop.layout is not None or not is_static(loop) or loop.asynchronous or loop.vector or is_pinned(loop):
        return None
    if any(each.buffer.scope is ir.Scope.LOCAL and each.buffer.shape for each in ir.all_effects(loop)):
        return None
    joined = with_joined_rows(loop, facts)
    if (run := widest_run((joined,), context)) is None:
        return None
    forwards = _storing_forwards(joined, run[0], facts)
    return peeled(forwards, run[0], facts) or (None if forwards is loop else (forwards,))
