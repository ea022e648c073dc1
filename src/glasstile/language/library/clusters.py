"""Copies between the blocks of a cluster, and loads that they share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from glasstile import ir
from glasstile.diagnostics import remark
from glasstile.isa.nvidia.cluster import FenceCluster, StoreRemote
from glasstile.language.ops import copies, kernel, sync
from glasstile.language.ops.branches import Branch
from glasstile.language.tracer.boxes import resolve_boxes
from glasstile.language.tracer.buffers import Slice
from glasstile.language.tracer.tracing import current, emit, error, here, settled
from glasstile.language.tracer.values import to_expr, to_index, to_int


def _as_in_block(expr: ir.Expr, block: ir.Expr) -> ir.Expr:
    """The value of an index in another block. Names are followed as far as they depend on the block's index."""
    known = current().definitions
    values = {
        var: other for var in expr.vars if var in known and (other := _as_in_block(known[var], block)) is not known[var]
    }
    return ir.substitute(expr, values | {ir.BLOCK[0]: block})


def _shared_load(src: Any, dst: Any, cluster_mask: Any) -> Any:
    """The source for this block: the blocks in the mask all get the box that the lowest of them names."""
    if cluster_mask is None:
        return src
    mask, size = to_int(cluster_mask, "`cluster_mask`", least=1), kernel.get_cluster_size()
    source, target, *_ = resolve_boxes(src, dst)
    if (source.buffer.scope, target.buffer.scope) != (ir.Scope.GLOBAL, ir.Scope.SHARED):
        raise error("type", "`cluster_mask` is for loads from global to shared memory")
    if mask >> size:
        raise error("value", f"`cluster_mask` is {mask:#b}, but a cluster has {size} block{'s' * (size > 1)} here")
    remark("multicast", "no-multicast", "each block of the mask loads this box for itself", here(), slow=True)
    rank, lowest = ir.BLOCK[0] % size, (mask & -mask).bit_length() - 1
    leader = ir.BLOCK[0] - rank + lowest
    if mask != (1 << size) - 1:
        leader = ir.select(ir.ne(ir.as_expr(mask) >> rank & 1, 0), leader, ir.BLOCK[0])
    return Slice(replace(source, origin=tuple(_as_in_block(each, leader) for each in source.origin)), source.axes)


def tma_copy(src: Any, dst: Any, *, cluster_mask: Any = None, **options: Any) -> None:
    """Start a copy by the tensor memory accelerator. A load completes on `barrier`, a store at `T.tma_store_wait`."""
    copies.tma_copy(_shared_load(src, dst, cluster_mask), dst, **options)


def _store_in_block(src: Any, dst: Any, rank: ir.Expr) -> None:
    source, target = resolve_boxes(src, dst).clipped()
    if target.buffer.scope is not ir.Scope.SHARED or copies.is_per_thread(source):
        raise error("type", "with `dst_block`, all threads together copy a tile into shared memory")
    # The other block may be anywhere in its program, so the tile can never lend its bytes to another.
    current().amendments.setdefault(target.buffer.root, {})["by_hand"] = True
    kind = target.buffer.dtype

    def element(at: Sequence[ir.Expr]) -> ir.Body:
        value = ir.cast(ir.Load(source.buffer, source.at(at)), kind)
        bits = ir.cast(value, ir.UINT8) if kind == ir.BOOL else ir.bitcast(value, ir.unsigned(kind.bits))
        operands = ir.Address(target.buffer, target.at(at)), rank, ir.cast(bits, ir.unsigned(max(kind.bits, 32)))
        return (ir.Call(StoreRemote(kind.bytes), operands),)

    copies.for_each(target.shape, False, element)


def copy_cluster(
    src: Any,
    dst: Any,
    *,
    dst_block: Any = None,
    cluster_mask: Any = None,
    remote_barrier: Any = None,
    **options: Any,
) -> None:
    """`T.copy` into the shared memory of block `dst_block`, or a load that the blocks of `cluster_mask` share.

    The copy arrives once on that block's `remote_barrier`. Without one, the next `T.cluster_sync` completes it.
    """
    if dst_block is None:
        if remote_barrier is not None:
            raise error("type", "`remote_barrier` needs a `dst_block`")
        return copies.copy(_shared_load(src, dst, cluster_mask), dst, **options)
    if cluster_mask is not None:
        raise error("type", "a copy takes a `dst_block` or a `cluster_mask`, and not both")
    rank, size = settled("rank", to_expr(to_index(dst_block, "`dst_block`"), ir.INT32)), kernel.get_cluster_size()
    if not 0 <= (ir.as_int(rank) or 0) < size:
        raise error("value", f"there is no block of rank {rank} in a cluster of {size}")
    _store_in_block(src, dst, rank)
    if remote_barrier is not None:
        emit(ir.Call(FenceCluster()))
        sync.sync_threads()
        first = Branch(kernel.get_thread_binding() + kernel.get_thread_binding(1) + kernel.get_thread_binding(2) == 0)
        if first.then():
            sync.mbarrier_arrive(remote_barrier, rank)
        first.close()
