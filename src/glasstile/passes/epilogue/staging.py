"""A product's result leaves through shared memory, whole or in pieces of some columns or rows.

A lane holds only two neighbours of an accumulator, so its own stores fill half a sector each, and the tensor cores
idle until the last is issued. TMA writes whole lines while the threads go on. Pieces leave more room for the rings.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import (
    bound_within,
    box_of,
    in_memory,
    is_pinned,
    overwritten,
    storage,
    users,
    writes,
)
from glasstile.analysis.groups import Place, rewrite_kernel, walk_places
from glasstile.analysis.repeatable import Repeatable
from glasstile.diagnostics import remark
from glasstile.diagnostics.frozen import frozen
from glasstile.layout import Digit, Layout, Swizzled
from glasstile.layout.fragment import slot
from glasstile.layout.memory import LINE_BYTES
from glasstile.passes.context import Context
from glasstile.passes.epilogue.tma_stores import is_store, only_write, why_threads_store
from glasstile.passes.normalize.simplify import inline_lets
from glasstile.passes.tile_opts.tiles import temporary

_LEAST_BYTES = 4096  # a smaller result does not repay two barriers


def _without_spare_slots(layout: Layout) -> Layout:
    """A loop over an accumulator's first columns has all of its slots, of which the last are padding."""
    rows, columns = layout.dims
    if not columns or columns[0].step is not None:
        return layout
    needed = ir.ceildiv(layout.shape[1], layout.padded_shape[1] // columns[0].extent)
    return Layout(layout.shape, (rows, (slot(needed), *columns[1:])), layout.threads, layout.first)


def _one_piece(layout: Layout, axis: int, pieces: int) -> Layout:
    shape, dims = list(layout.shape), list(layout.dims)
    shape[axis] //= pieces
    dims[axis] = (slot(dims[axis][0].extent // pieces), *dims[axis][1:])
    return Layout(tuple(shape), tuple(dims), layout.threads, layout.first)


@frozen
class Result:
    """Each iteration of `loop` gives `value` to one element of `dst`. `copy` ends the user's own staging, if any.

    A result that is `indivisible` leaves in one piece. `before` is what an iteration does in registers first.
    If it is `transposed`, the loop's first variable runs along the rows of `dst`.
    """

    loop: ir.Parallel
    value: ir.Expr
    dst: ir.Region
    copy: ir.Copy | None
    indivisible: bool
    adds: bool
    before: ir.Body
    transposed: bool

    def cut_axis(self, pieces: int) -> int | None:
        """Every thread must hold an equal share of each piece, and a piece's rows must be whole lines."""
        layout = _without_spare_slots(self.loop.layout)
        whole_lines = layout.shape[1] * self.dst.buffer.dtype.bytes % (pieces * LINE_BYTES) == 0
        for axis in () if self.indivisible else (1, 0) if whole_lines else (0,):
            if any(slowest.step is None and slowest.extent % pieces == 0 for slowest in layout.dims[axis][:1]):
                return axis
        return None

    def splits_into(self, pieces: int) -> bool:
        return self.cut_axis(pieces) is not None

    def staged_bytes(self, pieces: int) -> int:
        """The shared memory that it takes in so many pieces, or with 0 as the user wrote it."""
        if not pieces and self.copy is None:
            return 0
        rows, columns = self.loop.layout.shape
        return rows * columns * self.dst.buffer.dtype.bytes // (pieces if pieces and self.splits_into(pieces) else 1)

    def staged(self, pieces: int, axis: int | None, tiles: dict[object, ir.Buffer]) -> ir.Body:
        """Return the store in `pieces` along `axis`, or whole without one.

        The copies of one line, as in the prologue and the steady state of a loop, share one of `tiles`.
        """
        loop, layout, loc = self.loop, _without_spare_slots(self.loop.layout), (self.copy or self.loop).loc
        piece, origin, extents, shifted = ir.Var("piece"), list(self.dst.origin), list(self.dst.extents), {}
        if axis is not None:
            layout, along = _one_piece(layout, axis, pieces), self.dst.axes[axis - 2]
            shift, extents[along] = piece * layout.shape[axis], layout.shape[axis]
            origin[along], shifted = origin[along] + shift, {loop.vars[axis]: loop.vars[axis] + shift}
        shape = layout.shape
        held, at = (shape[::-1], loop.vars[::-1]) if self.transposed else (shape, loop.vars)
        swizzled = Swizzled.widest(held, self.dst.buffer.dtype.bytes)
        tile = replace(temporary(self.dst.buffer, "staged", ir.Scope.SHARED, held, swizzled), loc=loop.loc)
        tile = tiles.setdefault((loop.loc, self.dst.buffer, held), tile)
        before, value = ir.substitute((self.before, self.value), shifted)
        fill = replace(loop, extents=shape, layout=layout, body=(*before, ir.Store(tile, at, value, loc=loop.loc)))
        dst = ir.Region(self.dst.buffer, tuple(origin), tuple(extents))
        body = fill, ir.Copy(ir.Region.whole(tile), dst, adds=self.adds, loc=loc)
        return body if axis is None else (ir.For(piece, ir.Const(pieces), body, ir.LoopKind.UNROLLED, loc=loc),)


def _copy_after(loop: ir.Parallel, store: ir.Store | ir.Atomic, place: Place, kernel: ir.Kernel) -> ir.Copy | None:
    """The user's own staging: the loop fills a tile whose only other use is a copy that follows at once."""
    tile = store.buffer
    if store.indices != loop.vars or tile.root not in overwritten(loop) or len(users(tile.root, kernel.body)) != 2:
        return None
    siblings = next((body for parent in place.parents[-1:] for body in ir.bodies(parent) if loop in body), kernel.body)
    match siblings[siblings.index(loop) + 1 :]:
        case (copy, *_) if is_store(copy) and copy.src == ir.Region.whole(tile):
            return copy if copy.allow_tma and copy.dst.buffer.dtype == tile.dtype else None
    return None


def _addend(store: ir.Store | ir.Atomic, context: Context) -> ir.Expr | None:
    """What a store adds to a float32 tensor, if TMA may add it. TMA flushes subnormals, so that takes fast math."""
    old = ir.Load(store.buffer, store.indices)
    if isinstance(store, ir.Store) and old.dtype == ir.FLOAT32 and store.buffer.scope is ir.Scope.GLOBAL:
        match store.value:
            case ir.Op("add", (a, b)) if old in (a, b) and context.options.fast_math:
                return b if a is old else a
    return None


def _reads_other_elements(loop: ir.Parallel, dst: ir.Region, place: Place) -> bool:
    """Whether a later piece could read what an earlier one has stored."""
    read = (each for each in ir.all_effects(loop) if each.mode is ir.Mode.READ)
    own = (each for each in read if storage(each.buffer) is storage(dst.buffer))
    return any(box_of(loop, each.buffer, each.origin or (), place.facts) != dst for each in own)


def _last_write(loop: ir.Parallel) -> tuple[ir.Body, ir.Store | ir.Atomic] | None:
    """Return what a loop does in registers, and the one store to memory that follows."""
    if (only := only_write(loop)) is not None:
        return (), only
    *before, last = inline_lets(loop.body) or (None,)
    if not isinstance(last, ir.Store) or is_pinned(loop) or any(map(in_memory, writes(*before))):
        return None
    is_fixed = all(not index.buffers and bound_within(loop.body).isdisjoint(index.vars) for index in last.indices)
    return (tuple(before), last) if is_fixed else None  # type: ignore[arg-type]


def accumulator_loops(kernel: ir.Kernel) -> Iterator[tuple[ir.Parallel, Place]]:
    """Yield the loops whose threads lie as those of an accumulator do, over all of its columns or some."""

    def lanes(layout: Layout) -> list[list[Digit]]:
        return [[digit for digit in digits if digit.step] for digits in layout.dims]

    layouts = (stmt.c.buffer.layout for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Gemm))
    wanted = [lanes(each) for each in layouts if isinstance(each, Layout)]
    for loop, place in walk_places(kernel.body, Place.of(kernel)) if wanted else ():
        if isinstance(loop, ir.Parallel) and len(loop.vars) == 2 and loop.layout and lanes(loop.layout) in wanted:
            yield loop, place


def _candidates(kernel: ir.Kernel, context: Context) -> Iterator[Result]:
    repeatable = Repeatable(kernel)
    for loop, place in accumulator_loops(kernel):
        if not all(map(repeatable.controls, place.parents)) or (found := _last_write(loop)) is None:
            continue
        (before, store), transposed = found, False
        if store.value is None or loop.extents != _without_spare_slots(loop.layout).padded_shape:
            continue
        if store.buffer.scope is ir.Scope.GLOBAL:
            copy, dst = None, box_of(loop, store.buffer, store.indices, place.facts)
            if transposed := dst is None:
                turned = replace(loop, vars=loop.vars[::-1], extents=loop.extents[::-1])
                dst = box_of(turned, store.buffer, store.indices, place.facts)
        else:
            copy = _copy_after(loop, store, place, kernel)
            dst = copy.dst if copy else None
        if dst and dst.axes[-1:] == (len(dst.extents) - 1,) and repeatable.holds(*dst.origin):
            repeated = any(isinstance(each, ir.For | ir.While) for each in place.parents)
            indivisible = repeated or transposed or _reads_other_elements(loop, dst, place)
            addend = _addend(store, context)
            value, adds = (store.value, isinstance(store, ir.Atomic)) if addend is None else (addend, True)
            yield Result(loop, value, dst, copy, indivisible, adds, before, transposed)


def with_staging(kernel: ir.Kernel, results: list[Result], pieces: int) -> ir.Kernel:
    new: dict[ir.Stmt, ir.Body] = {}
    tiles: dict[object, ir.Buffer] = {}
    for each in results:
        axis = each.cut_axis(pieces) if pieces > 1 else None
        if axis is not None or each.copy is None:
            new |= {each.loop: each.staged(pieces, axis, tiles)} | ({each.copy: ()} if each.copy else {})
    return rewrite_kernel(kernel, lambda stmt, _: new.get(stmt)) if new else kernel


def find_results(kernel: ir.Kernel, context: Context) -> list[Result]:
    """The stores of accumulators that TMA could make."""

    candidates = list(_candidates(kernel, context)) if context.options.stage_results else []

    def suits(result: Result) -> bool:
        rows, columns = result.loop.layout.shape
        if rows * columns * result.dst.buffer.dtype.bytes < _LEAST_BYTES:
            return False
        trial = with_staging(kernel, [each for each in candidates if each.loop.loc == result.loop.loc], 1)
        return all(
            why_threads_store(stmt, place, trial, context) is None
            for stmt, place in walk_places(trial.body, Place.of(trial))
            if is_store(stmt) and stmt.dst.buffer is result.dst.buffer
        )

    return list(filter(suits, candidates))


def _describe_others(kernel: ir.Kernel, results: list[Result]) -> None:
    """Leave a remark on each large store from an accumulator's threads that is no result."""
    staged = {each.loop for each in results}
    for loop in (loop for loop, _ in accumulator_loops(kernel) if loop not in staged):
        for store in (each for each in ir.walk(loop.body) if isinstance(each, ir.Store)):
            is_large = math.prod(loop.dims) * store.buffer.dtype.bytes >= _LEAST_BYTES
            is_spread = {var for index in store.indices for var in index.vars} >= set(loop.vars)
            if store.buffer.scope is ir.Scope.GLOBAL and is_large and is_spread:
                message = (
                    f"each lane stores its own part of `{store.buffer.name}`, since TMA cannot make this store;"
                    " for wide stores, copy the values to a shared tile, and store from there"
                )
                remark("result", "unstaged-result", message, store.loc, slow=True)


def describe_staging(kernel: ir.Kernel, results: list[Result], pieces: int, context: Context) -> None:
    """Leave a remark on each result, given the `pieces` that `with_staging` was called with, or 0 if it was not."""
    if context.options.stage_results:
        _describe_others(kernel, results)
    for each in results:
        name, loc = each.dst.buffer.name, each.loop.loc
        if pieces > 1 and each.splits_into(pieces):
            message = f"`{name}` passes through shared memory in {pieces} pieces, which leaves more for the rings"
            remark("result", "staged-result", message, loc)
        elif each.copy is None and pieces:
            remark("result", "staged-result", f"`{name}` passes through shared memory, so that TMA can store it", loc)
        elif each.copy is None:
            message = (
                f"each lane stores its own part of `{name}`: shared memory is too full to stage it; use fewer stages"
            )
            remark("result", "unstaged-result", message, loc, slow=True)
