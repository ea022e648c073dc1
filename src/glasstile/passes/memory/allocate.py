"""Give each shared buffer its place. Buffers that are never live together share bytes."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, replace

from glasstile import ir
from glasstile.analysis.blocks import depends_on_block_order
from glasstile.analysis.dependence import leaves_loop, overwritten
from glasstile.analysis.groups import Group
from glasstile.analysis.products import (
    blocks_by_tensor_memory,
    commits_bytes,
    commits_offset_bytes,
    is_in_tensor_memory,
)
from glasstile.diagnostics import CompileError
from glasstile.isa.chips import Chip
from glasstile.isa.nvidia.copies import TMA_ALIGNMENT_BYTES, CpAsyncArrive
from glasstile.isa.nvidia.tcgen05 import Reads
from glasstile.layout import Swizzled
from glasstile.passes.context import VECTOR_BYTES, Context, kernel_pass

_SMALL_BYTES = 1024  # sharing a buffer this small is not worth the barriers, unless nothing else fits


@dataclass
class Lifetime:
    """Positions in program order, and the roles that use the buffer."""

    start: float = math.inf
    end: float = -math.inf
    roles: set[Group | None] = field(default_factory=set)

    def cover(self, start: float, end: float) -> None:
        self.start, self.end = min(self.start, start), max(self.end, end)

    def meets(self, other: Lifetime) -> bool:
        """Whether two buffers may be live together.

        Roles run side by side, so program order holds only within one, and with those inside it.
        """
        apart = any(a and b and not a.contains(b) and not b.contains(a) for a in self.roles for b in other.roles)
        return apart or (self.start <= other.end and other.start <= self.end)


def _loads_by_barrier(kernel: ir.Kernel) -> dict[ir.Buffer, list[ir.Buffer]]:
    """Return the tiles whose arrival each mbarrier reports, whether TMA loads them or `cp.async` does."""
    landing: dict[ir.Buffer, list[ir.Buffer]] = {}
    gathered: list[ir.Buffer] = []
    for stmt in ir.walk(kernel.body):
        if isinstance(stmt, ir.Copy) and stmt.barrier is not None:
            landing.setdefault(stmt.barrier.buffer.root, []).append(stmt.dst.buffer.root)
        elif _is_asynchronous(stmt):
            gathered += (each for each in ir.roots_written(stmt) if each.scope is ir.Scope.SHARED)
        elif ir.is_call(stmt, CpAsyncArrive):
            for barrier in ir.addressed_buffers(stmt.inputs[0]):
                landing.setdefault(barrier.root, []).extend(gathered)
            gathered = []
    return landing


class _Liveness:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.lives: dict[ir.Buffer, Lifetime] = {}
        self.positions = itertools.count(1)
        self.in_flight: set[ir.Buffer] = set()  # operands of products that no one has waited for yet
        self.landing = _loads_by_barrier(kernel)
        self.body(kernel.body, None, False)
        for root in self.in_flight:
            self.lives[root].cover(math.inf, math.inf)
        for root, life in self.lives.items():
            if root.arrivals or root.by_hand:
                life.cover(0, math.inf)

    def roots(self, stmt: ir.Stmt) -> list[ir.Buffer]:
        """Return the shared roots that a statement keeps live.

        A load goes on until the wait on its barrier, whether or not anything reads the tile.
        """
        named = [each for each in ir.buffers_in((stmt,)) if each.scope is ir.Scope.SHARED and each.base is None]
        return [*named, *(root for each in named for root in self.landing.get(each, ()))]

    def body(self, body: ir.Body, role: Group | None, producing: bool) -> None:
        for stmt in body:
            position = next(self.positions)
            own = stmt if isinstance(stmt, ir.Parallel) else ir.with_bodies(stmt, [()] * len(ir.bodies(stmt)))
            roots = self.roots(own)
            for root in roots:
                life = self.lives.setdefault(root, Lifetime())
                life.cover(*((0, 0) if producing else (position, position)))
                life.roles.update(() if producing else (role,))
                if _escapes(stmt, root) and not producing:
                    life.cover(position, math.inf)
                if isinstance(stmt, ir.Call) and stmt.instruction == Reads(last=True):
                    life.end = position
            if isinstance(stmt, ir.Gemm) and not stmt.wait:
                self.in_flight.update(roots)
            elif isinstance(stmt, ir.WaitGemm):
                self.in_flight.difference_update(roots)
            if isinstance(stmt, ir.Role) and not stmt.implicit:
                self.body(stmt.body, Group(stmt.first, stmt.count), producing or stmt.producer)
            elif not isinstance(stmt, ir.Parallel):
                for inner in ir.bodies(stmt):
                    self.body(inner, role, producing)
            if isinstance(stmt, ir.For | ir.While) and not producing:
                self.loop(stmt, position, next(self.positions))

    def loop(self, stmt: ir.For | ir.While, start: int, end: int) -> None:
        """Extend each lifetime over the whole loop, unless every iteration starts by overwriting the buffer."""
        seen: set[ir.Buffer] = set()
        may_leave = leaves_loop(stmt.body)
        for each in stmt.body:
            fresh = set() if may_leave or _is_asynchronous(each) else overwritten(each)
            for root in self.roots(each):
                life = self.lives[root]
                if root not in seen and (root not in fresh or life.start < start or life.end == math.inf):
                    life.cover(start, end)
                seen.add(root)


def _is_asynchronous(stmt: ir.Stmt) -> bool:
    return (isinstance(stmt, ir.Copy) and stmt.engine is not ir.Engine.THREADS) or (
        isinstance(stmt, ir.Parallel) and stmt.asynchronous
    )


def _escapes(stmt: ir.Stmt, root: ir.Buffer) -> bool:
    """Whether the statement may go on using the buffer after it ends, for all that we can tell."""
    by_address = any(each.root is root for expr in ir.expressions(stmt) for each in ir.addressed_buffers(expr))
    return by_address or (isinstance(stmt, ir.Copy) and stmt.engine is ir.Engine.TMA)


def lifetimes(kernel: ir.Kernel) -> dict[ir.Buffer, Lifetime]:
    """Return when each shared root is live."""
    return _Liveness(kernel).lives


def _alignment_bytes(root: ir.Buffer) -> int:
    if isinstance(root.layout, Swizzled):
        return max(root.layout.alignment_bytes, TMA_ALIGNMENT_BYTES)
    return (
        root.dtype.bytes if root.arrivals else TMA_ALIGNMENT_BYTES if root.size_bytes >= VECTOR_BYTES else VECTOR_BYTES
    )


def _first_fit(lives: dict[ir.Buffer, Lifetime], share_small: bool) -> dict[ir.Buffer, int]:
    offsets: dict[ir.Buffer, int] = {}
    for root in sorted(lives, key=lambda each: -each.size_bytes):
        alone = root.size_bytes <= _SMALL_BYTES and not share_small
        taken = sorted(
            (at, at + other.size_bytes) for other, at in offsets.items() if alone or lives[root].meets(lives[other])
        )
        offset, alignment = 0, _alignment_bytes(root)
        for start, end in taken:
            if offset + root.size_bytes > start:
                offset = max(offset, ir.ceildiv(end, alignment) * alignment)
        offsets[root] = offset
    return offsets


def _total_bytes(offsets: dict[ir.Buffer, int], commits: bool, paired: bool) -> int:
    """The mbarriers for the `commits` of tcgen05 products take a gap, or come last."""
    end = max((offset + root.size_bytes for root, offset in offsets.items()), default=0)
    return max(end, commits_offset_bytes(offsets, paired) + commits_bytes(paired)) if commits else end


def plan_shared(kernel: ir.Kernel, context: Context) -> tuple[dict[ir.Buffer, int], int]:
    """Return each shared root's offset, and the bytes that the block needs."""
    lives = lifetimes(kernel)
    offsets = _first_fit(lives, False)
    commits = context.chip.has("tcgen05") and any(map(is_in_tensor_memory, ir.walk(kernel.body)))
    if _total_bytes(offsets, commits, kernel.paired) > context.chip.shared_bytes_per_block:
        offsets = _first_fit(lives, True)
    return offsets, _total_bytes(offsets, commits, kernel.paired)


def _padded(size_bytes: int, kernel: ir.Kernel, chip: Chip) -> int:
    """The GPU places blocks without regard to tensor memory, and those that wait for each other could then hang.

    So they ask for enough shared memory to keep out any block that would have to wait for its columns.
    """
    most = blocks_by_tensor_memory(kernel)
    if chip.occupancy(kernel.threads, 0, size_bytes) <= most or not (
        kernel.cluster > 1 or depends_on_block_order(kernel)
    ):
        return size_bytes
    return chip.shared_limit_bytes(most + 1) + chip.shared_step_bytes


@kernel_pass(needs={"expand_reductions"})
def allocate_shared(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give each shared buffer its offset, overlaying those that are never live together. Refuse what does not fit."""
    offsets, total_bytes = plan_shared(kernel, context)
    limit = context.chip.shared_bytes_per_block
    if total_bytes > limit:
        largest = sorted(offsets, key=lambda each: -each.size_bytes)[:8]
        raise CompileError(
            "shared_memory",
            f"`{kernel.name}` needs {total_bytes} bytes of shared memory, and {context.chip} gives a block {limit}"
            f" ({limit // 1024} KiB)",
            *(each.loc for each in largest),
            labels=[f"`{each.name}`: {each.size_bytes} bytes" for each in largest],
            fix="use smaller tiles",
        )
    placed = {root: replace(root, offset_bytes=offset) for root, offset in offsets.items()}
    return replace(
        kernel, body=ir.replace_buffers(kernel.body, placed), shared_bytes=_padded(total_bytes, kernel, context.chip)
    )
