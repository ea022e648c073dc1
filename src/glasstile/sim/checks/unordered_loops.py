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
    uniformity = Uniformity(kernel.body)
    found: dict[ir.Stmt, tuple[str, str]] = {}
    # A chip may give the threads that a branch on their index chooses a barrier of their own.
    branches = (stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.If) and stmt.condition.vars == {ir.THREAD})
    in_roles = {each for stmt in branches if not stmt.condition.buffers for each in ir.walk(stmt.then)}
    loaded: set[ir.Var] = set()

    def is_loaded(expr: ir.Expr) -> bool:
        """Whether it depends on a load that differs between threads."""
        return not loaded.isdisjoint(expr.vars) or any(map(uniformity.varies, ir.loads(expr)))

    for stmt, facts in walk_with_facts(kernel.body, Facts.of(kernel)):
        if isinstance(stmt, ir.Let) and is_loaded(stmt.value):
            loaded.add(stmt.var)
        elif stmt in loops and isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.VECTORIZED:
            found[stmt] = _VECTORIZED
        elif stmt in loops and stmt not in in_roles and uniformity.diverges(stmt):
            extent = stmt.extent if isinstance(stmt, ir.For) else None
            if extent is None or (is_loaded(extent) and facts.bounds(extent)[1] > MAX_EVEN_TRIPS):
                found[stmt] = _UNEVEN
    return found
