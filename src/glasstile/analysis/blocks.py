"""How the blocks of a grid differ from each other, and whether they can tell in what order they run."""

from __future__ import annotations

import re
from typing import NamedTuple

from glasstile import ir
from glasstile.analysis.uniformity import has_tile_ops

_TYPICAL_SIZE = 1 << 14  # in place of a dynamic size, to see which way the work slopes
_SAMPLES = 16
# How C code can tell its block: by a built-in variable or register, or through a header that is not the toolkit's.
_BLOCK_NAMES = re.compile(
    r"blockIdx|gridDim|ctaid|cluster|smid|hip[BG]|workgroup|##|#\s*include(?!\s*<(cuda_|hip/|c?math|c?std))"
)
# How C code can tell another block that its results are there, or wait to be told.
_SIGNAL_NAMES = re.compile(r"__threadfence|membar|fence\.(sc|acq)|(ld|st|red|atom)[.\w]*\.(acquire|release|volatile)")

Sources = dict[object, set[ir.Var]]  # by variable or local buffer


def block_dependent(body: ir.Body) -> Sources:
    """The block indices that each variable and each local buffer is computed from."""
    sources: Sources = {var: {var} for var in ir.BLOCK}
    known = -1
    while known != sum(map(len, sources.values())):
        known = sum(map(len, sources.values()))
        for stmt in ir.walk(body):
            used = block_sources(ir.expressions(stmt), sources)
            local = (root for root in ir.roots_written(stmt) if root.scope is ir.Scope.LOCAL)
            for each in (*stmt.defines(), *local):
                sources.setdefault(each, set()).update(used)
    return sources


def block_sources(exprs: list[ir.Expr], sources: Sources) -> set[ir.Var]:
    return {
        var for expr in exprs for each in (*expr.vars, *(b.root for b in expr.buffers)) for var in sources.get(each, ())
    }


def _controls(kernel: ir.Kernel) -> list[ir.Expr]:
    """What decides how often a block multiplies or loads."""
    heavy = (
        s for s in ir.walk(kernel.body) if ir.bodies(s) and any(isinstance(e, ir.Gemm | ir.Copy) for e in ir.walk((s,)))
    )
    return [expr for stmt in heavy for expr in ir.expressions(stmt) if expr not in ir.loop_vars(stmt)]


def uneven_axes(kernel: ir.Kernel) -> set[int]:
    """The axes of the grid along which blocks may differ in their amount of work."""
    return {ir.BLOCK.index(var) for var in block_sources(_controls(kernel), block_dependent(kernel.body))}


class Slope(NamedTuple):
    axis: int
    grows: bool


def sloping_axis(kernel: ir.Kernel) -> Slope | None:
    """The one axis along which the work differs, if it grows or shrinks steadily, as under a causal mask."""
    axes = uneven_axes(kernel)
    if len(axes) != 1:
        return None
    (axis,) = axes
    values: dict[ir.Var, ir.Expr] = {}
    for stmt in ir.walk(kernel.body):
        if isinstance(stmt, ir.Let):
            values[stmt.var] = ir.substitute(stmt.value, values)
        elif isinstance(stmt, ir.For) and ir.BLOCK[axis] in (extent := ir.substitute(stmt.extent, values)).vars:
            break
    else:
        return None
    guesses = dict.fromkeys(extent.vars | kernel.grid[axis].vars, _TYPICAL_SIZE)
    try:
        last = int(ir.evaluate(kernel.grid[axis], guesses)) - 1
        trips = [
            ir.evaluate(extent, {**guesses, ir.BLOCK[axis]: last * step // _SAMPLES}) for step in range(_SAMPLES + 1)
        ]
    except (ir.NotAnIndex, ZeroDivisionError):
        return None
    steady = trips[0] != trips[-1] and sorted(trips) in (trips, trips[::-1])
    return Slope(axis, bool(trips[0] < trips[-1])) if steady else None


def block_count(kernel: ir.Kernel) -> ir.Expr:
    return ir.maximum(kernel.grid[0], 0) * ir.maximum(kernel.grid[1], 0) * ir.maximum(kernel.grid[2], 0)


def spins(stmt: ir.Stmt) -> bool:
    """Whether it is a loop that only polls by atomics, as one does that waits for another block."""
    polls = isinstance(stmt, ir.While) and any(isinstance(each, ir.Atomic) for each in ir.walk(stmt.body))
    return polls and not has_tile_ops(stmt)


def signals_blocks(kernel: ir.Kernel) -> bool:
    """Whether it has an ordered atomic, or a fence or the like in its own PTX or C, by which blocks hand data on."""
    return bool(_SIGNAL_NAMES.search(kernel.prelude)) or any(
        (isinstance(stmt, ir.Atomic) and stmt.order != "relaxed")
        or (isinstance(stmt, ir.Call) and stmt.instruction.signals)
        for stmt in ir.walk(kernel.body)
    )


def depends_on_block_order(kernel: ir.Kernel) -> bool:
    """Blocks that wait for each other rely on which of them run together."""
    polls = (
        (isinstance(stmt, ir.Atomic) and stmt.op == "load")
        or (isinstance(stmt, ir.While) and any(isinstance(each, ir.Atomic) for each in ir.walk(stmt.body)))
        for stmt in ir.walk(kernel.body)
    )
    return kernel.cooperative or signals_blocks(kernel) or any(polls)


def observes_blocks(kernel: ir.Kernel) -> bool:
    """Printing, assertions and foreign code tell which block of the launch they are in."""
    tells = ir.Print | ir.Assert | ir.Breakpoint
    return bool(_BLOCK_NAMES.search(kernel.prelude)) or any(
        isinstance(stmt, tells) or (isinstance(stmt, ir.Call) and stmt.instruction.sees_cluster)
        for stmt in ir.walk(kernel.body)
    )
