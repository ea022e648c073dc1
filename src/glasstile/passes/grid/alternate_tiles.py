"""When a persistent block gets a second consumer warpgroup, which takes every other tile (CUTLASS's "ping-pong").

    warpgroup 0:   products 0   epilogue 0   products 2   epilogue 2
    warpgroup 1:                products 1   epilogue 1   products 3

Two blocks on one multiprocessor would do the like, but nothing keeps them out of step, and each has only half of the
shared memory for its rings. Here one ring serves whichever warpgroup has the tensor cores.
`passes/schedule/roles/alternating.py` writes the code.
"""

from __future__ import annotations

import math

from glasstile import ir
from glasstile.analysis.blocks import block_count
from glasstile.analysis.cost import total_cycles
from glasstile.analysis.registers import SCALAR_REGISTERS, peak_registers
from glasstile.analysis.resources import Budget, budget_for
from glasstile.diagnostics import Location, remark
from glasstile.isa.chips import WARPGROUP, Chip
from glasstile.isa.extern import Builtin
from glasstile.isa.nvidia.ptx import Ptx
from glasstile.passes.context import Context

CONSUMERS = 2
_HEAVY = 1 / 16  # the time of an epilogue over that of the products, from which it is worth hiding
_STORED_ELEMENTS = 8  # by a multiprocessor in a cycle, when all of them store 16-bit results
_TYPICAL_TRIPS = 16  # in place of a dynamic number
_KEPT_REGISTERS = (40, 24)  # by the producer, if the consumers can spare them, and at least


def _has_heavy_epilogue(kernel: ir.Kernel, chip: Chip) -> bool:
    """Whether the pipelined loops only multiply, and the rest takes a fair part of their time but not all memory's."""
    loops = [each for each in ir.walk(kernel.body) if isinstance(each, ir.For) and each.stages]
    trips = [(ir.as_int(each.extent) or _TYPICAL_TRIPS, total_cycles(each.body, chip)) for each in loops]
    if any(trip.threads for _, trip in trips):
        return False
    products = sum(count * trip.tensor for count, trip in trips)
    results = {each.c.buffer for each in ir.walk(loops) if isinstance(each, ir.Gemm)}
    stores = sum(math.prod(each.dims) for each in results) / _STORED_ELEMENTS
    return stores < products and total_cycles(kernel.body, chip).threads >= _HEAVY * products


def _obstacle(kernel: ir.Kernel, gathers: bool) -> str | None:
    stmts = list(ir.walk(kernel.body))
    if kernel.threads != WARPGROUP:
        return f"a tile takes {kernel.threads} threads; use tiles for {WARPGROUP}"
    if gathers:
        return "the producer gathers, for which it needs the registers"
    if kernel.prelude or any(ir.is_call(each, Ptx, Builtin) for each in stmts):
        return "C code or inline PTX may ask the hardware for the thread's index"
    if any(isinstance(each, ir.Barrier) and ir.as_int(each.id) is None for each in stmts):
        return "the kernel computes the numbers of its barriers"
    return None


def refuse_alternation(why: str, loc: Location) -> None:
    remark("persistent", "no-alternate-tiles", f"no second warpgroup takes every other tile: {why}", loc)


def alternating_budget(
    source: ir.Kernel, expanded: ir.Kernel, blocks: int, gathers: bool, context: Context
) -> Budget | None:
    """Return the registers of a block whose two warpgroups alternate tiles, if it is to be one.

    `expanded` is `source` once scheduled, of which so many `blocks` would otherwise share a multiprocessor.
    """
    chip, options = context.chip, context.options
    if not (options.alternate_tiles or options.always_alternate_tiles) or not chip.has("wgmma"):
        return None
    has_turns = blocks <= CONSUMERS and (ir.as_int(block_count(source)) or math.inf) > chip.sm_count
    if not (options.always_alternate_tiles or (has_turns and _has_heavy_epilogue(source, chip))):
        return None
    needed = peak_registers(expanded.body) + SCALAR_REGISTERS
    budgets = (budget_for(CONSUMERS * WARPGROUP, 1, chip, kept) for kept in _KEPT_REGISTERS)
    budget = next((each for each in budgets if each.registers >= needed), None)
    at_launch = chip.register_limit((CONSUMERS + 1) * WARPGROUP)
    too_wide = any(isinstance(s, ir.Gemm) and s.plan.launch_registers > at_launch for s in ir.walk(expanded.body))
    why = _obstacle(source, gathers)
    if why is None and budget is not None and not too_wide:
        return budget
    refuse_alternation(why or "two tiles do not fit in the registers; use smaller ones", source.loc)
    return None
