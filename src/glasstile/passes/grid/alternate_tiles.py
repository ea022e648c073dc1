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
from glasstile.analysis.registers import SCALAR_REGISTERS, peak_registers, registers_of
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


def wants_alternation(kernel: ir.Kernel, blocks: int, context: Context) -> bool:
    """Whether two warpgroups should take its tiles in turn, if so many `blocks` would else share a multiprocessor."""
    chip, options = context.chip, context.options
    if not (options.alternate_tiles or options.always_alternate_tiles) or not chip.has("wgmma"):
        return False
    has_turns = blocks <= CONSUMERS and (ir.as_int(block_count(kernel)) or math.inf) > chip.sm_count
    return options.always_alternate_tiles or (has_turns and _has_heavy_epilogue(kernel, chip))


def _obstacle(kernel: ir.Kernel, gathers: bool) -> str | None:
    stmts = list(ir.walk(kernel.body))
    if gathers:
        return "the producer gathers, for which it needs the registers; load whole tiles by `T.copy`"
    if kernel.prelude or any(ir.is_call(each, Ptx, Builtin) for each in stmts):
        return "C code or inline PTX may ask the hardware for the thread's index; use the language's own functions"
    if any(isinstance(each, ir.Barrier) and ir.as_int(each.id) is None for each in stmts):
        return "the kernel computes the numbers of its barriers; give them constant ones"
    return None


def refuse_alternation(why: str, *locations: Location, slow: bool) -> None:
    message = f"no second warpgroup takes every other tile: {why}"
    remark("persistent", "no-alternate-tiles", message, *locations, slow=slow)


def _budget(fragment_registers: int, chip: Chip) -> Budget | None:
    """Return the budget in which each thread of both warpgroups has so many registers for fragments, if any."""
    needed = fragment_registers + 2 * SCALAR_REGISTERS
    budgets = (budget_for(CONSUMERS * WARPGROUP, 1, chip, kept) for kept in _KEPT_REGISTERS)
    return next((each for each in budgets if each.registers >= needed), None)


def _largest_beside(sums: set[ir.Buffer], kernel: ir.Kernel) -> tuple[ir.Buffer, Location] | None:
    """Return the largest fragment that is not one of the `sums`, and the line that first writes it."""
    written = (
        (root, stmt.loc)
        for stmt in ir.walk(kernel.body)
        if isinstance(stmt, ir.TileOp)
        for root in sorted(ir.roots_written(stmt) - sums, key=lambda each: each.name)
        if root.scope is ir.Scope.FRAGMENT
    )
    return max(written, key=lambda each: registers_of(each[0]), default=None)


def alternating_budget(source: ir.Kernel, expanded: ir.Kernel, gathers: bool, context: Context) -> Budget | None:
    """Return the registers of a block whose two warpgroups alternate tiles, or leave a remark that says why it cannot.

    `expanded` is `source` once scheduled. A tile whose sums alone are too large for one warpgroup saves loads in
    return, so that refusal is slow only if the user asked for alternation.
    """
    chip, threads = context.chip, source.threads
    products = [each for each in ir.walk(expanded.body) if isinstance(each, ir.Gemm)]
    sums = {each.c.buffer.root for each in products}
    budget = _budget((peak_registers(expanded.body) - SCALAR_REGISTERS) * threads // WARPGROUP, chip)
    too_wide = any(each.plan.launch_registers > chip.register_limit((CONSUMERS + 1) * WARPGROUP) for each in products)
    if too_wide or not (budget or _budget(sum(map(registers_of, sums)) * threads // WARPGROUP, chip)):
        why = f"two tiles do not fit in the registers; use smaller ones, for {WARPGROUP} threads"
        refuse_alternation(why, source.loc, slow=context.options.always_alternate_tiles)
    elif obstacle := _obstacle(source, gathers):
        refuse_alternation(obstacle, source.loc, slow=True)
    elif budget is None:
        fragment, loc = _largest_beside(sums, source) or (None, source.loc)
        what = f"`{fragment.name}`" if fragment else "the local arrays"
        fix = "read or compute each element in the loop that uses it, or keep them in shared memory"
        refuse_alternation(f"the registers hold two tiles' sums, but not {what} too; {fix}", loc, slow=True)
    elif threads != WARPGROUP:
        refuse_alternation(f"a tile takes {threads} threads; use `threads={WARPGROUP}`", source.loc, slow=True)
    else:
        return budget
    return None
