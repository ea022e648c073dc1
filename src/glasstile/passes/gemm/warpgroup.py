"""A product as wgmma instructions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from glasstile import ir
from glasstile.analysis.groups import Place
from glasstile.analysis.products import leaves_products_in_flight
from glasstile.arith import Facts
from glasstile.isa.chips import WARPGROUP
from glasstile.isa.nvidia import wgmma
from glasstile.isa.nvidia.sync import Opaque
from glasstile.layout.memory import CHUNK_BYTES
from glasstile.passes.gemm.operands import Operand
from glasstile.passes.gemm.plan import Tiling
from glasstile.passes.gemm.registers import Held, loop, words_of
from glasstile.passes.layouts.swizzle import checked, flat_storage, layout_through


def pinned(buffers: Iterable[ir.Buffer]) -> ir.Body:
    """Keep the C compiler from moving the uses of these registers across this point."""
    calls = []
    for slots in buffers:
        words = slots if slots.dtype in (ir.FLOAT32, ir.INT32) else words_of(slots)
        pin = wgmma.PinRegisters(words.dims[0], "f" if words.dtype == ir.FLOAT32 else "r")
        calls.append(ir.Call(pin, outputs=(ir.Registers(words, 0, range(words.dims[0])),)))
    return tuple(calls)


def _start(operand: Operand) -> ir.Expr:
    """In a cluster, the high bits of a shared address say which block it is in."""
    return (ir.Address(flat_storage(operand.buffer), (0,)) >> 4) & wgmma.ADDRESS_MASK


def descriptor(
    operand: Operand, across: Any, k: Any, facts: Facts, flags: int = 0, start: ir.Expr | None = None
) -> ir.Expr:
    """Only the low word varies, and within a product by constants, so that it stays in uniform registers."""
    buffer = operand.buffer
    layout = layout_through(buffer, buffer.root.layout)
    assert layout is not None
    bits = wgmma.panel_descriptor(layout, not operand.k_major) | flags
    indices = checked(buffer, operand.at(across, k))
    chunks = facts.simplify(layout.plain_offset(indices) // (CHUNK_BYTES // buffer.dtype.bytes))
    low = (_start(operand) if start is None else start) + ir.Const(bits, ir.UINT32) + ir.cast(chunks, ir.UINT32)
    return ir.cast(low, ir.UINT64) | ir.Const(bits >> 32 << 32, ir.UINT64)


def _sums(slots: ir.Buffer, tiling: Tiling, row: int, column: int) -> ir.Registers:
    """One instruction's accumulator. With swapped operands, the fragment's slots are the transpose of the result's."""
    sums = tiling.atom.c.registers(slots, tiling.result, row, column)
    if not tiling.swapped:
        return sums
    (rows, columns), first = tiling.result.slot_shape, ir.as_int(sums.base) or 0
    return ir.Registers(slots, 0, [(first + at) % columns * rows + (first + at) // columns for at in sums.offsets])


def warpgroup_product(gemm: ir.Gemm, registers: Held, place: Place) -> ir.Body:
    tiling: Tiling = gemm.plan.tiling
    atom, (down, across), (a, b) = tiling.atom, tiling.grid, Operand.both(gemm, tiling.swapped)
    m, n, k = atom.mnk
    steps = gemm.mnk[2] // k
    unit = ir.THREAD // WARPGROUP - place.group.first // WARPGROUP
    in_registers = a.buffer.scope is ir.Scope.FRAGMENT
    held = [registers[each] for each in (gemm.c.buffer, a.buffer)[: 1 + in_registers]]
    instruction = wgmma.Wgmma(n, a.dtype, b.dtype, in_registers, not a.k_major, not b.k_major)
    # A condition that is computed among the instructions makes ptxas run them one at a time.
    keeps = ir.cast(~gemm.clear, ir.INT32)
    named: ir.Body = ()
    if not isinstance(keeps, ir.Const):
        kept = ir.Var("keep")
        named, keeps = (ir.Let(kept, keeps),), kept

    hidden: ir.Var | None = None
    if not in_registers and any(map(leaves_products_in_flight, place.parents)):
        # Shared by the first trip and the loop, the descriptors of a long A would overflow the uniform registers.
        hidden = ir.Var("start", ir.UINT32)
        named += (ir.Call(Opaque(), (_start(a),), (hidden,)),)

    def issue(step: ir.Expr) -> ir.Body:
        facts = place.facts.ranging((step, steps)) if isinstance(step, ir.Var) else place.facts
        keep = ir.select(ir.eq(step, 0), keeps, 1)
        calls = []
        for row in range(tiling.repeats[0]):
            if in_registers:
                left: ir.Expr = atom.a.registers(words_of(held[1]), gemm.plan.a or gemm.plan.b, row, step)
            else:
                left = descriptor(a, (row * down + unit % down) * m, step * k, facts, start=hidden)
            for column in range(tiling.repeats[1]):
                right = descriptor(b, (unit // down % across * tiling.repeats[1] + column) * n, step * k, facts)
                sums = _sums(held[0], tiling, row, column)
                calls.append(ir.Call(instruction, (left, right, keep), (sums,)))
        return tuple(calls)

    return (
        *named,
        *pinned(held),
        ir.Call(wgmma.WgmmaFence()),
        *loop("k", steps, issue, ir.LoopKind.UNROLLED),
        ir.Call(wgmma.WgmmaCommit()),
        *((ir.Call(wgmma.WgmmaWait(0)), *pinned(held)) if gemm.wait else ()),
    )
