"""Where a statement needs a fragment's elements in other threads than hold them, they go through shared memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from glasstile import ir
from glasstile.analysis.dependence import bound_within, in_memory, is_pinned, overwritten, reads, storage, writes
from glasstile.analysis.groups import Place, rewrite_places
from glasstile.analysis.resources import fragment_budget_bytes, free_shared_bytes
from glasstile.analysis.uniformity import is_unit
from glasstile.diagnostics import CompileError, remark
from glasstile.layout import Layout
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.layouts.access import FragmentAccess
from glasstile.passes.layouts.exchange import MAX_PIECES, Indices, Staging, in_pieces, redirected, touched_box
from glasstile.passes.layouts.infer import (
    Inference,
    fragments_of,
    holders,
    product_layouts,
    reduced_layout,
    writes_alike,
)
from glasstile.passes.layouts.own_slots import with_own_slots
from glasstile.passes.tile_opts.tiles import reading_before_writing, temporary

_PIECE_BYTES = 32 * 1024  # of shared memory for one conversion, unless it must take more


def _replicas_would_race(loop: ir.Stmt) -> bool:
    """Whether the replicas of an iteration depend on what it writes to memory or gets back. Only one of them writes."""
    both = reads(loop) & writes(loop)
    return any(
        (isinstance(stmt, ir.Atomic) and stmt.result is not None)
        or (isinstance(stmt, ir.Call) and is_pinned(stmt) and not stmt.instruction.warp_wide)
        or any(
            e.mode is ir.Mode.READ and in_memory(e.buffer) and storage(e.buffer) in both for e in ir.own_effects(stmt)
        )
        for stmt in ir.walk((loop,))
    )


def _is_one_element_each(accesses: list[FragmentAccess]) -> bool:
    """Whether an iteration touches one element, which is known before it starts, and is its own if it writes it."""
    first = accesses[0]
    is_known = all(
        not index.buffers and bound_within(first.loop.body).isdisjoint(index.vars) for index in first.indices
    )
    is_own = not any(each.writes for each in accesses) or (first.axes is not None and first.is_injective)
    return is_known and is_own and all(each.indices == first.indices for each in accesses)


def _before_jumps(body: ir.Body, last: ir.Body) -> ir.Body:
    """`body`, with `last` ahead of each `break` and `continue` that leaves it."""
    result: list[ir.Stmt] = []
    for stmt in body:
        if isinstance(stmt, ir.Break | ir.Continue):
            result += ir.with_fresh_vars(last)
        elif isinstance(stmt, ir.If):
            stmt = ir.map_bodies(stmt, lambda arm: _before_jumps(arm, last))
        result.append(stmt)
    return tuple(result)


class _Converter:
    def __init__(self, kernel: ir.Kernel, inference: Inference) -> None:
        self.kernel, self.inference = kernel, inference
        self.layouts = dict(inference.fragments)

    def say(self, fragment: ir.Buffer, stmt: ir.Stmt, how: str = "") -> None:
        origin = self.inference.origins.get(fragment, stmt)
        if fragment in self.inference.confined and len(fragment.shape) == 1:
            return  # a few bytes, which the remark on the product accounts for
        message = (
            f"`{fragment.name}` goes through shared memory{how}: this line needs it in other threads than hold it;"
            " index it by the loop's variables, in the order of the line that fills it"
        )
        remark("conversion", "layout-conversion", message, stmt.loc, origin.loc, slow=True)

    def piece_bytes(self, size_bytes: int, held_bytes: int, stmt: ir.Stmt, place: Place) -> int | None:
        """Return how much to stage at a time, or `None` for all at once.

        Pieces keep both sides in registers, `held_bytes` for each thread, so they are a last resort if that spills.
        """
        chip = self.inference.context.chip
        free_bytes = free_shared_bytes(self.kernel, chip, (*place.parents, stmt)[0])
        fits_registers = held_bytes <= fragment_budget_bytes(self.kernel, chip)
        limit = min(free_bytes, _PIECE_BYTES) if fits_registers else free_bytes
        return limit if size_bytes > limit and free_bytes * MAX_PIECES >= size_bytes else None

    def held_bytes(self, fragment: ir.Buffer, other: Layout) -> int:
        return (self.layouts[fragment].slots + other.slots) * fragment.dtype.bytes

    def through_shared(self, stmt: ir.Stmt, fragments: Mapping[ir.Buffer, set[Indices]], place: Place) -> ir.Body:
        """Return `stmt` on copies, in shared memory, of what it touches of these fragments.

        Each comes with the indices at which the statement reads what its thread holds, and needs no copy.
        """
        fresh, written, loc = overwritten(stmt), ir.roots_written(stmt), stmt.loc
        staged = {
            each: touched_box(each, stmt, place, self.inference.uniformity, held) for each, held in fragments.items()
        }
        for fragment, staging in staged.items():
            self.say(fragment, stmt)
            stmt = staging.used_by(stmt, fragments[fragment])
        before = [each.filled(f, self.layouts[f], loc) for f, each in staged.items() if f not in fresh]
        after = [each.emptied(f, self.layouts[f], loc) for f, each in staged.items() if f in written]
        body: ir.Body = (stmt,)
        if not isinstance(stmt, ir.Parallel):
            body = _before_jumps(reading_before_writing(body, [each.buffer for each in staged.values()]), tuple(after))
        return (*before, *body, *after)

    def moved(self, src: ir.Buffer, dst: ir.Buffer, stmt: ir.Stmt, place: Place) -> ir.Body:
        """Return a copy between two fragments of one shape, each in its own layout."""

        def copy(staging: Staging) -> ir.Body:
            return staging.filled(src, self.layouts[src], stmt.loc), staging.emptied(dst, self.layouts[dst], stmt.loc)

        named = src if src in self.inference.origins else dst
        limit = self.piece_bytes(src.size_bytes, self.held_bytes(src, self.layouts[dst]), stmt, place)
        self.say(named, stmt, "" if limit is None else ", in pieces")
        return (
            copy(Staging.of(named)) if limit is None else (in_pieces(named, limit, self.layouts[src], copy, stmt.loc),)
        )

    def piecewise(
        self, loop: ir.Parallel, accesses: list[FragmentAccess], limit: int
    ) -> tuple[ir.Body, ir.Parallel, ir.Body]:
        """Return what goes before a loop, the loop, and what goes after, with one fragment passed in pieces.

        Each iteration's element is kept in a fragment of the loop's own layout.
        """
        fragment, indices, loc = accesses[0].buffer, accesses[0].indices, loop.loc
        own, layout = temporary(fragment, "own", ir.Scope.FRAGMENT, loop.extents), self.layouts[fragment]
        self.layouts[own] = loop.layout
        self.say(fragment, loop, ", in pieces")

        def each_element(stmt: ir.Stmt) -> ir.Parallel:
            exists = ir.all_of([(index >= 0) & (index < extent) for index, extent in zip(indices, fragment.dims)])
            return replace(loop, body=(ir.If(exists, (stmt,), loc=loc),))

        def gather(staging: Staging) -> ir.Body:
            return staging.filled(fragment, layout, loc), each_element(staging.take(indices, own, loop.vars, loc))

        def scatter(staging: Staging) -> ir.Body:
            put = each_element(staging.put(indices, ir.Load(own, loop.vars), loc))
            return *(staging.filled(fragment, layout, loc),)[is_fresh:], put, staging.emptied(fragment, layout, loc)

        is_fresh, is_written = fragment in overwritten(loop), any(each.writes for each in accesses)
        changed = redirected(loop, fragment, lambda at: ir.Load(own, loop.vars) if at == indices else None)
        assert isinstance(changed, ir.Parallel)
        before = () if is_fresh else (in_pieces(fragment, limit, layout, gather, loc),)
        return before, changed, (in_pieces(fragment, limit, layout, scatter, loc),) if is_written else ()

    def with_operands(
        self, stmt: ir.Stmt, wanted: list[tuple[str, ir.Buffer, Layout]], result: str, place: Place
    ) -> ir.Body:
        """Return a product or a reduction, with conversions around it to the layouts that it needs."""
        before: list[ir.Stmt] = []
        after: list[ir.Stmt] = []
        changed: dict[str, Any] = {}
        for name, fragment, layout in wanted:
            if self.layouts[fragment] != layout:
                other = temporary(fragment, "converted", ir.Scope.FRAGMENT, fragment.shape)
                self.layouts[other] = layout
                changed[name] = ir.Region.whole(other)
                if name != result or fragment not in overwritten(stmt):
                    before += self.moved(fragment, other, stmt, place)
                if name == result:
                    after += self.moved(other, fragment, stmt, place)
        if after and isinstance(stmt, ir.Gemm) and not stmt.wait:
            before_wait = ir.WaitGemm(0, (changed[result].buffer,), loc=stmt.loc)
            after.insert(0, before_wait)
        return (*before, replace(stmt, **changed), *after)

    def loop(self, stmt: ir.Parallel, place: Place) -> ir.Body:
        layout = self.inference.loops.get(stmt)
        if layout is None:
            moved = [each for each in fragments_of(stmt) if not self.is_scalar_in(stmt, each, place)]
            return self.through_shared(stmt, {each: set() for each in moved}, place)
        accesses = self.inference.accesses[stmt]
        clashing = {each.buffer: None for each in accesses if not each.is_owned(layout, self.layouts[each.buffer])}
        written = dict.fromkeys(each.buffer for each in accesses if each.writes)
        updated_in_shared = written.keys() & clashing.keys() & ir.roots_read(stmt)
        if layout.copies > 1 and (updated_in_shared or _replicas_would_race(stmt)):
            clashing |= written
        loop = replace(stmt, layout=layout)
        before: list[ir.Stmt] = []
        after: list[ir.Stmt] = []
        staged: dict[ir.Buffer, set[Indices]] = {}
        for fragment in clashing:
            own = [each for each in accesses if each.buffer is fragment]
            foreign = [each for each in own if fragment in written or not each.is_owned(layout, self.layouts[fragment])]
            held = {each.indices for each in own} - {each.indices for each in foreign}
            size_bytes = touched_box(fragment, stmt, place, self.inference.uniformity, held).buffer.size_bytes
            limit = self.piece_bytes(size_bytes, self.held_bytes(fragment, layout), stmt, place)
            if limit is None or layout.copies > 1 or not _is_one_element_each(foreign):
                staged[fragment] = held
                continue
            first, loop, last = self.piecewise(loop, foreign, limit)
            before += first
            after += last
        return (*before, *self.through_shared(loop, staged, place), *after)

    def unit(self, stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if not is_unit(stmt):
            return None
        fragments = fragments_of(stmt)
        if not fragments or isinstance(stmt, ir.WaitGemm):
            return (stmt,)
        for fragment in fragments:
            everywhere = self.layouts[fragment].copies == self.layouts[fragment].threads
            held = holders(self.layouts[fragment])
            if not place.group.contains(held) and not (everywhere and held.contains(place.group)):
                message = f"`{fragment.name}` is in the registers of threads that do not run this line"
                fix = "give each role its own fragment, and pass values between roles through shared memory"
                raise CompileError("layout", message, stmt.loc, self.inference.origins[fragment].loc, fix=fix)
        match stmt:
            case ir.Parallel():
                return self.loop(stmt, place)
            case ir.Gemm():
                return self.with_operands(stmt, product_layouts(stmt), "c", place)
            case ir.Reduce(src=src, dst=dst):
                wanted = reduced_layout(stmt, self.layouts[src.buffer])
                return self.with_operands(stmt, [("dst", dst.buffer, wanted)], "dst", place)
        by_element = {
            effect.buffer
            for each in ir.walk((stmt,))
            for effect in ir.own_effects(each)
            if not isinstance(each, ir.Print | ir.Breakpoint) or effect not in each.effects()
        }
        foreign = [each for each in fragments if each in by_element and not self.is_local(each, stmt, place)]
        return self.through_shared(stmt, {each: set() for each in foreign}, place)

    def is_scalar_in(self, loop: ir.Parallel, fragment: ir.Buffer, place: Place) -> bool:
        """Whether a loop only reads fixed elements of a fragment that every thread holds, such as a row's sum."""
        accesses = [each for each in ir.all_effects(loop) if each.buffer.root is fragment]
        is_fixed = all(isinstance(index, ir.Const) for each in accesses for index in each.origin or (None,))
        is_read = fragment not in ir.roots_written(loop) and not is_pinned(loop)
        return is_fixed and is_read and self.is_local(fragment, loop, place)

    def is_local(self, fragment: ir.Buffer, stmt: ir.Stmt, place: Place) -> bool:
        """Whether per-thread code can use each thread's own copy."""
        layout = self.layouts[fragment]
        everywhere = layout.copies == layout.threads and holders(layout) == place.group
        return everywhere and writes_alike(stmt, fragment, self.inference.uniformity)


@kernel_pass(needs={"expand_tiles"})
def infer_layouts(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give a layout to each fragment and to each loop over one, and add conversions where they disagree.

    Afterwards each thread holds all the elements of fragments that it touches.
    """
    kernel, inference = with_own_slots(kernel, Inference(kernel, context))
    converter = _Converter(kernel, inference)
    body = rewrite_places(kernel.body, Place.of(kernel), converter.unit)
    laid_out = {fragment: replace(fragment, layout=layout) for fragment, layout in converter.layouts.items()}
    return replace(kernel, body=ir.replace_buffers(body, laid_out))
