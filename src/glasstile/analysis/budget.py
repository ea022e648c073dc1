"""How much of a thread's registers its fragments may take, and how much shared memory is left."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.registers import SCALAR_REGISTERS
from glasstile.isa.chips import Chip


def fragment_budget_bytes(kernel: ir.Kernel, chip: Chip) -> int:
    """Return the bytes of fragments that each thread can hold at one time without spilling."""
    registers = chip.register_limit(kernel.threads, kernel.min_blocks)
    return 4 * max(registers - SCALAR_REGISTERS, registers // 2)


def stages_asked(kernel: ir.Kernel) -> dict[ir.Buffer, int]:
    """Return the stages that the pipelined loops ask for, for each buffer that one of them writes."""
    stages: dict[ir.Buffer, int] = {}
    for loop in (each for each in ir.walk(kernel.body) if isinstance(each, ir.For) and each.stages > 1):
        stages.update({root: max(stages.get(root, 1), loop.stages) for root in ir.roots_written(loop)})
    return stages


def free_shared_bytes(kernel: ir.Kernel, chip: Chip, during: ir.Stmt | None = None) -> int:
    """Return the shared memory that is free if no tiles share any, and each has the stages that it asks for.

    `during` a statement of the kernel's own body, the tiles that are used only before it or only after it are free.
    """
    live = set(kernel.buffers)
    if during is not None:
        position = kernel.body.index(during)
        live = set(ir.buffers_in(kernel.body[: position + 1])).intersection(ir.buffers_in(kernel.body[position:]))
    stages, roots = stages_asked(kernel), (each for each in live if each.scope is ir.Scope.SHARED and each.base is None)
    return chip.shared_limit_bytes(kernel.min_blocks) - sum(each.size_bytes * stages.get(each, 1) for each in roots)
