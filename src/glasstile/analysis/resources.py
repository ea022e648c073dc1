"""The resource model: the registers and shared memory that a block has, and how many blocks share a multiprocessor."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.blocks import block_count
from glasstile.analysis.products import blocks_by_tensor_memory, commits_bytes
from glasstile.analysis.registers import SCALAR_REGISTERS, peak_registers
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.chips import WARPGROUP, Chip

PRODUCER_THREADS = (32, WARPGROUP)  # a warp, or a warpgroup that can hand its registers to the consumers
_PRODUCER_REGISTERS = (24, 40)  # the least that a warp may keep, and enough for many rings
_GATHERING_REGISTERS = (88, 72, 56)  # for a producer that holds the address of each of its rows
_MOST_CONSUMER_REGISTERS = 240
_SQUEEZED_REGISTERS = 12  # that ptxas finds, when it must, among those set aside for scalars
_MOST_BLOCKS = 4  # more than this hide no more latency


@frozen
class Budget:
    """`registers` is what each consumer thread may use; `handed_over` says that the producer gives it some."""

    blocks: int
    producer_threads: int
    registers: int
    handed_over: bool
    producer_registers: int = 0


def _handing_over(consumers: int, blocks: int, chip: Chip, kept: int) -> Budget | None:
    """Return the budget with a producer warpgroup whose threads keep `kept` registers, if the block can have one."""
    threads = consumers + WARPGROUP
    if consumers % WARPGROUP or blocks * threads > chip.threads_per_sm or threads > chip.threads_per_block:
        return None
    pool = chip.register_limit(threads, blocks) * threads
    share = min((pool - kept * WARPGROUP) // consumers // 8 * 8, _MOST_CONSUMER_REGISTERS)
    return Budget(blocks, WARPGROUP, share, True, kept)


def budget_for(consumers: int, blocks: int, chip: Chip, kept: int = min(_PRODUCER_REGISTERS)) -> Budget:
    """The producer that leaves the consumers the most registers."""
    warp = min(PRODUCER_THREADS)
    plain = Budget(blocks, warp, chip.register_limit(consumers + warp, blocks), False)
    return max(plain, _handing_over(consumers, blocks, chip, kept) or plain, key=lambda each: each.registers)


def _launch_registers(kernel: ir.Kernel) -> int:
    """A kernel is compiled for its registers at launch, and a wide product needs its operands within them."""
    return max((s.plan.launch_registers for s in ir.walk(kernel.body) if isinstance(s, ir.Gemm)), default=0)


def _gathering_budget(kernel: ir.Kernel, blocks: int, chip: Chip, spare: int) -> Budget | None:
    """With a whole warpgroup that gathers, which needs registers for its addresses, if the consumers can spare them.

    They must be left with `spare` more than they are estimated to need.
    """
    threads, needed = kernel.threads + WARPGROUP, peak_registers(kernel.body) + spare
    at_launch = chip.register_limit(threads, blocks)
    if _handing_over(kernel.threads, blocks, chip, 0) is None or at_launch < _launch_registers(kernel):
        return None
    if at_launch >= max(needed, *_GATHERING_REGISTERS):
        return Budget(blocks, WARPGROUP, at_launch, False)
    budgets = (_handing_over(kernel.threads, blocks, chip, kept) for kept in _GATHERING_REGISTERS if kept < at_launch)
    return next((each for each in budgets if each and each.registers >= max(needed, at_launch)), None)


def _useful_blocks(kernel: ir.Kernel, chip: Chip) -> int:
    """As many as the grid has for a multiprocessor, as its tensor memory holds, or as still hide latency."""
    total, most = ir.as_int(block_count(kernel)), min(_MOST_BLOCKS, blocks_by_tensor_memory(kernel))
    return most if total is None else min(max(ir.ceildiv(total, chip.sm_count), 1), most)


def resident_blocks(kernel: ir.Kernel, shared_bytes: int, chip: Chip, extra_registers: int = 0) -> int:
    """How many blocks without a producer would share a multiprocessor to some use."""
    registers = min(
        peak_registers(kernel.body) + SCALAR_REGISTERS + extra_registers, chip.register_limit(kernel.threads)
    )
    return min(chip.occupancy(kernel.threads, registers, shared_bytes), _useful_blocks(kernel, chip))


def choose_budget(kernel: ir.Kernel, shared_bytes: int, chip: Chip) -> Budget:
    """As many blocks as fit without a spill, and as the grid has for a multiprocessor."""
    consumers, needed_registers = kernel.threads, peak_registers(kernel.body)
    at_launch = _launch_registers(kernel)
    for blocks in range(
        min(chip.occupancy(consumers + min(PRODUCER_THREADS), 0, shared_bytes), _useful_blocks(kernel, chip)), 1, -1
    ):
        plain = Budget(
            blocks, min(PRODUCER_THREADS), chip.register_limit(consumers + min(PRODUCER_THREADS), blocks), False
        )
        if plain.registers >= needed_registers + SCALAR_REGISTERS:
            return plain
        if (
            blocks == 2
            and (best := budget_for(consumers, blocks, chip)).registers >= needed_registers + SCALAR_REGISTERS
            and chip.register_limit(consumers + best.producer_threads, blocks) >= at_launch
        ):
            return best
    roomy = budget_for(consumers, 1, chip, max(_PRODUCER_REGISTERS))
    return roomy if roomy.registers >= needed_registers + SCALAR_REGISTERS else budget_for(consumers, 1, chip)


def budget_with_gathers(kernel: ir.Kernel, shared_bytes: int, chip: Chip) -> Budget | None:
    """The like of `choose_budget` for a producer that gathers, unless that would cost a resident block."""
    blocks = choose_budget(kernel, shared_bytes, chip).blocks
    roomy = _gathering_budget(kernel, blocks, chip, SCALAR_REGISTERS)
    return roomy or (_gathering_budget(kernel, 1, chip, 0) if blocks == 1 else None)


def register_ceiling(kernel: ir.Kernel, shared_bytes: int, gathers: bool, chip: Chip) -> int:
    """The most that `peak_registers` may grow to for a better schedule. More than half of the blocks stay resident."""
    if gathers and (budget := budget_with_gathers(kernel, shared_bytes, chip)) is not None:
        least = _handing_over(kernel.threads, budget.blocks, chip, min(_GATHERING_REGISTERS)) or budget
        return least.registers - SCALAR_REGISTERS * (budget.blocks > 1)
    blocks = choose_budget(kernel, shared_bytes, chip).blocks // 2 + 1
    if blocks == 1:
        return budget_for(kernel.threads, 1, chip).registers + _SQUEEZED_REGISTERS
    plain = chip.register_limit(kernel.threads + min(PRODUCER_THREADS), blocks)
    return (budget_for(kernel.threads, blocks, chip).registers if blocks == 2 else plain) - SCALAR_REGISTERS


def fragment_budget_bytes(kernel: ir.Kernel, chip: Chip) -> int:
    """Return the bytes of fragments that each thread can hold at one time without spilling."""
    registers = chip.register_limit(kernel.threads, kernel.min_blocks)
    return 4 * max(registers - SCALAR_REGISTERS, registers // 2)


def stages_asked(kernel: ir.Kernel) -> dict[ir.Buffer, int]:
    """Return the stages that the pipelined loops ask for, for each buffer that one of them loads."""
    stages: dict[ir.Buffer, int] = {}
    for loop in (each for each in ir.walk(kernel.body) if isinstance(each, ir.For) and each.stages > 1):
        operations = (stmt for stmt in ir.walk(loop.body) if isinstance(stmt, ir.TileOp))
        loads = [stmt for stmt in operations if any(root.scope is ir.Scope.GLOBAL for root in ir.roots_read(stmt))]
        stages.update({root: max(stages.get(root, 1), loop.stages) for root in ir.roots_written(*loads)})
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
    commits = chip.has("tcgen05") and any(isinstance(each, ir.Gemm) for each in ir.walk(kernel.body))
    taken_bytes = sum(each.size_bytes * stages.get(each, 1) for each in roots) + commits_bytes() * commits
    return chip.shared_limit_bytes(kernel.min_blocks) - taken_bytes
