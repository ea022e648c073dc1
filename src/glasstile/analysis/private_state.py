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


def _combines(stmt: ir.Stmt, holders: _Inputs) -> bool:
    """Whether it joins the values of several threads: a warp operation, an atomic, a reduction, or one by hand."""
    if isinstance(stmt, ir.Call | ir.Atomic | ir.Reduce | ir.Gemm):
        return True
    read = [each.buffer.root for each in ir.loads(*ir.expressions(stmt)) if each.buffer.root in holders]
    is_update = not ir.roots_read(stmt).isdisjoint(ir.roots_written(stmt))
    return any(root.scope is not ir.Scope.LOCAL for root in read) and (is_update or len(read) > 1)


def _users_if_stored(root: ir.Buffer, later: Sequence[tuple[ir.Stmt, _Inputs]]) -> dict[ir.Stmt, bool]:
    """Return the statements that the root's value reaches, if it gets to a tensor and is nowhere combined.

    With each comes whether it takes the value from its own thread, and not from a tile.
    """
    holders: _Inputs = {root}
    users = {}
    for stmt, inputs in later:
        written = {each for each in ir.roots_written(stmt) if each.scope is not ir.Scope.GLOBAL}
        if holders.isdisjoint((*inputs, *ir.roots_read(stmt))):
            holders -= written
        elif _combines(stmt, holders):
            return {}
        else:
            users[stmt] = not holders.isdisjoint(inputs)
            holders.update(written, stmt.defines())
    return users if any(_writes(stmt, ir.Scope.GLOBAL) for stmt in users) else {}


def loops_that_show_their_threads(kernel: ir.Kernel) -> dict[ir.Stmt, set[ir.Buffer]]:
    """Return each parallel loop whose choice of threads shows in a tensor, with the local roots through which it does.

    Those are the loops that leave such a root behind, and the later ones that read it.
    """
    found: dict[ir.Stmt, set[ir.Buffer]] = {}
    loops = [stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Parallel) and stmt.layout is None]
    flows = [(stmt, inputs) for stmt, inputs in _with_conditions(kernel.body, set()) if not ir.bodies(stmt)]
    for loop in filter(_state, loops):
        inside = set(ir.walk(loop.body))
        around = (each for each in ir.walk(kernel.body) if isinstance(each, ir.For | ir.While))
        repeated = {stmt for each in around if loop in ir.walk(each.body) for stmt in ir.walk(each.body)}
        first = next(position for position, (stmt, _) in enumerate(flows) if stmt in inside)
        later = [each for each in flows[first:] if each[0] not in inside]
        again = [each for each in flows[:first] if each[0] in repeated]
        for root in _state(loop):
            users = _users_if_stored(root, later + again)
            readers = (each for each in loops if any(users.get(stmt) for stmt in ir.walk(each.body)))
            for each in (loop, *readers) if users else ():
                found.setdefault(each, set()).add(root)
    return found
