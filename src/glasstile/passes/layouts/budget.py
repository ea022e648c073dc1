"""How much of a thread's registers its fragments may take."""

from __future__ import annotations

from glasstile import ir
from glasstile.isa.chips import Chip

_WORKING_REGISTERS = 32  # for addresses, counters and values in the middle of an expression


def fragment_budget_bytes(kernel: ir.Kernel, chip: Chip) -> int:
    """Return the bytes of fragments that each thread can hold at one time without spilling."""
    registers = min(chip.registers_per_thread, chip.registers_per_sm // (kernel.threads * kernel.min_blocks))
    return 4 * max(registers - _WORKING_REGISTERS, registers // 2)
