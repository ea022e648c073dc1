"""A buffer that is reused for unrelated values becomes several, each free to have its own layout and stages."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import leaves_loop, overwritten
from glasstile.analysis.resources import free_shared_bytes, stages_asked
from glasstile.analysis.uniformity import is_unit
from glasstile.passes.context import Context, kernel_pass

Reaching = dict[ir.Buffer, frozenset[int]]  # the overwrites, by position, whose values a buffer may still hold
_UNDEFINED = frozenset({-1})


def _joined(a: Reaching, b: Reaching) -> Reaching:
    return {buffer: a.get(buffer, _UNDEFINED) | b.get(buffer, _UNDEFINED) for buffer in a.keys() | b.keys()}


class _Ranges:
    """Reaching definitions. Overwrites that can reach one use are merged into one range."""

    def __init__(self, candidates: set[ir.Buffer]) -> None:
        self.candidates = candidates
        self.merged: dict[tuple[ir.Buffer, int], int] = {}
        self.used: dict[tuple[ir.Buffer, int], int] = {}
        self.carried: dict[tuple[ir.Stmt, int], Reaching] = {}  # what reaches the end of a loop's first iteration

    def find(self, buffer: ir.Buffer, definition: int) -> int:
        while (buffer, definition) in self.merged:
            definition = self.merged[buffer, definition]
        return definition

    def body(self, body: ir.Body, reaching: Reaching, positions: Iterator[int], can_overwrite: bool) -> Reaching:
        for stmt in body:
            if is_unit(stmt):
                reaching = self.unit(stmt, reaching, next(positions), can_overwrite)
            elif isinstance(stmt, ir.If):
                then = self.body(stmt.then, reaching, positions, can_overwrite)
                reaching = _joined(then, self.body(stmt.otherwise, reaching, positions, can_overwrite))
            else:
                (inner,) = ir.bodies(stmt)
                numbers = [next(positions) for _ in _units(inner)]
                straight = can_overwrite and not leaves_loop(inner)
                if not isinstance(stmt, ir.Role):
                    loop = stmt, numbers[0]
                    if loop not in self.carried:  # only once, or each level of a nest would double the work
                        self.carried[loop] = self.body(inner, reaching, iter(numbers), straight)
                    reaching = _joined(reaching, self.carried[loop])
                reaching = _joined(reaching, self.body(inner, reaching, iter(numbers), straight))
        return reaching

    def unit(self, stmt: ir.Stmt, reaching: Reaching, position: int, can_overwrite: bool) -> Reaching:
        fresh = overwritten(stmt) if can_overwrite else set()
        for buffer in {effect.buffer.root for effect in ir.all_effects(stmt)} & self.candidates:
            if buffer in fresh:
                reaching = {**reaching, buffer: frozenset({position})}
            first, *others = sorted({self.find(buffer, each) for each in reaching.get(buffer, _UNDEFINED)})
            self.merged.update({(buffer, other): first for other in others})
            self.used[buffer, position] = first
        return reaching


def _units(body: ir.Body) -> Iterator[ir.Stmt]:
    for stmt in body:
        yield from (stmt,) if is_unit(stmt) else (unit for inner in ir.bodies(stmt) for unit in _units(inner))


def _candidates(kernel: ir.Kernel) -> set[ir.Buffer]:
    """Program order says nothing about shared memory that the user synchronises, so that is left whole."""
    by_hand = not kernel.implicit_barriers or any(
        isinstance(stmt, ir.Role)
        or (isinstance(stmt, ir.Copy) and stmt.engine is not ir.Engine.THREADS)
        or (isinstance(stmt, ir.Call) and stmt.instruction.orders)
        for stmt in ir.walk(kernel.body)
    )
    scopes = (ir.Scope.FRAGMENT,) if by_hand else (ir.Scope.FRAGMENT, ir.Scope.SHARED)
    excluded = {buffer for buffer, _ in kernel.layout_hints}
    for stmt in ir.walk(kernel.body):
        if isinstance(stmt, ir.Gemm) and not stmt.wait:
            excluded |= {stmt.a.buffer.root, stmt.b.buffer.root, stmt.c.buffer.root}
        excluded.update(buffer.root for expr in ir.expressions(stmt) for buffer in ir.addressed_buffers(expr))
    return {buffer for buffer in kernel.buffers if buffer.scope in scopes and buffer.base is None} - excluded


@kernel_pass(needs={"expand_tiles"})
def split_live_ranges(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give each unrelated use of a tile a buffer of its own. Uses of a shared tile take turns in as many as fit."""
    ranges = _Ranges(_candidates(kernel))
    ranges.body(kernel.body, {}, itertools.count(), True)
    stages, free_bytes = stages_asked(kernel), free_shared_bytes(kernel, context.chip)
    parts: dict[ir.Buffer, dict[int, ir.Buffer]] = {}
    renamed: dict[int, dict[ir.Buffer, ir.Buffer]] = {}
    for (buffer, position), definition in sorted(ranges.used.items(), key=lambda item: item[0][1]):
        known, definition = parts.setdefault(buffer, {}), ranges.find(buffer, definition)
        if definition not in known:
            made = list(dict.fromkeys(known.values()))
            needed_bytes = buffer.size_bytes * stages.get(buffer, 1) * (buffer.scope is ir.Scope.SHARED)
            if made and needed_bytes > max(free_bytes, 0):
                known[definition] = made[len(known) % len(made)]
            else:
                known[definition] = replace(buffer, name=f"{buffer.name}_{len(known) + 1}") if known else buffer
                free_bytes -= needed_bytes * bool(made)
        if known[definition] is not buffer:
            renamed.setdefault(position, {})[buffer] = known[definition]
    positions = itertools.count()

    def visit(body: ir.Body) -> Iterator[ir.Stmt]:
        for stmt in body:
            if not is_unit(stmt):
                yield ir.map_bodies(stmt, visit)
            else:
                buffers = renamed.get(next(positions))
                yield ir.replace_buffers(stmt, buffers) if buffers else stmt

    return replace(kernel, body=tuple(visit(kernel.body))) if renamed else kernel
