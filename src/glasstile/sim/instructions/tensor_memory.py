"""Tensor memory and `tcgen05`. Values move at once; each access stays open until the protocol has ordered it.

A product is ordered for those who have waited for its commit. A load or a store is ordered once its warp has waited
for it, fenced, and met the other threads at a barrier. Either way those threads then need a fence of their own.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from glasstile import ir
from glasstile.diagnostics import KernelFault
from glasstile.isa.machine import Array
from glasstile.isa.nvidia import block_scale, scaled_tcgen05, tcgen05
from glasstile.sim.checks import reports
from glasstile.sim.engine import memory, watch
from glasstile.sim.engine.block import Block, Unit
from glasstile.sim.engine.code import Builder, compiles
from glasstile.sim.engine.expressions import USED_AS_ADDRESS
from glasstile.sim.engine.strand import Strand, Stuck, Wait
from glasstile.sim.instructions.copies import each_thread
from glasstile.sim.instructions.mbarriers import Mbarriers, barrier_address
from glasstile.sim.instructions.products import WORD_BYTES, joined, multiplied, product_step, transposed
from glasstile.sim.instructions.tiles import once_per_group
from glasstile.sim.instructions.warpgroups import from_shared
from glasstile.sim.state import threadsets
from glasstile.sim.state.arrays import either
from glasstile.sim.state.events import Agent, ProgramPoint
from glasstile.sim.state.storage import BoundBuffer, Storage

_WARP = 32
_CELLS = ir.Buffer("tensor memory", ir.UINT32, (tcgen05.LANES, tcgen05.COLUMNS), ir.Scope.FRAGMENT)
_WORD = np.dtype(np.uint32)
_ALL_LANES = (1 << tcgen05.LANES) - 1
_UNUSED_DESCRIPTOR_BITS = (1 << 62) - (1 << 46)  # with the version, and a swizzle mode that we never emit


class _Span(NamedTuple):
    """A set of lanes, as bits, and a range of columns."""

    lanes: int
    low: int
    high: int

    def meets(self, other: _Span) -> bool:
        return bool(self.lanes & other.lanes) and self.low < other.high and other.low < self.high


@dataclass
class _Access:
    """That of a product has the `channel` of its commits, and for its sums the `pipeline` that others may queue in.

    `time` is when a product was issued, and when any other access was fenced after its wait.
    """

    verb: str
    span: _Span
    writes: bool
    bits: int
    site: ProgramPoint
    is_waited_for: bool = True
    time: int | None = None
    channel: int | None = None
    pipeline: Any = None


class TensorMemory(Unit):
    """A block's allocations, by their first column, and the latest access of each kind that some threads have made."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.place = BoundBuffer(_CELLS, Storage.fresh(_CELLS.size_bytes), 0, _CELLS.size_bytes)
        self._allocations: dict[int, tuple[int, ProgramPoint]] = {}
        self._accesses: dict[tuple[int, _Span, bool], _Access] = {}
        self._fenced: dict[int, Array] = {}  # what these threads knew at their last `FenceAfterSync`
        self.may_allocate = True
        self.paired: bool | None = None  # as its instructions so far were
        self._waiting: list[Strand] = []  # for the other block of the pair

    def check_group(self, strand: Strand, paired: bool) -> None:
        if self.paired not in (None, paired):
            message = f"this is `{tcgen05.cta_group(paired)}`, and the block has used `{tcgen05.cta_group(not paired)}`"
            raise strand.fault("tensor_memory", message, fix="give all tcgen05 instructions of a kernel the same group")
        self.paired = paired

    def meet_peer(self, strand: Strand, instruction: ir.Instruction) -> None:
        """Let the first warp of a pair wait until the other block's has come to the same instruction."""
        blocks = self._block.cluster.blocks
        peer = blocks[blocks.index(self._block) ^ 1]
        if self._block.settings.check and not self._clocks.view(strand.bits).times[threadsets.members(peer.bits)].any():
            message = "the other block of the pair may not have started yet"
            raise strand.fault("race", message, fix="let the two blocks meet at a cluster barrier first")
        theirs = TensorMemory.of(peer)._waiting
        if theirs and theirs[0].waiting and ir.is_call(theirs[0].waiting.site.stmt, type(instruction)):
            theirs.pop(0).waiting = None
            return
        reason = f"the other block of the pair never comes to `{instruction.name}`"
        stuck = Stuck("deadlock", reason, "let one warp of each of the two blocks execute it")
        strand.waiting = Wait(strand.site, lambda: stuck)
        self._waiting.append(strand)

    def allocate(self, strand: Strand, warp: int, columns: int) -> int:
        """Return the highest columns that are free, so that a kernel that takes its address for 0 is found out."""
        if not self.may_allocate:
            raise strand.fault("tensor_memory", "tensor memory is allocated after the block gave up its permit")
        if columns & columns - 1 or not tcgen05.LEAST_COLUMNS <= columns <= tcgen05.COLUMNS:
            raise strand.fault("tensor_memory", f"{columns} columns are not a power of two from 32 to 512")
        for first in range(tcgen05.COLUMNS - columns, -1, -columns):
            if all(first + columns <= start or end <= first for start, (end, _) in self._allocations.items()):
                self._allocations[first] = first + columns, strand.site
                self.access(
                    strand, _Access("allocates", _Span(_ALL_LANES, first, first + columns), True, warp, strand.site)
                )
                return first
        raise strand.fault("deadlock", f"{columns} more columns of tensor memory never come free: the block holds them")

    def free(self, strand: Strand, warp: int, first: int, columns: int) -> None:
        if self._allocations.get(first, (None,))[0] != first + columns:
            raise strand.fault("tensor_memory", f"{columns} columns from {first} on are freed, and are no allocation")
        span = _Span(_ALL_LANES, first, first + columns)
        for block in issuing_blocks(strand, bool(self.paired)):  # either warp of a pair may free the columns of both
            if first in (unit := TensorMemory.of(block))._allocations:
                unit.access(strand, _Access("frees", span, True, warp, strand.site))
        self._accesses = {key: each for key, each in self._accesses.items() if not each.span.meets(span)}
        del self._allocations[first]

    def check_end(self) -> None:
        for _, site in self._allocations.values():
            message = f"block {self._block.index} exits without freeing its tensor memory"
            raise KernelFault("tensor_memory", message, site.loc, labels=["allocates it"], fix="call `tcgen05.dealloc`")

    def wait_for_stores(self, bits: int) -> None:
        for each in self._accesses.values():
            each.is_waited_for |= not each.bits & ~bits

    def fence_before(self, bits: int) -> None:
        now = self._clocks.tick()
        for each in self._accesses.values():
            if each.time is None and each.is_waited_for and not each.bits & ~bits:
                each.time = now

    def fence_after(self, bits: int) -> None:
        self._fenced[bits] = self._clocks.view(bits).times

    def _missing(self, strand: Strand, old: _Access, new: _Access) -> str | None:
        """Return what must be added to order two accesses."""
        if old.verb == new.verb == "frees":
            return None
        if old.bits == new.bits and old.pipeline is not None and old.pipeline == new.pipeline:
            return None
        if old.channel is not None and old.channel == new.channel and not old.writes:
            return None  # a product has read its A before the thread's next one writes
        if not old.is_waited_for:
            return "follow the store with `tcgen05.wait::st`"
        if old.channel is None and old.bits == new.bits:
            return None
        if old.time is None:
            return "follow the earlier access with `tcgen05.fence::before_thread_sync` and a barrier"
        columns = threadsets.members(old.bits) if old.channel is None else old.channel
        fenced = TensorMemory.of(strand.block)._fenced
        if any(not new.bits & ~bits and np.min(times[columns]) >= old.time for bits, times in fenced.items()):
            return None
        if np.min(self._clocks.view(new.bits).times[columns]) >= old.time:
            return "put `tcgen05.fence::after_thread_sync` between the wait and the later access"
        return "synchronise the threads between them" if old.channel is None else "wait for the product's commit"

    def access(self, strand: Strand, new: _Access) -> None:
        if not any(start <= new.span.low and new.span.high <= end for start, (end, _) in self._allocations.items()):
            message = f"columns {new.span.low} to {new.span.high - 1} of tensor memory are not allocated"
            raise strand.fault("out_of_bounds", message, fix="add the address that `tcgen05.alloc` gave")
        for old in self._accesses.values() if self._block.settings.check else ():
            if (old.writes or new.writes) and old.span.meets(new.span) and (fix := self._missing(strand, old, new)):
                owner = next(each for each in self._block.cluster.blocks if each.bits & old.bits)
                who = threadsets.describe(old.bits >> owner.first_thread)
                who += f" of block {owner.index}" * (owner is not strand.block)
                other = "its product has completed" if old.channel is not None else "another access is ordered"
                raise KernelFault(
                    "race",
                    f"tensor memory is used before {other}",
                    new.site.loc,
                    old.site.loc,
                    labels=[f"{new.verb}, {strand.describe()}", f"{old.verb}, {who}"],
                    notes=[f"first clash: column {max(old.span.low, new.span.low)} in block {self._block.index}"],
                    fix=fix,
                )
        self._accesses[new.bits, new.span, new.writes] = new

    def _scale_cells(self, strand: Strand, thread: int, address: int, columns: int, writes: bool) -> Array:
        """One thread's copies of scales and the products that read them run in order, so they need no wait."""
        span, cells = _matrix(strand, address, tcgen05.LANES, columns)
        if span.low % ir.CHUNK_COLUMNS:
            raise strand.fault("misaligned", f"scales start at column {span.low} of tensor memory, no multiple of 4")
        verb, now = "copies scales" if writes else "reads scales", self._clocks.tick()
        self.access(
            strand, _Access(verb, span, writes, thread, strand.site, True, now, channel_of(strand, thread), "scales")
        )
        return cells

    def write_scales(self, strand: Strand, thread: int, address: int, words: Array, taint: Array | None) -> None:
        _write(self.place, self._scale_cells(strand, thread, address, words.shape[1], True), words, taint)

    def read_scales(self, strand: Strand, thread: int, address: int, rows: int) -> tuple[Array, Array | None]:
        """Return the word of each row, and the taint of each of its bytes."""
        cells = self._scale_cells(strand, thread, address, ir.ceildiv(rows, ir.CHUNK_LANES), False)
        copies = (
            cells.reshape(-1, ir.CHUNK_LANES, cells.shape[1]).swapaxes(1, 2).reshape(len(cells) // ir.CHUNK_LANES, -1)
        )
        words, taint = _read(strand, self.place, copies[:, :rows])
        if taint is None and (words != words[0]).any():
            message = "the four quarters of tensor memory hold different scales"
            raise strand.fault("tensor_memory", message, fix="write them with `T.tcgen05_cp_warpx4`")
        return words[0], None if taint is None else taint.max(0)


def issuing_blocks(strand: Strand, paired: bool) -> list[Block]:
    """Return the blocks that one instruction acts on: the strand's own, or both of its pair."""
    block, blocks = strand.block, strand.block.cluster.blocks
    TensorMemory.of(block).check_group(strand, paired)
    if paired and len(blocks) != tcgen05.PAIR:
        raise strand.fault("tensor_memory", f"`cta_group::2` needs a cluster of 2 blocks, and this has {len(blocks)}")
    if paired and any(each.has_ended for each in blocks):
        message = "the other block of the pair has exited"
        raise strand.fault("deadlock", message, fix="let the two blocks meet at a cluster barrier before they end")
    return blocks if paired else [block]


def _read(strand: Strand, place: BoundBuffer, words: Array) -> tuple[Array, Array | None]:
    """Return words of a storage, and the taint of each of their bytes."""
    data, marks = place.storage.typed(_WORD)
    found = marks.take(words)
    is_clean = memory.is_clean(found, place)
    return data.take(words), None if is_clean else memory.taint_of(strand, place, found, lambda: words * WORD_BYTES)


def _write(place: BoundBuffer, words: Array, values: Array, taint: Array | None) -> None:
    data, marks = place.storage.typed(_WORD)
    data[words], marks[words] = values.view(_WORD), memory.marks_for(place, taint, WORD_BYTES)


def _warps(strand: Strand, *values: Any) -> list[tuple[int, list[int]]]:
    """Return each warp of the strand with its operands. It must be whole, and agree on them."""
    first, cases, found = strand.block.first_thread, strand.cases(*values), []
    for warp in (team << first for team in threadsets.teams(strand.bits >> first, _WARP)):
        numbers = next((numbers for bits, numbers in cases if bits & warp == warp), None)
        if numbers is None:
            message = "a warp's threads do not all reach a tcgen05 instruction with the same operands"
            raise strand.fault("divergent_barrier", message, fix="branch on whole warps")
        found.append((warp, numbers))
    return found


@compiles(tcgen05.Allocate, tcgen05.Deallocate, tcgen05.RelinquishPermit, tcgen05.WaitForStores)
def _bookkeeping(builder: Builder, stmt: ir.Call) -> None:
    instruction, root = stmt.instruction, builder.info.shared_root(*stmt.inputs)
    operands = [builder.clean(each, USED_AS_ADDRESS) for each in stmt.inputs]

    paired = isinstance(instruction, tcgen05.Management) and instruction.paired

    def step(strand: Strand) -> bool:
        unit = TensorMemory.of(strand.block)
        if isinstance(instruction, tcgen05.Management):
            issuing_blocks(strand, paired)
        for warp, numbers in _warps(strand, *(each(strand) for each in operands)):
            if isinstance(instruction, tcgen05.Allocate):
                first = np.uint32(unit.allocate(strand, warp, numbers[1]))
                leader = strand.threads == threadsets.lowest(warp) - strand.block.first_thread
                at = np.int64(numbers[0])
                ((place, index, mask),) = memory.resolve(strand, ir.Scope.SHARED, at, WORD_BYTES, leader, root)
                memory.store(strand, place, index, first, None, mask)
            elif isinstance(instruction, tcgen05.Deallocate):
                unit.free(strand, warp, *numbers)
            elif isinstance(instruction, tcgen05.RelinquishPermit):
                unit.may_allocate = False
            else:
                unit.wait_for_stores(warp)
        if paired and not isinstance(instruction, tcgen05.RelinquishPermit):
            unit.meet_peer(strand, instruction)
        return paired

    builder.gather_teams(_WARP)
    builder.emit(step)


@compiles(tcgen05.FenceBeforeSync, tcgen05.FenceAfterSync)
def _fence(builder: Builder, stmt: ir.Call) -> None:
    is_before = isinstance(stmt.instruction, tcgen05.FenceBeforeSync)

    def fence(strand: Strand) -> None:
        unit = TensorMemory.of(strand.block)
        (unit.fence_before if is_before else unit.fence_after)(strand.bits)

    builder.gather_teams(_WARP)
    builder.emit(fence)


@compiles(tcgen05.Move)
def _move(builder: Builder, stmt: ir.Call) -> None:
    instruction, registers = stmt.instruction, (*stmt.inputs, *stmt.outputs)[1]
    assert isinstance(instruction, tcgen05.Move) and isinstance(registers, ir.Registers)
    address, base = (builder.clean(each, USED_AS_ADDRESS) for each in (stmt.inputs[0], registers.base))
    lanes, columns = tcgen05.moved_cells(instruction.words, instruction.repeats)
    cells, width, stores = lanes * tcgen05.COLUMNS + columns, int(columns.max()) + 1, not stmt.outputs

    def move(strand: Strand) -> None:
        unit, place = TensorMemory.of(strand.block), strand.block.place(registers.buffer)
        for warp, (at, slot) in _warps(strand, address(strand), base(strand)):
            (lane, column), first = (
                divmod(at, 1 << tcgen05.LANE_SHIFT),
                threadsets.lowest(warp) - strand.block.first_thread,
            )
            if (own := first % tcgen05.LANES) != lane - lane % _WARP or lane % instruction.lanes:
                message = (
                    f"warp {first // _WARP} uses tensor memory from lane {lane} on, and reaches {own} to {own + 31}"
                )
                raise strand.fault("out_of_bounds", message, fix="start at lane `32 * (warp % 4)`, or 16 after it")
            span = _Span((1 << instruction.lanes) - 1 << lane, column, column + width)
            unit.access(strand, _Access("stores" if stores else "loads", span, stores, warp, strand.site, not stores))
            held = (
                np.arange(first, first + _WARP)[:, None] * (place.pitch_bytes // WORD_BYTES) + slot + registers.offsets
            )
            sides = (place, held), (unit.place, cells + (lane * tcgen05.COLUMNS + column))
            source, target = sides if stores else sides[::-1]
            values, taint = _read(strand, *source)
            _write(target[0], target[1], values, taint)

    builder.gather_teams(_WARP)
    builder.emit(move)


def _matrix(strand: Strand, address: int, m: int, columns: int) -> tuple[_Span, Array]:
    """Return the cells of the `m` rows at an address, as a span and as `[row, column]` indices."""
    lane, column = divmod(address, 1 << tcgen05.LANE_SHIFT)
    if lane not in range(0, tcgen05.WARP_LANES, m // 4):
        raise strand.fault("out_of_bounds", f"a matrix of {m} rows cannot start at lane {lane} of tensor memory")
    lanes = tcgen05.row_lanes(m) + lane
    span = _Span(sum(1 << each for each in lanes.tolist()), column, column + columns)
    return span, lanes[:, None] * tcgen05.COLUMNS + np.arange(column, column + columns)


def channel_of(strand: Strand, thread: int) -> int:
    return strand.block.clocks.channel((TensorMemory, thread))


def group_issuer(strand: Strand) -> Agent:
    """Return the agent of what a group's first thread starts for it."""
    return Agent(channel_of(strand, strand.group & -strand.group), strand.group, engine=reports.PRODUCT)


def _scaled(
    kind: block_scale.Kind, dtype: ir.DType, operand: tuple[Array, Any], scales: tuple[Array, Any], byte: int
) -> tuple[Array, Any]:
    """Return an operand times the scales from that byte of each row's word on, and the taint of each row."""
    taints = operand[1], None if scales[1] is None else scales[1][:, byte : byte + kind.scales]
    taint = either(*(None if each is None else each.max(1, keepdims=True) for each in taints))
    return block_scale.scaled(kind, operand[0], dtype, scales[0] >> np.uint32(8 * byte)), taint


@compiles(tcgen05.Mma)
def _mma(builder: Builder, stmt: ir.Call) -> None:
    instruction = stmt.instruction
    assert isinstance(instruction, tcgen05.Mma)
    operands = [builder.clean(each, USED_AS_ADDRESS) for each in stmt.inputs]
    a_root, b_root = (builder.info.shared_root(each) for each in stmt.inputs[1:3])

    def multiply(strand: Strand, thread: int, d: int, a: int, b: int, bits: int, keep: int, *scales: int) -> None:
        blocks, channel = issuing_blocks(strand, instruction.paired), channel_of(strand, thread)
        shape = instruction.decode(bits)
        shared = (a, b)[instruction.a_in_tensor_memory :]
        if shape is None or any(each & _UNUSED_DESCRIPTOR_BITS != tcgen05.DESCRIPTOR_VERSION for each in shared):
            raise strand.fault("tensor_memory", f"a descriptor of this `{instruction}` is not valid")
        agent, now = Agent(channel, thread, engine=reports.PRODUCT, proxy=True), strand.block.clocks.tick()
        m, n = shape.m // len(blocks), shape.n // len(blocks)
        halves = [from_shared(strand, agent, b_root, b, n, shape.b_dtype, shape.transpose_b, each) for each in blocks]
        for block in blocks:
            unit = TensorMemory.of(block)
            if instruction.a_in_tensor_memory:
                span, cells = _matrix(strand, a, m, tcgen05.STEP_COLUMNS)
                unit.access(strand, _Access("multiplies", span, False, thread, strand.site, True, now, channel))
                words, taint = _read(strand, unit.place, cells)
                left = words.view(shape.a_dtype.numpy), None if taint is None else taint.max(-1)
            else:
                left = from_shared(strand, agent, a_root, a, m, shape.a_dtype, shape.transpose_a, block)
            right = joined(halves, 0)
            if isinstance(instruction, scaled_tcgen05.ScaledMma):
                left, right = (
                    _scaled(instruction.scaling, dtype, each, unit.read_scales(strand, thread, at, len(each[0])), byte)
                    for each, dtype, at, byte in zip(
                        (left, right), (shape.a_dtype, shape.b_dtype), scales, instruction.first_bytes(bits)
                    )
                )
            total, taint, sources = multiplied(strand, left, transposed(right))
            span, cells = _matrix(strand, d, m, shape.n)
            pipeline = span, instruction.kind
            unit.access(strand, _Access("accumulates", span, True, thread, strand.site, True, now, channel, pipeline))
            sums = (ir.FLOAT32 if scales else tcgen05.sums_dtype(shape.a_dtype)).numpy
            total = total if scales else total.astype(sums)
            if keep:
                old, old_taint = _read(strand, unit.place, cells)
                sources.append(old.view(sums))
                total += sources[-1]
                taint = either(taint, None if old_taint is None else old_taint.max(-1))
            total = block_scale.rounded_sum(total) if scales else total
            if strand.block.settings.find_nan:
                watch.check_tile(strand, "the tcgen05.mma", total, sources, taint)
            _write(unit.place, cells, total, None if taint is None else taint[..., None])

    def step(strand: Strand) -> None:
        for thread, numbers in each_thread(strand, [each(strand) for each in operands]):
            multiply(strand, thread, *numbers)

    builder.emit(step)


def _arrive(strand: Strand, thread: int, address: int, blocks: list[Block]) -> None:
    for block in blocks:
        Mbarriers.of(block).at(strand, address, thread).arrive(strand, thread, completes=channel_of(strand, thread))


@compiles(tcgen05.Commit)
def _commit(builder: Builder, stmt: ir.Call) -> None:
    instruction, address = stmt.instruction, barrier_address(builder, stmt.inputs[0])
    assert isinstance(instruction, tcgen05.Commit)

    def commit(strand: Strand) -> bool:
        blocks = issuing_blocks(strand, instruction.paired)
        for thread, (at,) in each_thread(strand, [address(strand)]):
            _arrive(strand, thread, at, blocks if instruction.multicast else [strand.block])
        return len(strand.window) > 1

    builder.emit(commit)


@compiles(ir.TensorMemoryGemm)
def _as_written(builder: Builder, stmt: ir.TensorMemoryGemm) -> None:
    """Here the buffer is still shared memory, so the usual check for races covers it."""
    address = None if stmt.barrier is None else barrier_address(builder, stmt.barrier)

    multiply = product_step(builder, stmt, group_issuer, lambda strand: issuing_blocks(strand, stmt.paired))

    def step(strand: Strand) -> None:
        thread, clocks = strand.group & -strand.group, strand.block.clocks
        multiply(strand)
        if address is not None:
            _arrive(strand, thread, int(strand.first_lane(address(strand))), issuing_blocks(strand, stmt.paired))
        if stmt.wait:
            clocks.acquire(strand.group, clocks.completed(channel_of(strand, thread), clocks.tick()))

    with once_per_group(builder):
        builder.emit(step)
