"""Passing a fragment's elements between threads through as little shared memory as will do.

A statement that touches only a box of the fragment, such as one row, stages that box. Where even that is too large, the
elements go through one buffer in several pieces.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import bound_within, storage, writes
from glasstile.analysis.groups import Place, walk_places
from glasstile.analysis.uniformity import Uniformity
from glasstile.diagnostics import Location
from glasstile.diagnostics.frozen import frozen
from glasstile.layout import Layout, Swizzled
from glasstile.passes.tile_opts.tiles import parallel, temporary

MAX_PIECES = 16

Indices = tuple[ir.Expr, ...]


@frozen
class Staging:
    """`buffer` is a shared copy of the box of `fragment` that starts at `origin`."""

    fragment: ir.Buffer
    origin: Indices
    buffer: ir.Buffer

    @staticmethod
    def of(fragment: ir.Buffer, origin: Indices | None = None, shape: Sequence[int] | None = None) -> Staging:
        shape = fragment.dims if shape is None else shape
        buffer = temporary(fragment, "exchange", ir.Scope.SHARED, shape, Swizzled.widest(shape, fragment.dtype.bytes))
        return Staging(fragment, origin or (ir.ZERO,) * len(shape), buffer)

    @property
    def is_whole(self) -> bool:
        return self.buffer.shape == self.fragment.shape

    def within(self, indices: Indices) -> Indices:
        return tuple(index - start for index, start in zip(indices, self.origin))

    def only_inside(self, indices: Indices, stmt: ir.Stmt) -> ir.Stmt:
        """Return `stmt`, under the condition that the fragment's element at `indices` is in the box."""
        cut = zip(self.within(indices), self.buffer.dims, self.fragment.dims)
        tests = [test for index, size, whole in cut if size < whole for test in (index >= 0, index < size)]
        return ir.If(ir.all_of(tests), (stmt,), loc=stmt.loc) if tests else stmt

    def put(self, indices: Indices, value: ir.Expr, loc: Location) -> ir.Stmt:
        return self.only_inside(indices, ir.Store(self.buffer, self.within(indices), value, loc=loc))

    def take(self, indices: Indices, into: ir.Buffer, at: Indices, loc: Location) -> ir.Stmt:
        return self.only_inside(indices, ir.Store(into, at, ir.Load(self.buffer, self.within(indices)), loc=loc))

    def filled(self, source: ir.Buffer, layout: Layout, loc: Location) -> ir.Parallel:
        """Return the loop that copies the box out of a fragment of the whole shape."""
        return parallel(source.shape, lambda at: self.put(at, ir.Load(source, at), loc), loc, layout)

    def emptied(self, target: ir.Buffer, layout: Layout, loc: Location) -> ir.Parallel:
        """Return the loop that copies the box into a fragment of the whole shape."""
        return parallel(target.shape, lambda at: self.take(at, target, at, loc), loc, layout)

    def used_by(self, stmt: ir.Stmt, held: Collection[Indices]) -> ir.Stmt:
        """Return `stmt` on the shared copy, but for its reads at the indices `held`, which stay in registers."""
        if self.is_whole and not held:
            return ir.replace_buffers(stmt, {self.fragment: self.buffer})
        return redirected(stmt, self.fragment, lambda at: None if at in held else ir.Load(self.buffer, self.within(at)))


def redirected(stmt: ir.Stmt, fragment: ir.Buffer, place: Callable[[Indices], ir.Load | None]) -> ir.Stmt:
    """Return `stmt` with each load and store of `fragment` made to the element, if any, that `place` gives."""

    def load(expr: ir.Expr) -> ir.Expr:
        found = place(expr.indices) if isinstance(expr, ir.Load) and expr.buffer is fragment else None
        return expr if found is None else found

    def store(each: ir.Stmt) -> ir.Stmt:
        if isinstance(each, ir.Store) and each.buffer is fragment and (target := place(each.indices)) is not None:
            return replace(each, buffer=target.buffer, indices=target.indices)
        return each

    return ir.rewrite((ir.map_exprs(stmt, load, lambda each: each.buffers),), store)[0]


def touched_box(
    fragment: ir.Buffer, stmt: ir.Stmt, place: Place, uniformity: Uniformity, held: Collection[Indices]
) -> Staging:
    """Return a staging for the smallest box, the same in all threads, that is sure to hold what `stmt` touches.

    The accesses at the indices `held` do not count.
    """
    inner, changing = bound_within((stmt,)) | set(stmt.defines()), writes(stmt)

    def is_fixed(atom: ir.Expr) -> bool:
        is_constant = all(each.scope is ir.Scope.GLOBAL and storage(each) not in changing for each in atom.buffers)
        return is_constant and inner.isdisjoint(atom.vars) and not uniformity.varies(atom)

    spans: list[list[tuple[ir.Expr, int, int]]] = [[] for _ in fragment.shape]
    for each, where in walk_places((stmt,), place):
        for effect in (
            effect for effect in ir.own_effects(each) if effect.buffer.root is fragment and effect.origin not in held
        ):
            if isinstance(each, ir.Print | ir.Breakpoint) or any(
                index.dtype != ir.INT32 for index in effect.origin or ()
            ):
                return Staging.of(fragment)
            for found, index in zip(spans, effect.origin or ()):
                base, rest = place.facts.poly(index).split(lambda atoms, _: bool(atoms) and all(map(is_fixed, atoms)))
                found.append((base.to_expr(), *where.facts.bounds(rest.to_expr())))
    origin, shape = [], []
    for found, extent in zip(spans, fragment.dims):
        bases, lows, highs = zip(*found)
        is_part = len(set(bases)) == 1 and 2 * (max(highs) - min(lows) + 1) <= extent
        origin.append(bases[0] + min(lows) if is_part else ir.ZERO)
        shape.append(max(max(highs) - min(lows) + 1, 1) if is_part else extent)
    return Staging.of(fragment, tuple(origin), shape)


def in_pieces(
    fragment: ir.Buffer, limit_bytes: int, layout: Layout, body: Callable[[Staging], ir.Body], loc: Location
) -> ir.For:
    """Return a loop that runs `body` on each of a fragment's pieces, which have at most `limit_bytes` if they can.

    The pieces are cut across the axis along which threads hold the most slots, so that all threads share each piece.
    """
    wanted = min(1 << (ir.ceildiv(fragment.size_bytes, max(limit_bytes, 1)) - 1).bit_length(), MAX_PIECES)

    def merit(axis: int) -> tuple[int, int]:
        digits = layout.dims[axis]
        leading = digits[0].extent if digits and digits[0].step is None else 1
        return min(fragment.dims[axis], wanted), math.gcd(leading, wanted)

    axis, piece = max(range(len(fragment.shape)), key=merit), ir.Var("piece")
    size = ir.ceildiv(fragment.dims[axis], wanted)
    origin = tuple(piece * size if each == axis else ir.ZERO for each in range(len(fragment.shape)))
    staging = Staging.of(fragment, origin, (*fragment.dims[:axis], size, *fragment.dims[axis + 1 :]))
    trips = ir.Const(ir.ceildiv(fragment.dims[axis], size))
    return ir.For(piece, trips, ir.with_fresh_vars(body(staging)), ir.LoopKind.UNROLLED, loc=loc)
