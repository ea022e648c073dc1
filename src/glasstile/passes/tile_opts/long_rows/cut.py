"""A cut through some fragments: one axis of each, along which every statement works element by element."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import is_pinned
from glasstile.analysis.uniformity import is_static
from glasstile.diagnostics import Location
from glasstile.diagnostics.frozen import frozen
from glasstile.passes.tile_opts.tiles import temporary


class CannotStream(Exception):
    """The reason why some fragments cannot be computed in chunks, and the line that is in the way."""

    def __init__(self, reason: str, loc: Location) -> None:
        super().__init__(reason)
        self.loc = loc


def fragment_effects(stmt: ir.Stmt) -> Iterator[ir.Effect]:
    """Return a statement's accesses to fragments."""
    return (each for each in ir.all_effects(stmt) if each.buffer.scope is ir.Scope.FRAGMENT)


@frozen
class Cut:
    """`axes` has the axis of each fragment, and all are `length` long."""

    axes: Mapping[ir.Buffer, int]
    length: int

    @staticmethod
    def through(fragment: ir.Buffer, axis: int, body: ir.Body) -> Cut:
        """Return the cut through `fragment` and through all the fragments that are indexed along with it."""
        cut = Cut({fragment: axis}, fragment.dims[axis])
        while True:
            found = dict(cut.axes)
            for stmt in ir.walk(body):
                for other, along in cut._tied(stmt):
                    if found.setdefault(other, along) != along or other.dims[along] != cut.length:
                        raise CannotStream(f"`{other.name}` does not line up with it here", stmt.loc)
                    if other.base is not None or other.layout is not None:
                        raise CannotStream(f"`{other.name}` is a view, or has a layout of its own", stmt.loc)
            if len(found) == len(cut.axes):
                return cut
            cut = replace(cut, axes=found)

    def _tied(self, stmt: ir.Stmt) -> Iterator[tuple[ir.Buffer, int]]:
        if isinstance(stmt, ir.Parallel) and (var := self.variable(stmt)) is not None:
            for effect in fragment_effects(stmt):
                for axis, index in enumerate(effect.origin or ()):
                    if var in index.vars:
                        yield effect.buffer, axis
        elif isinstance(stmt, ir.Reduce | ir.Scan):
            src, dst = stmt.src, stmt.dst
            kept = [each for each in src.axes if each != stmt.dim or isinstance(stmt, ir.Scan)]
            for pair in zip(kept, dst.axes):
                if self.axes.get(src.buffer) == pair[0] or self.axes.get(dst.buffer) == pair[1]:
                    yield from zip((src.buffer, dst.buffer), pair)

    def effects(self, stmt: ir.Stmt) -> list[ir.Effect]:
        return [each for each in fragment_effects(stmt) if each.buffer.root in self.axes]

    def positions(self, stmt: ir.Stmt) -> set[ir.Expr]:
        """Return the indices along the cut with which a statement accesses single elements."""
        effects = self.effects(stmt)
        if any(each.buffer.base or not each.extents or each.extents[self.axes[each.buffer]] != 1 for each in effects):
            raise CannotStream("this line uses it whole, or through a view", stmt.loc)
        return {(each.origin or ())[self.axes[each.buffer]] for each in effects}

    def variable(self, loop: ir.Parallel) -> ir.Var | None:
        """Return the variable of a loop that runs along the cut, or `None` if the loop reads only fixed positions."""
        positions = self.positions(loop)
        if all(each.vars.isdisjoint(loop.vars) for each in positions):
            return None
        var = positions.pop()
        if positions or not isinstance(var, ir.Var) or var.dtype != ir.INT32:
            raise CannotStream("this loop reads or writes other elements of it than its own", loop.loc)
        is_free = is_static(loop) and loop.layout is None and not is_pinned(loop)
        if not is_free or loop.dims[loop.vars.index(var)] > self.length:
            raise CannotStream("this loop cannot be run in parts", loop.loc)
        if ir.THREAD in ir.free_vars(loop.body):
            raise CannotStream("this loop depends on which thread runs an iteration", loop.loc)
        return var

    def only_position(self, stmt: ir.Stmt) -> ir.Expr | None:
        """Return the one position that a statement reads, or `None` if it runs along the cut or writes to it."""
        nested = [each for each in ir.walk((stmt,)) if self.effects(each)]
        if any(
            isinstance(each, ir.Reduce | ir.Scan) or (isinstance(each, ir.Parallel) and self.variable(each) is not None)
            for each in nested
        ):
            return None
        if not ir.roots_written(stmt).isdisjoint(self.axes):
            return None
        position, *others = self.positions(stmt)
        is_known = position.vars <= ir.free_vars((stmt,)) and ir.roots_written(stmt).isdisjoint(position.buffers)
        if others or not is_known or not self.axes.keys().isdisjoint(position.buffers):
            raise CannotStream("this line goes through its elements one by one", stmt.loc)
        return position

    @property
    def breadth(self) -> int:
        """The most elements that a fragment has at one position."""
        return max(math.prod(each.dims) // self.length for each in self.axes)

    def shape(self, fragment: ir.Buffer, size: int) -> tuple[int, ...]:
        return tuple(size if axis == self.axes[fragment] else extent for axis, extent in enumerate(fragment.dims))


@frozen
class Chunk:
    """`size` positions along a cut. `position` gives each in terms of `index`, and all lie below `limit`."""

    size: int
    index: ir.Var
    position: ir.Expr
    limit: int

    def at(self, index: ir.Expr) -> ir.Expr:
        return ir.substitute(self.position, {self.index: index})


class OnChunk:
    """Rewrites statements to work on one chunk, with small fragments in place of those that are cut."""

    def __init__(self, cut: Cut, chunk: Chunk) -> None:
        self.cut, self.chunk = cut, chunk
        self.parts = {
            each: temporary(each, "chunk", ir.Scope.FRAGMENT, cut.shape(each, chunk.size)) for each in cut.axes
        }

    def _indices(self, fragment: ir.Buffer, indices: tuple[ir.Expr, ...], index: ir.Expr) -> tuple[ir.Expr, ...]:
        return tuple(index if axis == self.cut.axes[fragment] else each for axis, each in enumerate(indices))

    def elements(self, stmt: ir.Stmt, index: ir.Expr) -> ir.Stmt:
        """Return `stmt` with each access to a cut fragment made to position `index` of its chunk."""

        def load(expr: ir.Expr) -> ir.Expr:
            if isinstance(expr, ir.Load) and expr.buffer in self.parts:
                return ir.Load(self.parts[expr.buffer], self._indices(expr.buffer, expr.indices, index))
            return expr

        def store(each: ir.Stmt) -> ir.Stmt:
            if isinstance(each, ir.Store) and each.buffer in self.parts:
                indices = self._indices(each.buffer, each.indices, index)
                return replace(each, buffer=self.parts[each.buffer], indices=indices)
            return each

        return ir.rewrite((ir.map_exprs(stmt, load, lambda each: each.buffers),), store)[0]

    def loop(self, loop: ir.Parallel, var: ir.Var) -> ir.Parallel:
        axis, index = loop.vars.index(var), ir.Var(var.name)
        body, extent = loop.body, loop.dims[axis]
        if extent < self.chunk.limit:
            body = (ir.If(var < extent, body, loc=loop.loc),)
        inner = tuple(self.elements(each, index) for each in body)
        return replace(
            loop,
            vars=(*loop.vars[:axis], index, *loop.vars[axis + 1 :]),
            extents=(*loop.extents[:axis], self.chunk.size, *loop.extents[axis + 1 :]),
            body=ir.substitute(inner, {var: self.chunk.at(index)}),
        )

    def one_position(self, stmt: ir.Parallel | ir.Store) -> ir.Parallel:
        """Return a statement that updates a single position as a loop over the chunk, which may not hold it."""
        loop = stmt if isinstance(stmt, ir.Parallel) else ir.Parallel((), (), (stmt,), loc=stmt.loc)
        (position, *others), index = self.cut.positions(stmt), ir.Var("j")
        is_known = position.vars <= ir.free_vars((stmt,)) and ir.roots_written(stmt).isdisjoint(position.buffers)
        if (
            others
            or not is_known
            or not is_static(loop)
            or loop.layout
            or not ir.roots_written(stmt) <= self.parts.keys()
        ):
            raise CannotStream("this line goes through its elements one by one", stmt.loc)
        inner = tuple(self.elements(each, index) for each in loop.body)
        body = ir.If(ir.eq(self.chunk.at(index), position), inner, loc=stmt.loc)
        return replace(loop, vars=(*loop.vars, index), extents=(*loop.extents, self.chunk.size), body=(body,))

    def region(self, region: ir.Region) -> ir.Region:
        return ir.Region.whole(self.parts.get(region.buffer, region.buffer))

    def statement(self, stmt: ir.Stmt) -> ir.Stmt:
        """Return a statement that works element by element along the cut, for this chunk alone."""
        if not self.cut.effects(stmt):
            return stmt
        if isinstance(stmt, ir.Parallel) and (var := self.cut.variable(stmt)) is not None:
            return self.loop(stmt, var)
        if isinstance(stmt, ir.Parallel | ir.Store):
            return self.one_position(stmt)
        if isinstance(stmt, ir.Reduce | ir.Scan) and self.cut.axes.get(stmt.src.buffer) != stmt.dim:
            return replace(stmt, src=self.region(stmt.src), dst=self.region(stmt.dst))
        if isinstance(stmt, ir.If | ir.For) and not any(each.buffer in self.parts for each in ir.own_effects(stmt)):
            return ir.map_bodies(stmt, lambda body: map(self.statement, body))
        raise CannotStream("this line needs elements from all along it, inside a loop or a branch", stmt.loc)
