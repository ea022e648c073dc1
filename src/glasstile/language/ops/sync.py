"""Barriers, roles and asynchronous copies, for kernels that are scheduled by hand."""

from __future__ import annotations

from typing import Any

from glasstile import ir
from glasstile.diagnostics import CompileError
from glasstile.isa.nvidia import copies, dependent_launch, sync
from glasstile.language.ops.hints import WARPGROUP_THREADS
from glasstile.language.tracer.buffers import Element, Handle
from glasstile.language.tracer.tracing import Kind, current, emit, error, launch
from glasstile.language.tracer.values import to_address, to_condition, to_expr, to_index, to_int

_BARRIER_IDS = 16  # PTX ISA, bar
_WARP_THREADS = 32
_REGISTER_COUNTS = range(24, 257, 8)  # PTX ISA, setmaxnreg


def barrier(barrier_id: Any, arrive_count: Any, wait: bool = True) -> ir.Barrier:
    number = to_index(0 if barrier_id is None else barrier_id, "a barrier's id")
    count = None if arrive_count is None else to_index(arrive_count, "a barrier's thread count")
    known_number, known_count, threads = ir.as_int(number), ir.as_int(count), launch().thread_count
    if known_number is not None and not 0 <= known_number < _BARRIER_IDS:
        raise error("value", f"a barrier's id is from 0 to {_BARRIER_IDS - 1}, not {known_number}")
    if known_count is not None and (known_count % _WARP_THREADS or not 0 < known_count < threads + _WARP_THREADS):
        raise error("value", f"a barrier counts whole warps of the block's {threads} threads, not {known_count}")
    return ir.Barrier(
        number if known_number is None else known_number, count if known_count is None else known_count, wait
    )


def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> None:
    """A barrier for the block, or barrier `barrier_id` for `arrive_count` threads."""
    emit(barrier(barrier_id, arrive_count))


def sync_grid() -> None:
    """A barrier over every thread of every block. All blocks must fit on the GPU at once."""
    emit(ir.GridBarrier())


def cluster_sync() -> None:
    """A barrier over every thread of the cluster."""
    emit(ir.Call(sync.ClusterBarrier()))


def cluster_arrive() -> None:
    """The first half of a cluster barrier. The thread goes on, and must `T.cluster_wait` before it arrives again."""
    emit(ir.Call(sync.ClusterArrive()))


def cluster_wait() -> None:
    """Wait until every thread of the cluster has arrived. What they did before their arrivals is then visible."""
    emit(ir.Call(sync.ClusterWait()))


class ws:
    """`with T.ws(*groups):` runs its body in those groups of 128 threads only."""

    def __init__(self, *groups: Any) -> None:
        threads = launch().thread_count
        self.groups = sorted({to_int(each, "a warpgroup's index", least=-1) for each in groups})
        if -1 in self.groups:
            self.groups = list(range(-(-threads // WARPGROUP_THREADS)))
        if not self.groups or self.groups[-1] * WARPGROUP_THREADS >= threads:
            message = f"a block of {threads} threads has warpgroups 0 to {(threads - 1) // WARPGROUP_THREADS}"
            raise error("value", f"{message}, and this names {self.groups}")

    def __enter__(self) -> None:
        self.block = current().open(Kind.BRANCH)

    def __exit__(self, failure: Any, *_: Any) -> None:
        if failure is not None:
            return
        body, groups = current().close(self.block), self.groups
        starts = [each for each in groups if each - 1 not in groups]
        ends = [each + 1 for each in groups if each + 1 not in groups]
        if len(starts) > 1 and any(isinstance(stmt, ir.TileOp) for stmt in ir.walk(body)):
            message = f"warpgroups {groups} are not adjacent, so they cannot share tile operations"
            raise CompileError("unsupported", message, self.block.loc, fix="renumber the roles")
        for start, end in zip(starts, ends):
            first, last = start * WARPGROUP_THREADS, min(end * WARPGROUP_THREADS, launch().thread_count)
            own = body if start == starts[0] else ir.with_fresh_vars(body)
            emit(ir.Role(first, last - first, own, loc=self.block.loc))


def to_barrier(barrier: Any) -> ir.Address:
    if not isinstance(barrier, Handle | Element) or barrier.buffer.arrivals is None:
        raise error("type", f"expected a barrier from `T.alloc_barrier`, not `{barrier!r}`")
    if isinstance(barrier, Handle) and barrier.buffer.shape != (1,):
        raise error("type", f"`{barrier!r}` is {barrier.buffer.shape[0]} barriers", f"pick one, as in `{barrier!r}[0]`")
    return barrier.address()


def mbarrier_arrive(mbarrier: Any, cta_id: Any = None) -> None:
    """One arrival for each thread that gets here, on the barrier of this block or of block `cta_id` of the cluster."""
    if cta_id is None:
        emit(ir.Call(sync.MbarrierArrive(), (to_barrier(mbarrier),)))
    else:
        emit(ir.Call(sync.MbarrierArriveRemote(publishes=True), (to_barrier(mbarrier), _int32(cta_id))))


def _int32(value: Any) -> ir.Expr:
    return ir.cast(to_index(value, "this operand"), ir.INT32)


def mbarrier_wait_parity(mbarrier: Any, parity: Any) -> None:
    """Wait for a phase of the barrier to complete: parity 0 for its first, 1 for its second, and so on in turn.

    On a new barrier a wait for parity 1 returns at once, as if a phase before the first had completed.
    """
    emit(ir.Call(sync.MbarrierWait(), (to_barrier(mbarrier), _int32(parity) & 1)))


def mbarrier_expect_tx(mbarrier: Any, tx: Any) -> None:
    """Make the barrier's current phase also wait for `tx` bytes of TMA copies."""
    emit(ir.Call(sync.MbarrierExpect(), (to_barrier(mbarrier), _int32(tx))))


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Any) -> None:
    emit(ir.Call(sync.MbarrierArriveExpect(), (to_barrier(mbarrier), _int32(tx))))


def fence_proxy_async() -> None:
    """Order ordinary writes to shared memory before later reads by TMA and wgmma."""
    emit(ir.Call(sync.FenceProxyAsync()))


def pdl_sync() -> None:
    """Wait until the launch before this one has ended. A kernel that does so may start before then."""
    emit(ir.Call(dependent_launch.WaitForLaunch()))


def pdl_trigger() -> None:
    """Let the next launch start, once every block has come here or ended."""
    emit(ir.Call(dependent_launch.TriggerLaunch()))


def tma_store_arrive() -> None:
    """Commit a group of TMA stores. `T.tma_copy` commits each store itself, so this adds an empty group."""
    emit(ir.Call(copies.BulkCommit()))


def tma_store_wait(count: int = 0, read: bool = True) -> None:
    """Wait until at most `count` TMA stores still read their source. With `read=False`, wait for their writes too."""
    emit(ir.Call(copies.BulkWait(to_int(count, "the number of pending stores", least=0), bool(read))))


def set_max_nreg(reg_count: int, is_inc: Any) -> None:
    """Raise or lower this warpgroup's registers per thread."""
    count = to_int(reg_count, "a register count")
    if count not in _REGISTER_COUNTS:
        raise error("value", f"a register count is a multiple of 8 from 24 to 256, not {count}")
    emit(ir.Call(sync.SetMaxRegisters(count, bool(is_inc))))


def inc_max_nreg(reg_count: int) -> None:
    set_max_nreg(reg_count, True)


def dec_max_nreg(reg_count: int) -> None:
    set_max_nreg(reg_count, False)


def ptx_cp_async(dst: Any, src: Any, num_elems: int, predicate: Any = None) -> None:
    """Start this thread's copy of consecutive elements from global to shared memory.

    Where `predicate` fails, or the source lies outside its tensor, zeros are written.
    """
    target, source = to_address(dst), to_address(src)
    if (source.buffer.scope, target.buffer.scope) != (ir.Scope.GLOBAL, ir.Scope.SHARED):
        raise error("type", "`T.ptx_cp_async` copies from global to shared memory")
    size_bytes = to_int(num_elems, "the number of elements") * source.buffer.dtype.bytes
    if size_bytes not in (4, 8, 16):
        raise error("value", f"`T.ptx_cp_async` moves 4, 8 or 16 bytes, not {size_bytes}")
    inside = [(index >= 0) & (index < size) for index, size in zip(source.indices, source.buffer.shape)]
    wanted = ir.all_of([to_condition(True if predicate is None else predicate), *inside])
    emit(ir.Call(copies.CpAsync(size_bytes), (target, source, ir.select(wanted, to_expr(size_bytes), 0))))


def ptx_commit_group() -> None:
    """Close this thread's open group of asynchronous copies."""
    emit(ir.Call(copies.CpAsyncCommit()))


def ptx_wait_group(num: int) -> None:
    """Wait until at most `num` of this thread's groups are in flight."""
    emit(ir.Call(copies.CpAsyncWait(to_int(num, "the number of pending groups", least=0))))


def cp_async_barrier_noinc(barrier: Any) -> None:
    """Arrive on a barrier once this thread's asynchronous copies have landed."""
    emit(ir.Call(copies.CpAsyncArrive(), (to_barrier(barrier),)))
