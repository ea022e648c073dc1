"""The few values that a pipelined loop reads straight from a tensor, such as scales, are read one iteration early.

Otherwise each iteration would wait for global memory between two products. A value that never changes is read once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import storage, writes, writes_fragment
from glasstile.analysis.graph import LoopDependences
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.layout import Layout
from glasstile.layout.fragment import Digit, slot
from glasstile.passes.normalize.simplify import inline_lets
from glasstile.passes.schedule.model.steps import EarlyLoad
from glasstile.passes.tile_opts.tiles import temporary

_MOST_VALUES = 8  # in each thread, for one loop


def _coarsenings(digits: tuple[Digit, ...]) -> Iterator[tuple[Digit, ...]]:
    """The ways to keep only the slowest part of an index, coarsest first."""
    yield ()
    for position, digit in enumerate(digits):
        parts = (each for each in range(2, digit.extent) if digit.step is None and digit.extent % each == 0)
        yield from ((*digits[:position], slot(each)) for each in parts)
        yield digits[: position + 1]


def _distinct(load: ir.Load, loop: ir.Parallel, facts: Facts) -> tuple[Layout, list[int]]:
    """A layout with one element for each run of iterations that load the same one, and the runs' lengths."""
    layout: Layout = loop.layout
    dims, runs = [], []
    for var, digits, extent in zip(loop.vars, layout.dims, layout.padded_shape):
        for kept in _coarsenings(digits):
            run, coarse, fine = extent // math.prod(each.extent for each in kept), ir.Var("coarse"), ir.Var("fine")
            known = facts.ranging((coarse, extent // run), (fine, run))
            indices = ir.substitute(load.indices, {var: ir.cast(coarse * run + fine, var.dtype)})
            if run == 1 or all(fine not in known.simplify(index).vars for index in indices):
                dims.append(kept)
                runs.append(run)
                break
    shape = [ir.ceildiv(extent, run) for extent, run in zip(layout.shape, runs)]
    return Layout(shape, dims, layout.threads, layout.first), runs


def _can_read(load: ir.Load, stmt: ir.Parallel, dependences: LoopDependences, written: set[ir.Buffer]) -> bool:
    buffer, unknown = load.buffer, dependences.bound.difference(stmt.vars) | {ir.THREAD}
    if buffer.scope is not ir.Scope.GLOBAL or buffer.physical or storage(buffer) in written:
        return False
    return not any(index.buffers for index in load.indices) and unknown.isdisjoint(ir.free_vars((ir.Assume(load),)))


def _with_values(body: ir.Body, values: dict[ir.Expr, ir.Expr]) -> ir.Body:
    return ir.map_exprs(body, lambda expr: values.get(expr, expr))


def take_scalar_reads(body: ir.Body, dependences: LoopDependences) -> tuple[ir.Body, list[EarlyLoad], ir.Body]:
    """Return `body` as it reads fragments instead, the reads for each iteration, and those before the loop."""
    loop, written = dependences.loop, writes(*dependences.kernel.body)
    facts, free_slots = dependences.place.inside(loop).facts, _MOST_VALUES
    early: list[EarlyLoad] = []
    once: list[ir.Stmt] = []
    result = list(body)
    for position, stmt in enumerate(body):
        if not isinstance(stmt, ir.Parallel) or stmt.layout is None or not writes_fragment(stmt):
            continue
        if not any(root.scope is ir.Scope.GLOBAL for root in ir.roots_read(stmt)):
            continue
        inlined = inline_lets(stmt.body, frozenset(ir.roots_read(stmt) - ir.roots_written(stmt)))
        held: dict[ir.Expr, ir.Expr] = {}
        for original in ir.loads(*(expr for each in inlined for expr in ir.expressions(each))):
            if not _can_read(load := ir.substitute(original, dependences.values), stmt, dependences, written):
                continue
            layout, runs = _distinct(load, stmt, facts.inside(stmt))
            if layout.slots > free_slots:
                if loop.var in load.vars and any(isinstance(each, ir.Gemm) for each in body):
                    why = "too many values to read ahead; `T.copy` them to a shared tile in the loop"
                    message = f"the threads wait for `{load.buffer.name}` in each iteration: {why}"
                    remark("pipeline", "not-pipelined", message, stmt.loc, slow=True)
                continue
            free_slots -= layout.slots
            ahead = temporary(load.buffer, "ahead", ir.Scope.FRAGMENT, layout.shape, layout)
            value = ir.substitute(load, {var: var * run for var, run in zip(stmt.vars, runs)})
            store = ir.Store(ahead, stmt.vars, value, loc=stmt.loc)
            (fetch,) = ir.with_fresh_vars((ir.Parallel(stmt.vars, layout.shape, (store,), layout, loc=stmt.loc),))
            held[original] = ir.Load(ahead, tuple(var // run for var, run in zip(stmt.vars, runs)))
            if loop.var in load.vars:
                early.append(EarlyLoad(fetch, ahead, repeats=True))
            else:
                once.append(fetch)
            when = "one iteration early" if loop.var in load.vars else "once, before the loop"
            remark("pipeline", "read-ahead", f"`{load.buffer.name}` is read {when}", stmt.loc)
        if held:
            result[position] = replace(stmt, body=_with_values(inlined, held))
    runs_at_all = dependences.place.facts.simplify(loop.extent > 0)
    return tuple(result), early, (ir.If(runs_at_all, tuple(once), loc=loop.loc),) if once else ()
