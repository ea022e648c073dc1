"""wgmma, and the fences, commits and waits around it."""

from __future__ import annotations

from functools import cache, lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from glasstile import ir
from glasstile.isa.chips import WARPGROUP
from glasstile.isa.machine import Array
from glasstile.isa.nvidia import sync, wgmma
from glasstile.sim.engine import memory, watch
from glasstile.sim.engine.block import Block
from glasstile.sim.engine.code import Builder, compiles
from glasstile.sim.engine.expressions import USED_AS_ADDRESS, overrun
from glasstile.sim.engine.strand import Strand
from glasstile.sim.instructions.copies import read_shared, require_within
from glasstile.sim.instructions.products import WORD_BYTES, Products, guard_operands, multiplied, operands_of
from glasstile.sim.state import threadsets
from glasstile.sim.state.arrays import either
from glasstile.sim.state.events import Agent, Footprint, Use
from glasstile.sim.state.storage import BoundBuffer

_ACCUMULATES = attrgetter("accumulates")


def _warpgroups(strand: Strand) -> list[int]:
    """Return the strand's warpgroups, which must be whole."""
    first = strand.block.first_thread
    teams = [team << first for team in threadsets.teams(strand.bits >> first, WARPGROUP)]
    if missing := sum(teams) & ~strand.bits:
        message = f"an instruction for a whole warpgroup is not reached by {threadsets.describe(missing >> first)}"
        raise strand.fault("divergent_barrier", message, fix="branch on whole warpgroups of 128 threads")
    return teams


@compiles(wgmma.WgmmaFence, wgmma.WgmmaCommit, wgmma.WgmmaWait, sync.SetMaxRegisters)
def _bookkeeping(builder: Builder, stmt: ir.Call) -> None:
    instruction = stmt.instruction
    if isinstance(instruction, sync.SetMaxRegisters) and builder.info.checks_source:
        return  # as written it is a hint, which a chip drops where it could not be granted
    registers = [root for root in builder.info.product_roots if root.scope is ir.Scope.LOCAL]

    def step(strand: Strand) -> None:
        block = strand.block
        for team in _warpgroups(strand):
            if isinstance(instruction, wgmma.WgmmaCommit):
                Products.of(block).commit(team)
            elif isinstance(instruction, wgmma.WgmmaWait):
                Products.of(block).wait(team, instruction.pending)
            elif isinstance(instruction, wgmma.WgmmaFence):
                for operands in filter(None, (operands_of(block.place(root)) for root in registers)):
                    operands.fence(threadsets.members(team >> block.first_thread), block.info.lanes)

    builder.gather_teams(WARPGROUP)
    builder.emit(step)


@compiles(wgmma.PinRegisters)
def _pin(builder: Builder, stmt: ir.Call) -> None:
    (registers,) = stmt.outputs
    assert isinstance(registers, ir.Registers)

    def pin(strand: Strand) -> None:
        block = strand.block
        if (operands := operands_of(block.place(registers.buffer))) is not None:
            operands.pin(threadsets.members(strand.bits >> block.first_thread), block.info.lanes)

    builder.emit(pin)


@lru_cache(maxsize=1024)
def _described(descriptor: int, extent: int, item_bytes: int, transposed: bool) -> tuple[Array, Footprint]:
    addresses = wgmma.operand_addresses(descriptor, extent, item_bytes, transposed)
    return addresses // item_bytes, Footprint.covering(addresses, item_bytes)


@cache
def _accumulator_elements(columns: int) -> Array:
    """Return the flat index in the result of each `[thread, operand]`."""
    (row, column), _ = wgmma.accumulator_layout(columns).table()
    return (row * columns + column)[wgmma.accumulator_order(columns)].T


@cache
def _operand_positions(dtype: ir.DType) -> Array:
    """Return, for each `[m, k]` of an A operand, its position among the elements of `[thread, operand]`."""
    layout = wgmma.operand_layout(dtype)
    coordinates = tuple(np.indices(layout.shape))
    word, within = np.divmod(layout.slot_of(coordinates), WORD_BYTES // dtype.bytes)
    operand = np.argsort(wgmma.OPERAND_ORDER)[word]
    return layout.owner(coordinates) * layout.slots + operand * (WORD_BYTES // dtype.bytes) + within


class _Held(NamedTuple):
    """A warpgroup's registers: as `[thread, operand]` words of the storage, and as an index into `[thread, word]`."""

    words: Array
    grid: tuple[slice, slice | Array]
    order: Array  # the operand in each column of `grid`


class _RegisterOperand:
    def __init__(self, builder: Builder, operand: ir.Registers) -> None:
        self.buffer, self.base = operand.buffer, builder.clean(operand.base, USED_AS_ADDRESS)
        self._offsets = np.array(operand.offsets)
        self._known: dict[tuple[int, int], _Held] = {}

    def locate(self, strand: Strand, team: int, base: int, use: Use) -> tuple[BoundBuffer, _Held]:
        place, first = strand.block.place(self.buffer), threadsets.lowest(team) - strand.block.first_thread
        if (first, base) not in self._known:
            slots, order = base + self._offsets, self._offsets.argsort()
            for slot in (slots.min(), slots.max()):
                if not 0 <= slot < self.buffer.dims[0]:
                    overrun(strand, self.buffer, 0, [slot], np.True_)
            words = np.arange(first, first + WARPGROUP)[:, None] * (place.pitch_bytes // WORD_BYTES) + slots
            columns = slice(slots.min(), slots.max() + 1) if np.ptp(slots) + 1 == len(slots) else slots[order]
            self._known[first, base] = _Held(words, (slice(first, first + WARPGROUP), columns), order)
        held = self._known[first, base]
        if (operands := operands_of(place)) is not None:
            if (use is Use.READ) in map(_ACCUMULATES, operands.flights):
                operands.touch(strand, place, use, held.words * WORD_BYTES, by_product=use is Use.WRITE)
            operands.require_fence(strand, place, held.grid)
            Products.of(strand.block).hold(strand, team, place, held.words, accumulates=use is Use.WRITE)
        return place, held


def from_shared(
    strand: Strand,
    agent: Agent,
    root: ir.Buffer | None,
    descriptor: int,
    extent: int,
    dtype: ir.DType,
    transposed: bool,
    block: Block | None = None,
) -> tuple[Array, Any]:
    """Return an operand and its taint, from the shared memory of `block`, by default the strand's own."""
    place = (block or strand.block).shared_place(root)
    indices, footprint = _described(descriptor, extent, dtype.bytes, transposed)
    require_within(strand, place, footprint, "the operand of a product")
    return read_shared(strand, place, agent, indices, footprint, dtype)


def _from_registers(
    strand: Strand, operand: _RegisterOperand, team: int, base: int, dtype: ir.DType
) -> tuple[Array, Any]:
    place, held = operand.locate(strand, team, base, Use.READ)
    data, marks = place.storage.typed(np.dtype(np.uint32))
    positions, taint = _operand_positions(dtype), None
    if not memory.is_clean(found := marks.take(held.words), place):
        taint = memory.taint_of(strand, place, found, lambda: held.words * WORD_BYTES)
    if taint is not None:
        taint = taint.reshape(-1, dtype.bytes).max(1).take(positions)
    return data.take(held.words).view(dtype.numpy).take(positions), taint


@compiles(wgmma.Wgmma)
def _wgmma(builder: Builder, stmt: ir.Call) -> None:
    instruction, (a_input, b_input, keep_input), (output,) = stmt.instruction, stmt.inputs, stmt.outputs
    assert isinstance(instruction, wgmma.Wgmma) and isinstance(output, ir.Registers)
    a_registers = _RegisterOperand(builder, a_input) if isinstance(a_input, ir.Registers) else None
    accumulators = _RegisterOperand(builder, output)
    guard_operands(builder)
    values = [a_registers.base if a_registers else builder.clean(a_input, USED_AS_ADDRESS)]
    values += [
        builder.clean(b_input, USED_AS_ADDRESS),
        builder.clean(keep_input, "decides a branch"),
        accumulators.base,
    ]
    a_root, b_root = builder.info.shared_root(a_input), builder.info.shared_root(b_input)
    elements = np.ascontiguousarray(_accumulator_elements(instruction.columns)[:, np.argsort(output.offsets)])

    def multiply(strand: Strand, team: int, a: int, b: int, keep: int, base: int) -> None:
        agent = Products.of(strand.block).queue(team).agent
        if a_registers:
            left = _from_registers(strand, a_registers, team, a, instruction.a_dtype)
        else:
            left = from_shared(strand, agent, a_root, a, wgmma.ROWS, instruction.a_dtype, instruction.transpose_a)
        right, right_taint = from_shared(
            strand, agent, b_root, b, instruction.columns, instruction.b_dtype, instruction.transpose_b
        )
        product, taint, sources = multiplied(strand, left, (right.T, None if right_taint is None else right_taint.T))
        place, held = accumulators.locate(strand, team, base, Use.WRITE)
        data, marks = (each.reshape(strand.block.info.lanes, -1) for each in place.storage.typed(output.dtype.numpy))
        total = product.take(elements).astype(data.dtype, copy=False)
        taint = None if taint is None else taint.take(elements)
        sources = [np.broadcast_to(each, product.shape).take(elements) for each in sources]
        unchanged_marks = keep and taint is None
        if keep:
            sources.append(old := data[held.grid])
            total += old
            if not memory.is_clean(found := marks[held.grid], place):
                old_taint = memory.taint_of(strand, place, found, lambda: held.words[:, held.order] * WORD_BYTES)
                taint, unchanged_marks = either(taint, None if old_taint is None else old_taint.max(-1)), False
        if strand.block.settings.find_nan:
            watch.check_tile(strand, "the wgmma", total, sources, taint)
        data[held.grid] = total
        if not unchanged_marks:
            marks[held.grid] = memory.marks_for(place, None if taint is None else taint[..., None], WORD_BYTES)

    def step(strand: Strand) -> None:
        cases = strand.cases(*(value(strand) for value in values))
        for team in _warpgroups(strand):
            numbers = next((numbers for bits, numbers in cases if bits & team == team), None)
            if numbers is None:
                raise strand.fault("divergent_barrier", "the threads of a warpgroup give a wgmma different operands")
            multiply(strand, team, *numbers)

    builder.gather_teams(WARPGROUP)
    builder.emit(step)
