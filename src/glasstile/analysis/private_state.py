"""What a `T.Parallel` keeps in local buffers from one iteration to the next.

Which iterations share a thread is the compiler's choice. A thread may add up its iterations and combine the total with
the others', since every choice gives the same result. Any other use of such state depends on the choice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from glasstile import ir

_Inputs = set[ir.Var | ir.Buffer]


def _locals(stmt: ir.Stmt, written: bool) -> set[ir.Buffer]:
    effects = (each for each in ir.own_effects(stmt) if (each.mode is not ir.Mode.READ) == written)
    return {each.buffer.root for each in effects if each.buffer.scope is ir.Scope.LOCAL}


def _inputs(stmt: ir.Stmt) -> _Inputs:
    return {*_locals(stmt, written=False), *(var for expr in ir.expressions(stmt) for var in expr.vars)}


def _with_conditions(body: ir.Body, around: _Inputs) -> Iterator[tuple[ir.Stmt, _Inputs]]:
    """Each statement, with its inputs and those of the branches and loops around it."""
    for stmt in body:
        yield stmt, (inputs := around | _inputs(stmt))
        for nested in ir.bodies(stmt):
            yield from _with_conditions(nested, inputs)


def _reaching(statements: Iterable[tuple[ir.Stmt, _Inputs]], is_sink: Callable[[ir.Stmt], bool]) -> _Inputs:
    """Return the names and local roots that the sinks depend on, in whatever order the statements run."""
    rest = list(statements)
    needed: _Inputs = set()
    while True:
        found = {
            stmt: inputs
            for stmt, inputs in rest
            if is_sink(stmt) or not needed.isdisjoint((*stmt.defines(), *_locals(stmt, written=True)))
        }
        if not found:
            return needed
        needed = needed.union(*found.values())
        rest = [each for each in rest if each[0] not in found]


def _writes(stmt: ir.Stmt, *scopes: ir.Scope) -> bool:
    return any(each.mode is not ir.Mode.READ and each.buffer.scope in scopes for each in ir.own_effects(stmt))


def _writes_for_others(stmt: ir.Stmt) -> bool:
    return _writes(stmt, ir.Scope.GLOBAL, ir.Scope.SHARED, ir.Scope.FRAGMENT)


def starts_by_setting(root: ir.Buffer, statements: Sequence[ir.Stmt]) -> bool:
    """Whether the first of the statements to touch a one-element buffer gives it a new value."""
    first = next((each for each in statements if root in ir.roots_read(each) | ir.roots_written(each)), None)
    return (
        isinstance(first, ir.Store) and root.size_bytes == first.buffer.dtype.bytes and root not in ir.roots_read(first)
    )


def _state(loop: ir.Parallel) -> set[ir.Buffer]:
    """A loop with a layout has none that matters: its author has chosen the threads."""
    written = ir.roots_written(loop) if loop.layout is None else ()
    return {root for root in written if root.scope is ir.Scope.LOCAL and not root.stream}


def observed_in_loop(loop: ir.Parallel) -> set[ir.Buffer]:
    """Return the local roots through which one iteration may change what another stores."""
    roots = {root for root in _state(loop) if not starts_by_setting(root, loop.body)}
    return roots and roots & _reaching(_with_conditions(loop.body, set()), _writes_for_others)


def draws_from_threads_stream(loop: ir.Parallel) -> bool:
    """Whether an iteration's random numbers depend on its thread. They do not if it starts a stream of its own."""
    roots = [root for root in ir.roots_written(loop) if root.stream] if loop.layout is None else []
    is_restarted = any(starts_by_setting(root, loop.body) for root in roots)
    return bool(roots) and (not is_restarted or ir.THREAD in ir.free_vars(loop.body))


def stored_after_loop(loop: ir.Parallel, kernel: ir.Kernel) -> set[ir.Buffer]:
    """Return the local roots that the loop leaves behind, and that a thread then stores to a tensor as they are."""
    if not (roots := _state(loop)):
        return roots
    statements = list(ir.walk(kernel.body))
    later = [each for each in statements[statements.index(loop) + len(list(ir.walk((loop,)))) :] if not ir.bodies(each)]
    flows = [(stmt, _inputs(stmt)) for stmt in later]
    stored = _reaching(flows, lambda stmt: _writes(stmt, ir.Scope.GLOBAL))
    combined = _reaching(
        flows, lambda stmt: isinstance(stmt, ir.Call | ir.Atomic) or _writes(stmt, ir.Scope.SHARED, ir.Scope.FRAGMENT)
    )
    return {root for root in roots if root in stored - combined and not starts_by_setting(root, later)}
