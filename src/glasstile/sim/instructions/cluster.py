"""Accesses to the shared memory of other blocks of the cluster, and requests for the work of other clusters."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.isa.nvidia.cluster import FenceCluster, StoreRemote, SumAcrossCluster
from glasstile.isa.nvidia.launch_control import RESPONSE_BYTES, QueryCancel, TryCancel
from glasstile.sim.checks import reports
from glasstile.sim.engine import memory
from glasstile.sim.engine.block import Block, Unit
from glasstile.sim.engine.code import Builder, compiles
from glasstile.sim.engine.expressions import USED_AS_ADDRESS
from glasstile.sim.engine.strand import Strand
from glasstile.sim.instructions.copies import each_thread
from glasstile.sim.instructions.mbarriers import Mbarriers, barrier_address
from glasstile.sim.state.arrays import either
from glasstile.sim.state.events import Agent, Footprint, Use
from glasstile.sim.state.storage import BoundBuffer, bytes_of, raw


@compiles(StoreRemote)
def _store_remote(builder: Builder, stmt: ir.Call) -> None:
    assert isinstance(stmt.instruction, StoreRemote)
    width, root = stmt.instruction.size_bytes, builder.info.shared_root(stmt.inputs[0])
    address, rank = (builder.clean(each, USED_AS_ADDRESS) for each in stmt.inputs[:2])
    value = builder.expressions.bytewise(stmt.inputs[2])

    def store(strand: Strand) -> None:
        offsets = np.asarray(address(strand)).astype(np.int64) - strand.block.shared_place(root).storage.address
        ranks, (words, taint) = np.asarray(rank(strand)), value(strand)
        bits = np.asarray(words).astype(f"u{width}").view(raw(width))
        taint = None if taint is None else taint[..., :width]
        for number in np.unique(ranks).tolist():
            if (lanes := strand.narrowed(ranks == number)).any():
                peer = strand.block.cluster.peer(strand, number)
                if peer.has_ended:
                    fix = "end the kernel with `T.cluster_sync()`"
                    raise strand.fault("race", f"block {number} of the cluster has ended before this store", fix=fix)
                place = peer.shared_place(root)
                memory.store(
                    strand, place, memory.checked_index(strand, place, offsets, width, lanes), bits, taint, lanes
                )

    builder.emit(store)


@compiles(SumAcrossCluster)
def _sum_across_cluster(builder: Builder, stmt: ir.Call) -> None:
    instruction, root, width = stmt.instruction, builder.info.shared_root(stmt.inputs[0]), 16
    assert isinstance(instruction, SumAcrossCluster)
    address = builder.clean(stmt.inputs[0], USED_AS_ADDRESS)

    def add_up(strand: Strand) -> None:
        start = np.asarray(address(strand)).astype(np.int64) - strand.block.shared_place(root).storage.address
        peers = [strand.block.cluster.peer(strand, rank) for rank in range(instruction.blocks)]
        if any(peer.has_ended for peer in peers):
            raise strand.fault("race", "a block of the cluster has ended before its shared memory is read")
        places = [peer.shared_place(root) for peer in peers]
        for at in range(instruction.count):
            index = memory.checked_index(strand, places[0], start + at * instruction.stride_bytes, width, strand.mask)
            values, taints = zip(*(memory.load(strand, place, index, raw(width), strand.mask) for place in places))
            total = reduce(np.add, (bytes_of(each).view(instruction.dtype.numpy) for each in values))
            memory.store(strand, places[0], index, total.view(raw(width))[..., 0], reduce(either, taints), strand.mask)

    builder.emit(add_up)


@compiles(FenceCluster)
def _fence(builder: Builder, stmt: ir.Call) -> None:
    """Barriers and arrivals order everything here, whatever their scope."""


class _Requests(Unit):
    """Whether a block has seen a request to cancel a cluster fail, after which it must make no more."""

    has_failed = False


def _response(strand: Strand, block: Block, root: ir.Buffer | None, address: Any) -> tuple[BoundBuffer, Any]:
    place = block.shared_place(root)
    offsets = np.asarray(address).astype(np.int64) - place.storage.address
    return place, memory.checked_index(strand, place, offsets, RESPONSE_BYTES, strand.mask)


@compiles(TryCancel)
def _try_cancel(builder: Builder, stmt: ir.Call) -> None:
    """The hardware's response is opaque. Here it is the four words that `QueryCancel` gives."""
    assert isinstance(stmt.instruction, TryCancel)
    multicast, root = stmt.instruction.multicast, builder.info.shared_root(stmt.inputs[0])
    operands = builder.clean(stmt.inputs[0], USED_AS_ADDRESS), barrier_address(builder, stmt.inputs[1])

    def request(strand: Strand) -> bool:
        block, launch = strand.block, strand.block.launch
        if _Requests.of(block).has_failed:
            message = "a block asks to cancel a cluster after it has seen a request fail"
            raise strand.fault("deadlock", message, fix="leave the loop once `T.clc_is_canceled` gives 0")
        for thread, (address, at) in each_thread(strand, [each(strand) for each in operands]):
            number = launch.cancel_cluster()
            words = np.array((0, 0, 0, 0) if number is None else (1, *launch.block_index(number, 0)), np.uint32)
            for target in block.cluster.blocks if multicast else [block]:
                barrier = Mbarriers.of(target).at(strand, at, thread)
                place, index = _response(strand, target, root, address)
                agent = Agent(barrier.channel, thread, engine=reports.TMA_LOAD, proxy=block.info.kernel.per_thread)
                footprint = Footprint.covering(np.array([index * RESPONSE_BYTES]), RESPONSE_BYTES)
                memory.record_bulk(strand, place, Use.WRITE, agent, footprint, words.view(np.uint8)[None].copy)
                data, marks = place.storage.typed(raw(RESPONSE_BYTES))
                data[index], marks[index] = words.view(data.dtype)[0], memory.marks_for(place, None, RESPONSE_BYTES)
                barrier.land(strand, RESPONSE_BYTES, after=thread)
        launch.changes += 1
        return True

    builder.emit(request)


@compiles(QueryCancel)
def _query_cancel(builder: Builder, stmt: ir.Call) -> None:
    root, address = builder.info.shared_root(stmt.inputs[0]), builder.clean(stmt.inputs[0], USED_AS_ADDRESS)

    def query(strand: Strand) -> None:
        place, index = _response(strand, strand.block, root, address(strand))
        values, taint = memory.load(strand, place, index, raw(RESPONSE_BYTES), strand.mask)
        if taint is not None and taint.any():
            message = "the response to a request is read before it has been written"
            raise strand.fault("uninitialized", message, fix="wait on the barrier that `T.clc_try_cancel` was given")
        words = bytes_of(values).view(np.uint32)
        _Requests.of(strand.block).has_failed |= bool(strand.narrowed(words[..., 0] == 0).any())
        for position, output in enumerate(stmt.outputs):
            assert isinstance(output, ir.Var)
            strand.bind(output, words[..., position].astype(np.int32)[()], None)

    builder.emit(query)
