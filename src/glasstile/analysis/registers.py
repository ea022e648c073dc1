"""An estimate of the registers that a thread needs, from the lifetimes of its fragments and local arrays."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.dependence import overwritten

SCALAR_REGISTERS = 32  # addresses, counters and temporaries, beside the fragments


def registers_of(buffer: ir.Buffer) -> int:
    if buffer.scope is ir.Scope.FRAGMENT:
        return ir.ceildiv(buffer.layout.slots * buffer.dtype.bytes, 4)
    return ir.ceildiv(buffer.size_bytes, 4) if buffer.scope is ir.Scope.LOCAL else 0


def peak_registers(body: ir.Body) -> int:
    """An estimate: the most that fragments and local arrays take at one time, and some for scalars."""
    peak = 0
    carried: dict[ir.Stmt, set[ir.Buffer]] = {}  # what an iteration of a loop takes from the one before

    def visit(body: ir.Body, live: set[ir.Buffer]) -> set[ir.Buffer]:
        nonlocal peak
        for stmt in reversed(body):
            if isinstance(stmt, ir.TileOp) or not ir.bodies(stmt):
                used = {effect.buffer.root for effect in ir.all_effects(stmt)}
                before = (live | used) - overwritten(stmt)
                # A loop frees what it reads for the last time as it fills what it writes.
                held = (before, live) if isinstance(stmt, ir.Parallel) else (live | used,)
                peak, live = max(peak, *(sum(map(registers_of, each)) for each in held)), before
            else:
                if isinstance(stmt, ir.For | ir.While):
                    if stmt not in carried:  # only once, or each level of a nest would double the work
                        carried[stmt] = visit(stmt.body, set())
                    live = live | carried[stmt]
                skipped = set() if isinstance(stmt, ir.If) else live  # a branch always takes one of its arms
                live = skipped.union(*(visit(inner, live) for inner in ir.bodies(stmt)))
        return live

    visit(body, set())
    return peak + SCALAR_REGISTERS
