"""Wide accesses in rows that start off a 16-byte boundary, as those of a tensor with an odd row length do.

The loop over such a row is cut in two. One part starts at the row's first boundary, which may be known only at run
time, and covers whole vectors. The other takes the few elements before and after those. Neither needs a guard:

    for j in parallel(4096):          ->      for j in parallel(4088): ... X[row, lead + j]
      ... X[row, j]                           for j in parallel(8):    ... X[row, j < lead ? j : j + 4088]
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from glasstile import ir
from glasstile.analysis.dependence import bound_within, storage, writes
from glasstile.arith import Facts, Poly
from glasstile.diagnostics import remark
from glasstile.passes.context import VECTOR_BYTES, Context
from glasstile.passes.layouts.alignment import residue, vector_elements
from glasstile.passes.layouts.coalesce import global_streams, misaligned_streams, row_start, widest_run

_MIN_VECTORS = 16  # in a row; in a shorter one, the edges are too much of the work


@dataclass(frozen=True)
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
    streams = global_streams(loop, axis, facts)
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
    lead = facts.simplify(_small(start * (width - 1), width) % width)
    return Peeling(lead, (loop.dims[axis] - facts.bounds(lead)[1]) // width * width, width)


def _small(offset: Poly, modulus: int) -> ir.Expr:
    """Return an int32 that equals `offset` modulo `modulus`, and cannot overflow."""
    total: ir.Expr = ir.ZERO
    for monomial, factor in offset.terms.items():
        term = ir.as_expr(factor % modulus)
        for atom in monomial:
            term *= ir.cast(atom % modulus, ir.INT32)
        total += term
    return total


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
    for effect in ir.all_effects(loop):
        moves = any(var in index.vars for index in effect.origin or ())
        if effect.buffer.scope is ir.Scope.SHARED and (moves or effect.mode is not ir.Mode.READ):
            return None
    if (found := find_peeling(loop, axis, facts)) is None:
        return None
    rest = loop.dims[axis] - found.length
    return with_axis(loop, axis, found.length, var + found.lead), with_axis(loop, axis, rest, found.edge(var))


def remark_narrow_streams(loop: ir.Parallel, facts: Facts, context: Context) -> None:
    """Say which tensors a loop goes through a few bytes at a time for want of alignment."""
    run = widest_run((loop,), context)
    if run is None or loop.asynchronous or loop.dims[run[0]] < _MIN_VECTORS * run[1]:
        return
    for effect, width in misaligned_streams(loop, run[0], facts.inside(loop)):
        message = (
            f"`{effect.buffer.name}` is accessed {width * effect.buffer.dtype.bytes} bytes at a time, since the rows of"
            f" this tile may not start at a multiple of {VECTOR_BYTES} bytes; align the tensor and pad its rows to one"
        )
        remark("vectorize", "misaligned-rows", message, loop.loc, slow=True)
