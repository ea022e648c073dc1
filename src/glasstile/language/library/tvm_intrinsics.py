"""Spellings from TVM that older kernels still use."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from glasstile import ir
from glasstile.language.library.extern import import_source
from glasstile.language.ops.branches import if_then_else
from glasstile.language.ops.kernel import get_thread_binding
from glasstile.language.ops.loops import serial
from glasstile.language.ops.memory import alloc_var, allocate
from glasstile.language.ops.sync import sync_grid, sync_threads
from glasstile.language.ops.warp import shfl_xor, sync_warp
from glasstile.language.tracer.buffers import to_element
from glasstile.language.tracer.extents import expanded
from glasstile.language.tracer.tracing import current, error, launch
from glasstile.language.tracer.values import Value, to_expr, wrap

_LEAST_WARP = 32
# A copy that may be asynchronous may also complete at once.
_HINT_KEYS = re.compile(r"async_scope|pragma_(?!import)\w+|threadblock_swizzle_pattern|storage_alignment")


class comm_reducer(NamedTuple):
    """A commutative function of two values, and a list that holds its identity."""

    combiner: Callable[[Any, Any], Any]
    identity: Sequence[Any]


@contextmanager
def _reducing(reducer: comm_reducer) -> Iterator[None]:
    launch().combiners.append(reducer)
    yield
    launch().combiners.pop()


def attr(node: Any, attr_key: str, value: Any) -> AbstractContextManager[None]:
    """`"reduce_scope"` names the reducer of the `T.tvm_thread_allreduce` inside. Keys that affect only speed pass."""
    if attr_key == "reduce_scope" and isinstance(node, comm_reducer):
        return _reducing(node)
    if attr_key == "pragma_import_c":
        import_source(value)
    elif not _HINT_KEYS.fullmatch(attr_key):
        fix = 'it takes "reduce_scope" with a `T.comm_reducer`, "async_scope", and the "pragma_" keys'
        raise error("unsupported", f"`T.attr` has no meaning for {attr_key!r}", fix)
    return nullcontext()


def evaluate(value: Any) -> None:
    """Nothing: a call that has effects is a statement already."""


def tvm_storage_sync(storage_scope: str) -> None:
    """A barrier for those who share that memory."""
    barriers = {"warp": sync_warp, "shared": sync_threads, "shared.dyn": sync_threads, "global": sync_grid}
    if storage_scope not in barriers:
        raise error("value", f"there is no barrier for {storage_scope!r}", f"use one of {', '.join(barriers)}")
    barriers[storage_scope]()  # type: ignore[operator]


def read_only_load(load_or_buf: Any, index: Any = None) -> Value:
    """The element's value. The compiler decides which loads go through the read-only cache."""
    element = load_or_buf if index is None else load_or_buf[index]
    return Value(to_element(element, "what is loaded").expr)


def tvm_thread_allreduce(count: Any, value: Any, condition: Any, result: Any, *axes: Any, dtype: Any = None) -> None:
    """Combine a value over the threads that differ only in the given thread indices, and store it in each."""
    kernel, target = launch(), to_element(result, "the result")
    if not kernel.combiners or ir.as_int(to_expr(count)) != 1 or current().in_parallel:
        message = (
            "`T.tvm_thread_allreduce` takes one value, in per-thread code inside a `T.attr` that names its reducer"
        )
        raise error("unsupported", message, "use `T.reduce_sum` or `T.warp_reduce_sum`")
    reducer = kernel.combiners[-1]
    indices = [get_thread_binding(dim).expr for dim in range(3)]
    wanted = [expanded(to_expr(axis)) for axis in axes]
    if not wanted or any(each not in indices for each in wanted):
        raise error("type", "the axes of `T.tvm_thread_allreduce` are thread indices, from `T.get_thread_binding`")
    dims = sorted({indices.index(each) for each in wanted})
    total = alloc_var(target.dtype, if_then_else(condition, wrap(to_expr(value)), reducer.identity[0]))
    lanes = dict.fromkeys(dims, 1)  # how many neighbours along each axis a shuffle reaches, on any chip
    for dim in dims:
        step = math.prod(kernel.threads[:dim])
        if math.prod(kernel.threads) % _LEAST_WARP == 0 and _LEAST_WARP % step == 0:
            lanes[dim] = math.gcd(kernel.threads[dim], _LEAST_WARP // step)
        for bit in range(lanes[dim].bit_length() - 1):
            total.store(reducer.combiner(total, shfl_xor(total, step << bit)))
    extents = [kernel.threads[dim] // lanes[dim] for dim in dims]
    if math.prod(extents) > 1:
        offered = allocate("offered", kernel.threads[::-1], target.dtype, "shared")
        offered[tuple(indices[::-1])] = total
        total.store(reducer.identity[0])
        loop = serial(math.prod(extents))
        peer = {dim: at * lanes[dim] for dim, at in zip(dims, ir.unravel(loop.open(["peer"]).expr, extents))}
        total.store(reducer.combiner(total, offered[tuple(Value(peer.get(dim, indices[dim])) for dim in (2, 1, 0))]))
        loop.close()
    target.store(total)
