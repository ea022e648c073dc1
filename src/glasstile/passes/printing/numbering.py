"""Before anything is moved, each print and assertion learns its place in the order that the user wrote."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from glasstile import ir
from glasstile.analysis.uniformity import Uniformity
from glasstile.isa.records import DebugAssert, DebugBreakpoint, DebugPrint, Field, Site, Tile
from glasstile.passes.context import Context, kernel_pass, program_pass

_Count = tuple[int, str, ir.Expr]  # a loop's position, its variable's name if it is parallel, and its count


def speaks(*body: ir.Stmt) -> bool:
    return any(isinstance(stmt, ir.Print | ir.Assert | ir.Breakpoint) for stmt in ir.walk(body))


def _as(kind: Any, stmt: ir.Stmt, **changes: Any) -> Any:
    return kind(**{each.name: getattr(stmt, each.name) for each in fields(stmt)} | changes)


def _may_write(*body: ir.Stmt) -> set[ir.Buffer]:
    exprs = (expr for stmt in ir.walk(body) for expr in ir.expressions(stmt))
    return ir.roots_written(*body) | {each.root for expr in exprs for each in ir.addressed_buffers(expr)}


def _number_or_type(bound: int | ir.Expr) -> int | ir.DType:
    number = ir.as_int(bound)
    return number if number is not None else ir.INT64 if ir.as_expr(bound).dtype.bits > 32 else ir.INT32


def describe(region: ir.Region, axes: tuple[int, ...] | None = None) -> Tile:
    buffer = region.buffer
    return Tile(
        buffer.name,
        buffer.dtype,
        buffer.scope.value,
        tuple(map(_number_or_type, region.origin)),
        tuple(map(_number_or_type, region.extents)),
        tuple(range(len(region.extents))) if axes is None else axes,
        () if buffer.scope is ir.Scope.GLOBAL else buffer.dims,
    )


class _Numbering:
    def __init__(self, kernel: ir.Kernel, launch: int, positions: Iterator[int]) -> None:
        self.launch, self.positions = launch, positions
        self.uniformity = Uniformity(kernel.body)
        self.written: set[ir.Buffer] = set()  # by the statements so far

    def site(self, stmt: DebugPrint | DebugAssert, loops: tuple[_Count, ...], **details: Any) -> dict[str, Any]:
        specs = itertools.chain(stmt.specs, itertools.repeat(""))
        parts = (each if isinstance(each, str) else Field(each.dtype, spec) for each, spec in zip(stmt.values, specs))
        around = tuple(each[:2] for each in loops)
        site = Site(stmt.loc, self.launch, next(self.positions), around, stmt.message, tuple(parts), **details)
        return {"site": site, "counts": tuple(each[2] for each in loops)}

    def print(self, stmt: DebugPrint, loops: tuple[_Count, ...], parents: tuple[ir.Stmt, ...]) -> ir.Stmt:
        if stmt.region is None:
            return replace(stmt, **self.site(stmt, loops))
        root = stmt.region.buffer.root
        together = stmt.thread is None and not any(
            isinstance(each, ir.Role) or any(map(self.uniformity.varies, ir.expressions(each))) for each in parents
        )
        repeated = (each for each in parents if ir.loop_vars(each) or isinstance(each, ir.While))
        early = root not in self.written and root.scope in (ir.Scope.SHARED, ir.Scope.FRAGMENT)
        unwritten = early and together and root not in _may_write(*repeated)
        # As a read of nothing, it would be given a buffer of its own, and so another layout than the user asks about.
        detached = unwritten or (stmt.only_layout and (early or root.scope is not ir.Scope.FRAGMENT))
        tile = replace(describe(stmt.region, stmt.axes), spec="".join(stmt.specs), narrow=stmt.narrow)
        site = self.site(stmt, loops, tile=tile, only_layout=stmt.only_layout)
        return replace(stmt, detached=detached, unwritten=unwritten, **site)

    def body(self, body: ir.Body, loops: tuple[_Count, ...], parents: tuple[ir.Stmt, ...]) -> Iterator[ir.Stmt]:
        for stmt in body:
            if isinstance(stmt, ir.Print):
                yield self.print(_as(DebugPrint, stmt), loops, parents)
            elif isinstance(stmt, ir.Assert):
                stmt = _as(DebugAssert, stmt)
                yield replace(stmt, **self.site(stmt, loops, is_assertion=True))
            elif ir.bodies(stmt) and speaks(stmt):
                yield from self.nest(stmt, loops, (*parents, stmt))
            else:
                self.written |= _may_write(stmt)
                yield stmt

    def nest(self, stmt: ir.Stmt, loops: tuple[_Count, ...], parents: tuple[ir.Stmt, ...]) -> Iterator[ir.Stmt]:
        position, loc = next(self.positions), stmt.loc
        loops += tuple((position, var.name * isinstance(stmt, ir.Parallel), var) for var in ir.loop_vars(stmt))
        opening: ir.Body = ()
        if isinstance(stmt, ir.While):
            trips, trip = ir.Buffer("trips", ir.INT32, (), ir.Scope.LOCAL, loc=loc), ir.Var("trip")
            yield ir.Store(trips, (), ir.ZERO, loc=loc)
            opening = ir.Let(trip, ir.Load(trips), loc=loc), ir.Store(trips, (), trip + 1, loc=loc)
            loops += ((position, "", trip),)
        yield ir.map_bodies(stmt, lambda inner: (*opening, *self.body(inner, loops, parents)))


@program_pass(needs={"bind_chip"}, before={"find_roles"})
def number_prints(program: ir.Program, context: Context) -> ir.Program:
    """Give each print and assertion its position in the order that the user wrote, before any pass moves it."""
    positions = itertools.count(1)

    def numbered(launch: int, kernel: ir.Kernel) -> ir.Kernel:
        if not speaks(*kernel.body):
            return kernel
        return replace(kernel, body=tuple(_Numbering(kernel, launch, positions).body(kernel.body, (), ())))

    return replace(program, kernels=tuple(itertools.starmap(numbered, enumerate(program.kernels))))


@kernel_pass(needs={"number_prints", "split_live_ranges"}, before={"infer_layouts"})
def detach_prints(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Looking at a fragment must have no say in its layout."""

    def detach(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, DebugPrint) and stmt.region and stmt.region.buffer.scope is ir.Scope.FRAGMENT:
            return replace(stmt, detached=True)
        return _as(DebugBreakpoint, stmt) if isinstance(stmt, ir.Breakpoint) else stmt

    return replace(kernel, body=ir.rewrite(kernel.body, detach)) if speaks(*kernel.body) else kernel
