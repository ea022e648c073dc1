"""Registers and shared memory decide how many blocks share a multiprocessor, and what the producer costs."""

from __future__ import annotations

from dataclasses import dataclass

from glasstile import ir
from glasstile.analysis.dependence import overwritten
from glasstile.isa.chips import WARPGROUP, Chip
from glasstile.passes.schedule.channels import PRODUCER_THREADS
from glasstile.passes.schedule.order import TYPICAL_SM_COUNT, block_count

SCALAR_REGISTERS = 32  # addresses, counters and temporaries, beside the fragments
_PRODUCER_REGISTERS = (24, 40)  # the least that a warp may keep, and enough for many rings
_MOST_CONSUMER_REGISTERS = 240
_MOST_BLOCKS = 4  # more than this hide no more latency
_PARTITIONS = 4  # a multiprocessor's registers are in four files, and a warp's all lie in one


def registers_of(buffer: ir.Buffer) -> int:
    if buffer.scope is ir.Scope.FRAGMENT:
        return ir.ceildiv(buffer.layout.slots * buffer.dtype.bytes, 4)
    return ir.ceildiv(buffer.size_bytes, 4) if buffer.scope is ir.Scope.LOCAL else 0


def peak_registers(body: ir.Body) -> int:
    """An estimate: the most that fragments and local arrays take at one time, and some for scalars."""
    peak = 0
    carried: dict[ir.Stmt, set[ir.Buffer]] = {}  # what an iteration of a loop takes from the one before

    def visit(body: ir.Body, live: set[ir.Buffer]) -> set[ir.Buffer]:
        nonlocal peak
        for stmt in reversed(body):
            if isinstance(stmt, ir.TileOp) or not ir.bodies(stmt):
                used = {effect.buffer.root for effect in ir.all_effects(stmt)}
                before = (live | used) - overwritten(stmt)
                # A loop frees what it reads for the last time as it fills what it writes.
                held = (before, live) if isinstance(stmt, ir.Parallel) else (live | used,)
                peak, live = max(peak, *(sum(map(registers_of, each)) for each in held)), before
            else:
                if isinstance(stmt, ir.For | ir.While):
                    if stmt not in carried:  # only once, or each level of a nest would double the work
                        carried[stmt] = visit(stmt.body, set())
                    live = live | carried[stmt]
                live = live.union(*(visit(inner, live) for inner in ir.bodies(stmt)))
        return live

    visit(body, set())
    return peak + SCALAR_REGISTERS


@dataclass(frozen=True)
class Budget:
    """`registers` is what each consumer thread may use; `handed_over` says that the producer gives it some."""

    blocks: int
    producer_threads: int
    registers: int
    handed_over: bool
    producer_registers: int = 0

    def shared_bytes(self, chip: Chip) -> int:
        """The most that each of the blocks can have."""
        return min(chip.shared_bytes_per_sm // self.blocks - chip.reserved_shared_bytes, chip.shared_bytes_per_block)


def registers_at_launch(threads: int, blocks: int, chip: Chip) -> int:
    warps = ir.ceildiv(blocks * ir.ceildiv(threads, chip.warp_size), _PARTITIONS) * _PARTITIONS
    return min(chip.registers_per_sm // (warps * chip.warp_size) // 8 * 8, chip.registers_per_thread)


def budget_for(consumers: int, blocks: int, chip: Chip, kept: int = min(_PRODUCER_REGISTERS)) -> Budget:
    """The producer that leaves the consumers the most registers."""
    warp, group = PRODUCER_THREADS
    options = [Budget(blocks, warp, registers_at_launch(consumers + warp, blocks, chip), False)]
    if (
        consumers % WARPGROUP == 0
        and blocks * (consumers + group) <= chip.threads_per_sm
        and consumers + group <= chip.threads_per_block
    ):
        pool = registers_at_launch(consumers + group, blocks, chip) * (consumers + group)
        share = min((pool - kept * group) // consumers // 8 * 8, _MOST_CONSUMER_REGISTERS)
        options.append(Budget(blocks, group, share, True, kept))
    return max(options, key=lambda each: each.registers)


def choose_budget(kernel: ir.Kernel, shared_bytes: int, chip: Chip) -> Budget:
    """As many blocks as fit without a spill, and as the grid has for a multiprocessor."""
    consumers, needed_registers = kernel.threads, peak_registers(kernel.body)
    at_launch = max((s.plan.launch_registers for s in ir.walk(kernel.body) if isinstance(s, ir.Gemm)), default=0)
    by_shared = chip.shared_bytes_per_sm // (shared_bytes + chip.reserved_shared_bytes)
    by_threads = chip.threads_per_sm // (consumers + min(PRODUCER_THREADS))
    by_grid = ir.ceildiv(ir.as_int(block_count(kernel)) or _MOST_BLOCKS * TYPICAL_SM_COUNT, TYPICAL_SM_COUNT)
    for blocks in range(min(by_shared, by_threads, by_grid, _MOST_BLOCKS), 1, -1):
        plain = Budget(
            blocks, min(PRODUCER_THREADS), registers_at_launch(consumers + min(PRODUCER_THREADS), blocks, chip), False
        )
        if plain.registers >= needed_registers + SCALAR_REGISTERS:
            return plain
        # A kernel is compiled for its registers at launch, and a wide product needs its operands within them.
        if (
            blocks == 2
            and (best := budget_for(consumers, blocks, chip)).registers >= needed_registers + SCALAR_REGISTERS
            and registers_at_launch(consumers + best.producer_threads, blocks, chip) >= at_launch
        ):
            return best
    roomy = budget_for(consumers, 1, chip, max(_PRODUCER_REGISTERS))
    return roomy if roomy.registers >= needed_registers + SCALAR_REGISTERS else budget_for(consumers, 1, chip)
