"""An update of some rows of a fragment is a branch for each row, so a warp with no such row skips it.

    for i, j in slots:                                for i in slots:
        mix[i, j] = select(stale[i],          ->          if stale[i]:
                           mix[i, j] * f[i],                  for j in slots:
                           mix[i, j])                             mix[i, j] *= f[i]

FlashAttention-4 rescales its output in this way, only where the maximum has grown much.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import in_memory, load_conditions
from glasstile.diagnostics import remark
from glasstile.passes.lower.nest import Nest, from_registers

LEAST_SLOTS = 16  # of one row in one thread, to repay a branch


def by_rows(nest: Nest, lower: Callable[[Nest], ir.Body]) -> ir.Body | None:
    """Return the nest with its rows' condition outside the loops over columns, or `None` if it has no such condition.

    One on indices alone, as in a mask, stays a select: it holds for most rows, or for most tiles.
    """
    match nest.body:
        case (ir.Store(buffer, indices, ir.Op("select", (condition, *arms))) as store,) if not in_memory(buffer):
            old = ir.Load(buffer, indices)
        case _:
            return None
    columns = tuple(each for each in nest.loops if each[0] not in condition.vars)
    if old not in arms or not condition.buffers or buffer in condition.buffers:
        return None
    if math.prod(extent for _, extent in columns) < LEAST_SLOTS:
        return None
    changes, value = (condition, arms[0]) if arms[1] is old else (~condition, arms[1])
    from_tiles = (load for load in ir.loads(value) if load.buffer.scope is ir.Scope.SHARED)
    if any(var in load.vars for load in from_tiles for var, _ in columns):
        return None  # such a load may become `ldmatrix`, which needs the lanes of the warp's other rows too
    tested = load_conditions((ir.If(changes, (), loc=nest.loc),))
    named: dict[ir.Expr, ir.Var] = {
        load: ir.Var(load.buffer.name, load.dtype) for load, when in tested.items() if when is ir.TRUE
    }
    (branch,) = from_registers((ir.If(changes, (replace(store, value=value),), loc=nest.loc),), named)
    body: ir.Body = (
        *(ir.Let(var, load, loc=nest.loc) for load, var in named.items()),
        ir.map_bodies(branch, lambda row: row and lower(replace(nest, loops=columns, body=row))),
    )
    for var, extent in reversed([each for each in nest.loops if each not in columns]):
        body = (ir.For(var, ir.Const(extent), body, ir.LoopKind.UNROLLED, loc=nest.loc),)
    remark("rows", "rows-skipped", f"a warp skips the rows of `{buffer.name}` that this leaves unchanged", nest.loc)
    return body
