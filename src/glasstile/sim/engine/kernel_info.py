"""What is known of a kernel before it runs."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

from glasstile import ir
from glasstile.analysis.products import blocks_by_tensor_memory
from glasstile.isa.chips import WARPGROUP, Chip
from glasstile.isa.machine import Immediate
from glasstile.isa.nvidia.launch_control import TryCancel
from glasstile.isa.nvidia.sync import MbarrierWait
from glasstile.isa.nvidia.wgmma import Wgmma
from glasstile.sim.checks.integers import IntegerChecks, integer_checks
from glasstile.sim.checks.jitter import Jitter
from glasstile.sim.checks.lifetimes import allocated_in_loops, least_shared_bytes
from glasstile.sim.checks.unordered_loops import unordered_loops
from glasstile.sim.state import threadsets
from glasstile.sim.state.settings import Default, Settings
from glasstile.sim.state.storage import WRITTEN, WRITTEN_BY_ANY

_OWN_RANGE_ALIGNMENT_BYTES = 1024
_SPARE_CHANNELS = 64  # for queues of products, and mbarriers that no buffer declares


class Tenancy(NamedTuple):
    """A root's bytes in shared memory, and the mark that its writes leave."""

    start: int
    end: int
    mark: int


class Residency(NamedTuple):
    sm_count: int
    blocks_per_sm: int
    shared_bytes: int

    @property
    def blocks(self) -> int:
        return self.sm_count * self.blocks_per_sm


class KernelInfo:
    """`groups` are the thread sets of the block and its roles. A `window` of threads starts as one strand.

    With `checks_source`, the kernel is as the user wrote it, and the faults of `checks.doubts` are looked for too.
    """

    def __init__(
        self, kernel: ir.Kernel, chip: Chip, settings: Settings, jitter: Jitter | None, as_written: bool
    ) -> None:
        self.kernel, self.chip, self.settings, self.jitter = kernel, chip, settings, jitter
        self.checks_source = as_written and settings.check
        self.integer_checks = integer_checks(kernel) if self.checks_source else IntegerChecks()
        self.allocated_in_loops = allocated_in_loops(kernel) if self.checks_source else {}
        self.unordered_loops = unordered_loops(kernel) if self.checks_source else {}
        statements = list(ir.walk(kernel.body))
        self._calls = [stmt for stmt in statements if isinstance(stmt, ir.Call)]
        self.lanes = ir.ceildiv(kernel.threads, chip.warp_size) * chip.warp_size
        roles = (threadsets.span(stmt.first, stmt.count) for stmt in statements if isinstance(stmt, ir.Role))
        self.groups = list(dict.fromkeys((threadsets.span(0, kernel.threads), *roles)))
        specialised = any(isinstance(call.instruction, Wgmma | MbarrierWait) for call in self._calls)
        apart = kernel.per_thread and not kernel.implicit_barriers and (specialised or settings.seed is not None)
        self.window = WARPGROUP if apart else self.lanes
        self.shared = _lay_out(
            [each for each in kernel.buffers if each.scope is ir.Scope.SHARED and each.base is None], kernel
        )
        self.shared_bytes = max((each.end for each in self.shared.values()), default=0)
        self.channels = sum(math.prod(root.dims) for root in self.shared if root.arrivals) + _SPARE_CHANNELS
        self._sources: dict[ir.Var, set[ir.Buffer]] = {each.var: {each.buffer.root} for each in kernel.tensor_maps}
        for stmt in statements:
            if isinstance(stmt, ir.Let) and (roots := self._roots_behind(stmt.value)):
                self._sources[stmt.var] = roots
        self.product_roots = {root for stmt in statements for root in _held_in_flight(stmt)}
        self.written = self._written(statements)
        runs_apart = bool(self.unordered_loops) or any(map(_runs_apart, statements))
        self._in_step = kernel.implicit_barriers and not kernel.per_thread and not runs_apart
        self.may_wait_for_blocks = kernel.cooperative or any(isinstance(stmt, ir.While) for stmt in statements)
        self.cancels_clusters = any(isinstance(call.instruction, TryCancel) for call in self._calls)
        self.has_fences = any(call.instruction.memory_fence for call in self._calls)

    def _roots_behind(self, expr: ir.Expr) -> set[ir.Buffer]:
        """Return the buffers from whose addresses a value is computed."""
        if isinstance(expr, ir.Element | ir.Registers):
            return {expr.buffer.root} if isinstance(expr, ir.Address) else set()
        found = {each.root for each in ir.addressed_buffers(expr)}
        return found.union(*(self._sources.get(var, ()) for var in expr.vars))

    def shared_root(self, *addresses: ir.Expr) -> ir.Buffer | None:
        """Return the one shared buffer that these operands point into, if that is evident."""
        roots = {root for each in addresses for root in self._roots_behind(each) if root.scope is ir.Scope.SHARED}
        return roots.pop() if len(roots) == 1 else None

    def _written(self, statements: list[ir.Stmt]) -> set[ir.Buffer]:
        """Return the global roots that the kernel may write."""
        roots = ir.roots_written(*self.kernel.body)
        for call in self._calls:
            for position, operand in enumerate(call.inputs):
                if operand.dtype == ir.UINT64 and set(call.instruction.modes(position)) - {ir.Mode.READ}:
                    roots |= self._roots_behind(operand)
        for stmt in statements:  # an address that is stored may come back anywhere
            if isinstance(stmt, ir.Store) and stmt.value.dtype.bits == 64:
                roots |= self._roots_behind(stmt.value)
        return {root for root in roots if root.scope is ir.Scope.GLOBAL}

    def cannot_race(self, stmt: ir.Stmt, buffer: ir.Buffer) -> bool:
        """Whether implicit barriers are sure to part a tile operation's use of a shared buffer from all others."""
        root = buffer.root
        if not self._in_step or self.settings.observer or root.scope is not ir.Scope.SHARED:
            return False
        is_updated = root in ir.roots_read(stmt) and root in ir.roots_written(stmt)
        return isinstance(stmt, ir.TileOp) and root.offset_bytes is None and not is_updated

    @cached_property
    def residency(self) -> Residency:
        """How many blocks the device runs at once. Registers are not counted, so a real one may run fewer."""
        kernel, count = self.kernel, self.settings.sm_count
        if isinstance(count, Default) and not any(ir.SM_COUNT in extent.vars for extent in kernel.grid):
            count = self.chip.sm_count  # a grid that ignores the simulated device is meant for a real one
        shared_bytes = least_shared_bytes(kernel)
        blocks = min(self.chip.occupancy(kernel.threads, 0, shared_bytes), blocks_by_tensor_memory(kernel))
        return Residency(int(count), max(blocks, 1), shared_bytes)


def _runs_apart(stmt: ir.Stmt) -> bool:
    """Whether it lets threads, or an engine, be at work while others are at another statement."""
    match stmt:
        case ir.Copy():
            return stmt.engine is not ir.Engine.THREADS
        case ir.Gemm():
            return not stmt.wait
        case ir.Parallel():
            return stmt.asynchronous
        case ir.Barrier():
            return stmt.count is not None or not stmt.wait
        case ir.Call():
            return not isinstance(stmt.instruction, Immediate)
    return isinstance(stmt, ir.Role | ir.While)


def _held_in_flight(stmt: ir.Stmt) -> list[ir.Buffer]:
    if isinstance(stmt, ir.Gemm) and not stmt.wait:
        return [each.buffer.root for each in (stmt.a, stmt.b, stmt.c) if each.buffer.scope is ir.Scope.FRAGMENT]
    if ir.is_call(stmt, Wgmma):
        return [each.buffer.root for each in (*stmt.inputs, *stmt.outputs) if isinstance(each, ir.Registers)]
    return []


def _lay_out(roots: list[ir.Buffer], kernel: ir.Kernel) -> dict[ir.Buffer, Tenancy]:
    """Return each shared root's bytes. Allocated roots keep their offsets, and the others follow them."""
    starts = {root: root.offset_bytes for root in roots if root.offset_bytes is not None}
    free = max((kernel.shared_bytes or 0, *(start + root.size_bytes for root, start in starts.items())))
    for root in roots:
        if root not in starts:
            starts[root] = ir.ceildiv(free, _OWN_RANGE_ALIGNMENT_BYTES) * _OWN_RANGE_ALIGNMENT_BYTES
            free = starts[root] + root.size_bytes
    ranges = {root: (start, start + root.size_bytes) for root, start in starts.items()}
    placed = {}
    for number, (root, (start, end)) in enumerate(ranges.items()):
        overlaid = sum(start < other_end and other < end for other, other_end in ranges.values()) > 1
        mark = WRITTEN + number % (WRITTEN_BY_ANY - WRITTEN) if overlaid else WRITTEN_BY_ANY
        placed[root] = Tenancy(start, end, mark)
    return placed
