"""Layouts of shared tiles: which ones a buffer may take, and the pass that picks one against bank conflicts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from glasstile import ir
from glasstile.analysis.products import is_in_tensor_memory
from glasstile.arith import Facts, walk_with_facts
from glasstile.diagnostics import remark
from glasstile.isa.nvidia.copies import CpAsync
from glasstile.layout import Swizzled
from glasstile.layout.memory import CHUNK_BYTES
from glasstile.passes.context import Context, kernel_pass

_WIDTHS_BYTES = (128, 64, 32, 16)


def layout_through(buffer: ir.Buffer, layout: Any) -> Swizzled | None:
    """Return the layout that a buffer has in its own shape if its root has `layout`, where that is a `Swizzled`."""
    root = buffer.root
    if not isinstance(layout, Swizzled) or buffer.strides is not None or len(buffer.shape) < 2:
        return None
    row_bytes = buffer.dims[-1] * buffer.dtype.bytes
    same_panels = buffer.shape[-2] == root.shape[-2] or (row_bytes == layout.width_bytes and buffer.dims[-2] % 8 == 0)
    if row_bytes != root.dims[-1] * root.dtype.bytes or not same_panels:
        return None
    return Swizzled(buffer.dims, buffer.dtype.bytes, layout.width_bytes)


def flat_storage(buffer: ir.Buffer) -> ir.Buffer:
    """Return the storage of a shared buffer's root, as a flat array of the buffer's type."""
    root = buffer.root
    size = root.size_bytes // buffer.dtype.bytes
    return ir.Buffer(root.name, buffer.dtype, (size,), root.scope, base=root, physical=True, loc=root.loc)


def checked(buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
    """Return indices that are about to become an offset, with the leading ones marked for the simulator to check."""
    leading = (
        index if isinstance(index, ir.Const) else ir.Bounded(index, buffer, dim)
        for dim, index in enumerate(indices[:-2])
    )
    return (*leading, *indices[-2:])


def takes_whole_panels(region: ir.Region, layout: Any, facts: Facts) -> bool:
    """Whether a region starts where a swizzle's pattern does and spans whole panels, as a TMA box must."""
    swizzled = layout_through(region.buffer, layout)
    if swizzled is None:
        return False
    top, left = map(facts.alignment, region.origin[-2:])
    return top % 8 == 0 and all(
        each % swizzled.panel_columns == 0 for each in (left, facts.alignment(region.extents[-1]))
    )


def _exposed_roots(kernel: ir.Kernel) -> Iterator[ir.Buffer]:
    """Yield the shared roots whose addresses reach code that the compiler cannot see into."""
    for stmt in ir.walk(kernel.body):
        if is_in_tensor_memory(stmt):  # `tcgen05.cp` reads scales as consecutive words
            yield from (each.words.buffer.root for each in stmt.operand_scales)
        within_chunk = ir.is_call(stmt, CpAsync)
        if not isinstance(stmt, ir.Move | ir.Copy) and not within_chunk:
            for expr in ir.subexpressions(*ir.expressions(stmt), within=lambda each: each.buffers):
                if isinstance(expr, ir.Address) and expr.buffer.scope is ir.Scope.SHARED:
                    yield expr.buffer.root


class Candidates:
    """The layouts that each shared root of a kernel may take. `None` is row-major.

    `fixed` has the roots with no choice: one that has a layout keeps it, and one whose address is taken has the layout
    that the user asked for, or none.
    """

    def __init__(self, kernel: ir.Kernel) -> None:
        hints = {buffer: layout for buffer, layout in kernel.layout_hints}
        self.fixed = {root: hints.get(root) for root in _exposed_roots(kernel)}
        self.fixed |= {each: each.layout for each in kernel.buffers if each.scope is ir.Scope.SHARED and each.layout}
        self._boxes = [
            (region, facts)
            for stmt, facts in walk_with_facts(kernel.body, Facts.of(kernel))
            if isinstance(stmt, ir.Copy) and stmt.engine is ir.Engine.TMA
            for region in (stmt.src, stmt.dst)
        ]

    def of(self, root: ir.Buffer) -> list[Any]:
        """Return the layouts that a root may take, best first.

        Rows that are an odd number of chunks long spread over the banks without a swizzle.
        """
        if root in self.fixed:
            return [self.fixed[root]]
        shape, item_bytes = root.dims, root.dtype.bytes
        fitting = [
            Swizzled(shape, item_bytes, each) for each in _WIDTHS_BYTES if Swizzled.fits(shape, item_bytes, each)
        ]
        wide = [each for each in fitting if each.width_bytes > CHUNK_BYTES]
        return [*wide, None, *fitting[len(wide) :]]

    def best(self, root: ir.Buffer, layouts: Sequence[Any]) -> Any:
        """Return the first of `layouts` under which the user's own TMA copies remain possible, or else the first."""
        boxes = [(region, facts) for region, facts in self._boxes if region.buffer.root is root]
        suited = (
            each
            for each in layouts
            if each is None or all(takes_whole_panels(region, each, facts) for region, facts in boxes)
        )
        return next(suited, layouts[0])


def _replaced(kernel: ir.Kernel, buffers: Mapping[ir.Buffer, ir.Buffer]) -> ir.Kernel:
    if not buffers:
        return kernel
    body, hints = ir.replace_buffers((kernel.body, kernel.layout_hints), buffers)
    return replace(kernel, body=body, layout_hints=hints)


def with_layouts(kernel: ir.Kernel, layouts: Mapping[ir.Buffer, Any]) -> ir.Kernel:
    """Return the kernel with these shared roots in these layouts."""
    changed = {root: replace(root, layout=layout) for root, layout in layouts.items() if layout != root.layout}
    return _replaced(kernel, changed)


def with_views_as_roots(kernel: ir.Kernel, views: Iterable[ir.Buffer]) -> ir.Kernel:
    """Let each view that covers its root own the storage, so that a layout can be given in the view's shape."""
    buffers: dict[ir.Buffer, ir.Buffer] = {}
    for view in views:
        if view.base is not None and view.strides is None and view.size_bytes == view.base.size_bytes:
            buffers[view] = replace(view, base=None)
            buffers[view.base] = replace(view.base, base=buffers[view])
    return _replaced(kernel, buffers)


def _strided_accesses(stmt: ir.Stmt) -> Iterator[ir.Buffer]:
    """Yield the buffers in which neighbouring threads may touch one column of several rows."""
    if isinstance(stmt, ir.Copy):
        for near, far in ((stmt.src, stmt.dst), (stmt.dst, stmt.src)):
            if far.buffer.scope is ir.Scope.FRAGMENT and len(near.shape) >= 2:
                yield near.buffer
    elif isinstance(stmt, ir.Parallel) and len(stmt.vars) >= 2:
        effects = ir.all_effects(stmt)
        follows_fragment = any(each.buffer.scope is ir.Scope.FRAGMENT for each in effects)
        for effect in effects:
            if effect.origin is not None and len(effect.origin) >= 2:
                row, column = (index.vars.intersection(stmt.vars) for index in effect.origin[-2:])
                if row and column and (follows_fragment or stmt.vars[-1] not in column):
                    yield effect.buffer


@kernel_pass(needs=["plan_products"])
def swizzle_shared(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Swizzle the shared tiles that are read or written across rows, so that the rows fall in different banks."""
    candidates = Candidates(kernel)
    layouts = dict(candidates.fixed)
    for stmt in ir.walk(kernel.body):
        for buffer in _strided_accesses(stmt):
            root = buffer.root
            if root.scope is not ir.Scope.SHARED:
                continue
            if root not in layouts:
                layouts[root] = candidates.best(root, candidates.of(root))
            elif root in candidates.fixed and layouts[root] is None:
                message = f"`{root.name}` stays row-major because its address is taken, so its rows may share banks"
                remark("swizzle", "bank-conflicts", f"{message}; pad them by 16 bytes", stmt.loc, slow=True)
    return with_layouts(kernel, layouts)
