"""Copies between the blocks of a cluster, loads that they share, and requests for the work of other clusters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from glasstile import ir
from glasstile.diagnostics import remark
from glasstile.isa.nvidia.cluster import FenceCluster, StoreRemote
from glasstile.isa.nvidia.launch_control import RESPONSE_BYTES, QueryCancel, TryCancel
from glasstile.language.ops import copies, kernel, sync
from glasstile.language.ops.branches import Branch
from glasstile.language.tracer.boxes import resolve_boxes
from glasstile.language.tracer.buffers import Slice, to_region
from glasstile.language.tracer.tracing import current, emit, error, here, settled
from glasstile.language.tracer.values import Value, to_expr, to_index, to_int


def _as_in_block(expr: ir.Expr, block: ir.Expr) -> ir.Expr:
    """The value of an index in another block. Names are followed as far as they depend on the block's index."""
    known = current().definitions
    values = {
        var: other for var in expr.vars if var in known and (other := _as_in_block(known[var], block)) is not known[var]
    }
    return ir.substitute(expr, values | {ir.BLOCK[0]: block})


def _to_mask(cluster_mask: Any, source: ir.Region, target: ir.Region) -> int:
    mask, size = to_int(cluster_mask, "`cluster_mask`", least=1), kernel.get_cluster_size()
    if (source.buffer.scope, target.buffer.scope) != (ir.Scope.GLOBAL, ir.Scope.SHARED):
        raise error("type", "`cluster_mask` is for loads from global to shared memory")
    if mask >> size:
        raise error("value", f"`cluster_mask` is {mask:#b}, but a cluster has {size} block{'s' * (size > 1)} here")
    return mask


def _as_in_lowest(region: ir.Region, mask: int) -> ir.Region:
    """The box for this block: those in the mask all take the one that the lowest of them names."""
    size = kernel.get_cluster_size()
    rank, lowest = ir.BLOCK[0] % size, (mask & -mask).bit_length() - 1
    leader = ir.BLOCK[0] - rank + lowest
    if mask != (1 << size) - 1:
        leader = ir.select(ir.ne(ir.as_expr(mask) >> rank & 1, 0), leader, ir.BLOCK[0])
    return replace(region, origin=tuple(_as_in_block(each, leader) for each in region.origin))


def _keep_own_bytes(tile: ir.Buffer) -> None:
    """The block that is written to may be anywhere in its program, so the tile can never lend its bytes to another."""
    current().amendments.setdefault(tile.root, {})["by_hand"] = True


def tma_copy(
    src: Any,
    dst: Any,
    *,
    barrier: Any = None,
    cluster_mask: Any = None,
    leader_scope_threads: int | None = None,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """Start a copy by the tensor memory accelerator. A load completes on `barrier`, a store at `T.tma_store_wait`.

    The lowest block of `cluster_mask` loads for all in it, so they must tell it when their tiles are free.
    """
    if getattr(dst, "is_packed", False) and cluster_mask is None:
        message = "a tile holds each 4-bit element in a byte, so the threads pack and store them, and TMA is not used"
        remark("copy", "slow-copy", message, here(), slow=True)
        return copies.copy(src, dst)
    copy = copies.by_tma(src, dst, barrier)
    if cluster_mask is not None:
        mask = _to_mask(cluster_mask, copy.src, copy.dst)
        _keep_own_bytes(copy.dst.buffer)
        copy = replace(copy, src=_as_in_lowest(copy.src, mask), dst=_as_in_lowest(copy.dst, mask), mask=mask)
    emit(copy)


def _load_alike(src: Any, dst: Any, cluster_mask: Any, options: dict[str, Any]) -> None:
    """Each block of the mask gets the box of the lowest. A pass decides whether that one loads it for all."""
    source, target, *_ = resolve_boxes(src, dst)
    mask, body = _to_mask(cluster_mask, source, target), current().block.body
    copies.copy(Slice(_as_in_lowest(source, mask), source.axes), dst, **options)
    if body and isinstance(body[-1], ir.Copy) and body[-1].dst == target:
        body[-1] = replace(body[-1], same_in=mask)


def _store_in_block(src: Any, dst: Any, rank: ir.Expr) -> None:
    source, target = resolve_boxes(src, dst).clipped()
    if target.buffer.scope is not ir.Scope.SHARED or copies.is_per_thread(source):
        raise error("type", "with `dst_block`, all threads together copy a tile into shared memory")
    _keep_own_bytes(target.buffer)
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
        return (
            copies.copy(src, dst, **options) if cluster_mask is None else _load_alike(src, dst, cluster_mask, options)
        )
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


def _response(result: Any) -> ir.Address:
    """The address of a response, which lands at any time and so never lends its bytes to another tile."""
    region = to_region(result, "the response")
    buffer, address = region.buffer, ir.Address(region.buffer, region.origin)
    if buffer.scope is not ir.Scope.SHARED or buffer.tensor_memory or buffer.root.size_bytes % RESPONSE_BYTES:
        message = f"a response takes {RESPONSE_BYTES} aligned bytes of shared memory, which `{buffer.name}` lacks"
        raise error("type", message, 'use `T.alloc_shared((4,), "uint32")`')
    _keep_own_bytes(buffer)
    return address


def clc_try_cancel(result: Any, mbarrier: Any) -> None:
    """Ask to cancel a cluster that has not started, and so take over its work. One thread asks.

    The response lands in `result`, and counts 16 bytes on `mbarrier`.
    """
    emit(ir.Call(TryCancel(), (_response(result), sync.to_barrier(mbarrier))))


def clc_try_cancel_multicast(result: Any, mbarrier: Any) -> None:
    """`T.clc_try_cancel`, with the response in every block of the cluster."""
    emit(ir.Call(TryCancel(multicast=True), (_response(result), sync.to_barrier(mbarrier))))


def _decoded(result: Any) -> tuple[ir.Var, ...]:
    """The fence keeps the next response from overtaking this read."""
    fields = tuple(ir.Var(name, ir.INT32) for name in ("cancelled", "first_x", "first_y", "first_z"))
    emit(ir.Call(QueryCancel(), (_response(result),), fields))
    sync.fence_proxy_async()
    return fields


def clc_is_canceled(result: Any) -> Value:
    """1 if the request cancelled a cluster, and else 0. After a 0, the block must ask no more."""
    return Value(_decoded(result)[0])


def _first_block(axis: int) -> Callable[[Any], Value]:
    def index(result: Any) -> Value:
        """The index along this axis of the cancelled cluster's first block."""
        first = dict(zip(ir.BLOCK, _decoded(result)[1:]))
        return Value(ir.cast(ir.substitute(kernel.get_block_binding(axis).expr, first), ir.UINT32))

    index.__name__ = index.__qualname__ = f"clc_get_first_ctaid_{'xyz'[axis]}"
    return index


clc_get_first_ctaid_x, clc_get_first_ctaid_y, clc_get_first_ctaid_z = map(_first_block, range(3))
