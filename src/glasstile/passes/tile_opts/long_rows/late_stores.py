"""A row that is updated in place is stored in the last sweep, so that the earlier ones can read it again.

    x[j] = X[row, j] + R[row, j]                  x[j] = X[row, j] + R[row, j]
    R[row, j] = x[j]                    ->        R_late[j] = x[j]
    energy = sum(x * x)                           energy = sum(x * x)
    Y[row, j] = x[j] * rsqrt(energy)              Y[row, j] = x[j] * rsqrt(energy)
                                                  R[row, j] = R_late[j]

`R_late` is one more fragment along the cut, so it too exists only a chunk at a time.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import bound_within, is_pinned, reads, storage, touches
from glasstile.passes.tile_opts.long_rows.cut import Cut
from glasstile.passes.tile_opts.tiles import temporary


def _way_to(store: ir.Store, body: ir.Body) -> list[ir.Expr] | None:
    """Return the conditions under which a body makes a store, if only branches lie around it, and it comes last."""
    last = next(stmt for stmt in reversed(body) if storage(store.buffer) in touches(stmt))
    if last is store:
        return []
    if not isinstance(last, ir.If) or store not in ir.walk(last.then):
        return None
    inner = _way_to(store, last.then)
    return None if inner is None else [last.condition, *inner]


def _split(loop: ir.Parallel, store: ir.Store, kept: ir.Buffer) -> tuple[ir.Parallel, ir.Stmt] | None:
    """Return the loop as it fills `kept` in place of a store, and a loop that makes the store from there."""
    if (conditions := _way_to(store, loop.body)) is None:
        return None
    inner = bound_within(loop.body)
    if any(each.buffers or not inner.isdisjoint(each.vars) for each in (*conditions, *store.indices)):
        return None
    keep = replace(store, buffer=kept, indices=loop.vars)
    late: ir.Stmt = replace(store, value=ir.Load(kept, loop.vars))
    if conditions:
        late = ir.If(ir.all_of(conditions), (late,), loc=store.loc)
    early = replace(loop, body=ir.rewrite(loop.body, lambda each: keep if each is store else each))
    return early, ir.with_fresh_vars((replace(loop, body=(late,)),))[0]


def with_late_stores(body: ir.Body, cut: Cut) -> tuple[ir.Body, Cut]:
    """Move each store to a tensor that the fragments were filled from behind their last use, where nothing can tell."""
    end = max(position for position, stmt in enumerate(body) if cut.effects(stmt)) + 1
    result, axes = list(body[:end]), dict(cut.axes)
    sources: set[ir.Buffer] = set()
    for position, loop in enumerate(body[: end - 1]):
        if not ir.roots_written(loop).isdisjoint(cut.axes):
            sources |= {each for each in reads(loop) if each.scope is ir.Scope.GLOBAL}
        if not isinstance(loop, ir.Parallel) or (var := cut.variable(loop)) is None:
            continue
        passed = body[position + 1 : end]
        if any(map(is_pinned, passed)):
            continue
        stores = [each for each in ir.walk(loop.body) if isinstance(each, ir.Store)]
        for store in stores:
            tensor, axis = storage(store.buffer), loop.vars.index(var)
            is_only = sum(storage(each.buffer) is tensor for each in stores) == 1
            if not is_only or tensor not in sources or tensor in touches(*passed):
                continue
            kept = temporary(
                store.buffer, "late", ir.Scope.FRAGMENT, (*loop.dims[:axis], cut.length, *loop.dims[axis + 1 :])
            )
            if (parts := _split(loop, store, kept)) is not None:
                loop = result[position] = parts[0]
                result.append(parts[1])
                axes[kept] = axis
    return (*result, *body[end:]), replace(cut, axes=axes)
