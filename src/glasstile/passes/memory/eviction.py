"""Which loads tell the L2 cache that their data will not be read again."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import TypeGuard

from glasstile import ir
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.passes.context import VECTOR_BYTES, Context, program_pass
from glasstile.passes.lower.tma import copy_bytes, why_not_tma

_READS = 0.9, 1.1  # of each element, on average, that count as once: tiles have ragged edges


def _has_static_shape(tensor: ir.Buffer) -> bool:
    return all(isinstance(extent, int) for extent in tensor.shape)


def _loads_tile(stmt: ir.Stmt) -> TypeGuard[ir.Copy]:
    if not isinstance(stmt, ir.Copy) or stmt.src.buffer.scope is not ir.Scope.GLOBAL:
        return False
    return stmt.dst.buffer.scope is ir.Scope.SHARED and all(isinstance(each, int) for each in stmt.src.shape)


def _count_loads(body: ir.Body, times: float, facts: Facts, loaded: Counter[ir.Buffer]) -> None:
    """Add to `loaded` an upper bound on the bytes of each tensor that wide loads bring, if `body` runs so often."""
    for stmt in body:
        if isinstance(stmt, ir.Move) and not ir.loads(*stmt.src.indices):  # a gather may favour a few rows
            loaded[stmt.src.buffer.root] += math.ceil(times * stmt.count * stmt.src.buffer.dtype.bytes)
        elif _loads_tile(stmt):
            loaded[stmt.src.buffer.root] += math.ceil(times * copy_bytes(stmt))
        trips = (
            facts.bounds(stmt.extent)[1] if isinstance(stmt, ir.For) else 1 << 30 if isinstance(stmt, ir.While) else 1
        )
        for branch, inner in enumerate(ir.bodies(stmt)):
            _count_loads(inner, times * trips, facts.inside(stmt, branch), loaded)
        facts = facts.after(stmt)


def _beyond_l2(program: ir.Program, context: Context) -> set[ir.Buffer]:
    """Return the tensors that a later call will not find in L2: large ones, and weights that are large together."""
    read = {root for kernel in program.kernels for root in ir.roots_read(*kernel.body)}
    sized = [each for each in read if each.scope is ir.Scope.GLOBAL and _has_static_shape(each) and each.size_bytes]
    are_many = sum(each.size_bytes for each in sized if each.constant) > context.chip.l2_bytes
    return {each for each in sized if each.size_bytes > context.chip.l2_bytes or (are_many and each.constant)}


def _read_once(kernel: ir.Kernel, large: set[ir.Buffer], readers: int, context: Context) -> set[ir.Buffer]:
    """Return those of the `large` tensors that the grid reads once, if the kernel writes little.

    So many `readers` in each block run each load.
    """
    blocks = [extent for each in kernel.grid if (extent := ir.as_int(each)) is not None]
    if not context.options.evict_first or context.chip.vendor != "nvidia" or len(blocks) < len(kernel.grid):
        return set()
    stored = [each for each in ir.roots_written(*kernel.body) if each.scope is ir.Scope.GLOBAL]
    if not all(map(_has_static_shape, stored)) or sum(each.size_bytes for each in stored) > context.chip.l2_bytes // 4:
        return set()
    loaded: Counter[ir.Buffer] = Counter()
    _count_loads(kernel.body if large else (), math.prod(blocks) * readers, Facts.of(kernel), loaded)
    return {each for each in large if _READS[0] <= loaded[each] / each.size_bytes <= _READS[1]}


def _describe(tensor: ir.Buffer, load: ir.Stmt, context: Context) -> None:
    company = "" if tensor.size_bytes > context.chip.l2_bytes else ", with the other constant tensors,"
    message = f"`{tensor.name}` is read once and{company} is larger than L2, so it is the first to be evicted"
    remark("cache", "evict-first", message, load.loc)


def _with_hinted_tiles(kernel: ir.Kernel, large: set[ir.Buffer], context: Context) -> ir.Kernel:
    streams = _read_once(kernel, (large & ir.roots_read(*kernel.body)) - ir.roots_written(*kernel.body), 1, context)

    def rule(stmt: ir.Stmt, place: Place) -> ir.Stmt | None:
        if not _loads_tile(stmt) or stmt.src.buffer.root not in streams or why_not_tma(stmt, place.facts, context):
            return None
        if not any(isinstance(each, ir.For) and each.stages for each in place.parents):
            return None
        _describe(stmt.src.buffer, stmt, context)
        return replace(stmt, evict_first=True)

    return rewrite_kernel(kernel, rule) if streams else kernel


def _with_hinted_vectors(kernel: ir.Kernel, large: set[ir.Buffer], context: Context) -> ir.Kernel:
    streams = _read_once(kernel, large.intersection(kernel.read_only), kernel.threads, context)

    def rule(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.Move) or stmt.src.buffer.root not in streams:
            return stmt
        if stmt.count * stmt.src.buffer.dtype.bytes < VECTOR_BYTES or stmt.dst.buffer.scope is not ir.Scope.LOCAL:
            return stmt
        _describe(stmt.src.buffer, stmt, context)
        return replace(stmt, evict_first=True)

    return replace(kernel, body=ir.rewrite(kernel.body, rule)) if streams else kernel


@program_pass(needs={"expand_reductions"}, before={"schedule_loops"})
def evict_tiles_first(program: ir.Program, context: Context) -> ir.Program:
    """Do what `evict_streams_first` does for the tiles that TMA will load, such as the weights of a few rows."""
    if not (context.options.evict_tiles_first and context.chip.has("wgmma")):
        return program
    large = _beyond_l2(program, context)
    return replace(program, kernels=tuple(_with_hinted_tiles(each, large, context) for each in program.kernels))


@program_pass(needs={"find_read_only"})
def evict_streams_first(program: ir.Program, context: Context) -> ir.Program:
    """Mark the loads of each tensor too large to stay in L2, and that a grid reads once, as first to be evicted.

    No later kernel could find that tensor in the cache, so it should push nothing else out. That pays where little is
    written: a kernel that also stores a stream of its own gets a little slower, and is left alone.
    """
    large = _beyond_l2(program, context)
    return replace(program, kernels=tuple(_with_hinted_vectors(each, large, context) for each in program.kernels))
