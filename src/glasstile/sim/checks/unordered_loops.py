"""The loops in which no chip can place a barrier, so that "sim" must assume none either."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.uniformity import MAX_EVEN_TRIPS, Uniformity, has_tile_ops
from glasstile.arith import Facts, walk_with_facts

_VECTORIZED = (
    "a `T.vectorized` loop has no barrier inside it",
    "split it into two loops, or make it `T.serial`",
)
_UNEVEN = (
    "threads may leave this loop at different times, so it has no barrier inside it",
    "give it the same number of trips in every thread and guard its body with an `if`",
)


def unordered_loops(kernel: ir.Kernel) -> dict[ir.Stmt, tuple[str, str]]:
    """Return each such loop, with the reason and the fix for a race in it.

    A `for` whose trips differ between threads is one only if they are loaded: a chip evens out those that it can bound.
    """
    loops = [stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.For | ir.While) and not has_tile_ops(stmt)]
    if not loops or not kernel.implicit_barriers:
        return {}
    uniformity, found = Uniformity(kernel.body), {}
    branches = (stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.If) and stmt.condition.vars == {ir.THREAD})
    in_roles = {each for stmt in branches if not stmt.condition.buffers for each in ir.walk(stmt.then)}
    for loop, facts in walk_with_facts(kernel.body, Facts.of(kernel)):
        if loop not in loops:
            continue
        if isinstance(loop, ir.For) and loop.kind is ir.LoopKind.VECTORIZED:
            found[loop] = _VECTORIZED
        elif loop in in_roles:  # a chip may give the branch's threads a barrier of their own
            continue
        elif uniformity.diverges(loop) and (
            isinstance(loop, ir.While) or _is_unbounded(loop.extent, facts, uniformity)
        ):
            found[loop] = _UNEVEN
    return found


def _is_unbounded(extent: ir.Expr, facts: Facts, uniformity: Uniformity) -> bool:
    is_loaded = any(map(uniformity.varies, ir.loads(extent)))
    return is_loaded and facts.bounds(extent)[1] > MAX_EVEN_TRIPS
