"""Scheduling breaks, which keep ptxas from undoing an order. It moves no instruction across one."""

from __future__ import annotations

import itertools

from glasstile import ir
from glasstile.analysis.registers import registers_of
from glasstile.diagnostics import remark
from glasstile.isa.chips import WARPGROUP
from glasstile.isa.nvidia.sync import SchedulingBreak
from glasstile.passes.schedule.model.steps import Phase, Step
from glasstile.passes.schedule.ordering.orders import Order
from glasstile.passes.schedule.ordering.overlap import LoopBody


def with_break(steps: list[Step], position: int, body: LoopBody) -> list[Step]:
    pause = ir.Call(SchedulingBreak(), (ir.THREAD // WARPGROUP,), loc=body.loop.loc)
    return [*steps[:position], Step(pause, phases=Phase.STEADY), *steps[position:]]


def with_products_held_back(steps: list[Step], order: Order, body: LoopBody) -> list[Step]:
    """ptxas issues a product as soon as its operand is ready, ahead of arithmetic that would have freed registers.

    If it then runs out of them, it serialises every product of the kernel. `steps` are those of `order`.
    """
    orders = body.orders
    for position, at in reversed(list(enumerate(order.sequence))):
        product = body.steps[at]
        if not isinstance(product, ir.Gemm) or product.plan.kind != "wgmma" or not (product.plan.a or product.plan.b):
            continue
        before = itertools.takewhile(lambda each: each not in orders.products, reversed(order.sequence[:position]))
        if any(orders.costs[each].threads and at not in orders.graph.with_successors([each]) for each in before):
            operand = product.a if product.plan.a else product.b
            if body.registers(order) + registers_of(operand.buffer) > body.most_registers():
                steps = with_break(steps, position, body)
                message = "this product waits for the arithmetic before it, which frees the registers that it needs"
                remark("overlap", "held-back", message, product.loc)
    return steps
