"""A product can overwrite its accumulator for free, which saves filling it with zeros.

if masked:                                  if masked:
  score[i, j] = select(seen, 0.0, -inf)       score[i, j] = select(seen, 0.0, -inf)
else:                             becomes   gemm(q, k, score, clear=not masked)
  score[i, j] = 0.0
gemm(q, k, score)

A branch that only fills, as in `if k == 0: clear(total)`, goes altogether. So do a fill before a loop and one
at the end of its body, which prepare the same product.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import covers, leaves_loop, storage_of, touches, users, writes
from glasstile.analysis.groups import Place
from glasstile.analysis.products import is_async_mma
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass


def _zeroed(body: ir.Body) -> ir.Buffer | None:
    """The fragment that `body` fills with zeros, if it does nothing else."""
    match body:
        case (ir.Parallel(body=(ir.Store(buffer) as store,)) as loop,) if buffer.scope is ir.Scope.FRAGMENT:
            return buffer if store.value is ir.Const(0, buffer.dtype) and covers(loop, store) else None
    return None


def _cleared(stmt: ir.Stmt, fragment: ir.Buffer, when: ir.Expr, facts: Facts) -> ir.Stmt | None:
    """`stmt`, if the first thing that it does to `fragment` is a product, which now overwrites it `when` that holds."""
    if is_async_mma(stmt) and stmt.c.buffer is fragment and fragment not in (stmt.a.buffer, stmt.b.buffer):
        return replace(stmt, clear=stmt.clear | when) if fragment not in storage_of(ir.expressions(stmt)) else None
    if isinstance(stmt, ir.For) and when is ir.TRUE and facts.prove(stmt.extent > 0) and not leaves_loop(stmt.body):
        first = next((position for position, each in enumerate(stmt.body) if fragment in touches(each)), None)
        if first is None or not is_async_mma(stmt.body[first]):
            return None
        if product := _cleared(stmt.body[first], fragment, ir.eq(stmt.var, 0), facts):
            return replace(stmt, body=(*stmt.body[:first], product, *stmt.body[first + 1 :]))
    return None


def _cleared_in_each_trip(loop: ir.Stmt, fragment: ir.Buffer, facts: Facts) -> ir.Stmt | None:
    """A loop that finds zeros in `fragment` and leaves zeros for its next trip, with a product that overwrites it."""
    if not isinstance(loop, ir.For) or loop.pins or leaves_loop(loop.body) or fragment in storage_of([loop.extent]):
        return None
    first, *others = (each for each in loop.body if fragment in touches(each))
    if not others or _zeroed((others[-1],)) is not fragment or not is_async_mma(first):
        return None
    if (product := _cleared(first, fragment, ir.TRUE, facts)) is None:
        return None
    return replace(loop, body=tuple(product if each is first else each for each in loop.body if each is not others[-1]))


def _with_fill(
    fill: ir.Stmt, user: ir.Stmt, fragment: ir.Buffer, when: ir.Expr, facts: Facts, kernel: ir.Kernel
) -> ir.Stmt | None:
    """The next `user` of a fragment, changed so that it needs no `fill` before it."""
    is_private = when is ir.TRUE and len(users(fragment, kernel.body)) == len(users(fragment, (fill, user)))
    return (_cleared_in_each_trip(user, fragment, facts) if is_private else None) or _cleared(
        user, fragment, when, facts
    )


def _fold(body: ir.Body, place: Place, kernel: ir.Kernel) -> ir.Body:
    pending = list(body)
    result: list[ir.Stmt] = []
    while pending:
        stmt = pending.pop(0)
        fragment = _zeroed((stmt,))
        when: ir.Expr = ir.TRUE
        rest: ir.Body = ()
        if isinstance(stmt, ir.If) and (fragment := _zeroed(stmt.otherwise)):
            when, rest = place.facts.simplify(~stmt.condition), (replace(stmt, otherwise=()),)
        elif isinstance(stmt, ir.If) and not stmt.otherwise and (fragment := _zeroed(stmt.then)):
            when = stmt.condition
        user = next((at for at, each in enumerate(pending) if fragment in touches(each)), None) if fragment else None
        if (
            fragment is not None
            and user is not None
            and not leaves_loop((*rest, *pending[:user]))
            and storage_of([when]).isdisjoint(writes(*rest, *pending[:user]))
            and (folded := _with_fill(stmt, pending[user], fragment, when, place.facts, kernel))
        ):
            pending[user] = folded
            result += rest
            message = f"the product overwrites `{fragment.name}` wherever this leaves only zeros"
            remark("fold_clear", "folded-clear", message, stmt.loc)
        elif isinstance(stmt, ir.Parallel):
            result.append(stmt)
        else:
            nested = [inner and _fold(inner, place.inside(stmt, n), kernel) for n, inner in enumerate(ir.bodies(stmt))]
            result.append(ir.with_bodies(stmt, nested))
        place = place.after(stmt)
    return tuple(result)


@kernel_pass(needs={"infer_layouts"})
def fold_clear(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Replace a zero fill of an accumulator by the overwriting form of the wgmma that comes next."""
    return replace(kernel, body=_fold(kernel.body, Place.of(kernel), kernel)) if context.options.fold_clear else kernel
