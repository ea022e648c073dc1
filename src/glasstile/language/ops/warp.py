"""What the lanes of a warp do together. A `mask` has a bit for each lane that takes part; by default all do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from glasstile import ir
from glasstile.isa import warp
from glasstile.isa.chips import WARPGROUP
from glasstile.language.ops.sync import barrier
from glasstile.language.tracer.buffers import Element
from glasstile.language.tracer.tracing import current, emit, error, here, launch, let
from glasstile.language.tracer.values import Value, to_address, to_condition, to_expr, to_index, to_int

_WHOLE_WARP = (-1, 2**32 - 1, 2**64 - 1)  # as CUDA code spells it, these mean the whole of a wider warp too
_CUDA_WARP = 32
_WIDTHS = (1, 2, 4, 8, 16, 32, 64)


def check_outside_parallel() -> None:
    if current().in_parallel:
        message = "the lanes of a warp do this together, and the iterations of a `T.Parallel` loop are not lanes"
        raise error("inside_parallel", message, "use a serial loop, indexed by `T.get_thread_binding()`")


def _mask(mask: Any) -> tuple[ir.Expr, ...]:
    if mask is None:
        return ()
    bits = to_expr(mask)
    if not bits.dtype.is_integer:
        raise error("type", f"a mask has a bit for each lane, so it cannot be a {bits.dtype}", "the mask comes last")
    if ir.as_int(bits) == 0:
        raise error("value", "a mask of 0 leaves out the lane that executes this")
    is_word = ir.as_int(bits) in range(2**32)
    return () if ir.as_int(bits) in _WHOLE_WARP else (ir.cast(bits, ir.unsigned(32 if is_word else bits.dtype.bits)),)


def _together(instruction: ir.Instruction, dtype: ir.DType, *inputs: ir.Expr) -> Value:
    check_outside_parallel()
    result = ir.Var(instruction.name, dtype)
    emit(ir.Call(instruction, inputs, (result,)))
    return Value(result)


def ballot_sync(predicate: Any, mask: Any = None) -> Value:
    """A uint64 with the bit of each lane in which `predicate` holds."""
    return _together(warp.Vote("ballot"), ir.UINT64, to_condition(predicate), *_mask(mask))


def ballot(predicate: Any) -> Value:
    """`ballot_sync` of the whole warp."""
    return ballot_sync(predicate)


def any_sync(predicate: Any, mask: Any = None) -> Value:
    """Whether `predicate` holds in some lane."""
    return _together(warp.Vote("any"), ir.BOOL, to_condition(predicate), *_mask(mask))


def all_sync(predicate: Any, mask: Any = None) -> Value:
    """Whether `predicate` holds in every lane."""
    return _together(warp.Vote("all"), ir.BOOL, to_condition(predicate), *_mask(mask))


def uni_sync(predicate: Any, mask: Any = None) -> Value:
    """Whether `predicate` is the same in every lane."""
    return _together(warp.Vote("uni"), ir.BOOL, to_condition(predicate), *_mask(mask))


def activemask() -> Value:
    """A uint64 with the bits of the lanes that happen to be here together. A GPU may split them further."""
    return _together(warp.ActiveMask(), ir.UINT64)


def match_any_sync(value: Any, mask: Any = None) -> Value:
    """A uint32 with the bit of each lane whose `value` has the same bits as this lane's."""
    return _together(warp.Match("any"), ir.UINT32, to_expr(value), *_mask(mask))


def match_all_sync(value: Any, mask: Any = None) -> Value:
    """The mask, as a uint32, if `value` has the same bits in every lane; else 0."""
    return _together(warp.Match("all"), ir.UINT32, to_expr(value), *_mask(mask))


def _shuffle(mode: str, value: Any, lane: Any, width: Any, mask: Any, among: int | None = None) -> Value:
    is_whole = width is None or to_expr(width) is ir.WARP_SIZE
    lanes = None if is_whole else to_int(width, "a shuffle's width")
    if lanes is not None and lanes not in _WIDTHS:
        raise error("value", f"a shuffle's width is a power of two up to the warp's size, not {lanes}")
    moved = to_expr(value)
    among = among if width is None or (lanes and among and lanes <= among) else None
    return _together(warp.Shuffle(mode, lanes, among), moved.dtype, moved, to_index(lane, "a lane"), *_mask(mask))


def shfl_sync(value: Any, srcLane: Any, width: Any = None, mask: Any = None) -> Value:
    """The `value` of lane `srcLane` in this lane's group of `width`."""
    return _shuffle("index", value, srcLane, width, mask)


def shfl_xor(value: Any, delta: Any, width: Any = None, mask: Any = None) -> Value:
    """The `value` of lane `lane ^ delta`; this lane's own, if that one is in a later group of `width`."""
    return _shuffle("xor", value, delta, width, mask)


def shfl_up(value: Any, delta: Any, width: Any = None, mask: Any = None) -> Value:
    """The `value` of lane `lane - delta`; this lane's own, if that one is outside its group of `width`."""
    return _shuffle("up", value, delta, width, mask)


def shfl_down(value: Any, delta: Any, width: Any = None, mask: Any = None) -> Value:
    """The `value` of lane `lane + delta`; this lane's own, if that one is outside its group of `width`."""
    return _shuffle("down", value, delta, width, mask)


def _as_tvm_spells_it(mode: str, among: int | None = None) -> Callable[..., Value]:
    def shuffle(mask: Any, value: Any, lane: Any, width: Any = None, warp_size: Any = None) -> Value:
        """A shuffle with the mask first. The chip decides the warp's size."""
        return _shuffle(mode, value, lane, width, mask, among)

    return shuffle


tvm_warp_shuffle, tvm_warp_shuffle_up, tvm_warp_shuffle_down = map(_as_tvm_spells_it, ("index", "up", "down"))


def _reduction(name: str, op: str, among: int | None = None) -> Callable[..., Value]:
    def reduce(value: Any, mask: Any = None) -> Value:
        """Combine `value` over the lanes, in its own type. Each gets the result."""
        term = to_expr(value)
        if term.dtype.is_float and name.startswith("bit"):
            raise error("type", f"bit operations need integers, not {term.dtype}")
        if term.dtype == ir.BOOL and not name.startswith("bit"):
            term = ir.cast(term, ir.INT32)
        return _together(warp.WarpReduce(op, among), term.dtype, term, *_mask(mask))

    reduce.__name__ = reduce.__qualname__ = f"warp_reduce_{name}"
    return reduce


warp_reduce_sum, warp_reduce_max, warp_reduce_min = map(_reduction, ("sum", "max", "min"), ("add", "max", "min"))
warp_reduce_bitand, warp_reduce_bitor, warp_reduce_bitxor = (_reduction(f"bit{op}", op) for op in ("and", "or", "xor"))


def _among_32_lanes() -> dict[str, Callable[..., Value]]:
    def shfl_sync(value: Any, srcLane: Any, width: Any = None, mask: Any = None) -> Value:
        return _shuffle("index", value, srcLane, width, mask, _CUDA_WARP)

    def by_distance(mode: str) -> Callable[..., Value]:
        return lambda value, delta, width=None, mask=None: _shuffle(mode, value, delta, width, mask, _CUDA_WARP)

    reductions = {"sum": "add", "max": "max", "min": "min", "bitand": "and", "bitor": "or", "bitxor": "xor"}
    suffixes = {"": "index", "_up": "up", "_down": "down"}
    return {
        "shfl_sync": shfl_sync,
        **{f"shfl_{mode}": by_distance(mode) for mode in ("xor", "up", "down")},
        **{f"tvm_warp_shuffle{suffix}": _as_tvm_spells_it(mode, _CUDA_WARP) for suffix, mode in suffixes.items()},
        **{f"warp_reduce_{name}": _reduction(name, op, _CUDA_WARP) for name, op in reductions.items()},
    }


# The shuffles and reductions as CUDA and TileLang mean them: on AMD, each half of a wave is a warp.
AMONG_32_LANES = _among_32_lanes()


def sync_warp(mask: Any = None) -> None:
    """A barrier among the lanes, which orders their memory accesses."""
    check_outside_parallel()
    emit(ir.Call(warp.SyncWarp(), _mask(mask)))


def _lanes(warp_size: Any) -> ir.Expr:
    launch()
    is_chips = warp_size is None or to_expr(warp_size) is ir.WARP_SIZE
    return ir.WARP_SIZE if is_chips else ir.as_expr(to_int(warp_size, "`warp_size`", least=1))


def get_warp_size() -> Value:
    """The lanes in a warp of the chip that the kernel is compiled for."""
    return Value(_lanes(None))


def get_lane_idx(warp_size: Any = None) -> Value:
    """The thread's index in its warp."""
    return Value(ir.THREAD % _lanes(warp_size))


def get_warp_idx(warp_size: Any = None) -> Value:
    """The warp's index in its block."""
    return Value(ir.THREAD // _lanes(warp_size))


def get_warp_group_idx(warp_size: Any = None, warps_per_group: Any = None) -> Value:
    """The index of the thread's group of warps. By default that is 128 threads, as in `T.ws`."""
    if warp_size is None and warps_per_group is None:
        return get_warp_idx(WARPGROUP)
    return get_warp_idx(warp_size) // to_int(4 if warps_per_group is None else warps_per_group, "`warps_per_group`", 1)


def shuffle_elect(thread_extent: Any) -> Value:
    """True in one thread of every `thread_extent`, or for 0 in one thread of the block."""
    extent = to_int(thread_extent, "`thread_extent`", least=0) or launch().thread_count
    return get_lane_idx(extent) == 0


def named_barrier_arrive(barrier_id: Any, thread_count: Any) -> None:
    """Count towards `T.sync_threads(barrier_id, thread_count)` without waiting."""
    emit(barrier(barrier_id, to_index(thread_count, "a barrier's thread count"), wait=False))


def syncthreads_count(predicate: Any) -> Value:
    """A barrier for the block that gives the number of threads in which `predicate` holds."""
    holds = let("holds", to_condition(predicate))
    count = ir.Buffer("count", ir.INT32, (1,), ir.Scope.SHARED, loc=here())
    for stmt in (ir.Store(count, (ir.ZERO,), ir.ZERO), ir.If(holds, (ir.Atomic("add", count, (ir.ZERO,), ir.ONE),))):
        emit(ir.Barrier())
        emit(stmt)
    emit(ir.Barrier())
    return Value(let("count", ir.Load(count, (0,))))


def syncthreads_or(predicate: Any) -> Value:
    """A barrier for the block that tells whether `predicate` holds in some thread."""
    return syncthreads_count(predicate) != 0


def syncthreads_and(predicate: Any) -> Value:
    """A barrier for the block that tells whether `predicate` holds in every thread."""
    return syncthreads_count(Value(~to_condition(predicate))) == 0


def _four_bytes(first: ir.Address) -> ir.Expr:
    if first.buffer.dtype not in (ir.INT8, ir.UINT8) or not first.indices:
        raise error("dtype", f"`T.dp4a` takes four int8 or uint8 in a row, and `{first.buffer.name}` has none")
    *outer, last = first.indices
    word: ir.Expr = ir.Const(0, ir.UINT32)
    for position in range(4):
        byte = ir.bitcast(ir.Load(first.buffer, (*outer, last + position)), ir.UINT8)
        word |= ir.cast(byte, ir.UINT32) << 8 * position
    return word


def dp4a(A: Any, B: Any, C: Any) -> None:
    """Add to the int32 element `C` the dot product of the four bytes from element `A` and those from element `B`."""
    first = to_address(C)
    a, b, total = to_address(A), to_address(B), Element(first.buffer, first.indices)
    if total.dtype != ir.INT32:
        raise error("dtype", f"`T.dp4a` adds to an int32, not a {total.dtype}")
    dot = ir.Var("dot", ir.INT32)
    signed = (each.buffer.dtype == ir.INT8 for each in (a, b))
    emit(ir.Call(warp.DotBytes(*signed), (_four_bytes(a), _four_bytes(b), total.expr), (dot,)))
    total.store(Value(dot))
