"""Where a statement needs a fragment's elements in other threads than hold them, they go through shared memory."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from glasstile import ir
from glasstile.analysis.dependence import in_memory, is_pinned, overwritten
from glasstile.analysis.groups import Place, rewrite_places
from glasstile.analysis.uniformity import is_unit
from glasstile.diagnostics import CompileError, remark
from glasstile.layout import Layout, Swizzled
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.layouts.infer import (
    Inference,
    fragments_of,
    holders,
    product_layouts,
    reduced_layout,
    writes_alike,
)
from glasstile.passes.tile_opts.tiles import copy_whole, reading_before_writing, temporary


def _replicas_would_race(loop: ir.Stmt) -> bool:
    """Only one replica writes to memory, so the others must not depend on what it writes there or gets back."""
    both = ir.roots_read(loop) & ir.roots_written(loop)
    return any(
        (isinstance(stmt, ir.Atomic) and stmt.result is not None)
        or (isinstance(stmt, ir.Call) and is_pinned(stmt) and not stmt.instruction.warp_wide)
        or any(e.mode is ir.Mode.READ and in_memory(e.buffer) and e.buffer.root in both for e in ir.own_effects(stmt))
        for stmt in ir.walk((loop,))
    )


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
    def __init__(self, inference: Inference) -> None:
        self.inference = inference
        self.layouts = dict(inference.fragments)

    def staging(self, fragment: ir.Buffer, stmt: ir.Stmt) -> ir.Buffer:
        origin = self.inference.origins.get(fragment, stmt)
        message = f"`{fragment.name}` goes through shared memory: this line needs it in other threads than hold it"
        remark("conversion", "layout-conversion", message, stmt.loc, origin.loc, slow=True)
        layout = Swizzled.widest(fragment.dims, fragment.dtype.bytes)
        return temporary(fragment, "exchange", ir.Scope.SHARED, fragment.shape, layout)

    def through_shared(self, stmt: ir.Stmt, fragments: list[ir.Buffer]) -> ir.Body:
        """`stmt`, on copies of these fragments in shared memory."""
        staged = {fragment: self.staging(fragment, stmt) for fragment in fragments}
        fresh, written = overwritten(stmt), ir.roots_written(stmt)
        before = [copy_whole(f, s, stmt.loc, self.layouts[f]) for f, s in staged.items() if f not in fresh]
        after = [copy_whole(s, f, stmt.loc, self.layouts[f]) for f, s in staged.items() if f in written]
        body: ir.Body = (ir.replace_buffers(stmt, staged),)
        if not isinstance(stmt, ir.Parallel):
            body = _before_jumps(reading_before_writing(body, staged.values()), tuple(after))
        return (*before, *body, *after)

    def moved(self, src: ir.Buffer, dst: ir.Buffer, stmt: ir.Stmt) -> ir.Body:
        staged = self.staging(src if src in self.inference.origins else dst, stmt)
        return copy_whole(src, staged, stmt.loc, self.layouts[src]), copy_whole(
            staged, dst, stmt.loc, self.layouts[dst]
        )

    def with_operands(self, stmt: ir.Stmt, wanted: list[tuple[str, ir.Buffer, Layout]], result: str) -> ir.Body:
        """A product or a reduction, on operands in the layouts that it needs."""
        before: list[ir.Stmt] = []
        after: list[ir.Stmt] = []
        changed: dict[str, Any] = {}
        for name, fragment, layout in wanted:
            if self.layouts[fragment] != layout:
                other = temporary(fragment, "converted", ir.Scope.FRAGMENT, fragment.shape)
                self.layouts[other] = layout
                changed[name] = ir.Region.whole(other)
                if name != result or fragment not in overwritten(stmt):
                    before += self.moved(fragment, other, stmt)
                if name == result:
                    after += self.moved(other, fragment, stmt)
        if after and isinstance(stmt, ir.Gemm) and not stmt.wait:
            before_wait = ir.WaitGemm(0, (changed[result].buffer,), loc=stmt.loc)
            after.insert(0, before_wait)
        return (*before, replace(stmt, **changed), *after)

    def loop(self, stmt: ir.Parallel) -> ir.Body:
        layout = self.inference.loops.get(stmt)
        if layout is None:
            return self.through_shared(stmt, fragments_of(stmt))
        accesses = self.inference.accesses[stmt]
        clashing = {each.buffer: None for each in accesses if not each.is_owned(layout, self.layouts[each.buffer])}
        written = dict.fromkeys(each.buffer for each in accesses if each.writes)
        updated_in_shared = written.keys() & clashing.keys() & ir.roots_read(stmt)
        if layout.copies > 1 and (updated_in_shared or _replicas_would_race(stmt)):
            clashing |= written
        return self.through_shared(replace(stmt, layout=layout), list(clashing))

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
                return self.loop(stmt)
            case ir.Gemm():
                return self.with_operands(stmt, product_layouts(stmt), "c")
            case ir.Reduce(src=src, dst=dst):
                return self.with_operands(
                    stmt, [("dst", dst.buffer, reduced_layout(stmt, self.layouts[src.buffer]))], "dst"
                )
        by_element = {
            effect.buffer
            for each in ir.walk((stmt,))
            for effect in ir.own_effects(each)
            if not isinstance(each, ir.Print | ir.Breakpoint) or effect not in each.effects()
        }
        return self.through_shared(
            stmt, [f for f in fragments if f in by_element and not self.is_local(f, stmt, place)]
        )

    def is_local(self, fragment: ir.Buffer, stmt: ir.Stmt, place: Place) -> bool:
        """Whether per-thread code can use each thread's own copy."""
        layout = self.layouts[fragment]
        everywhere = layout.copies == layout.threads and holders(layout) == place.group
        return everywhere and writes_alike(stmt, fragment, self.inference.uniformity)


@kernel_pass(needs={"expand_tiles"})
def infer_layouts(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Afterwards each fragment and each loop over one has a layout, and each thread holds all that it touches."""
    converter = _Converter(Inference(kernel, context))
    body = rewrite_places(kernel.body, Place.of(kernel), converter.unit)
    laid_out = {fragment: replace(fragment, layout=layout) for fragment, layout in converter.layouts.items()}
    return replace(kernel, body=ir.replace_buffers(body, laid_out))
