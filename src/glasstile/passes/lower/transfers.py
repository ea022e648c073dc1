"""Moving the elements of one access of a loop nest between memory and registers, as many at a time as can be."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import in_bounds, is_guarded, is_pinned
from glasstile.arith import Facts
from glasstile.diagnostics import Location
from glasstile.isa.nvidia.copies import CpAsync
from glasstile.isa.nvidia.mma import load_matrices, store_matrices
from glasstile.isa.nvidia.ptx import Ptx
from glasstile.passes.lower.nest import Loops
from glasstile.passes.lower.runs import Run, is_monotone, lane_column, lane_matrix

DOWN_A_COLUMN = Run(2, 1, 1)  # two elements of adjacent rows, which only a transposing matrix move takes together


def _is_independent(var: ir.Var, body: ir.Body) -> bool:
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.While | ir.Print | ir.Breakpoint | ir.Assert | ir.Break | ir.Continue | ir.Return):
            return False
        if isinstance(stmt, ir.Atomic) and stmt.result is not None:  # its guard will keep the result in one local
            return False
        if isinstance(stmt, ir.For) and stmt.kind in (ir.LoopKind.SERIAL, ir.LoopKind.VECTORIZED):
            return False
        if isinstance(stmt, ir.Call) and is_pinned(stmt) and not isinstance(stmt.instruction, CpAsync):
            registers = [each for each in (*stmt.inputs, *stmt.outputs) if isinstance(each, ir.Registers)]
            if not any(var in each.vars for each in registers):
                return False
        for effect in stmt.effects():
            if effect.buffer.scope is ir.Scope.LOCAL and effect.mode is ir.Mode.WRITE and effect.origin is not None:
                known = [index for index in effect.origin if not index.buffers]
                if not any(var in index.vars for index in known):
                    return False
    return True


def looped(loops: Sequence[tuple[ir.Var, int]], body: Sequence[ir.Stmt], loc: Location) -> ir.Body:
    """Return `body` inside the loops. One of a single trip is left out."""
    body = tuple(body)
    independent = all(_is_independent(var, body) for var, extent in loops if extent > 1)
    for var, extent in reversed(loops) if body else ():
        if extent == 1:
            body = ir.substitute(body, {var: ir.ZERO})
        else:
            kind = ir.LoopKind.INDEPENDENT if independent else ir.LoopKind.UNROLLED
            body = (ir.For(var, ir.Const(extent), body, kind, loc=loc),)
    return body


def guarded(condition: ir.Expr, then: ir.Body, otherwise: ir.Body, loc: Location) -> ir.Body:
    """Return an `if`, or only its first arm if the condition is known to hold."""
    return then if condition is ir.TRUE else (ir.If(condition, then, otherwise, loc=loc),)


def words(buffer: ir.Buffer) -> ir.Buffer:
    """Return aflat local buffer as 32-bit registers."""
    return ir.Buffer(buffer.name, ir.UINT32, (buffer.size_bytes // 4,), ir.Scope.LOCAL, base=buffer.root, physical=True)


def _are_equivalent(a: ir.Expr, b: ir.Expr, facts: Facts) -> bool:
    return a is b or (facts.given(a).prove(b) and facts.given(b).prove(a))


def _vector_add(dtype: ir.DType, width: int) -> Ptx:
    if dtype == ir.FLOAT32:
        operands = ", ".join(f"%{each + 1}" for each in range(width))
        return Ptx(f"red.global.add.v{width}.f32 [%0], {{{operands}}};", ("l", *"f" * width))
    return Ptx(f"red.global.add.noftz.{'f16x2' if dtype == ir.FLOAT16 else 'bf16x2'} [%0], %1;", "l,r")


class Transfer:
    """One access of the nest, and the registers that hold its values: its own, or an array's from `into` on."""

    def __init__(
        self,
        element: ir.Element,
        run: Run,
        outer: Loops,
        var: ir.Var,
        facts: Facts,
        loc: Location,
        into: tuple[ir.Buffer, ir.Expr] | None = None,
    ) -> None:
        self.element, self.run, self.outer, self.var, self.facts, self.loc = element, run, outer, var, facts, loc
        shape = [extent for _, extent in outer]
        self.chunk = ir.as_expr(sum(v * step for (v, _), step in zip(outer, ir.row_major(shape))))
        size = math.prod(shape) * run.count
        own = ir.Buffer(f"{element.buffer.name}_held", element.buffer.dtype, (size,), ir.Scope.LOCAL, loc=loc)
        self.held, self.first = into or (own, ir.ZERO)

    def slot(self, position: ir.Expr | int) -> tuple[ir.Expr]:
        return (self.facts.simplify(self.first + self.chunk * self.run.count + position),)

    def at(self, expr: ir.Expr, position: ir.Expr | int) -> ir.Expr:
        """Return `expr` in the iteration that touches the run's element at `position`."""
        return ir.substitute(expr, {self.var: ir.as_expr(position * self.run.repeat)})

    def indices(self, position: ir.Expr | int) -> tuple[ir.Expr, ...]:
        return tuple(self.at(index, position) for index in self.element.indices)

    def pieces(
        self,
        guards: Sequence[ir.Expr],
        width: int,
        whole: Callable[[ir.Expr, ir.Expr], ir.Body],
        single: Callable[[ir.Expr], ir.Stmt],
        guard_singles: bool = True,
    ) -> ir.Body:
        """Go through the run `width` elements at a time.

        `whole(start, present)` handles a piece whose elements meet all guards and bounds if `present`, and else none.
        A piece that may straddle an edge falls back on `single(position)`.
        """
        piece, one = ir.Var("piece"), ir.Var("element")
        facts = self.facts.ranging((piece, self.run.count // width), (one, width))
        start = piece * width
        wanted = facts.simplify(self.at(ir.all_of(guards), start + one)) if guard_singles else ir.TRUE
        each = guarded(wanted, (single(start + one),), (), self.loc)
        body = looped([(one, width)], each, self.loc)
        bounds = in_bounds(self.element.buffer, self.element.indices) if is_guarded(self.element.buffer) else []
        known = self.facts.given(*guards) if bounds else self.facts
        conditions = (*map(self.facts.simplify, guards), *map(known.simplify, bounds))
        tests = [test for condition in conditions for test in ir.conjuncts(condition)]
        if width > 1 or not guard_singles:
            deciding = [(0, width - 1) if is_monotone(test, self.var, self.facts) else range(width) for test in tests]
            cases = [[facts.simplify(self.at(test, start + at)) for at in ats] for test, ats in zip(tests, deciding)]
            if all(_are_equivalent(first, other, facts) for first, *others in cases for other in others):
                body = whole(start, ir.all_of([each[0] for each in cases]))
            elif (everywhere := ir.all_of([case for each in cases for case in each])) is not ir.FALSE:
                body = guarded(everywhere, whole(start, ir.TRUE), body, self.loc)
        return looped([*self.outer, (piece, self.run.count // width)], body, self.loc)

    def matrices(self, storing: bool) -> ir.Body | None:
        """Return `ldmatrix` or `stmatrix` calls for the access, or `None` if it does not fit them.

        Each moves four 8 x 8 matrices, and each lane gives the address of one row.
        """
        total = math.prod(extent for _, extent in self.outer)
        transposed = self.run is DOWN_A_COLUMN
        if total % 4 or self.held.dtype.bits != 16 or self.element.buffer.scope is not ir.Scope.SHARED:
            return None
        if transposed and lane_column(self.element, self.facts):
            lane, position = ir.THREAD % 8 // 2, ir.THREAD % 2
        elif self.run == Run(2, 1, 2) and lane_matrix(self.element, self.var, self.facts):
            lane, position = ir.THREAD % 8 * 4, ir.ZERO
        else:
            return None
        group, matrix, extents = ir.Var("matrices"), ir.THREAD % 32 // 8, [extent for _, extent in self.outer]
        digits, first, offsets = ir.unravel(group * 4 + matrix, extents), group * 4, [0, 1, 2, 3]
        if storing and not transposed and extents[-2:-1] == [2] and (across := extents[-1]) % 2 == 0:
            # A square of 16 x 16 is in the registers' order for a product's first operand, so one copy serves both.
            *leading, pair = ir.unravel(group, [*extents[:-2], across // 2])
            digits, offsets = (*leading, matrix % 2, pair * 2 + matrix // 2), [0, across, 1, across + 1]
            first = group // (across // 2) * (2 * across) + group % (across // 2) * 2
        row = {**{var: digit for (var, _), digit in zip(self.outer, digits)}, self.var: position}
        address = ir.substitute(
            ir.Address(self.element.buffer, self.element.indices),
            {**row, ir.THREAD: ir.THREAD // 32 * 32 + lane},
        )
        registers = ir.Registers(words(self.held), first, offsets)
        if storing:
            call = ir.Call(store_matrices(4, transposed), (address, registers), loc=self.loc)
        else:
            call = ir.Call(load_matrices(4, transposed), (address,), (registers,), loc=self.loc)
        return looped([(group, total // 4)], (call,), self.loc)

    def load(self, guards: Sequence[ir.Expr]) -> ir.Body:
        buffer, width = self.element.buffer, self.run.width

        def whole(start: ir.Expr, present: ir.Expr) -> ir.Body:
            move = ir.Move(
                ir.Address(self.held, self.slot(start)), ir.Address(buffer, self.indices(start)), width, loc=self.loc
            )
            one = ir.Var("element")
            safe = ir.Const(0, buffer.dtype) if buffer.safe_value is None else buffer.safe_value
            fill = looped([(one, width)], (ir.Store(self.held, self.slot(start + one), safe, loc=self.loc),), self.loc)
            return guarded(present, (move,), fill, self.loc)

        def single(position: ir.Expr) -> ir.Stmt:
            return ir.Store(self.held, self.slot(position), ir.Load(buffer, self.indices(position)), loc=self.loc)

        return self.pieces(guards, width, whole, single)

    def store(self, stmt: ir.Store | ir.Atomic, guards: Sequence[ir.Expr]) -> ir.Body:
        buffer = self.element.buffer
        width = self.run.width if isinstance(stmt, ir.Store) or buffer.dtype == ir.FLOAT32 else 2

        def whole(start: ir.Expr, present: ir.Expr) -> ir.Body:
            address, slot = ir.Address(buffer, self.indices(start)), self.slot(start)
            wide: ir.Stmt = ir.Move(address, ir.Address(self.held, slot), width, loc=self.loc)
            if isinstance(stmt, ir.Atomic):
                packed = (
                    ir.Registers(self.held, slot[0], range(width))
                    if buffer.dtype == ir.FLOAT32
                    else ir.Registers(words(self.held), slot[0] // 2, (0,))
                )
                wide = ir.Call(_vector_add(buffer.dtype, width), (address, packed), loc=self.loc)
            return guarded(present, (wide,), (), self.loc)

        def single(position: ir.Expr) -> ir.Stmt:
            return replace(stmt, indices=self.indices(position), value=ir.Load(self.held, self.slot(position)))

        return self.pieces(guards, width, whole, single)
