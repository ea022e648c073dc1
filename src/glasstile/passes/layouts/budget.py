"""How much of a thread's registers its fragments may take, and how much shared memory is left."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.registers import SCALAR_REGISTERS
from glasstile.isa.chips import Chip


def fragment_budget_bytes(kernel: ir.Kernel, chip: Chip) -> int:
    """Return the bytes of fragments that each thread can hold at one time without spilling."""
    registers = chip.register_limit(kernel.threads, kernel.min_blocks)
    return 4 * max(registers - SCALAR_REGISTERS, registers // 2)


def free_shared_bytes(kernel: ir.Kernel, chip: Chip) -> int:
    """Return the shared memory that is free even if no tiles share any, and each has the stages that it asks for."""
    stages: dict[ir.Buffer, int] = {}
    for loop in (each for each in ir.walk(kernel.body) if isinstance(each, ir.For) and each.stages > 1):
        stages.update({root: max(stages.get(root, 1), loop.stages) for root in ir.roots_written(loop)})
    roots = (each for each in kernel.buffers if each.scope is ir.Scope.SHARED and each.base is None)
    return chip.shared_limit_bytes(kernel.min_blocks) - sum(each.size_bytes * stages.get(each, 1) for each in roots)
