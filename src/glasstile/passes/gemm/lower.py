"""From a planned product to the code of each thread. Shared accesses keep their logical indices."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.groups import Place
from glasstile.diagnostics import Location
from glasstile.isa.nvidia.wgmma import WgmmaWait
from glasstile.passes.context import Context
from glasstile.passes.gemm.operands import Operand
from glasstile.passes.gemm.plan import tf32_bits
from glasstile.passes.gemm.registers import Held, is_element, loop, zeroed
from glasstile.passes.gemm.warp import warp_product
from glasstile.passes.gemm.warpgroup import pinned, warpgroup_product


def _scalar_product(gemm: ir.Gemm, registers: Held) -> ir.Body:
    """Any types, shapes and threads: each thread sums the products for its own elements."""
    sums, layout = registers[gemm.c.buffer], gemm.plan.c

    def factor(operand: Operand, across: ir.Expr, k: ir.Expr) -> ir.Expr:
        value: ir.Expr = ir.Load(operand.buffer, operand.at(across, k))
        if value.dtype == ir.FLOAT32:
            value = ir.bitcast(tf32_bits(ir.bitcast(value, ir.UINT32)), ir.FLOAT32)
        return ir.cast(value, sums.dtype)

    def add(k: ir.Expr, slot: ir.Expr) -> ir.Body:
        a, b = (factor(*pair, k) for pair in zip(Operand.both(gemm), layout.coordinates(ir.THREAD, slot)))
        old = ir.Load(sums, (slot,))
        store = ir.Store(sums, (slot,), ir.op("fma", a, b, old) if sums.dtype.is_float else a * b + old)
        present = is_element(layout, slot)
        return (store if present is ir.TRUE else ir.If(present, (store,)),)

    steps = loop("k", gemm.mnk[2], lambda k: loop("slot", layout.slots, lambda slot: add(k, slot)), ir.LoopKind.SERIAL)
    return *zeroed(sums, gemm.clear), *steps


def _located(body: ir.Body, loc: Location) -> ir.Body:
    return ir.rewrite(body, lambda stmt: replace(stmt, loc=loc))


def lower_gemm(gemm: ir.Gemm, registers: Held, place: Place, context: Context) -> ir.Body:
    """For every thread of the group. `registers` has each fragment's slots. Barriers and fences are the caller's."""
    if gemm.plan.kind == "wgmma":
        body = warpgroup_product(gemm, registers, place)
    elif gemm.plan.kind == "fma":
        body = _scalar_product(gemm, registers)
    else:
        body = warp_product(gemm, registers, place, context.chip)
    return _located(body, gemm.loc)


def lower_wait(wait: ir.WaitGemm, registers: Held, context: Context) -> ir.Body:
    retired = (registers[buffer.root] for buffer in wait.retires or () if buffer.root in registers)
    return _located((ir.Call(WgmmaWait(wait.pending)), *pinned(retired)), wait.loc)
