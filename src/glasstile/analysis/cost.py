"""How many cycles of one multiprocessor a statement takes, on the engine that runs it.

These are throughputs at the chip's peak rates, for a block that has the multiprocessor to itself. They rank the
schedules of one loop, and are no prediction of a kernel's time.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from glasstile import ir
from glasstile.isa.chips import Chip

_SPECIAL_FUNCTIONS = ("exp", "exp2", "exp10", "log", "log2", "log10", "tanh", "rsqrt", "sin", "cos")
_BRANCH_TAKEN = 0.5  # the share of the time that either arm of a branch is taken to run


class Cycles(NamedTuple):
    """The time on the tensor cores, in the threads' own instructions, and of the latter in special functions."""

    tensor: float = 0
    threads: float = 0
    special: float = 0


def _sum(parts: list[Cycles], times: float = 1) -> Cycles:
    return Cycles(*(times * sum(each) for each in zip(*parts)))


def _share(expr: ir.Expr, loop: ir.Parallel) -> float:
    """The share of a thread's iterations that compute `expr`: one that follows only the row is computed once for it."""
    if loop.layout is None or any(stmt.defines() for stmt in ir.walk(loop.body)):
        return 1
    return 1 / math.prod(slots for var, slots in zip(loop.vars, loop.layout.slot_shape) if var not in expr.vars)


def _of_elements(loop: ir.Parallel, chip: Chip) -> Cycles:
    """Arithmetic, special functions and memory accesses run side by side, so the slowest of them sets the time."""
    inside, rates = list(ir.walk(loop.body)), chip.rates
    operations = [
        expr
        for expr in ir.subexpressions(*(expr for stmt in inside for expr in ir.expressions(stmt)))
        if isinstance(expr, ir.Op) and expr.dtype.is_float
    ]
    functions = sum(_share(each, loop) for each in operations if each.name.removeprefix("fast_") in _SPECIAL_FUNCTIONS)
    calls = sum(isinstance(stmt, ir.Call) for stmt in inside)
    moved_bytes = sum(
        each.buffer.dtype.bytes
        for each in ir.all_effects(loop)
        if each.buffer.scope in (ir.Scope.GLOBAL, ir.Scope.SHARED)
    )
    extents = (loop.layout.slots, loop.layout.threads) if loop.layout else (ir.as_int(e) or 1 for e in loop.extents)
    elements = math.prod(extents)
    special = elements * functions / rates.special_functions
    arithmetic = elements * max(len(operations) + calls, 1) / rates.operations
    return Cycles(0, max(arithmetic, special, elements * moved_bytes / rates.shared_bytes), special)


def cycles(stmt: ir.Stmt, chip: Chip) -> Cycles:
    """Copies between global and shared memory count for nothing: an engine of their own makes them."""
    match stmt:
        case ir.Gemm():
            return Cycles(tensor=math.prod(stmt.mnk) * stmt.a.buffer.dtype.bytes / 2 / chip.rates.multiplies)
        case ir.Parallel():
            return _of_elements(stmt, chip)
    if not isinstance(stmt, ir.If | ir.For | ir.While | ir.Role):
        return Cycles()
    nested = [cycles(each, chip) for body in ir.bodies(stmt) for each in body]
    trips = ir.as_int(stmt.extent) or 1 if isinstance(stmt, ir.For) else 1
    only_arithmetic = isinstance(stmt, ir.If) and not any(each.tensor for each in nested)
    return _sum(nested, _BRANCH_TAKEN if only_arithmetic else trips)


def total_cycles(body: ir.Body, chip: Chip) -> Cycles:
    return _sum([cycles(stmt, chip) for stmt in body])


def load_cycles(size_bytes: int, chip: Chip) -> float:
    """From the start of a load until its last byte is in shared memory, when it hits in L2."""
    return chip.rates.load_latency + size_bytes / chip.rates.load_bytes
