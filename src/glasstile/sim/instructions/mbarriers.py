"""Barriers in shared memory (PTX ISA, "mbarrier"), and the proxy fences.

A TMA load lands as soon as it starts. It counts as complete only for those who then wait for the phase it landed in.
"""

from __future__ import annotations

import math

import numpy as np

from glasstile import ir
from glasstile.diagnostics import KernelFault
from glasstile.isa.machine import Array
from glasstile.isa.nvidia import sync
from glasstile.isa.nvidia.copies import CpAsyncArrive
from glasstile.sim.engine import memory
from glasstile.sim.engine.block import Block, Unit
from glasstile.sim.engine.code import Builder, compiles
from glasstile.sim.engine.expressions import USED_AS_ADDRESS
from glasstile.sim.engine.strand import Strand, Stuck, Value, Wait
from glasstile.sim.state import threadsets
from glasstile.sim.state.arrays import greatest
from glasstile.sim.state.clocks import Kind, Knowledge
from glasstile.sim.state.events import ProgramPoint

_BYTES = 8
_MOST = (1 << 20) - 1  # arrivals, or bytes outstanding


class Mbarrier:
    """`phase` counts the completed phases. `born` is the thread and the tick that initialised it."""

    def __init__(
        self, block: Block, address: int, count: int, site: ProgramPoint | None, born: tuple[int, int]
    ) -> None:
        self._block, self._address, self._clocks = block, address, block.clocks
        self.count = self.pending = count
        self.outstanding_bytes = self.phase = 0
        self.channel = block.clocks.channel((block.first_thread, address))
        self.site, self.born, self.fenced = site, born, site is None
        self.seen_by = 0 if site else -1  # the threads that are known to be ordered after its initialisation
        self._gathered: Knowledge | None = None
        self._published: Knowledge | None = None
        self._waiters: list[Strand] = []
        self._last_arrival: ProgramPoint | None = None
        self.hazard: KernelFault | None = None  # raised last, since a race that comes of it says more
        self._passed: dict[
            ProgramPoint, tuple[int, int]
        ] = {}  # who has seen the last phase end at each wait, and first when

    @property
    def name(self) -> str:
        return self._block.shared_place(None).element(self._address)

    def _advance(self) -> None:
        if self.pending or self.outstanding_bytes:
            return
        if self._passed:
            self._check_that_none_lags()
        self.phase, self.pending = self.phase + 1, self.count
        self._published, self._gathered = self._gathered, None
        for strand in self._waiters:
            strand.waiting = None
            self._let_pass(strand)
        self._waiters = []

    def _let_pass(self, strand: Strand) -> None:
        if self._published is not None:
            self._clocks.acquire(strand.bits, self._published)
        if self._block.settings.check:
            bits, time = self._passed.get(strand.site) or (0, self._clocks.tick())
            self._passed[strand.site] = bits | strand.bits, time

    def _check_that_none_lags(self) -> None:
        """Note a hazard if this phase can end before a wait for the last one has, since a wait sees only parities.

        One of its threads is enough: a whole warpgroup often waits where only one thread has anything to do.
        """
        passed, self._passed = self._passed, {}
        if self._gathered is None or self._last_arrival is None or self.hazard:
            return
        for site, (bits, time) in passed.items():
            if greatest(self._gathered.times[threadsets.members(bits)]) < time:
                who = threadsets.describe(bits >> self._block.first_thread)
                self.hazard = KernelFault(
                    "deadlock",
                    f"a wait on `{self.name}` hangs if it comes late, since the next phase can end without it",
                    site.loc,
                    self._last_arrival.loc,
                    labels=[f"waits for parity {(self.phase - 1) % 2}, {who}", f"ends phase {self.phase}"],
                    notes=[
                        f"in block {self._block.index}",
                        "why: after two phases the barrier has its old parity again",
                    ],
                    fix="check the parity, or make the arriving threads wait for a signal from the waiting ones",
                )

    def arrive(self, strand: Strand, bits: int, after_copies: bool = False, completes: int | None = None) -> None:
        """With `completes`, the arrival waits for all that has been issued on that channel."""
        arrivals, clocks = bits.bit_count(), self._clocks
        if arrivals > self.pending:
            raise strand.fault(
                "race",
                f"{arrivals} threads arrive on `{self.name}`, which needs only {self.pending} more of {self.count}",
                notes=["why: the extra arrivals end the phase early, or spill into the next"],
                fix="allocate the barrier with one count for each thread that arrives",
            )
        clocks.tick()
        self._gathered = clocks.release(bits, self._gathered)
        if after_copies:
            columns = Kind.COPY * clocks.threads + np.arange(clocks.threads)[threadsets.members(bits)]
            self._gathered = clocks.completed(columns, clocks.now, self._gathered)
        if completes is not None:
            self._gathered = clocks.completed(completes, clocks.now, self._gathered)
        if strand.block is not self._block:
            self._require_fence(strand)
            Mbarriers.of(self._block).visitors[threadsets.lowest(bits)] = clocks.now, strand.site
        self.pending, self._last_arrival = self.pending - arrivals, strand.site
        self._advance()

    def expect(self, strand: Strand, size_bytes: int) -> None:
        self.outstanding_bytes += size_bytes
        if size_bytes < 0 or self.outstanding_bytes > _MOST:
            message = f"`{self.name}` cannot expect {self.outstanding_bytes} bytes; its counter holds {_MOST}"
            raise strand.fault("deadlock", message, fix="let one thread announce the bytes, once for each phase")
        self._advance()

    def land(self, strand: Strand, size_bytes: int, after: int = 0) -> None:
        """Count a TMA load whose accesses have just been recorded. A response also follows the threads `after`."""
        self._require_fence(strand)
        if after:
            self._gathered = self._clocks.release(after, self._gathered)
        self._gathered = self._clocks.completed(self.channel, self._clocks.tick(), self._gathered)
        Mbarriers.of(self._block).visitors[self.channel] = self._clocks.now, strand.site
        self.outstanding_bytes -= size_bytes
        self._advance()

    def _require_fence(self, strand: Strand) -> None:
        if not self.fenced and strand.block is not self._block and self.site and self._block.settings.check:
            raise KernelFault(
                "race",
                f"another block uses `{self.name}` with no fence after its initialisation",
                strand.site.loc,
                self.site.loc,
                labels=[f"uses it, {strand.describe()}", "initialises it"],
                notes=[f"in block {self._block.index}"],
                fix="follow the initialisation with `fence.mbarrier_init`, and then a barrier",
            )

    def wait(self, strand: Strand, parity: int) -> None:
        if parity != self.phase % 2:
            self._let_pass(strand)
        else:
            self._waiters.append(strand)
            strand.waiting = Wait(strand.site, lambda: self._explain(parity))

    def _explain(self, parity: int) -> Stuck:
        arrived = self.count - self.pending
        state = f"phase {self.phase} (parity {parity}) of `{self.name}` has {arrived} of {self.count} arrivals"
        fix = "check the parity, and that the barrier's count is the number of threads that arrive in each phase"
        if self.outstanding_bytes:
            amiss = "expected bytes never land" if self.outstanding_bytes > 0 else "bytes more than expected"
            state += f", and {abs(self.outstanding_bytes)} {amiss}"
            fix = fix if self.pending else "expect exactly the bytes that the phase's copies bring"
        related = () if self._last_arrival is None else ((self._last_arrival.loc, f"last arrived on `{self.name}`"),)
        return Stuck("deadlock", state, fix, related)


class Mbarriers(Unit):
    """A block's mbarriers by address. `visitors` has, by clock column, the last use of one by TMA or another block."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._barriers: dict[int, Mbarrier] = {}
        self.visitors: dict[int, tuple[int, ProgramPoint]] = {}
        for root, tenancy in () if block.info.kernel.per_thread else block.info.shared.items():
            for number, count in enumerate((root.arrivals or ())[: math.prod(root.dims)]):
                address = tenancy.start + number * _BYTES
                self._barriers[address] = Mbarrier(block, address, count, None, (0, 0))

    def initialise(self, strand: Strand, bits: int, address: int, count: int) -> None:
        if not 0 < count <= _MOST:
            raise strand.fault("deadlock", f"an mbarrier cannot count {count} arrivals", fix=f"use 1 to {_MOST}")
        born = threadsets.lowest(bits), self._block.clocks.tick()
        self._barriers[address] = Mbarrier(self._block, address, count, strand.site, born)

    def fence(self, bits: int) -> None:
        for barrier in self._barriers.values():
            barrier.fenced |= bool(bits >> barrier.born[0] & 1)

    def at(self, strand: Strand, address: int, bits: int | None = None) -> Mbarrier:
        """Return the barrier that these threads, by default the strand's, are about to use."""
        block, bits = self._block, bits or strand.bits
        if block.has_ended:
            fix = "end the kernel with a cluster barrier, or let each block wait for all that is sent to it"
            raise strand.fault("race", f"block {block.index} has exited when its shared memory is used", fix=fix)
        barrier = self._barriers.get(address)
        if barrier is None:
            name = block.shared_place(None).element(address)
            fix = "initialise it, and synchronise the threads before they use it"
            raise strand.fault("uninitialized", f"`{name}` is used as an mbarrier before it is initialised", fix=fix)
        if bits & ~barrier.seen_by and block.settings.check and barrier.site is not None:
            thread, time = barrier.born
            others = bits & ~(1 << thread)
            if others and block.clocks.view(others).times[thread] < time:
                raise KernelFault(
                    "race",
                    f"`{barrier.name}` is used while another thread may still be initialising it",
                    strand.site.loc,
                    barrier.site.loc,
                    labels=[f"uses it, {strand.describe()}", f"initialises it, thread {thread - block.first_thread}"],
                    notes=[f"in block {block.index}"],
                    fix="synchronise all its users after the initialisation",
                )
            barrier.seen_by |= bits
        return barrier

    def check_end(self) -> None:
        block = self._block
        known = block.clocks.release(block.bits).times
        for column, (time, site) in self.visitors.items():
            if known[column] < time:
                what = (
                    "another block may still arrive on its barrier"
                    if column < block.clocks.threads
                    else "a TMA load may still be writing its shared memory"
                )
                raise KernelFault(
                    "race",
                    f"block {block.index} exits while {what}",
                    site.loc,
                    labels=["is never waited for"],
                    fix="wait for that phase of the barrier before the block ends, or end with a cluster barrier",
                )
        for barrier in self._barriers.values():
            if barrier.hazard:
                raise barrier.hazard


def barrier_address(builder: Builder, expr: ir.Expr) -> Value:
    """Compile the address of an mbarrier, which must lie within its buffer."""
    compute, root = builder.clean(expr, USED_AS_ADDRESS), builder.info.shared_root(expr)
    sound: set[np.generic] = set()

    def address(strand: Strand) -> Array:
        value = compute(strand)
        if value.ndim or value not in sound:
            memory.checked_index(strand, strand.block.shared_place(root), value.astype(np.int64), _BYTES, strand.mask)
            sound.update(() if value.ndim else (value,))
        return value

    return address


def _operands(builder: Builder, stmt: ir.Call) -> list[Value]:
    return [
        barrier_address(builder, stmt.inputs[0]),
        *(builder.clean(each, "is given to a barrier") for each in stmt.inputs[1:]),
    ]


@compiles(sync.MbarrierInit)
def _init(builder: Builder, stmt: ir.Call) -> None:
    operands = _operands(builder, stmt)

    def init(strand: Strand) -> None:
        for bits, (address, count) in strand.cases(*(operand(strand) for operand in operands)):
            Mbarriers.of(strand.block).initialise(strand, bits, address, count)

    builder.emit(init)


@compiles(sync.MbarrierArrive, sync.MbarrierArriveExpect, sync.MbarrierExpect, sync.MbarrierArriveRemote, CpAsyncArrive)
def _signal(builder: Builder, stmt: ir.Call) -> None:
    operands, instruction = _operands(builder, stmt), stmt.instruction
    remote, after_copies = isinstance(instruction, sync.MbarrierArriveRemote), isinstance(instruction, CpAsyncArrive)
    expects = isinstance(instruction, sync.MbarrierExpect | sync.MbarrierArriveExpect)
    arrives = not isinstance(instruction, sync.MbarrierExpect)

    def signal(strand: Strand) -> bool:
        for bits, (address, *rest) in strand.cases(*(operand(strand) for operand in operands)):
            block = strand.block.cluster.peer(strand, rest[0]) if remote else strand.block
            barrier = Mbarriers.of(block).at(strand, address, bits)
            if expects:
                barrier.expect(strand, rest[0] * bits.bit_count())
            if arrives:
                barrier.arrive(strand, bits, after_copies)
        return len(strand.window) > 1 or strand.block.launch.random is not None

    builder.emit(signal)


@compiles(sync.MbarrierWait)
def _wait(builder: Builder, stmt: ir.Call) -> None:
    address, parity = _operands(builder, stmt)

    def wait(strand: Strand) -> bool:
        for part, (at, number) in strand.split(address(strand), parity(strand)):
            Mbarriers.of(part.block).at(part, at).wait(part, number & 1)
        return strand.waiting is not None or len(strand.window) > 1

    builder.emit(wait)


@compiles(sync.FenceMbarrierInit, sync.FenceProxyAsync)
def _fence(builder: Builder, stmt: ir.Call) -> None:
    instruction = stmt.instruction

    def fence(strand: Strand) -> None:
        Mbarriers.of(strand.block).fence(strand.bits)
        if isinstance(instruction, sync.FenceProxyAsync):
            strand.block.clocks.fence_proxy(strand.bits, strand.block.bits, instruction.everywhere)

    builder.emit(fence)
