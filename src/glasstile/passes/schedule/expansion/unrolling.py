"""A short loop whose products wait for its arithmetic, such as scaling or dequantising, is unrolled.

The instructions between two trips, which count slots and build descriptors, then run beside that arithmetic, and no
longer between it and the next product. The device compiler makes the copies, so the schedule stays as it is.
Loops with a softmax are left alone: some gain 2%, and others spill, depending on the version of ptxas.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.cost import total_cycles
from glasstile.analysis.products import is_async_mma
from glasstile.diagnostics import remark
from glasstile.isa.chips import Chip

_FACTOR = 4
_SPARE_REGISTERS = 12  # with fewer, values that the copies have in common spill
_LEAST_TRIPS = 3 * _FACTOR
_MOST_CYCLES = 1600  # of the threads' work in one trip


def _gains(loop: ir.For, chip: Chip) -> bool:
    """A loop of unknown length would need more copies for its remainder."""
    nested = ir.walk(tuple(each for each in loop.body if isinstance(each, ir.For | ir.While | ir.If | ir.Role)))
    if not any(map(is_async_mma, loop.body)) or any(isinstance(each, ir.TileOp) for each in nested):
        return False
    work = total_cycles(loop.body, chip)
    return (ir.as_int(loop.extent) or 0) >= _LEAST_TRIPS and 0 < work.threads <= _MOST_CYCLES and not work.special


def with_unrolled_products(kernel: ir.Kernel, spare_registers: int, chip: Chip) -> ir.Kernel:
    def rule(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.For) or not _gains(stmt, chip):
            return stmt
        message = f"the loop is unrolled {_FACTOR} times, so that its bookkeeping runs beside its arithmetic"
        remark("pipeline", "unrolled-products", message, stmt.loc)
        return replace(stmt, unroll=False, factor=_FACTOR)

    return replace(kernel, body=ir.rewrite(kernel.body, rule)) if spare_registers >= _SPARE_REGISTERS else kernel
