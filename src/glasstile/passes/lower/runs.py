"""How an access moves through memory as the innermost loop of a nest advances."""

from __future__ import annotations

import math

import numpy as np

from glasstile import ir
from glasstile.arith import Facts
from glasstile.diagnostics.frozen import frozen
from glasstile.passes.context import VECTOR_BYTES
from glasstile.passes.layouts.alignment import aligned_elements, offset_of


@frozen
class Run:
    """The access touches `count` adjacent elements, each for `repeat` iterations; `width` of them can move at once."""

    count: int
    repeat: int
    width: int


def find_run(element: ir.Element, var: ir.Var, extent: int, facts: Facts) -> Run | None:
    """Return how an access advances with `var`, or `None` unless it goes through adjacent elements.

    In a swizzled tile only each 16 bytes need be adjacent, which is all that one access moves.
    """
    run, chunk = _adjacent(element, var, extent, facts), VECTOR_BYTES // element.buffer.dtype.bytes
    is_laid_out = element.buffer.scope is ir.Scope.SHARED and element.buffer.root.layout is not None
    if run is not None or not is_laid_out or extent <= chunk or extent % chunk:
        return run
    part, one = ir.Var("part"), ir.Var("element")
    facts = facts.ranging((part, extent // chunk), (one, chunk))
    piece = _adjacent(ir.substitute(element, {var: part * chunk + one}), one, chunk, facts)
    return Run(extent, 1, piece.width) if piece is not None and piece.repeat == 1 else None


def _adjacent(element: ir.Element, var: ir.Var, extent: int, facts: Facts) -> Run | None:
    """Return the run of an access whose addresses are `base + var // repeat`, or else `None`."""
    buffer = element.buffer
    if not any(var in index.vars for index in element.indices):
        return Run(1, extent, 1)
    if any(index.dtype.kind != "int" and var in index.vars for index in element.indices):
        return None
    offset = offset_of(buffer, element.indices, facts)
    moving, base = offset.split(lambda monomial, _: any(var in atom.vars for atom in monomial))
    try:
        steps = np.broadcast_to(ir.evaluate(moving.to_expr(), {var: np.arange(extent)}), extent)
    except ir.NotAnIndex:
        return None
    count = int(steps[-1] - steps[0]) + 1
    if count < 1 or extent % count or (steps - steps[0] != np.arange(extent) // (extent // count)).any():
        return None
    width = math.gcd(count, aligned_elements(buffer, base + int(steps[0]), facts))
    return Run(count, extent // count, width)


def is_monotone(condition: ir.Expr, var: ir.Var, facts: Facts) -> bool:
    """Whether a condition that holds for two values of `var` holds for all between."""
    if var not in condition.vars:
        return True
    if not isinstance(condition, ir.Op) or condition.name not in ("lt", "le") or not condition.args[0].dtype.is_integer:
        return False
    difference = facts.poly(condition.args[1]) - facts.poly(condition.args[0])
    moving = [monomial for monomial in difference.terms if any(var in atom.vars for atom in monomial)]
    if len(moving) != 1 or len(moving[0]) != 1:
        return not moving
    atom = moving[0][0]
    return atom is var or (isinstance(atom, ir.Op) and atom.name == "floordiv" and atom.args[0] is var)


def _keeps_warps_whole(facts: Facts) -> bool:
    """Whether the conditions that are known to hold let through all the lanes of a warp or none."""
    low, high = facts.bounds(ir.THREAD)
    if low % 32 or (high + 1) % 32:
        return False
    threads = {ir.THREAD: np.arange(low, high + 1).reshape(-1, 32)}
    try:
        masks = [ir.evaluate(each, threads) for each in facts.true if ir.THREAD in each.vars]
    except ir.NotAnIndex:
        return False
    return all(np.all(mask == mask[:, :1]) for mask in masks)


def lane_matrix(element: ir.Element, var: ir.Var, facts: Facts) -> bool:
    """Whether each four lanes, with two values of `var` each, touch 16 aligned bytes: a row of an 8 x 8 matrix."""
    quad, lane = ir.Var("quad"), ir.Var("lane")
    low, high = facts.bounds(ir.THREAD)
    if not _keeps_warps_whole(facts) or any(index.buffers or index.dtype.kind != "int" for index in element.indices):
        return False
    facts = facts.ranging((quad, high // 4 + 1), (lane, 4)).given(quad >= low // 4)
    offset = ir.substitute(ir.as_expr(element.buffer.offset(element.indices)), {ir.THREAD: quad * 4 + lane})
    base = facts.simplify(offset - lane * 2 - var)
    return base.vars.isdisjoint((lane, var)) and facts.alignment(base) % 8 == 0


def lane_column(element: ir.Element, facts: Facts) -> bool:
    """Whether every fourth lane of a warp touches the next of 8 aligned elements: a row of a transposed matrix."""
    warp, quad, lane = ir.Var("warp"), ir.Var("quad"), ir.Var("lane")
    if not _keeps_warps_whole(facts) or any(index.buffers or index.dtype.kind != "int" for index in element.indices):
        return False
    low, high = facts.bounds(ir.THREAD)
    facts = facts.ranging((warp, high // 32 + 1), (quad, 8), (lane, 4)).given(warp >= low // 32)
    offset = ir.as_expr(element.buffer.offset(element.indices))
    base = facts.simplify(ir.substitute(offset, {ir.THREAD: warp * 32 + quad * 4 + lane}) - quad)
    return quad not in base.vars and facts.alignment(base) % 8 == 0
