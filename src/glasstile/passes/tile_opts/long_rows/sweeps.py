"""A sweep goes once along a cut. For each chunk it computes the fragments afresh, and hands them to their consumers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from glasstile import ir
from glasstile.analysis.dependence import in_memory
from glasstile.arith import Facts
from glasstile.diagnostics.frozen import frozen
from glasstile.passes.layouts.peel import Peeling, find_peeling
from glasstile.passes.tile_opts import reductions, scans
from glasstile.passes.tile_opts.long_rows.cache import RowCache, from_caches
from glasstile.passes.tile_opts.long_rows.cluster import Share
from glasstile.passes.tile_opts.long_rows.cut import CannotStream, Chunk, Cut, OnChunk
from glasstile.passes.tile_opts.tiles import parallel, temporary


@frozen
class Sweep:
    """`steps` are statements in program order. Those among `consumers` take effect; the rest only fill the chunk."""

    steps: Sequence[ir.Stmt]
    consumers: Sequence[ir.Stmt]
    position: ir.Expr | None  # the only one that it visits, if it does not visit them all


def filling_only(stmt: ir.Stmt, cut: Cut) -> ir.Body:
    """Return `stmt` without its effects on memory and on fragments that are not cut."""

    def rule(each: ir.Stmt) -> ir.Body:
        if isinstance(each, ir.Store | ir.Atomic) and each.buffer.scope is not ir.Scope.LOCAL and not each.defines():
            return (each,) if each.buffer in cut.axes else ()
        written = {effect.buffer for effect in each.effects() if effect.mode is not ir.Mode.READ}
        if not isinstance(each, ir.Store) and not written <= cut.axes.keys():
            raise CannotStream("this line cannot be run a second time", each.loc)
        return (each,) if any(ir.bodies(each)) or not ir.bodies(each) else ()

    return ir.rewrite((stmt,), rule)


def runs_along(stmt: ir.Stmt, cut: Cut) -> bool:
    """Whether it is a reduction or a scan along the cut, which carries a value from each chunk to the next."""
    return isinstance(stmt, ir.Reduce | ir.Scan) and cut.axes.get(stmt.src.buffer) == stmt.dim


class _Partials:
    """A reduction along the cut: each position of a chunk has a running result, and those are reduced at the end."""

    def __init__(self, stmt: ir.Reduce, cut: Cut, size: int, share: Share | None) -> None:
        self.stmt, shape, loc = stmt, cut.shape(stmt.src.buffer, size), stmt.loc
        self.partial = partial = temporary(stmt.dst.buffer, "so_far", ir.Scope.FRAGMENT, shape)
        start = ir.identity(stmt.op, partial.dtype)
        self.before = (parallel(shape, lambda at: ir.Store(partial, at, start, loc=loc), loc),)
        last = replace(stmt, src=ir.Region.whole(partial), op="sum" if stmt.op == "abssum" else stmt.op)
        self.after = (last,) if share is None else share.reduced(last)

    def on(self, chunk: OnChunk) -> ir.Body:
        stmt, terms = self.stmt, chunk.parts[self.stmt.src.buffer]

        def update(at: tuple[ir.Var, ...]) -> ir.Stmt:
            term = reductions.as_term(stmt, ir.Load(terms, at))
            return ir.Store(self.partial, at, reductions.combine(stmt, ir.Load(self.partial, at), term), loc=stmt.loc)

        return (parallel(terms.shape, update, stmt.loc),)


class _Carry:
    """A scan along the cut: each chunk is scanned by itself, and joined with the last result of the one before."""

    after: ir.Body = ()

    def __init__(self, stmt: ir.Scan, cut: Cut) -> None:
        self.stmt, loc = stmt, stmt.loc
        self.carry = carry = temporary(stmt.dst.buffer, "carry", ir.Scope.SHARED, cut.shape(stmt.dst.buffer, 1))
        start = ir.identity(stmt.op, carry.dtype, keeps_bits=True)
        self.before = (parallel(carry.shape, lambda at: ir.Store(carry, at, start, loc=loc), loc),)
        self.axis = cut.axes[stmt.dst.buffer]

    def on(self, chunk: OnChunk) -> ir.Body:
        stmt, loc, axis = self.stmt, self.stmt.loc, self.axis
        result = chunk.parts[stmt.dst.buffer]

        def line(at: tuple[ir.Var, ...]) -> tuple[ir.Expr, ...]:
            return (*at[:axis], ir.ZERO, *at[axis + 1 :])

        def join(at: tuple[ir.Var, ...]) -> ir.Stmt:
            return ir.Store(
                result, at, scans.combine(stmt.op, ir.Load(self.carry, line(at)), ir.Load(result, at)), loc=loc
            )

        def keep(at: tuple[ir.Var, ...]) -> ir.Stmt:
            store = ir.Store(self.carry, line(at), ir.Load(result, at), loc=loc)
            return ir.If(ir.eq(at[axis], 0 if stmt.reverse else chunk.chunk.size - 1), (store,), loc=loc)

        alone = replace(stmt, src=chunk.region(stmt.src), dst=chunk.region(stmt.dst))
        return alone, parallel(result.shape, join, loc), parallel(result.shape, keep, loc)


class SweepWriter:
    """Writes one sweep as loops over chunks of `size` positions. `caches` replace loads of the loops that they name.

    With a `share`, the block sweeps only its own stretch.
    """

    def __init__(
        self, sweep: Sweep, cut: Cut, size: int, caches: Sequence[RowCache], share: Share | None, facts: Facts
    ) -> None:
        self.share = share
        self.sweep, self.cut, self.facts, self.loc = sweep, cut, facts, sweep.consumers[-1].loc
        self.caches = [each for each in caches if each.loop in sweep.steps]
        along = [each for each in sweep.steps if runs_along(each, cut)]
        self.scans = [each for each in along if isinstance(each, ir.Scan)]
        if len({each.reverse for each in self.scans}) > 1:
            raise CannotStream("it is scanned in both directions", self.scans[-1].loc)
        self.peeling = None if self.scans else self._peeling()
        if share is not None:
            aligned = self.peeling if self.peeling and share.slack else Peeling(ir.ZERO, cut.length, 1)
            self.peeling = replace(aligned, length=share.blocks * share.length)
        self.length = share.length if share else self.peeling.length if self.peeling else cut.length
        self.size = min(size, self.length)
        largest = max(self.size, cut.length - self.peeling.length if self.peeling else 0)  # the edges are one chunk
        self.carried: Mapping[ir.Stmt, _Partials | _Carry] = {
            **{each: _Partials(each, cut, largest, share) for each in along if isinstance(each, ir.Reduce)},
            **{each: _Carry(each, cut) for each in self.scans},
        }

    def _peeling(self) -> Peeling | None:
        """Return the aligned part of the cut, if the tensors of all the steps have the same one in all their rows."""
        found: list[Peeling | None] = []
        for stmt in self.sweep.steps:
            for loop in ir.walk((stmt,) if stmt in self.sweep.consumers else filling_only(stmt, self.cut)):
                var = self.cut.variable(loop) if isinstance(loop, ir.Parallel) else None
                streams = (each.origin for each in ir.all_effects(loop) if in_memory(each.buffer) and each.origin)
                if isinstance(loop, ir.Parallel) and var is not None and any(var in each[-1].vars for each in streams):
                    axis = loop.vars.index(var)
                    extents = (*loop.extents[:axis], self.cut.length, *loop.extents[axis + 1 :])
                    peeling = find_peeling(replace(loop, extents=extents), axis, self.facts)
                    found.append(peeling if peeling and peeling.lead.vars <= ir.free_vars((stmt,)) else None)
        widest = max(filter(None, found), key=lambda each: each.width, default=None)
        if widest is None or widest.lead.buffers:
            return None
        return widest if all(each is not None and widest.aligns(each, self.facts) for each in found) else None

    def _on(self, chunk: Chunk, reach: int) -> ir.Body:
        """Return the steps for one chunk, which lies within the first `reach` positions of the caches."""
        on_chunk = OnChunk(self.cut, chunk)
        result: list[ir.Stmt] = []
        for stmt in self.sweep.steps:
            if stmt in self.carried:
                result += self.carried[stmt].on(on_chunk)
                continue
            is_consumer = stmt in self.sweep.consumers
            if is_consumer and self.sweep.position is not None:
                last = on_chunk.elements(stmt, ir.ZERO)
                return (*ir.with_fresh_vars(result), *(self.share.stored_once(last) if self.share else (last,)))
            stmt = from_caches(stmt, self.caches, reach)
            result += map(on_chunk.statement, (stmt,) if is_consumer else filling_only(stmt, self.cut))
        return ir.with_fresh_vars(result)

    def _stretches(self) -> Iterator[tuple[int, int, int]]:
        """Yield runs of equal chunks as `(first position, chunks, size)`. No run straddles the end of a cache."""
        length = self.length
        slack = 0 if self.peeling is None else self.facts.bounds(self.peeling.lead)[1]
        whole = length // self.size
        cached = {min(max(each.length - slack, 0) // self.size, whole) for each in self.caches}
        marks = sorted({0, whole, *cached})
        yield from ((start * self.size, end - start, self.size) for start, end in pairwise(marks))
        if length % self.size:
            yield whole * self.size, 1, length % self.size

    def write(self) -> ir.Body:
        index, length = ir.Var("index"), self.cut.length
        if (position := self.sweep.position) is not None:
            if self.scans:
                raise CannotStream("this line reads one element of a scan", self.loc)
            inside = ir.minimum(ir.maximum(ir.cast(position, ir.INT32), 0), length - 1)
            return self._on(Chunk(1, index, inside, length), length)
        lead = ir.ZERO if self.peeling is None else self.peeling.lead
        own = ir.ZERO if self.share is None else self.share.start
        backwards = any(each.reverse for each in self.scans)
        parts: list[ir.Body] = []
        for first, count, size in self._stretches():
            number = ir.Var("chunk")
            start = first + ((count - 1 - number if backwards else number) * size if count > 1 else ir.ZERO)
            reach = first + count * size + self.facts.bounds(lead)[1]
            body = self._on(Chunk(size, index, own + lead + start + index, reach + self.facts.bounds(own)[1]), reach)
            # Unrolled, sweeps would hold their loads for each other and spill. Past a full cache, one block has all the
            # registers, and needs several chunks in flight.
            unroll = None if any(reach > each.length for each in self.caches) else False
            parts.append((ir.For(number, ir.Const(count), body, unroll=unroll, loc=self.loc),) if count > 1 else body)
        if self.peeling is not None and self.peeling.length < length:
            edges = self._on(Chunk(length - self.peeling.length, index, self.peeling.edge(index), length), length)
            parts.append(self.share.by_first(edges) if self.share else edges)
        before = (stmt for each in self.carried.values() for stmt in each.before)
        after = (stmt for each in self.carried.values() for stmt in each.after)
        return (*before, *(stmt for part in parts[:: -1 if backwards else 1] for stmt in part), *after)
