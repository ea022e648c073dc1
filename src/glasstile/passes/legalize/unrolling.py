"""Chooses which loops the device compiler unrolls. Its time grows faster than the code that it is given."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.diagnostics import CompileError, remark
from glasstile.isa.chips import Chip
from glasstile.isa.extern import ExternCall
from glasstile.isa.records import Precondition, record_of
from glasstile.passes.context import Context, kernel_pass

_ASKS_TO_UNROLL = (ir.LoopKind.UNROLLED, ir.LoopKind.INDEPENDENT)
# The statements that a loop may become, by what unrolling it can gain.
_MOST_TO_KEEP_REGISTERS = 16384
_MOST_OTHERWISE = 2048
_MOST_IN_MEMORY = 64  # it indexes an array that is far too large for registers anyway
_SHORT = 64
_FEW_TRIPS = 8
OPERAND_REGISTERS = 1024  # of one thread's share of a tile that matrix instructions name register by register


def _budget(loop: ir.For, chip: Chip) -> int:
    local = (effect for effect in ir.all_effects(loop) if effect.buffer.scope is ir.Scope.LOCAL)
    indexed = {each.buffer.root for each in local if any(loop.var in index.vars for index in each.origin or ())}
    if any(root.size_bytes > 2 * 4 * chip.registers_per_thread for root in indexed):
        return _MOST_IN_MEMORY
    return _MOST_TO_KEEP_REGISTERS if indexed else _MOST_OTHERWISE


def _check_operands(stmt: ir.Call, chip: Chip) -> None:
    """Refuse register operands past the limit. They cannot stay in a loop, and would take minutes to compile."""
    for root in (each.buffer.root for each in (*stmt.inputs, *stmt.outputs) if isinstance(each, ir.Registers)):
        if root.size_bytes > 4 * OPERAND_REGISTERS:
            message = f"each thread holds {root.size_bytes // 4} registers of `{root.name}`"
            message += f"; the limit is {OPERAND_REGISTERS}, and {chip} has {chip.registers_per_thread}"
            raise CompileError("limit", message, stmt.loc, root.loc, fix="use smaller tiles or more threads")


def _unrolled_size(stmt: ir.Stmt) -> int:
    once = sum(_unrolled_size(each) for body in ir.bodies(stmt) for each in body) or 1
    if isinstance(stmt, ir.For):
        return once * (ir.as_int(stmt.extent) or _MOST_OTHERWISE)
    return once * _MOST_OTHERWISE if isinstance(stmt, ir.While) else once


def _is_short(loop: ir.For) -> bool:
    """Whether it is a few statements in all, such as the steps of a reduction by shuffles, and has no barrier."""
    waits = any(isinstance(stmt, ir.Barrier | ir.GridBarrier) for stmt in ir.walk(loop.body))
    return not waits and _unrolled_size(loop) <= _SHORT


def _has_few_loads(loop: ir.For) -> bool:
    """Whether it is a few trips that each wait for memory, and would wait together if it were unrolled."""
    loads = any(root.scope is not ir.Scope.LOCAL for root in ir.roots_read(loop))
    return loads and (ir.as_int(loop.extent) or 0) <= _FEW_TRIPS and _unrolled_size(loop) <= _FEW_TRIPS * _SHORT


def _rolled_loops(kernel: ir.Kernel, chip: Chip) -> set[ir.For]:
    """Return the loops that ask to be unrolled and are too large for it. Inner loops are served first."""
    rolled: set[ir.For] = set()

    def size(stmt: ir.Stmt) -> int:
        if isinstance(stmt, ir.Call):
            _check_operands(stmt, chip)
        once = sum(size(each) for body in ir.bodies(stmt) for each in body) or 1
        if not isinstance(stmt, ir.For) or stmt.kind not in _ASKS_TO_UNROLL:
            return once
        whole = once * (ir.as_int(stmt.extent) or 1)
        if whole <= max(once, _MOST_IN_MEMORY) or whole <= _budget(stmt, chip):
            return whole
        rolled.add(stmt)
        message = "a loop is too large to unroll, so any array that it indexes lies in memory"
        remark("unroll", "local-memory", f"{message}; use smaller tiles or more threads", stmt.loc, slow=True)
        return once

    for stmt in kernel.body:
        size(stmt)
    return rolled


def _indexes_registers(loop: ir.For) -> bool:
    """Whether keeping a loop of known length rolled would put a local array in memory."""
    return isinstance(loop.extent, ir.Const) and any(
        effect.buffer.scope is ir.Scope.LOCAL and any(loop.var in index.vars for index in effect.origin or ())
        for effect in ir.all_effects(loop)
    )


def _is_collective(stmt: ir.Stmt) -> bool:
    """Whether threads wait for each other here, so that unrolling would overlap nothing."""
    if isinstance(stmt, ir.Call) and not isinstance(stmt.instruction, ExternCall | Precondition):
        return stmt.instruction.warp_wide or stmt.instruction.orders
    return isinstance(stmt, ir.Barrier | ir.GridBarrier)


def _choice(loop: ir.For) -> bool | None:
    """Whether to unroll a loop that is not too large for it, or `None` to leave that to the device compiler."""
    if loop.unroll is not None:
        return loop.unroll
    if loop.kind in _ASKS_TO_UNROLL:
        prints = loop.kind is ir.LoopKind.INDEPENDENT and any(map(record_of, ir.walk(loop.body)))
        return not prints or _indexes_registers(loop)  # an unrolled print takes long to compile
    if any(map(_is_collective, ir.walk(loop.body))):
        return None if _indexes_registers(loop) or _is_short(loop) else False
    return _has_few_loads(loop) or None


@kernel_pass(needs={"clean_up"})
def choose_unrolling(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Set `For.unroll`: unroll what keeps arrays in registers or overlaps loads, and keep the main loops rolled."""
    rolled = _rolled_loops(kernel, context.chip)

    def visit(body: ir.Body) -> ir.Body:
        return tuple(chosen(stmt) if ir.bodies(stmt) else stmt for stmt in body)

    def chosen(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.For):
            return replace(stmt, body=visit(stmt.body), unroll=stmt not in rolled and _choice(stmt))
        return ir.map_bodies(stmt, visit)

    return replace(kernel, body=visit(kernel.body))
