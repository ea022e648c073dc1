"""Wide accesses for a thread's own short loops: `T.vectorized`, and plain ones over adjacent elements of a tensor.

Both mean the same as a serial loop, so they are lowered as a nest only if no iteration's access can meet another's.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import in_memory, is_guarded, is_pinned, storage
from glasstile.arith import Facts, rewrite_with_facts
from glasstile.passes.context import Context
from glasstile.passes.lower.nest import Nest
from glasstile.passes.lower.runs import find_run
from glasstile.passes.lower.vectors import Vectorizer, lower_nest

_MAX_VECTORIZED, _MAX_PLAIN = 128, 32  # trips of a `T.vectorized`, and of any other loop


def _may_reorder(nest: Nest, facts: Facts, context: Context) -> bool:
    """Whether all loads may come before the loop, and all stores after it. The rest keeps its order."""
    vectorizer, ((var, _),) = Vectorizer(nest, facts, context), nest.loops
    accesses = [(stmt, effect) for stmt in ir.walk(nest.body) for effect in ir.own_effects(stmt)]

    def is_own(indices: tuple[ir.Expr, ...]) -> bool:
        known = (index for index in indices if vectorizer.is_known(index))
        return any(ir.as_int(Facts().simplify(ir.substitute(index, {var: var + 1}) - index)) for index in known)

    def is_harmless(update: ir.Store | ir.Atomic, stmt: ir.Stmt, other: ir.Effect) -> bool:
        if storage(other.buffer) is not storage(update.buffer) or (stmt is update and other in update.effects()):
            return True
        if isinstance(update, ir.Atomic) and isinstance(stmt, ir.Atomic) and other.mode is ir.Mode.ATOMIC:
            return update.op == stmt.op == "add"
        is_same = (other.buffer, other.origin) == (update.buffer, update.indices)
        return (is_same and is_own(update.indices)) or not vectorizer.may_meet(update, other)

    for stmt in dict.fromkeys(stmt for stmt, effect in accesses if effect.mode is not ir.Mode.READ):
        if not isinstance(stmt, ir.Store | ir.Atomic) or stmt.defines():
            return False
        is_running = not in_memory(stmt.buffer) and not any(var in index.vars for index in stmt.indices)
        if not is_running and not all(is_harmless(stmt, *each) for each in accesses):
            return False
    return True


def _as_nest(loop: ir.For, most: int, changing: set[ir.Buffer]) -> Nest | None:
    extent = ir.as_int(loop.extent)
    if extent is None or not 0 < extent <= most or is_pinned(loop):
        return None
    return Nest(((loop.var, extent),), loop.body, loop.loc, changing)


def _wide_modes(loop: ir.For, facts: Facts) -> set[ir.Mode]:
    """Return the modes in which a plain innermost loop, on no memory but tensors, goes through adjacent elements."""
    is_plain = loop.kind is not ir.LoopKind.VECTORIZED and loop.unroll is not False and loop.var.dtype == ir.INT32
    is_innermost = not any(isinstance(each, ir.For | ir.While) for each in ir.walk(loop.body))
    if not is_plain or not is_innermost or not 0 < (trips := ir.as_int(loop.extent) or 0) <= _MAX_PLAIN:
        return set()
    accesses, facts = [each for each in ir.all_effects(loop) if in_memory(each.buffer)], facts.inside(loop)
    if is_pinned(loop) or not all(is_guarded(each.buffer) and each.origin for each in accesses):
        return set()
    runs = (find_run(ir.Address(each.buffer, each.origin or ()), loop.var, trips, facts) for each in accesses)
    return {each.mode for each, run in zip(accesses, runs) if run is not None and run.width > 1}


def widened(loop: ir.For, changing: set[ir.Buffer], facts: Facts, context: Context) -> ir.Body:
    """Return a loop in wide accesses, if it goes through adjacent elements of a tensor, or else as it is."""
    if not _wide_modes(loop, facts) or (nest := _as_nest(loop, _MAX_PLAIN, changing)) is None:
        return (loop,)
    facts = facts.inside(loop)
    return lower_nest(nest, facts, context) if _may_reorder(nest, facts, context) else (loop,)


def with_storing_loops_vectorized(body: ir.Body, facts: Facts) -> ir.Body:
    """Mark the loops in a parallel iteration that store adjacent elements. Windows see to those that only load."""

    def rule(stmt: ir.Stmt, facts: Facts) -> ir.Stmt:
        if isinstance(stmt, ir.For) and _wide_modes(stmt, facts) - {ir.Mode.READ}:
            return replace(stmt, kind=ir.LoopKind.VECTORIZED)
        return stmt

    return rewrite_with_facts(body, facts, rule) if any(isinstance(each, ir.For) for each in ir.walk(body)) else body


def vectorize_loops(body: ir.Body, changing: set[ir.Buffer], facts: Facts, context: Context) -> ir.Body:
    """Lower the user's `T.vectorized` loops."""

    def rule(stmt: ir.Stmt, facts: Facts) -> ir.Stmt | ir.Body:
        if not isinstance(stmt, ir.For) or stmt.kind is not ir.LoopKind.VECTORIZED:
            return stmt
        if (nest := _as_nest(stmt, _MAX_VECTORIZED, changing)) is None:
            return replace(stmt, kind=ir.LoopKind.SERIAL)
        if not _may_reorder(nest, facts.inside(stmt), context):
            return replace(stmt, kind=ir.LoopKind.UNROLLED)
        return lower_nest(nest, facts.inside(stmt), context)

    wanted = any(isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.VECTORIZED for stmt in ir.walk(body))
    return rewrite_with_facts(body, facts, rule) if wanted else body
