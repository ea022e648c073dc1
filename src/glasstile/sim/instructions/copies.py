"""`cp.async` and TMA. The bytes move at once; the clocks hold each copy open until the wait that observes it."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from glasstile import ir
from glasstile.diagnostics import KernelFault
from glasstile.isa.machine import Array
from glasstile.isa.nvidia import copies
from glasstile.sim.checks import reports
from glasstile.sim.engine import memory
from glasstile.sim.engine.block import Block, Unit
from glasstile.sim.engine.code import Builder, compiles
from glasstile.sim.engine.expressions import USED_AS_ADDRESS
from glasstile.sim.engine.regions import Box, Geometry
from glasstile.sim.engine.strand import Strand
from glasstile.sim.instructions.mbarriers import Mbarriers, barrier_address
from glasstile.sim.instructions.pixels import read_pixels
from glasstile.sim.state import threadsets
from glasstile.sim.state.arrays import either
from glasstile.sim.state.clocks import Kind
from glasstile.sim.state.events import Agent, Footprint, ProgramPoint, Use
from glasstile.sim.state.storage import BoundBuffer, bytes_of, raw

_KEPT_GROUPS = 64  # more than any wait leaves pending
_TMA_UNIT_BYTES, _MOST_BOX_EXTENT = 16, 256


class _Groups:
    """For each thread of a cluster, the ticks of its latest commits."""

    def __init__(self, threads: int) -> None:
        self._times, self._counts = np.zeros((_KEPT_GROUPS, threads), np.int32), np.zeros(threads, np.int64)
        self._threads = np.arange(threads)

    def commit(self, bits: int, now: int) -> None:
        members = threadsets.members(bits)
        self._times[self._counts[members] % _KEPT_GROUPS, self._threads[members]] = now
        self._counts[members] += 1

    def retired(self, bits: int, pending: int) -> Array:
        members = threadsets.members(bits)
        last = self._counts[members] - 1 - pending
        return self._times[last % _KEPT_GROUPS, self._threads[members]] * (last >= 0)


class Copies(Unit):
    """A block's commit groups: those of `Kind.COPY` are `cp.async`'s, and those of `Kind.BULK_READ` TMA's."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._stores: dict[int, tuple[int, ProgramPoint]] = {}  # each thread's latest

    @cached_property
    def _groups(self) -> dict[Kind, _Groups]:
        return {kind: _Groups(self._clocks.threads) for kind in (Kind.COPY, Kind.BULK_READ)}

    def commit(self, kind: Kind, bits: int) -> None:
        self._groups[kind].commit(bits, self._clocks.tick())

    def wait(self, kinds: tuple[Kind, ...], bits: int, pending: int) -> None:
        times = self._groups[kinds[0]].retired(bits, pending)
        for kind in kinds:
            self._clocks.finish(bits, kind, times)

    def start_store(self, strand: Strand, bits: int, proxy: bool) -> tuple[Agent, Agent]:
        """Return who reads and who writes, for a TMA store that the first of these threads makes."""
        thread = threadsets.lowest(bits)
        self._stores[thread] = self._clocks.tick(), strand.site
        reader, writer = (
            Agent(
                kind * self._clocks.threads + thread,
                bits,
                engine=reports.TMA_STORE,
                proxy=proxy and kind is Kind.BULK_READ,
            )
            for kind in (Kind.BULK_READ, Kind.BULK_WRITE)
        )
        return reader, writer

    def check_end(self) -> None:
        for thread, (time, site) in self._stores.items():
            if self._clocks.own[Kind.BULK_READ, thread] < time:
                raise KernelFault(
                    "race",
                    f"block {self._block.index} exits while a TMA store may still be reading its shared memory",
                    site.loc,
                    labels=[f"is never waited for, thread {thread - self._block.first_thread}"],
                    fix="call `T.tma_store_wait()` before the block ends",
                )


@compiles(copies.CpAsyncCommit, copies.BulkCommit)
def _commit(builder: Builder, stmt: ir.Call) -> None:
    kind = Kind.COPY if isinstance(stmt.instruction, copies.CpAsyncCommit) else Kind.BULK_READ
    builder.emit(lambda strand: Copies.of(strand.block).commit(kind, strand.bits))


@compiles(copies.CpAsyncWait, copies.BulkWait)
def _wait(builder: Builder, stmt: ir.Call) -> None:
    instruction = stmt.instruction
    assert isinstance(instruction, copies.CpAsyncWait | copies.BulkWait)
    kinds: tuple[Kind, ...] = (Kind.COPY,)
    if isinstance(instruction, copies.BulkWait):
        kinds = (Kind.BULK_READ,) if instruction.read else (Kind.BULK_READ, Kind.BULK_WRITE)
    builder.emit(lambda strand: Copies.of(strand.block).wait(kinds, strand.bits, instruction.pending))


@compiles(copies.PrefetchTensorMap, copies.PrefetchToL2, copies.TmaPrefetch)
def _prefetch(builder: Builder, stmt: ir.Call) -> None:
    """Emit nothing, since a prefetch changes only speed."""


def _fetch(strand: Strand, address: Any, width: int, mask: Any, by: tuple[Agent, Any]) -> tuple[Array, Any]:
    """Load `[..., byte]` from global addresses, and return it with its taint. Lanes outside `mask` get zeros."""
    data, taints = np.zeros(width, np.uint8), None
    for place, index, lanes in memory.resolve(strand, ir.Scope.GLOBAL, address, width, mask, None):
        values, taint = memory.load(strand, place, index, raw(width), lanes, by)
        data = bytes_of(values) if lanes is None else np.where(lanes[..., None], bytes_of(values), data)
        taints = either(taints, taint)
    return data, taints


@compiles(copies.CpAsync)
def _cp_async(builder: Builder, stmt: ir.Call) -> None:
    assert isinstance(stmt.instruction, copies.CpAsync)
    width, root = stmt.instruction.size_bytes, builder.info.shared_root(stmt.inputs[0])
    target, source, present = (builder.clean(each, USED_AS_ADDRESS) for each in stmt.inputs)

    def partly(strand: Strand, address: Any, count: Any, lanes: Any, by: tuple[Agent, Any]) -> tuple[Array, Any]:
        """Fetch the first `count` bytes one by one, since the rest may lie past the tensor's end."""
        if (crooked := lanes & (address % np.uint64(width) != 0)).any():
            raise strand.fault(
                "misaligned", f"the source of a {width}-byte `cp.async` is not aligned to its size", crooked
            )
        shape, steps = strand.shape, np.arange(width).reshape(-1, *[1] * len(strand.shape))
        strand.shape = (width, *shape)
        data, taint = _fetch(strand, address.astype(np.int64) + steps, 1, lanes & (steps < count), by)
        strand.shape = shape
        return np.moveaxis(data[..., 0], 0, -1), None if taint is None else np.moveaxis(taint[..., 0], 0, -1)

    def copy(strand: Strand) -> None:
        by, address, count = strand.agent(Kind.COPY, reports.CP_ASYNC), source(strand), present(strand)
        strand.block.clocks.expect(Kind.COPY)
        whole = count >= width
        data, taint = _fetch(strand, address, width, strand.mask if whole.all() else strand.narrowed(whole), by)
        if (some := strand.narrowed(~whole & (count > 0))).any():
            rest, rest_taint = partly(strand, address, count, some, by)
            data = data | rest
            taint = either(taint, rest_taint)
        ((place, index, mask),) = memory.resolve(strand, ir.Scope.SHARED, target(strand), width, strand.mask, root)
        memory.store(strand, place, index, np.ascontiguousarray(data).view(raw(width))[..., 0], taint, mask, by)

    builder.emit(copy)


class _Tile(NamedTuple):
    """A box in shared memory: each element's index, and all its bytes."""

    indices: Array
    footprint: Footprint


@lru_cache(maxsize=256)
def _tile(tensor_map: ir.TensorMap, address: int) -> _Tile:
    addresses, item = copies.box_addresses(tensor_map, address), tensor_map.buffer.dtype.bytes
    return _Tile(addresses.reshape(-1) // item, Footprint.covering(addresses, item))


def _mapped_place(strand: Strand, number: int, tensor_map: ir.TensorMap) -> BoundBuffer:
    """Return the tensor as its map describes it, which must be as `cuTensorMapEncodeTiled` demands."""
    launch = strand.block.launch
    if number not in launch.tensor_map_places:
        place, item = launch.places[tensor_map.buffer], tensor_map.buffer.dtype.bytes
        extents = [int(ir.evaluate(each, launch.sizes)) for each in tensor_map.extents]
        strides = [int(ir.evaluate(each, launch.sizes)) for each in tensor_map.strides_bytes]
        row_bytes = tensor_map.box[0] * item
        if any(each % _TMA_UNIT_BYTES for each in (place.address, row_bytes, *strides)):
            message = (
                f"TMA needs the address, strides and box rows of `{place.buffer.name}` to be multiples of 16 bytes"
            )
            raise strand.fault("misaligned", message, fix="pad the tensor's rows, or copy without TMA")
        reach = item * extents[0] + sum((extent - 1) * stride for extent, stride in zip(extents[1:], strides))
        too_wide = max(tensor_map.box) > _MOST_BOX_EXTENT or row_bytes > (tensor_map.swizzle_bytes or row_bytes)
        if too_wide or (min(extents) > 0 and place.start + reach > place.end):
            message = (
                f"the tensor map of `{place.buffer.name}` has too large a box {tensor_map.box} or extents {extents}"
            )
            raise strand.fault("out_of_bounds", message)
        steps = (*(stride // item for stride in reversed(strides)), 1)
        view = replace(
            place.buffer, shape=tuple(reversed(extents)), strides=steps, base=replace(place.buffer.root, layout=None)
        )
        launch.tensor_map_places[number] = replace(place, buffer=view, safe_value=0)
    return launch.tensor_map_places[number]


def _sides(
    strand: Strand, number: int, coordinates: list[int], shared: BoundBuffer, address: int
) -> tuple[BoundBuffer, _Tile]:
    tensor_map = strand.block.info.kernel.tensor_maps[number]
    place, tile = _mapped_place(strand, number, tensor_map), _tile(tensor_map, address)
    if address % copies.TMA_ALIGNMENT_BYTES or coordinates[0] * place.buffer.dtype.bytes % _TMA_UNIT_BYTES:
        raise strand.fault(
            "misaligned",
            f"a TMA box starts at shared address {address} and at column {coordinates[0]} of `{place.buffer.name}`",
            fix=f"align it to {copies.TMA_ALIGNMENT_BYTES} bytes in shared memory, and to 16 in the tensor",
        )
    require_within(strand, shared, tile.footprint, "a TMA box")
    return place, tile


def _patches(
    strand: Strand, number: int, image: BoundBuffer, operands: list[int], agent: Agent
) -> tuple[Array, Array | None]:
    """Return what a load in the im2col mode reads, and its taint. It must start within the box of its map."""
    tensor_map, extents = strand.block.info.kernel.tensor_maps[number], image.buffer.dims[-2::-1]
    box, (channels, count, *_) = tensor_map.pixels, tensor_map.box
    assert box is not None
    offsets, (first_channel, *start) = operands[: len(box.lower)], operands[len(box.lower) :]
    if not all(lower <= at < extent + upper for lower, at, extent, upper in zip(box.lower, start, extents, box.upper)):
        message = f"an im2col load starts at {start[::-1]}, outside the box of its tensor map"
        raise strand.fault("out_of_bounds", message, fix="start at a position that the window takes")
    pixels = copies.im2col_pixels(box, extents, start, offsets, count)
    values, taint = read_pixels(strand, image, pixels, first_channel, channels, agent)
    return values.ravel(), None if taint is None else taint.ravel()


def _boxes(strand: Strand, number: int, coordinates: list[int], shared: BoundBuffer, address: int) -> tuple[Box, _Tile]:
    tensor_map = strand.block.info.kernel.tensor_maps[number]
    place, tile = _sides(strand, number, coordinates, shared, address)
    box = Box(strand, place, Geometry(place, coordinates[::-1], tensor_map.box[::-1]), (math.prod(tensor_map.box),))
    box.check_bounds()
    return box, tile


def require_within(strand: Strand, place: BoundBuffer, footprint: Footprint, what: str) -> None:
    if footprint.low < place.start or footprint.high > place.end:
        low, high, size = (each - place.start for each in (footprint.low, footprint.high, place.end))
        raise strand.fault(
            "out_of_bounds",
            f"{what} lies outside `{place.buffer.name}`",
            notes=[f"it has bytes {low} to {high} of {size}"],
            fix="correct its address, or enlarge the buffer",
        )


def read_shared(
    strand: Strand, place: BoundBuffer, agent: Agent, indices: Array, footprint: Footprint, dtype: ir.DType
) -> tuple[Array, Array | None]:
    """Return the elements that TMA or a wgmma reads from shared memory, and their taint."""
    memory.record_bulk(strand, place, Use.READ, agent, footprint)
    data, marks = place.storage.typed(dtype.numpy)
    taint = None
    is_span_clean = memory.is_clean(place.storage.marks[footprint.low : footprint.high], place)  # type: ignore[index]
    if not is_span_clean and not memory.is_clean(found := marks.take(indices), place):
        taint = memory.taint_of(strand, place, found, lambda: indices * dtype.bytes)
    return data.take(indices), None if taint is None else taint.max(-1)


def each_thread(strand: Strand, values: list[Any]) -> list[tuple[int, list[int]]]:
    """Return each running thread with its operands, since each starts a copy of its own."""
    found = []
    for bits, numbers in strand.cases(*values):
        while bits:
            found.append((bits & -bits, numbers))
            bits &= bits - 1
    return found


@compiles(copies.TmaLoad)
def _tma_load(builder: Builder, stmt: ir.Call) -> None:
    assert isinstance(stmt.instruction, copies.TmaLoad)
    paired = stmt.instruction.paired
    multicast, root = stmt.instruction.multicast, builder.info.shared_root(stmt.inputs[0])
    operands = [builder.clean(each, USED_AS_ADDRESS) for each in stmt.inputs]
    offsets = stmt.instruction.offsets
    operands[2] = barrier_address(builder, stmt.inputs[2])
    ranks, proxy = (
        [rank for rank in range(multicast.bit_length()) if multicast >> rank & 1],
        builder.info.kernel.per_thread,
    )

    def deliver(
        strand: Strand, place: BoundBuffer, agent: Agent, tile: _Tile, values: Array, taint: Array | None
    ) -> None:
        def in_address_order() -> Array:
            return bytes_of(values[tile.indices.argsort()]).reshape(-1, tile.footprint.width)

        memory.record_bulk(strand, place, Use.WRITE, agent, tile.footprint, in_address_order)
        data, marks = place.storage.typed(values.dtype)
        data[tile.indices] = values
        whole = slice(tile.footprint.low // values.itemsize, tile.footprint.high // values.itemsize)
        at = whole if taint is None and len(tile.footprint.starts) == 1 else tile.indices
        marks[at] = memory.marks_for(place, None if taint is None else taint[..., None], values.itemsize)

    def load(strand: Strand) -> bool:
        block = strand.block
        block.clocks.announce(strand.bits)
        for bits, (address, number, at, *coordinates) in each_thread(strand, [each(strand) for each in operands]):
            if offsets:
                image, tile = _sides(strand, number, coordinates[offsets:], block.shared_place(root), address)
                read: Any = partial(_patches, strand, number, image, coordinates)
            else:
                box, tile = _boxes(strand, number, coordinates, block.shared_place(root), address)
                read = box.read
            targets = [block.cluster.peer(strand, rank) for rank in ranks] or [block]
            barriers = [
                Mbarriers.of(each).at(strand, at, bits) for each in (block.cluster.blocks[:1] if paired else targets)
            ]
            agents = [Agent(barrier.channel, bits, engine=reports.TMA_LOAD, proxy=proxy) for barrier in barriers]
            values, taint = read(agents[targets.index(block) if block in targets else 0])
            for target, barrier, agent in zip(targets, barriers, agents):
                deliver(strand, target.shared_place(root), agent, tile, values, taint)
                barrier.land(strand, values.nbytes)
        block.launch.changes += 1
        return len(strand.window) > 1

    builder.emit(load)


@compiles(copies.TmaStore)
def _tma_store(builder: Builder, stmt: ir.Call) -> None:
    operands = [builder.clean(each, USED_AS_ADDRESS) for each in stmt.inputs]
    root, proxy = builder.info.shared_root(stmt.inputs[1]), builder.info.kernel.per_thread
    adds = isinstance(stmt.instruction, copies.TmaStore) and stmt.instruction.adds

    def store(strand: Strand) -> None:
        place = strand.block.shared_place(root)
        for bits, (number, address, *coordinates) in each_thread(strand, [each(strand) for each in operands]):
            if min(coordinates) < 0:
                message = f"a TMA store starts at the negative coordinates {coordinates[::-1]}"
                raise strand.fault("out_of_bounds", message, fix="only a TMA load may start before the tensor")
            box, tile = _boxes(strand, number, coordinates, place, address)
            reader, writer = Copies.of(strand.block).start_store(strand, bits, proxy)
            (box.add if adds else box.write)(writer, *read_shared(strand, place, reader, *tile, box.place.buffer.dtype))

    builder.emit(store)
