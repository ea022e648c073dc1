"""A print becomes per-thread code that writes records. No thread waits for another, so any of them may be there.

Barriers are placed later, for these reads as for any. A fragment is recorded by its holders, from their registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from glasstile import ir
from glasstile.analysis.groups import Group, Place, rewrite_kernel, rewrite_places, walk_places
from glasstile.diagnostics import collect_remarks
from glasstile.isa import records
from glasstile.isa.records import DebugAssert, DebugBreakpoint, DebugPrint, Tile
from glasstile.layout import Layout, blocked
from glasstile.layout.memory import BANK_BYTES, LINE_BYTES
from glasstile.passes.context import Context, Pass, program_pass
from glasstile.passes.layouts.infer import holders, is_static
from glasstile.passes.layouts.swizzle import flat_storage
from glasstile.passes.printing.numbering import describe, speaks
from glasstile.passes.printing.preconditions import with_preconditions
from glasstile.passes.printing.readers import Readers
from glasstile.passes.printing.writer import Writer, only_if


class _Choices(NamedTuple):
    """What the compiler made of a print's buffer and of the parallel loop around it."""

    buffer: ir.Buffer | None
    loop: Layout | None


def _choices(stmt: DebugPrint, place: Place) -> _Choices:
    loop = place.parallel
    layout = loop.layout if loop else None
    if loop and layout is None and is_static(loop):
        layout = blocked(loop.dims, place.group.count, first=place.group.first)
    return _Choices(stmt.region.buffer if stmt.region else None, layout)


def _layout_of(fragment: ir.Buffer, group: Group) -> Layout:
    """Return a fragment's layout. One that only prints use has none, and gets the blocked layout."""
    return fragment.root.layout or blocked(fragment.root.dims, group.count, first=group.first)


def _with_holders(tile: Tile, fragment: ir.Buffer, layout: Layout) -> Tile:
    dims = tuple(tuple(map(tuple, digits)) for digits in layout.dims)
    return replace(tile, steps=fragment.steps, holders=(layout.shape, dims, layout.threads, layout.first))


def _with_arrangement(tile: Tile, buffer: ir.Buffer, group: Group) -> Tile:
    if buffer.scope is ir.Scope.FRAGMENT:
        layout = _layout_of(buffer, group)
        copies = f", each element in {layout.copies} of them" * (layout.copies > 1)
        said = f"{layout.slots} per thread in threads {layout.first} to {layout.first + layout.threads - 1}{copies}"
        return replace(_with_holders(tile, buffer, layout), arrangement=said)
    if buffer.scope is ir.Scope.LOCAL:
        return replace(tile, arrangement="private to each thread")
    said = str(buffer.root.layout or ("strided" if buffer.strides else "row-major"))
    if buffer.scope is ir.Scope.GLOBAL:
        return replace(tile, arrangement=said)
    offsets = np.broadcast_to(buffer.offset(np.indices(buffer.dims, sparse=True)), buffer.dims)
    banks = offsets * buffer.dtype.bytes % LINE_BYTES // BANK_BYTES + ord("0")
    return replace(tile, arrangement=said, banks=banks.astype(np.uint8).tobytes().decode())


def _slots_in(tile: Tile, layout: Layout) -> tuple[int, ...]:
    """The slots in which some thread holds an element of the box, wherever a run puts it."""
    spans = [
        np.arange(max(start, 0), min(start + extent, size))
        if isinstance(start, int) and isinstance(extent, int)
        else np.arange(size)
        for start, extent, size in zip(tile.origin, tile.extents, tile.shape)
    ]
    linear = sum((index * step for index, step in zip(np.ix_(*spans), tile.steps)), np.int64(0))
    return tuple(np.unique(layout.slot_of(ir.unravel(linear, layout.shape))).tolist())


def _unordered(element: ir.Load) -> ir.Expr:
    """The same read, in a form for which no barrier is placed."""
    return ir.Load(flat_storage(element.buffer), (ir.as_expr(element.buffer.offset(element.indices)),))


class _Lowering:
    """`chosen` stands in for the layout passes where they have not run, and the tiles are still whole."""

    def __init__(
        self, kernel: ir.Kernel, numbers: Iterator[int], chosen: Callable[[DebugPrint], _Choices | None] | None
    ) -> None:
        self.kernel, self.numbers, self.chosen = kernel, numbers, chosen
        self.readers = Readers(kernel)

    def choices(self, stmt: DebugPrint, place: Place) -> _Choices:
        return (self.chosen and self.chosen(stmt)) or _choices(stmt, place)

    def writer(self, stmt: DebugPrint | DebugAssert, place: Place, **changes: Any) -> Writer:
        assert stmt.site is not None
        site = replace(stmt.site, number=next(self.numbers), **changes)
        keys = [ir.cast(each, ir.INT32) for each in stmt.counts]
        if site.tile and isinstance(stmt, DebugPrint) and stmt.region:
            pairs = zip(map(ir.as_expr, (*stmt.region.origin, *stmt.region.extents)), site.tile.box)
            keys += [ir.cast(bound, kind) for bound, kind in pairs if isinstance(kind, ir.DType)]
        nameless = self.chosen and site.is_assertion and place.parallel
        return Writer(site, keys, ir.Const(records.NO_THREAD) if nameless else ir.THREAD, place)

    def statement(self, stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if isinstance(stmt, ir.Parallel):
            return self.loop(stmt, place)
        if isinstance(stmt, ir.Breakpoint):
            return None if self.chosen else self.breakpoint(stmt, place)
        if not isinstance(stmt, DebugPrint | DebugAssert):
            return None
        scalars = [each for each in stmt.values if isinstance(each, ir.Expr)]
        if isinstance(stmt, DebugAssert):
            return only_if(~stmt.condition, self.writer(stmt, place).values(scalars))
        selected = [] if stmt.block is None else list(map(ir.eq, ir.BLOCK, (*stmt.block, 0, 0)))
        selected += [] if stmt.thread is None else [ir.eq(ir.THREAD, stmt.thread)]
        body = self.writer(stmt, place).values(scalars) if stmt.region is None else self.tile(stmt, place)
        return only_if(ir.all_of(selected), body)

    def loop(self, loop: ir.Parallel, place: Place) -> ir.Body | None:
        """Where a print can tell which thread runs an iteration, that is settled here."""
        sees_threads = ir.THREAD in ir.free_vars(loop.body)
        for stmt, inner in walk_places((loop,), place) if speaks(loop) else ():
            if isinstance(stmt, DebugPrint) and (sees_threads or stmt.thread is not None or stmt.region):
                layout = self.choices(stmt, inner).loop
                if loop.layout is None and layout and layout.shape == loop.extents:
                    return rewrite_places((replace(loop, layout=layout),), place, self.statement)
        return None

    def tile(self, stmt: DebugPrint, place: Place) -> ir.Body:
        assert stmt.site and stmt.site.tile and stmt.region
        tile, region, buffer = stmt.site.tile, stmt.region, stmt.region.buffer
        sharers, everyone = self.readers.together(stmt, place) or (None, False)
        by_holders = buffer.scope is ir.Scope.FRAGMENT and (not self.chosen or not everyone or self.readers.has_roles)
        compiled = (self.choices(stmt, place).buffer if stmt.layout or by_holders else None) or buffer
        tile = _with_arrangement(tile, compiled, place.group) if stmt.layout else tile
        first = ir.eq(ir.THREAD, sharers.first) if sharers else ir.TRUE
        if stmt.only_layout or stmt.unwritten:
            return only_if(first, self.writer(stmt, place, tile=replace(tile, has_values=False)).values(()))
        if by_holders and compiled.scope is ir.Scope.FRAGMENT:
            layout = _layout_of(compiled, place.group)
            tile = _with_holders(tile, compiled, layout)
            tile = replace(tile, slots=_slots_in(tile, layout))
            root = buffer.root
            if root.layout is None and not self.chosen:  # it has no registers, and so nothing has written it
                return only_if(first, self.writer(stmt, place, tile=replace(tile, has_values=False)).values(()))
            held = [ir.Load(root, layout.coordinates(ir.THREAD, slot)) for slot in tile.slots or ()]
            if not everyone or not place.group.contains(holders(layout)):
                return self.writer(stmt, place, tile=tile).values(held, first)
            writer = self.writer(stmt, place, tile=replace(tile, writers=layout.threads // layout.copies))
            leads = holders(layout).membership & ir.eq(layout.replica_offset(ir.THREAD), 0)
            return only_if(place.facts.simplify(leads), writer.values(held, ir.eq(ir.THREAD, layout.first)))
        unordered = buffer.scope is ir.Scope.SHARED and self.readers.cannot_be_ordered(buffer.root, place)
        return self.writer(stmt, place, tile=tile).sweep(
            region,
            None if buffer.scope is ir.Scope.LOCAL else sharers,
            _unordered if unordered and not self.chosen else lambda element: element,
        )

    def breakpoint(self, stmt: ir.Breakpoint, place: Place) -> ir.Body:
        names, values, tiles = [], [], []
        for name, value in zip(stmt.names, stmt.values):
            tile = describe(value) if isinstance(value, ir.Region) else None
            if isinstance(value, ir.Region) and tile and value.buffer.scope is ir.Scope.FRAGMENT:
                root = value.buffer.root
                if root.layout is None or any(isinstance(each, ir.DType) for each in tile.box):
                    continue
                tile = _with_holders(tile, value.buffer, root.layout)
                value = ir.Load(root, root.layout.coordinates(root.layout.first, 0))
            names.append(name)
            values.append(value)
            tiles.append(tile)
        stop = DebugBreakpoint(tuple(names), tuple(values), tuple(tiles), loc=stmt.loc)
        if place.group.count == self.kernel.threads and not any(map(self.readers.uniformity.diverges, place.parents)):
            return ir.Barrier(reason="a breakpoint", between=(stmt.loc, stmt.loc), loc=stmt.loc), stop
        return (stop,)


def _lowered(program: ir.Program, chosen: Callable[[DebugPrint], _Choices | None] | None) -> ir.Program:
    program, numbers = with_preconditions(program), itertools.count()
    kernels = (
        rewrite_kernel(kernel, _Lowering(kernel, numbers, chosen).statement) if speaks(*kernel.body) else kernel
        for kernel in program.kernels
    )
    return replace(program, kernels=tuple(kernels))


@program_pass(needs={"detach_prints", "infer_layouts"}, before={"fold_clear", "place_barriers"})
def lower_prints(program: ir.Program, context: Context) -> ir.Program:
    """Turn each print and assertion into per-thread code that writes records to the log."""
    return _lowered(program, None)


def lower_prints_of_tiles(layout_passes: Sequence[Pass]) -> Pass:
    """`lower_prints` for a program whose tiles stay whole. If a print asks who holds what, `layout_passes` tell."""

    def run(program: ir.Program, context: Context) -> ir.Program:
        """Turn each print and assertion into code that writes records to the log, and leave the tiles whole."""
        known: dict[int, _Choices] = {}

        def chosen(stmt: DebugPrint) -> _Choices | None:
            if not known:
                laid_out = program
                with collect_remarks():
                    for each in layout_passes:
                        laid_out = each.run(laid_out, context)
                for kernel in laid_out.kernels:
                    for found, place in walk_places(kernel.body, Place.of(kernel)):
                        if isinstance(found, DebugPrint) and found.site:
                            known[found.site.position] = _choices(found, place)
            return known.get(stmt.site.position) if stmt.site else None

        return _lowered(program, chosen)

    return Pass(lower_prints.name, run, frozenset({"number_prints", "find_roles"}))
