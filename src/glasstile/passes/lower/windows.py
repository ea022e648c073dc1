"""Load each element that a thread's iterations share once, into a window of registers.

A thread that computes 4 adjacent rows of a four-tap filter reads 7 rows, not 16. One that computes 8 adjacent columns
of `X[j - 1] + X[j] + X[j + 1]` makes one aligned 16-byte load and two narrow ones, not 24. The loads

    for i in range(4): for tap in range(4): ... X[row + i + tap, column + j]

become `X_window[(i + tap) * 8 + j]`, and the window is filled before the nest. Every index into it is a constant once
the loops are unrolled, so its unused elements cost nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from glasstile import ir
from glasstile.analysis.dependence import (
    bound_within,
    in_bounds,
    is_guarded,
    is_pinned,
    load_conditions,
    storage,
    writes,
)
from glasstile.arith import Facts
from glasstile.diagnostics import Location
from glasstile.diagnostics.frozen import frozen_by_identity
from glasstile.passes.layouts.alignment import vector_elements
from glasstile.passes.layouts.joined_rows import RowJoiner, has_few_columns
from glasstile.passes.layouts.taps import SplitIndex, loads_with_taps, split_index, tabulate
from glasstile.passes.lower.nest import Nest
from glasstile.passes.lower.runs import Run, find_run
from glasstile.passes.lower.transfers import Transfer, guarded

_MAX_UNROLLED = 4096  # iterations of the nest times taps
_MAX_ARRAY_BYTES = 2000  # holes included; the printer takes a larger array to be in memory
_MIN_SAVING = 0.2  # of the load instructions

_ELEMENT = ir.Var("element")

Line = tuple[int, ...]  # the offsets along every dimension but the last
Piece = tuple[Line, int, int]  # one load: its line, its first offset along the last dimension, and its elements


@frozen_by_identity
class _Read:
    """One load of the body. `table` has a row of offsets for each execution, and `cost` counts its instructions."""

    load: ir.Load
    buffer: ir.Buffer  # what `parts` index: the load's buffer, or a view of it with longer rows
    parts: tuple[SplitIndex, ...]
    table: NDArray[np.int64]
    cost: int
    conditions: tuple[ir.Expr, ...]

    @cached_property
    def vectors(self) -> set[tuple[int, ...]]:
        """The aligned vectors that it touches, and its elements where there are none."""
        size = [*[1] * (len(self.parts) - 1), vector_elements(self.buffer)]
        return set(map(tuple, (self.table // size).tolist()))


def _cover(needed: set[int], start: int, size: int, exact: bool) -> Iterator[tuple[int, int]]:
    """Yield the fewest aligned pieces of `start` to `start + size` that hold what is needed, and if `exact` no more."""
    inside = [each for each in needed if start <= each < start + size]
    half = size // 2
    if len(inside) == size or (inside and not exact and min(inside) < start + half <= max(inside)):
        yield start, size
    elif inside:
        yield from _cover(needed, start, half, exact)
        yield from _cover(needed, start + half, half, exact)


def _packed(index: ir.Expr, offsets: NDArray[np.int64], periods: Sequence[int]) -> tuple[ir.Expr, int]:
    """Number `offsets`, which start at 0 and may recur in clusters at one of `periods`, without the large gaps.

    Returns the number of the offset `index`, and how many numbers there are.
    """
    for period in periods:
        used = int((offsets % period).max()) + 1
        if 2 * used <= period <= offsets.max():
            used += used % 2 * (used > 1)  # pairs of 16-bit elements stay in one register
            larger = [each // period for each in periods if each > period and each % period == 0]
            outer, count = _packed(index // period, offsets // period, larger)
            return outer * used + index % period, count * used
    return index, int(offsets.max()) + 1


class _Window:
    """The registers for some loads of one buffer whose addresses differ by constants."""

    def __init__(self, reads: list[_Read], exact: bool, facts: Facts) -> None:
        self.reads, self.facts = reads, facts
        self.buffer, self.parts = reads[0].buffer, reads[0].parts
        lines: dict[Line, set[int]] = {}
        for *line, last in np.concatenate([each.table for each in reads]).tolist():
            lines.setdefault(tuple(line), set()).add(last)
        self.pieces: list[Piece] = []
        for line, needed in sorted(lines.items()):
            run = self._run((line, 0, vector_elements(self.buffer)))
            width = run.width if run and self.parts[-1].is_mostly_plain else 1
            for start in sorted({each // width * width for each in needed}):
                self.pieces += [(line, *piece) for piece in _cover(needed, start, width, exact)]
        self.saving = sum(each.cost for each in reads) - len(self.pieces)
        self.size_bytes = sum(max(count * self.buffer.dtype.bytes, 4) for _, _, count in self.pieces)

    def _element(self, line: Line, last: ir.Expr) -> ir.Load:
        return ir.Load(self.buffer, (*(part.at(offset) for part, offset in zip(self.parts, line)), last))

    def _first(self, start: int) -> ir.Expr:
        """Return the last index of a piece's first element, if no boundary cuts the piece."""
        last = self.parts[-1]
        return last.at(start) if last.wraps else last.base + start

    def _run(self, piece: Piece) -> Run | None:
        (line, start, count), var = piece, _ELEMENT
        return find_run(self._element(line, self._first(start) + var), var, count, self.facts.ranging((var, count)))

    @cached_property
    def _numbering(self) -> tuple[list[ir.Var], ir.Expr, int]:
        """A variable for the offset along each dimension, the register of that element, and the window's size."""
        loaded = np.array([(*line, start + each) for line, start, count in self.pieces for each in range(count)])
        variables = [ir.Var("offset") for _ in self.parts]
        register, size = ir.ZERO + 0, 1
        for dim, var in enumerate(variables):
            is_last = var is variables[-1]
            least = int(loaded[:, dim].min())
            least -= least % 2 * is_last
            factors = (factor for each in self.reads for key, factor in each.parts[dim].offset.terms.items() if key)
            number, count = _packed(var - least, loaded[:, dim] - least, sorted({abs(each) for each in factors} - {1}))
            count += count % 2 * is_last
            register, size = register * count + number, size * count
        return variables, register, size

    @property
    def fits_an_array(self) -> bool:
        return self._numbering[2] * self.buffer.dtype.bytes <= _MAX_ARRAY_BYTES

    def _register(self, offsets: Sequence[ir.Expr | int]) -> ir.Expr:
        variables, register, _ = self._numbering
        return self.facts.simplify(ir.substitute(register, dict(zip(variables, map(ir.as_expr, offsets)))))

    def emit(self, guards: list[ir.Expr], loc: Location) -> tuple[list[ir.Stmt], dict[ir.Expr, ir.Expr]]:
        """Return the statements that fill the window, and the register that replaces each load."""
        name, dtype = f"{self.buffer.name}_window", self.buffer.dtype
        registers = ir.Buffer(name, dtype, (self._numbering[2],), ir.Scope.LOCAL, loc=loc)
        fill = [stmt for piece in self.pieces for stmt in self._load(piece, registers, guards, loc)]
        places = {each.load: self._register([part.offset.to_expr() for part in each.parts]) for each in self.reads}
        return fill, {load: ir.Load(registers, (place,)) for load, place in places.items()}

    def _load(self, piece: Piece, registers: ir.Buffer, guards: list[ir.Expr], loc: Location) -> ir.Body:
        """Return the loads of one piece. Under a boundary rule it is one access wherever no boundary cuts it."""
        line, start, count = piece
        var, last = ir.Var("element"), self.parts[-1]
        into = registers, self._register((*line, start))
        facts = self.facts.ranging((var, count))

        def transfer(index: ir.Expr, run: Run | None) -> ir.Body:
            return Transfer(self._element(line, index), run or Run(count, 1, 1), (), var, facts, loc, into).load(guards)

        if count == 1:
            return transfer(last.at(start), None)
        first, deciding = self._first(start), (0, count - 1) if last.is_plain or last.wraps else range(count)
        uncut = facts.simplify(ir.all_of([ir.eq(last.at(start + end), first + end) for end in deciding]))
        one_by_one = () if uncut is ir.TRUE else transfer(last.at(var + start), None)
        return guarded(uncut, transfer(first + var, self._run(piece)), one_by_one, loc)


class _Planner:
    """Finds the windows of one nest, and takes those that save the most loads for their registers."""

    def __init__(self, nest: Nest, facts: Facts) -> None:
        self.nest, self.slots = nest, dict(nest.loops)
        self.written, self.inner = writes(*nest.body), bound_within(nest.body)
        found = list(loads_with_taps(nest.body, {}))
        self.taps = {var: trips for _, taps in found for var, trips in taps.items()}
        self.facts = facts.ranging(*self.taps.items())
        self.joiner = RowJoiner()
        self.windows: list[_Window] = []
        self.cost = 0  # load instructions, with the windows that are taken
        self.is_complete = True  # whether every window that would save loads is taken
        self._choose(dict(found))

    def _choose(self, loads: Mapping[ir.Load, Mapping[ir.Var, int]]) -> None:
        families: dict[tuple[object, ...], list[_Read]] = {}
        when = load_conditions(self.nest.body)
        for load, taps in loads.items():
            cost = self._instructions(load, taps)
            self.cost += cost
            if read := self._read(load, taps, cost, when[load]):
                families.setdefault((read.buffer, *((p.wrapper, p.base) for p in read.parts)), []).append(read)
        found = [window for reads in families.values() for window in self._windows(reads)]
        spare_bytes = self.nest.spare_bytes
        for window in sorted(found, key=lambda each: -each.saving / each.size_bytes):
            if window.size_bytes > spare_bytes or not window.fits_an_array:
                self.is_complete = False
                break  # a lesser window would take the registers that this one needs in a part of the nest
            self.windows.append(window)
            self.cost -= window.saving
            spare_bytes -= window.size_bytes

    def _instructions(self, load: ir.Load, taps: Mapping[ir.Var, int]) -> int:
        """Count the instructions that a load takes by itself, along whichever loop of the nest makes it widest."""
        moving = [(var, extent) for var, extent in self.nest.loops if var in load.vars]
        runs = (find_run(load, *loop, self.facts) for loop in moving if loop[0] in load.indices[-1].vars)
        together = max((run.repeat * run.width for run in runs if run), default=1)
        return math.prod(extent for var, extent in (*moving, *taps.items()) if var in load.vars) // together

    def _is_fixed(self, expr: ir.Expr) -> bool:
        """Whether it has one value throughout the nest, and can be evaluated ahead of it under any condition."""
        moves = not self.inner.isdisjoint(expr.vars) or not self.slots.keys().isdisjoint(expr.vars)
        return not moves and all(map(self._is_constant, expr.buffers))

    def _is_constant(self, buffer: ir.Buffer) -> bool:
        return is_guarded(buffer) and storage(buffer) not in self.nest.changing

    def _in_long_rows(self, load: ir.Load) -> ir.Load:
        """Return the load on joined rows, if they are short and the nest steps through them one by one."""
        if not has_few_columns(load.buffer) or len(load.indices) < 2:
            return load
        atoms = (atom for monomial in self.facts.poly(load.indices[-2]).terms for atom in monomial)
        is_plain = all(atom in self.slots or atom.vars.isdisjoint(self.slots) for atom in atoms)
        joined = self.joiner.joined(load, self.facts) if is_plain else None
        return load if joined is None else joined

    def _read(self, load: ir.Load, taps: Mapping[ir.Var, int], cost: int, when: ir.Expr) -> _Read | None:
        ranges = {**self.slots, **taps}
        if storage(load.buffer) in self.written or load.buffer.physical or not load.indices:
            return None
        if math.prod(ranges.values()) > _MAX_UNROLLED:
            return None
        element = self._in_long_rows(load)
        parts = tuple(part for index in element.indices if (part := split_index(index, frozenset(ranges), self.facts)))
        if len(parts) < len(element.indices) or not all(self._is_fixed(each.at(0)) for each in parts):
            return None
        table = tabulate([each.offset for each in parts], ranges)
        conditions = tuple(ir.conjuncts(self.facts.simplify(when)))
        return None if table is None else _Read(load, element.buffer, parts, table, cost, conditions)

    def guards(self, reads: list[_Read]) -> list[ir.Expr]:
        """Return the conditions that hold for all of `reads` and can be tested before the nest."""
        common = (each for each in reads[0].conditions if all(each in other.conditions for other in reads))
        return [each for each in common if self._is_fixed(each)]

    def _windows(self, reads: list[_Read]) -> Iterator[_Window]:
        """Yield a window for each set of reads that touch the same vectors, where it saves loads and is safe.

        A tensor that the kernel never writes may be read anywhere. Of other memory, a window takes only what the loads
        name, and ignores their conditions only in a shared tile that they cannot overrun.
        """
        clusters: list[list[_Read]] = []
        for read in reads:
            met = [each for each in clusters if any(not read.vectors.isdisjoint(other.vectors) for other in each)]
            clusters = [*(each for each in clusters if each not in met), [*(r for each in met for r in each), read]]
        for cluster in clusters:
            buffer, cost = cluster[0].load.buffer, sum(each.cost for each in cluster)
            if len(set().union(*(each.vectors for each in cluster))) > (1 - _MIN_SAVING) * cost:
                continue
            exact, kept = not self._is_constant(buffer), self.guards(cluster)
            ignored = [each.load for each in cluster if len(set(each.conditions)) > len(set(kept))]
            bounds = ir.all_of([test for load in ignored for test in in_bounds(buffer, load.indices)])
            if exact and ignored and (buffer.scope is not ir.Scope.SHARED or not self.facts.prove(bounds)):
                continue
            if (window := _Window(cluster, exact, self.facts)).saving >= _MIN_SAVING * cost:
                yield window

    def applied(self) -> tuple[ir.Body, Nest]:
        fill: list[ir.Stmt] = []
        held: dict[ir.Expr, ir.Expr] = {}
        for window in sorted(self.windows, key=lambda each: -each.size_bytes):
            users = (
                stmt for stmt in ir.walk(self.nest.body) if window.reads[0].load in ir.loads(*ir.expressions(stmt))
            )
            loads, registers = window.emit(self.guards(window.reads), next(users).loc)
            fill += loads
            held |= registers
        spare_bytes = self.nest.spare_bytes - sum(each.size_bytes for each in self.windows)
        return tuple(fill), replace(self.nest.with_loads(held), spare_bytes=spare_bytes)


def with_windows(nest: Nest, facts: Facts) -> tuple[list[tuple[ir.Var, int]], Facts, ir.Body, Nest]:
    """Return loops over batches, the facts within them, the loads that start a batch, and the nest that follows those.

    There are batches only where the windows of the whole nest would take too many registers.
    """
    if nest.asynchronous or any(map(is_pinned, nest.body)):
        return [], facts, (), nest
    batches: list[tuple[ir.Var, int]] = []
    plan = _Planner(nest, facts)
    best = plan.cost, list(batches), facts, plan
    while not plan.is_complete and len(nest.loops) > 1:
        extent = nest.loops[0][1]
        size = max(each for each in range(1, max(extent, 2)) if extent % each == 0)
        batch, nest, facts = nest.in_batches(size, facts)
        batches.append(batch)
        plan = _Planner(nest, facts)
        cost = plan.cost * math.prod(count for _, count in batches)
        best = min(best, (cost, list(batches), facts, plan), key=lambda each: each[0])
    return best[1], best[2], *best[3].applied()
