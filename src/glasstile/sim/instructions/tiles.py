"""Tile operations other than products. Each is one agent, and runs once for its group."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.isa import scalar
from glasstile.isa.machine import Array
from glasstile.sim.checks import reports
from glasstile.sim.engine import watch
from glasstile.sim.engine.block import Block
from glasstile.sim.engine.code import Builder, Label, compiles
from glasstile.sim.engine.expressions import USED_AS_ADDRESS
from glasstile.sim.engine.integers import sum_taint
from glasstile.sim.engine.regions import box, uniform
from glasstile.sim.engine.strand import Strand
from glasstile.sim.instructions.block_scales import unpacked
from glasstile.sim.instructions.copies import Copies
from glasstile.sim.instructions.mbarriers import Mbarriers, barrier_address
from glasstile.sim.instructions.pixels import read_pixels
from glasstile.sim.state.arrays import either
from glasstile.sim.state.clocks import Kind
from glasstile.sim.state.events import Agent


@contextmanager
def once_per_group(builder: Builder) -> Iterator[None]:
    """Run what is emitted within once, when the group's first threads get here. The block notes any that never do."""
    end = Label()

    def claim(strand: Strand) -> None:
        block = strand.block
        missing = strand.group & ~strand.bits
        if not missing and not block.incomplete:
            return
        if strand.progress in block.incomplete:
            site, missing = block.incomplete.pop(strand.progress)
            missing &= ~strand.bits
            key, strand.pc = strand.progress, end.pc
        else:
            key, site = strand.progress, strand.site
        if missing:
            block.incomplete[key] = site, missing

    builder.gather_group()
    builder.emit(claim)
    yield
    builder.place(end)


def _in_each_thread(builder: Builder, dst: ir.Region, value: Callable[[list[ir.Var]], ir.Expr]) -> None:
    """Emit a copy or a fill with a local buffer as loops that each thread runs for itself."""
    indices = [ir.Var(f"index_{axis}") for axis in dst.axes]
    stmt: ir.Stmt = ir.Store(dst.buffer, dst.at(indices), ir.cast(value(indices), dst.buffer.dtype))
    for var, extent in reversed(list(zip(indices, dst.shape))):
        stmt = ir.For(var, ir.as_expr(extent), (stmt,), ir.LoopKind.INDEPENDENT)
    builder.statement(stmt)


def _counting_block(strand: Strand, load: ir.Copy) -> Block:
    """Return the block on whose barrier a TMA load completes."""
    return strand.block.cluster.blocks[0] if load.paired else strand.block


def _copy_agents(builder: Builder, stmt: ir.Copy) -> Callable[[Strand], tuple[Agent, Agent]]:
    """Return who reads and who writes."""
    barrier = None if stmt.barrier is None else barrier_address(builder, stmt.barrier)

    def agents(strand: Strand) -> tuple[Agent, Agent]:
        block, group = strand.block, strand.group
        if stmt.engine is ir.Engine.THREADS:
            agent = strand.group_agent()
        elif stmt.engine is ir.Engine.ASYNC:
            block.clocks.expect(Kind.COPY)
            agent = strand.group_agent(Kind.COPY, reports.CP_ASYNC)
        elif barrier:
            column = Mbarriers.of(_counting_block(strand, stmt)).at(strand, uniform(strand, [barrier])[0]).channel
            agent = Agent(column, group, engine=reports.TMA_LOAD)
        else:
            return Copies.of(block).start_store(strand, group, proxy=False)
        return agent, agent

    return agents


def _patches(builder: Builder, region: ir.Region, window: ir.Window) -> Callable[[Strand, Agent], tuple[Array, Any]]:
    """Compile the read of a box of an image's patches."""
    operands, (rows, channels) = [builder.clean(each, USED_AS_ADDRESS) for each in region.origin], region.shape

    def read(strand: Strand, agent: Agent) -> tuple[Array, Any]:
        pixel, *rest = uniform(strand, operands)
        *pixels, channel = window.source((pixel + np.arange(rows), *rest))
        return read_pixels(strand, strand.block.place(region.buffer), np.stack(pixels, 1), channel, channels, agent)

    return read


@compiles(ir.Copy)
def _copy(builder: Builder, stmt: ir.Copy) -> None:
    if ir.Scope.LOCAL in (stmt.src.buffer.scope, stmt.dst.buffer.scope):
        return _in_each_thread(builder, stmt.dst, lambda at: ir.Load(stmt.src.buffer, stmt.src.at(at)))
    source, target, agents = (
        box(builder, stmt.src, checked=not stmt.window),
        box(builder, stmt.dst),
        _copy_agents(builder, stmt),
    )
    patches = stmt.window and _patches(builder, stmt.src, stmt.window)
    barrier = None if stmt.barrier is None else builder.value(stmt.barrier)
    dtype, in_place = stmt.dst.buffer.dtype, stmt.src.buffer.root is stmt.dst.buffer.root
    in_place &= all(isinstance(extent, int) for extent in stmt.src.shape)  # others go element by element
    announced_bytes = math.prod(stmt.dst.shape) * dtype.bytes if stmt.expected else 0

    def copy(strand: Strand) -> None:
        block, src, dst = strand.block, source(strand), target(strand)
        reader, writer = agents(strand)
        read = patches(strand, reader) if patches else src.read(reader)
        values, taint = unpacked(*read) if stmt.unpacks else read
        if in_place:  # it reads everything before it writes
            block.clocks.meet(strand.group)
        converted = scalar.cast(values, dtype)
        if jitter := block.info.jitter:
            converted = jitter.cast(values, converted)
        if block.settings.find_nan:
            watch.check_tile(strand, "the copy", converted, [values], taint)
        if stmt.adds:
            dst.add(writer, converted, taint)
        elif stmt.src.buffer is not stmt.dst.buffer or src.geometry.origin != dst.geometry.origin:
            dst.write(writer, converted, taint)
        if stmt.engine is ir.Engine.TMA and barrier:
            Mbarriers.of(_counting_block(strand, stmt)).at(strand, uniform(strand, [barrier])[0]).land(
                strand, announced_bytes
            )
        elif stmt.engine is ir.Engine.TMA:
            Copies.of(block).commit(Kind.BULK_READ, strand.group & -strand.group)

    with once_per_group(builder):
        builder.emit(copy)


@compiles(ir.Fill)
def _fill(builder: Builder, stmt: ir.Fill) -> None:
    if stmt.dst.buffer.scope is ir.Scope.LOCAL:
        return _in_each_thread(builder, stmt.dst, lambda _: stmt.value)
    target, value = box(builder, stmt.dst), builder.value(ir.cast(stmt.value, stmt.dst.buffer.dtype))

    def fill(strand: Strand) -> None:
        dst, values, taint = target(strand), value(strand), strand.take_taint()
        if values.ndim:
            bits = scalar.bitcast(values, ir.unsigned(values.itemsize * 8))
            uniform(strand, [lambda _: bits])
            values = strand.first_lane(values)
        dst.write(strand.group_agent(), values, None if taint is None else taint.max())

    with once_per_group(builder):
        builder.emit(fill)


def _combiner(op: str, dtype: ir.DType, nan_propagate: bool = False) -> scalar.Function:
    name = {"sum": "add", "abssum": "add", "absmax": "max"}.get(op, op)
    plain = scalar.function(name, dtype)
    if nan_propagate and dtype.is_float and name in ("min", "max"):
        return lambda a, b: np.where(np.isnan(a), a, np.where(np.isnan(b), b, plain(a, b)))
    return plain


def _by_halves(values: Array, combine: scalar.Function) -> Array:
    """Reduce the first axis as a tree, as threads do, so that the rounding error stays small."""
    while len(values) > 1:
        half = len(values) // 2
        pairs = combine(values[:half], values[half : 2 * half])
        values = np.concatenate([pairs, values[-1:]]) if len(values) % 2 else pairs
    return values[0, ...]


def _start(op: str, dtype: ir.DType) -> Any:
    """Return what a cleared maximum or minimum starts from, which shows where every element is a NaN."""
    if not dtype.is_float or op not in ("max", "min", "absmax"):
        return None
    return dtype.numpy.type(ir.representable({"max": -np.inf, "min": np.inf, "absmax": 0.0}[op], dtype))


@compiles(ir.Reduce)
def _reduce(builder: Builder, stmt: ir.Reduce) -> None:
    source, target, dtype = box(builder, stmt.src), box(builder, stmt.dst), stmt.dst.buffer.dtype
    combine, start = _combiner(stmt.op, dtype, stmt.nan_propagate), _start(stmt.op, dtype)

    def reduce(strand: Strand) -> None:
        src, dst, agent = source(strand), target(strand), strand.group_agent()

        def along(whole: Array) -> Array:
            return np.moveaxis(whole.reshape(src.geometry.extents), stmt.dim, 0).reshape(-1, *dst.shape)

        values, taint = src.read(agent)
        terms = scalar.cast(along(values), dtype)
        result = _by_halves(scalar.apply("abs", terms) if stmt.op.startswith("abs") else terms, combine)
        taint = None if taint is None else along(taint).max(0)
        old, old_taint = (start, None) if stmt.clear else dst.read(None)
        if old is not None:
            result = combine(old, result)
        if stmt in strand.block.info.integer_checks.sums:
            wide = along(values).astype(np.float64)
            estimate = (np.abs(wide) if stmt.op == "abssum" else wide).sum(0) + (0 if old is None else old)
            taint = either(taint, sum_taint(strand, result, estimate))
        if (jitter := strand.block.info.jitter) and stmt.op.endswith("sum"):
            terms = terms if old is None else np.concatenate([terms, old.reshape(1, *dst.shape)])
            result = jitter.sum(result, terms, lambda each: each.sum(0), len(terms))
        if strand.block.settings.find_nan:
            sources = [watch.worst(along(values), 0)[0], *(() if stmt.clear else (old,))]
            watch.check_tile(strand, "the reduction", result, sources, either(taint, old_taint))
        dst.write(agent, result, either(taint, old_taint))

    with once_per_group(builder):
        builder.emit(reduce)


@compiles(ir.Scan)
def _scan(builder: Builder, stmt: ir.Scan) -> None:
    source, target, dtype = box(builder, stmt.src), box(builder, stmt.dst), stmt.dst.buffer.dtype
    combine, direction = _combiner(stmt.op, dtype), -1 if stmt.reverse else 1
    in_place = stmt.src.buffer.root is stmt.dst.buffer.root

    def scan(strand: Strand) -> None:
        src, dst, agent = source(strand), target(strand), strand.group_agent()

        def scanned(whole: Array, join: scalar.Function) -> Array:
            result = whole.reshape(src.geometry.extents).copy()
            lines, distance = np.moveaxis(result, stmt.dim, 0)[::direction], 1
            while distance < len(lines):
                lines[distance:] = join(lines[:-distance], lines[distance:])
                distance *= 2
            return result.reshape(dst.shape)

        values, taint = src.read(agent)
        if in_place:  # it has barriers of its own between reading and writing
            strand.block.clocks.meet(strand.group)
        result = scanned(scalar.cast(values, dtype), combine)
        if (jitter := strand.block.info.jitter) and stmt.op == "sum":
            result = jitter.sum(result, values, lambda each: scanned(each, np.add), src.geometry.extents[stmt.dim])
        if strand.block.settings.find_nan:
            watch.check_tile(strand, "the scan", result, [scanned(np.abs(values.astype(np.float64)), np.maximum)], None)
        taint = None if taint is None else scanned(taint, np.maximum)
        if stmt in strand.block.info.integer_checks.sums:
            taint = either(taint, sum_taint(strand, result, scanned(values.astype(np.float64), np.add)))
        dst.write(agent, result, taint)

    with once_per_group(builder):
        builder.emit(scan)


def _sorted_positions(lines: Array, stmt: ir.Sort) -> Array:
    """Return the first positions of each line, which runs along the last axis."""
    if not stmt.src.buffer.dtype.is_float:
        return np.argsort(~lines if stmt.descending else lines, kind="stable")[..., : stmt.count]
    numbers = lines.astype(np.float64)
    is_nan = np.isnan(numbers)
    rising = np.where(is_nan, 0, -numbers if stmt.descending else numbers)
    return np.lexsort((rising, is_nan != stmt.nan_first))[..., : stmt.count]


@compiles(ir.Sort)
def _sort(builder: Builder, stmt: ir.Sort) -> None:
    source = box(builder, stmt.src)
    results = [(box(builder, each), each) for each in (stmt.values, stmt.indices) if each]
    in_place = stmt.src.buffer.root in ir.roots_written(stmt)

    def sort(strand: Strand) -> None:
        src, agent = source(strand), strand.group_agent()
        values, taint = src.read(agent)
        if in_place:  # it has barriers of its own between reading and writing
            strand.block.clocks.meet(strand.group)
        lines = np.moveaxis(values.reshape(src.geometry.extents), stmt.dim, -1)
        positions = _sorted_positions(lines, stmt)
        if taint is not None:  # every rank depends on the whole line
            worst = taint.reshape(src.geometry.extents).max(stmt.dim)
            taint = np.moveaxis(np.broadcast_to(worst[..., None], positions.shape), -1, stmt.dim)
        for target, region in results:
            dst = target(strand)
            found = np.take_along_axis(lines, positions, -1) if region is stmt.values else positions.astype(np.int32)
            result = scalar.cast(np.moveaxis(found, -1, stmt.dim).reshape(dst.shape), region.buffer.dtype)
            dst.write(agent, result, None if taint is None else taint.reshape(dst.shape))

    with once_per_group(builder):
        builder.emit(sort)
