"""One store for each element, however many statements and branches the user wrote for it.

    fill(score, 0.0)
    for i, j in parallel(64, 64):         becomes     for i, j in parallel(64, 64):
      if j > i:                                         score[i, j] = select(j > i, -inf, 0.0)
        score[i, j] = -inf

Nothing here changes a rounding. Later rules then look at one expression, and need no case for control flow.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import (
    bound_within,
    covers,
    is_pinned,
    leaves_loop,
    overwritten,
    storage,
    storage_of,
    writes,
)
from glasstile.passes.context import Context, kernel_pass

_MAX_NODES = 96  # in a merged expression, so that repeated merging cannot blow up
_COSTLY = ir.MATH | {"div", "pow", "atan2", "fmod"}


def _is_at_hand(expr: ir.Expr, loop: ir.Parallel) -> bool:
    """Whether it reads only fragments, and elements that are the same in every iteration."""
    inner = bound_within((loop,))
    return all(each.buffer.scope is ir.Scope.FRAGMENT or inner.isdisjoint(each.vars) for each in ir.loads(expr))


def _is_cheap(expr: ir.Expr, loop: ir.Parallel) -> bool:
    """Whether it may be repeated, or moved under a condition, at no cost worth counting."""
    inner = bound_within((loop,))
    costly = (each for each in ir.subexpressions(expr) if isinstance(each, ir.Op) and each.name in _COSTLY)
    return _is_at_hand(expr, loop) and all(inner.isdisjoint(each.args[-1].vars) for each in costly)


def _without_lets(body: ir.Body, loop: ir.Parallel) -> ir.Body:
    """Replace the names of cheap values by the values, where nothing that they read changes before their last use."""
    result: list[ir.Stmt] = []
    for stmt in reversed(body):
        if isinstance(stmt, ir.Let) and stmt.value.size <= _MAX_NODES and _is_cheap(stmt.value, loop):
            users = [at for at, each in enumerate(result) if stmt.var in ir.free_vars((each,))]
            if not users:
                continue
            crossed = result[: users[-1] + (not isinstance(result[users[-1]], ir.Store))]
            if len(users) == 1 and writes(*crossed).isdisjoint(storage_of([stmt.value])):
                inlined = ir.substitute(result[users[0]], {stmt.var: stmt.value})
                if all(expr.size <= _MAX_NODES for each in ir.walk((inlined,)) for expr in ir.expressions(each)):
                    result[users[0]] = inlined
                    continue
        result.insert(0, stmt)
    return tuple(result)


def _element(store: ir.Store) -> ir.Load:
    return ir.Load(store.buffer, store.indices)


def is_idle(stmt: ir.Stmt) -> bool:
    """Whether it is a store of a fragment's element to itself, or a parallel loop of nothing."""
    if isinstance(stmt, ir.Store):
        return stmt.buffer.scope is ir.Scope.FRAGMENT and stmt.value is _element(stmt)
    return isinstance(stmt, ir.Parallel) and not stmt.body


def _owns(loop: ir.Parallel, store: ir.Store) -> bool:
    """Whether the iterations and the elements of a fragment correspond one to one."""
    one_each = all(var in store.indices or extent == 1 for var, extent in zip(loop.vars, loop.extents))
    return store.buffer.scope is ir.Scope.FRAGMENT and store.buffer.base is None and covers(loop, store) and one_each


def _is_undisturbed(loop: ir.Parallel, store: ir.Store) -> bool:
    """Whether each access that the loop makes to the store's buffer is to the store's own element."""
    accesses = (each for each in ir.all_effects(loop) if each.buffer.root is store.buffer)
    return all(each.buffer is store.buffer and each.origin == store.indices for each in accesses)


def _merged(first: ir.Store, second: ir.Store, loop: ir.Parallel) -> ir.Store | None:
    """`x = a; x = f(x)` as `x = f(a)`."""
    element = _element(first)
    if element is not _element(second):
        return None
    read = ir.loads(second.value, *second.indices)
    if any(each.buffer.root is first.buffer.root and each is not element for each in read):
        return None
    value = ir.rewrite_expr(second.value, lambda expr: ir.wrapped(first.value) if expr is element else expr)
    return replace(second, value=value) if value.size <= _MAX_NODES and _is_cheap(first.value, loop) else None


def _as_selects(branch: ir.If, loop: ir.Parallel, defined: set[ir.Buffer]) -> list[ir.Stmt] | None:
    """A branch that only stores, as stores of selects. `defined` holds the fragments whose old values may be read."""
    then, otherwise = ([each for each in arm if isinstance(each, ir.Store)] for arm in ir.bodies(branch))
    condition, stores = branch.condition, then + otherwise
    if len(stores) != len(branch.then) + len(branch.otherwise) or not stores:
        return None
    if not writes(*stores[:-1]).isdisjoint(storage_of([condition])) and len(then) * len(otherwise) != 1:
        return None
    then, otherwise = ([replace(each, value=ir.wrapped(each.value)) for each in arm] for arm in (then, otherwise))
    if list(map(_element, then)) == list(map(_element, otherwise)):
        return [replace(a, value=ir.select(condition, a.value, b.value)) for a, b in zip(then, otherwise)]
    if then and otherwise and not writes(*then).isdisjoint(storage_of([condition])):
        return None
    if not all(_owns(loop, each) and each.buffer in defined and _is_at_hand(each.value, loop) for each in stores):
        return None
    if not all(_is_undisturbed(loop, each) for each in stores):  # writing an old value back would race
        return None
    return [
        *(replace(each, value=ir.select(condition, each.value, _element(each))) for each in then),
        *(replace(each, value=ir.select(condition, _element(each), each.value)) for each in otherwise),
    ]


def _straightened(body: ir.Body, loop: ir.Parallel, defined: set[ir.Buffer]) -> ir.Body:
    result: list[ir.Stmt] = []
    for stmt in body:
        new = [stmt]
        if isinstance(stmt, ir.If):
            then, otherwise = (_straightened(arm, loop, defined) for arm in ir.bodies(stmt))
            branch = replace(stmt, then=then, otherwise=otherwise)
            per_element = bool(branch.condition.buffers) or not branch.condition.vars.isdisjoint(loop.vars)
            new = (_as_selects(branch, loop, defined) if per_element else None) or [branch]
        for each in new:
            if isinstance(each, ir.Store) and _owns(loop, each):
                defined = defined | {each.buffer}
                if result and isinstance(result[-1], ir.Store) and (merged := _merged(result[-1], each, loop)):
                    result[-1] = merged
                    continue
            result.append(each)
    return _without_lets(tuple(result), loop)


def _update(stmt: ir.Stmt) -> ir.Store | None:
    """The store of a loop that does nothing but give each element of a fragment a value."""
    if isinstance(stmt, ir.Parallel) and len(stmt.body) == 1 and isinstance(store := stmt.body[0], ir.Store):
        return store if _owns(stmt, store) and stmt.layout is None else None
    return None


def _fused(first: ir.Stmt, second: ir.Stmt) -> ir.Stmt | None:
    """Two adjacent updates of one whole fragment, as one."""
    if (later := _update(second)) is None or not isinstance(second, ir.Parallel):
        return None
    if isinstance(first, ir.Fill) and first.dst == ir.Region.whole(later.buffer) and isinstance(first.value, ir.Const):
        earlier = replace(later, value=first.value)
    elif isinstance(first, ir.Parallel) and (store := _update(first)) and store.buffer is later.buffer:
        renamed = {old: new for old, new in zip(store.indices, later.indices) if isinstance(old, ir.Var)}
        if len(renamed) != len(first.vars) or not _is_undisturbed(first, store):
            return None
        earlier = replace(later, value=ir.substitute(store.value, renamed))
    else:
        return None
    merged = _merged(earlier, later, second)
    return None if merged is None else replace(second, body=(merged,))


def _visit(body: ir.Body, defined: set[ir.Buffer]) -> ir.Body:
    result: list[ir.Stmt] = []
    for stmt in body:
        if not isinstance(stmt, ir.Parallel):
            stmt = ir.with_bodies(stmt, [_visit(inner, defined) for inner in ir.bodies(stmt)])
        elif not leaves_loop(stmt.body) and not is_pinned(stmt):
            stmt = replace(stmt, body=_straightened(stmt.body, stmt, defined))
        defined = defined | {storage(each) for each in overwritten(stmt)}
        if result and (fused := _fused(result[-1], stmt)):
            result[-1] = fused
        else:
            result.append(stmt)
    return tuple(result)


@kernel_pass(needs={"simplify"})
def merge_stores(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """In parallel loops, turn stores under `if` into selects, and successive updates of an element into one."""
    return replace(kernel, body=_visit(kernel.body, set()))
