"""Stores to the shared memory of another block of the cluster."""

from __future__ import annotations

import numpy as np

from glasstile import ir
from glasstile.isa.nvidia.cluster import FenceCluster, StoreRemote
from glasstile.sim.engine import memory
from glasstile.sim.engine.code import Builder, compiles
from glasstile.sim.engine.expressions import USED_AS_ADDRESS
from glasstile.sim.engine.strand import Strand
from glasstile.sim.state.storage import raw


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


@compiles(FenceCluster)
def _fence(builder: Builder, stmt: ir.Call) -> None:
    """Barriers and arrivals order everything here, whatever their scope."""
