"""Accesses to the shared memory of other blocks of the cluster."""

from __future__ import annotations

from functools import reduce

import numpy as np

from glasstile import ir
from glasstile.isa.nvidia.cluster import FenceCluster, StoreRemote, SumAcrossCluster
from glasstile.sim.engine import memory
from glasstile.sim.engine.code import Builder, compiles
from glasstile.sim.engine.expressions import USED_AS_ADDRESS
from glasstile.sim.engine.strand import Strand
from glasstile.sim.state.arrays import either
from glasstile.sim.state.storage import bytes_of, raw


@compiles(StoreRemote)
def _store_remote(builder: Builder, stmt: ir.Call) -> None:
    assert isinstance(stmt.instruction, StoreRemote)
    width, root = stmt.instruction.size_bytes, builder.info.shared_root(stmt.inputs[0])
    address, rank = (builder.clean(each, USED_AS_ADDRESS) for each in stmt.inputs[:2])
    value = builder.clean(stmt.inputs[2], "is stored in another block")

    def store(strand: Strand) -> None:
        offsets = np.asarray(address(strand)).astype(np.int64) - strand.block.shared_place(root).storage.address
        bits, ranks = np.asarray(value(strand)).astype(f"u{width}").view(raw(width)), np.asarray(rank(strand))
        for number in np.unique(ranks).tolist():
            if (lanes := strand.narrowed(ranks == number)).any():
                peer = strand.block.cluster.peer(strand, number)
                if peer.has_ended:
                    fix = "end the kernel with `T.cluster_sync()`"
                    raise strand.fault("race", f"block {number} of the cluster has ended before this store", fix=fix)
                place = peer.shared_place(root)
                memory.store(
                    strand, place, memory.checked_index(strand, place, offsets, width, lanes), bits, None, lanes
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
