"""The row numbers of a gather or a scatter are loaded once, all together, before the rows move."""

from __future__ import annotations

import math

from glasstile import ir
from glasstile.analysis.dependence import bound_within, in_memory, is_guarded, storage
from glasstile.diagnostics import Location
from glasstile.passes.lower.nest import Loops, from_registers
from glasstile.passes.lower.transfers import looped

_MOST_HELD = 32  # numbers from one table


def row_numbers_first(loops: Loops, body: ir.Body, changing: set[ir.Buffer], loc: Location) -> tuple[ir.Body, ir.Body]:
    """Return the loads of a gather's row numbers, and the body that uses them.

    They read only tensors that nothing writes, so they need no condition.
    """
    effects = (effect for stmt in body for effect in ir.all_effects(stmt) if in_memory(effect.buffer))
    numbers = ir.loads(*(index for effect in effects for index in effect.origin or ()))
    inner = bound_within(body) | {loops[-1][0]}
    first: list[ir.Stmt] = []
    held: dict[ir.Expr, ir.Expr] = {}
    for load in numbers:
        constant = all(is_guarded(buffer) and storage(buffer) not in changing for buffer in load.buffers)
        used = [(var, extent) for var, extent in loops if var in load.vars]
        shape = tuple(extent for _, extent in used)
        if constant and inner.isdisjoint(load.vars) and math.prod(shape) <= _MOST_HELD:
            registers = ir.Buffer(f"{load.buffer.name}_numbers", load.dtype, shape, ir.Scope.LOCAL, loc=loc)
            at = tuple(var for var, _ in used)
            first += looped(used, (ir.Store(registers, at, load, loc=loc),), loc)
            held[load] = ir.Load(registers, at)
    return tuple(first), from_registers(body, held)
