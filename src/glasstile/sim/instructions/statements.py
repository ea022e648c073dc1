"""Statements that each lane executes for itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.isa import scalar
from glasstile.isa.machine import Array, compare_and_swap, exchange
from glasstile.sim.engine import memory
from glasstile.sim.engine.code import Builder, compiles
from glasstile.sim.engine.strand import Strand
from glasstile.sim.state.storage import bytes_of, raw


@compiles(ir.Let)
def _let(builder: Builder, stmt: ir.Let) -> None:
    var, value = stmt.var, builder.expressions.bytewise(stmt.value)
    is_static = builder.expressions.is_static(stmt.value)
    may_unify = not is_static and not var.dtype.is_float and not builder.in_vector

    def let(strand: Strand) -> None:
        found, taint = value(strand)
        if taint is None:
            strand.bind(var, strand.unified(found) if may_unify else found, None)
        else:
            strand.bind(var, found, taint.max(-1), taint)

    builder.emit(let)
    builder.bind(var, builder.varies(stmt.value), is_static)


@compiles(ir.Store)
def _store(builder: Builder, stmt: ir.Store) -> None:
    buffer, value = stmt.buffer, builder.expressions.bytewise(stmt.value)
    locate = builder.expressions.locate(buffer, stmt.indices)

    def store(strand: Strand) -> None:
        place = strand.block.place(buffer)
        index, inside = locate(strand, place)
        values, taint = value(strand)
        mask = strand.mask if inside is None else strand.narrowed(inside)
        memory.store(strand, place, index, values, taint, mask)

    builder.emit(store)


@compiles(ir.Move)
def _move(builder: Builder, stmt: ir.Move) -> None:
    """Registers need no alignment, so that side goes element by element."""
    item, width = stmt.src.buffer.dtype.bytes, stmt.src.buffer.dtype.bytes * stmt.count
    source, target = (
        builder.expressions.locate(side.buffer, side.indices, stmt.count) for side in (stmt.src, stmt.dst)
    )
    private = [side.buffer.scope in (ir.Scope.LOCAL, ir.Scope.FRAGMENT) for side in (stmt.src, stmt.dst)]
    steps = np.arange(stmt.count)

    def by_element(strand: Strand, index: Any) -> Any:
        strand.shape = (stmt.count, *strand.shape)
        return index + steps.reshape(-1, *[1] * (len(strand.shape) - 1))

    def move(strand: Strand) -> None:
        shape, mask = strand.shape, strand.mask
        src, dst = strand.block.place(stmt.src.buffer), strand.block.place(stmt.dst.buffer)
        read, written = source(strand, src).index, target(strand, dst).index
        if private[0]:
            parts, taint = memory.load(strand, src, by_element(strand, read), raw(item), mask)
            values = np.ascontiguousarray(np.moveaxis(parts, 0, -1)).view(raw(width))[..., 0]
            if taint is not None:
                taint = np.moveaxis(taint, 0, -2).reshape(*taint.shape[1:-1], width)
            strand.shape = shape
        else:
            values, taint = memory.load(strand, src, read, raw(width), mask)
        if private[1]:
            values = np.moveaxis(bytes_of(np.broadcast_to(values, shape)).view(raw(item)), -1, 0)
            if taint is not None:
                taint = np.moveaxis(np.broadcast_to(taint, (*shape, width)).reshape(*shape, -1, item), -2, 0)
            written = by_element(strand, written)
        memory.store(strand, dst, written, np.asarray(values), taint, mask)
        strand.shape = shape

    builder.emit(move)


def _update(stmt: ir.Atomic) -> Callable[..., Array] | None:
    if stmt.op in ("exchange", "store"):
        return exchange
    if stmt.op == "cas":
        return compare_and_swap
    return None if stmt.op == "load" else scalar.function(stmt.op, stmt.buffer.dtype)


@compiles(ir.Atomic)
def _atomic(builder: Builder, stmt: ir.Atomic) -> None:
    buffer, update = stmt.buffer, _update(stmt)
    operands = [builder.value(each) for each in (stmt.expected, stmt.value) if each is not None]
    locate = builder.expressions.locate(buffer, stmt.indices)

    def atomic(strand: Strand) -> None:
        place = strand.block.place(buffer)
        index, inside = locate(strand, place)
        mask = strand.mask if inside is None else strand.narrowed(inside)
        values = [operand(strand) for operand in operands]
        memory.require_clean(strand, strand.take_taint(), mask, "is the operand of an atomic")
        reads = stmt.op != "store" and (stmt.op != "exchange" or stmt.result is not None)
        old, taint = memory.atomic(strand, place, index, buffer.dtype.numpy, update, values, mask, stmt.order, reads)
        if stmt.result is not None:
            old = old if inside is None else np.where(inside, old, place.safe_value)
            strand.bind(stmt.result, old, None if taint is None else taint.max(-1))

    builder.emit(atomic)
    if stmt.result is not None:
        builder.bind(stmt.result, varying=True)


@compiles(ir.Assert, ir.Assume)
def _assert(builder: Builder, stmt: ir.Assert | ir.Assume) -> None:
    condition = builder.clean(stmt.condition, "is asserted on")
    if isinstance(stmt, ir.Assert):
        message, fix = "assertion failed" + (f": {stmt.message}" if stmt.message else ""), ""
    else:
        message, fix = f"the assumption `{stmt.condition!r}` is false", "assume only what holds for every argument"

    def check(strand: Strand) -> None:
        failing = strand.narrowed(~condition(strand))
        if failing.any():
            raise strand.fault("assertion", message, failing, fix=fix)

    builder.emit(check)
