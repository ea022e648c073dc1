"""A product can overwrite its accumulator for free, and a mask that hides nothing need not be applied."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import covers, leaves_loop, storage_of, touches
from glasstile.analysis.groups import Place
from glasstile.analysis.products import is_async_mma
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass


def _for_all(condition: ir.Expr, loop: ir.Parallel, facts: Facts) -> ir.Expr | None:
    """A condition without the loop's variables that holds exactly when `condition` does in every iteration."""
    parts = []
    for part in ir.conjuncts(facts.simplify(condition)):
        if part.buffers or ir.THREAD in part.vars:
            return None
        if not part.vars.isdisjoint(loop.vars):
            if not isinstance(part, ir.Op) or part.name not in ("lt", "le") or part.args[0].dtype.kind != "int":
                return None
            slack = facts.poly(part.args[1]) - facts.poly(part.args[0])
            if any(
                len(m) > 1 or m[0] not in loop.vars
                for m in slack.terms
                if any(not a.vars.isdisjoint(loop.vars) for a in m)
            ):
                return None
            worst = {
                v: ir.as_expr(n - 1 if slack.terms.get((v,), 0) < 0 else 0) for v, n in zip(loop.vars, loop.extents)
            }
            part = ir.substitute(part, worst)
        parts.append(part)
    return facts.simplify(ir.all_of(parts))


def _only_store(stmt: ir.Stmt) -> ir.Store | None:
    if isinstance(stmt, ir.Parallel) and len(stmt.body) == 1 and isinstance(store := stmt.body[0], ir.Store):
        return store if store.buffer.scope is ir.Scope.FRAGMENT else None
    return None


def _when_all_become(value: ir.Expr, stored: ir.Expr, loop: ir.Parallel, facts: Facts) -> ir.Expr | None:
    """When the expression `stored` is `value` in every iteration."""
    if stored is value:
        return ir.TRUE
    if isinstance(stored, ir.Op) and stored.name == "select" and value in stored.args[1:]:
        return _for_all(stored.args[0] if stored.args[1] is value else ~stored.args[0], loop, facts)
    return None


def _cleared(stmt: ir.Stmt, fragment: ir.Buffer, when: ir.Expr, facts: Facts) -> ir.Stmt | None:
    """`stmt`, if the first thing that it does to `fragment` is a product, which now overwrites it `when` that holds."""
    if is_async_mma(stmt) and stmt.c.buffer is fragment and fragment not in (stmt.a.buffer, stmt.b.buffer):
        return replace(stmt, clear=stmt.clear | when) if fragment not in storage_of(ir.expressions(stmt)) else None
    if isinstance(stmt, ir.For) and when is ir.TRUE and facts.prove(stmt.extent > 0) and not leaves_loop(stmt.body):
        first = next(position for position, each in enumerate(stmt.body) if fragment in touches(each))
        if is_async_mma(stmt.body[first]) and (
            product := _cleared(stmt.body[first], fragment, ir.eq(stmt.var, 0), facts)
        ):
            return replace(stmt, body=(*stmt.body[:first], product, *stmt.body[first + 1 :]))
    return None


def _fold(body: ir.Body, place: Place) -> ir.Body:
    result = list(body)
    for position, stmt in enumerate(result):
        if (store := _only_store(stmt)) is not None:
            assert isinstance(stmt, ir.Parallel)
            old, nothing = ir.Load(store.buffer, store.indices), ir.Const(0, store.buffer.dtype)
            skip = _when_all_become(old, store.value, stmt, place.facts)
            zero = _when_all_become(nothing, store.value, stmt, place.facts) if covers(stmt, store) else None
            user = next((at for at in range(position + 1, len(result)) if store.buffer in touches(result[at])), None)
            if (
                zero is not None
                and user is not None
                and not leaves_loop(tuple(result[position:user]))
                and (folded := _cleared(result[user], store.buffer, zero, place.facts))
            ):
                result[user], skip = folded, zero
                remark(
                    "fold_clear",
                    "folded-clear",
                    f"the product overwrites `{store.buffer.name}` wherever this leaves only zeros",
                    stmt.loc,
                )
            elif skip is not None:
                remark("fold_clear", "mask-elided", "this mask is skipped wherever it hides nothing", stmt.loc)
            if skip is not None:
                result[position] = ir.If(place.facts.simplify(~skip), (stmt,), loc=stmt.loc)
        elif not isinstance(stmt, ir.Parallel):
            result[position] = ir.with_bodies(
                stmt, [inner and _fold(inner, place.inside(stmt, n)) for n, inner in enumerate(ir.bodies(stmt))]
            )
        place = place.after(stmt)
    return tuple(
        stmt for stmt in result if not (isinstance(stmt, ir.If) and stmt.condition is ir.FALSE and not stmt.otherwise)
    )


@kernel_pass(needs={"infer_layouts"})
def fold_clear(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    return replace(kernel, body=_fold(kernel.body, Place.of(kernel))) if context.options.fold_clear else kernel
