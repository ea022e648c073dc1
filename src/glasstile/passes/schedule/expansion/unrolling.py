"""A loop whose products wait for its arithmetic gets two or four copies of its body.

The instructions between two trips, which count slots and build descriptors, then run beside that arithmetic, and no
longer between it and the next product. The device compiler makes the copies, so the schedule stays as it is.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.cost import total_cycles
from glasstile.analysis.products import is_async_mma
from glasstile.diagnostics import remark
from glasstile.isa.chips import Chip

_SPARE_REGISTERS = 12  # with fewer, values that two copies have in common spill
_LEAST_ROUNDS = 3  # of the unrolled loop
_MOST_CYCLES = {4: 1000, 2: 3000}  # of the threads' work in one trip, for each factor; longer code runs slower


def _is_straight(stmt: ir.Stmt) -> bool:
    """Whether a thread runs the same tile operations of it in every trip."""
    if isinstance(stmt, ir.If) and set(stmt.condition.vars) == {ir.THREAD} and not stmt.condition.buffers:
        return all(map(_is_straight, (*stmt.then, *stmt.otherwise)))
    is_control = isinstance(stmt, ir.For | ir.While | ir.If)
    return not is_control or not any(isinstance(each, ir.TileOp) for each in ir.walk((stmt,)))


def _factor(loop: ir.For, chip: Chip) -> int:
    """A loop of unknown length would need more copies for its remainder."""
    if not any(map(is_async_mma, ir.walk(loop.body))) or not all(map(_is_straight, loop.body)):
        return 1
    trips, work = ir.as_int(loop.extent) or 0, total_cycles(loop.body, chip).threads
    return next((n for n, most in _MOST_CYCLES.items() if trips >= n * _LEAST_ROUNDS and 0 < work <= most), 1)


def with_unrolled_products(kernel: ir.Kernel, spare_registers: int, chip: Chip) -> ir.Kernel:
    def rule(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.For) or (factor := _factor(stmt, chip)) == 1:
            return stmt
        message = f"the loop is unrolled {factor} times, so that its bookkeeping runs beside its arithmetic"
        remark("pipeline", "unrolled-products", message, stmt.loc)
        return replace(stmt, unroll=False, factor=factor)

    return replace(kernel, body=ir.rewrite(kernel.body, rule)) if spare_registers >= _SPARE_REGISTERS else kernel
