"""Wide accesses in rows that start off a 16-byte boundary, as those of a tensor with an odd row length do.

The loop over such a row is cut in two. One part starts at the row's first boundary, which may be known only at run
time, and covers whole vectors. The other takes the few elements before and after those. Neither needs a guard:

    for j in parallel(4096):          ->      for j in parallel(4088): ... X[row, lead + j]
      ... X[row, j]                           for j in parallel(8):    ... X[row, j < lead ? j : j + 4088]
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import bound_within, load_conditions, storage, writes
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.diagnostics.frozen import frozen
from glasstile.passes.context import VECTOR_BYTES, Context
from glasstile.passes.layouts.alignment import aligned_elements, offset_of, remainder, residue, vector_elements
from glasstile.passes.layouts.coalesce import dense_streams, misaligned_streams, row_start, widest_run

_MIN_ROW_BYTES = 512  # of a tile that is written; at each end of a row it shares a sector with another block
_MIN_REMARKED = 8  # vectors in a row that is worth a remark
_MIN_VECTORS = 16  # in a row; in a shorter one, the edges are too much of the work


@frozen
class Peeling:
    """The iterations `lead` to `lead + length - 1` of an axis are whole, aligned vectors of `width` elements.

    `lead` is in terms of the loop's other variables.
    """

    lead: ir.Expr
    length: int
    width: int

    def aligns(self, other: Peeling, facts: Facts) -> bool:
        """Whether the vectors of `other` would be aligned too, if they started where these do."""
        return not residue(facts.poly(self.lead - other.lead), other.width, facts).terms

    def edge(self, index: ir.Expr) -> ir.Expr:
        """Return the iteration that is number `index` among those outside the aligned part."""
        return ir.select(index < self.lead, index, index + self.length)


def find_peeling(loop: ir.Parallel, axis: int, facts: Facts) -> Peeling | None:
    """Return the aligned part of an axis, if the rows of all the loop's tensors are misaligned by the same amount."""
    facts, var = facts.inside(loop), loop.vars[axis]
    streams = dense_streams(loop, axis, facts)
    if var.dtype != ir.INT32 or not misaligned_streams(loop, axis, facts):
        return None
    widths = [vector_elements(effect.buffer) for effect, _ in streams]
    starts = [residue(row_start(loop, stream, facts), max(widths), facts) for stream in streams]
    width = max(widths)
    start = max(zip(starts, widths, streams), key=lambda each: (each[1], each[2][0].mode is not ir.Mode.READ))[0]
    unit_steps = all(facts.poly((effect.origin or ())[-1]).terms.get((var,)) == 1 for effect, _ in streams)
    gaps = [residue(each - start, own, facts) for each, own in zip(starts, widths)]
    agree = all(
        not gap.terms or (gap.is_constant and each.mode is ir.Mode.READ) for gap, (each, _) in zip(gaps, streams)
    )
    if min(widths) == 1 or not unit_steps or not agree or loop.dims[axis] < _MIN_VECTORS * width:
        return None
    atoms = [atom for monomial in start.terms for atom in monomial]
    changes = any(storage(buffer) in writes(loop) for atom in atoms for buffer in atom.buffers)
    if changes or not bound_within(loop.body).isdisjoint(start.vars):
        return None
    when = load_conditions(loop.body)  # `lead` is evaluated outside the loop's guards, where a tile may have no element
    if any(load.buffer.scope is not ir.Scope.GLOBAL and when.get(load) is not ir.TRUE for load in ir.loads(*atoms)):
        return None
    lead = remainder(start * -1, width, facts)
    return Peeling(lead, (loop.dims[axis] - facts.bounds(lead)[1]) // width * width, width)


def with_axis(loop: ir.Parallel, axis: int, extent: int, index: ir.Expr) -> ir.Parallel:
    """Return a copy of `loop` with `extent` iterations along `axis`, each of which does the work of `index`."""
    extents = (*loop.extents[:axis], extent, *loop.extents[axis + 1 :])
    (copy,) = ir.with_fresh_vars(
        (replace(loop, extents=extents, body=ir.substitute(loop.body, {loop.vars[axis]: index})),)
    )
    assert isinstance(copy, ir.Parallel)
    return copy


def peeled(loop: ir.Parallel, axis: int, facts: Facts) -> tuple[ir.Parallel, ir.Parallel] | None:
    """Return a loop as its aligned part and its edges, unless that would only misalign a shared tile instead."""
    var = loop.vars[axis]
    if (found := find_peeling(loop, axis, facts)) is None:
        return None
    for effect in (each for each in ir.all_effects(loop) if each.buffer.scope is ir.Scope.SHARED):
        origin, inside = effect.origin or (), facts.inside(loop)
        if any(var in index.vars for index in origin):
            start = offset_of(effect.buffer, ir.substitute(origin, {var: found.lead}), inside)
            if aligned_elements(effect.buffer, start, inside) < vector_elements(effect.buffer):
                return None
    rest = loop.dims[axis] - found.length
    return with_axis(loop, axis, found.length, var + found.lead), with_axis(loop, axis, rest, found.edge(var))


def remark_misaligned(loop: ir.Parallel, is_peeled: bool, facts: Facts, context: Context) -> None:
    """Say which tensors a loop goes through slowly for want of alignment."""
    run = widest_run((loop,), context)
    if run is None or loop.asynchronous or (extent := facts.bounds(loop.extents[run[0]])[1]) < _MIN_REMARKED * run[1]:
        return
    for effect, width in misaligned_streams(loop, run[0], facts.inside(loop)):
        item_bytes = effect.buffer.dtype.bytes
        if not is_peeled:
            cost = f"it is accessed {width * item_bytes} bytes at a time; pad its rows to a multiple, and align it"
        elif effect.mode is not ir.Mode.READ and extent * item_bytes < _MIN_ROW_BYTES:
            cost = f"many sectors are written in part; make the tile's rows {_MIN_ROW_BYTES} bytes or more"
        else:
            continue
        message = f"rows of `{effect.buffer.name}` may not start at a multiple of {VECTOR_BYTES} bytes here, so {cost}"
        remark("vectorize", "misaligned-rows", message, loop.loc, slow=True)
