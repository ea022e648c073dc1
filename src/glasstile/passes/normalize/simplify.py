"""Put indices in normal form, and remove the branches and values that turn out to be needless."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.arith import Facts
from glasstile.passes.context import Context, kernel_pass

INLINE_SIZE = 48  # nodes; a larger index keeps its name, so that repeated inlining cannot blow up
_LARGEST_NAMED = 256  # nodes of an expression that `without_names` puts in place of its name


def inline_lets(body: ir.Body, loads_from: frozenset[ir.Buffer] = frozenset()) -> ir.Body:
    """Replace each named index or condition by its value, if it reads no buffer but the roots `loads_from`."""
    values: dict[ir.Var, ir.Expr] = {}
    wanted = values.keys()

    def inline(expr: ir.Expr) -> ir.Expr:
        return expr if wanted.isdisjoint(expr.vars) else ir.substitute(expr, values)

    def can_inline(value: ir.Expr) -> bool:
        constant = all(buffer.root in loads_from for buffer in value.buffers)
        return constant and not value.dtype.is_float and value.size <= INLINE_SIZE

    def visit(body: ir.Body) -> ir.Body:
        kept = []
        for stmt in body:
            stmt = ir.map_operands(stmt, inline)
            if isinstance(stmt, ir.Let) and can_inline(stmt.value):
                values[stmt.var] = stmt.value
            else:
                kept.append(ir.map_bodies(stmt, visit))
        return tuple(kept)

    return visit(body)


def only_store(body: ir.Body) -> ir.Store | None:
    """Return the one store of a body with the values that it names put in their places, unless that is very long."""
    values: dict[ir.Var, ir.Expr] = {}
    for stmt in body[:-1]:
        if not isinstance(stmt, ir.Let):
            return None
        decodes = not any(each.dtype.is_float for each in (*stmt.value.vars, *ir.loads(stmt.value)))
        if stmt.value.size > (512 if decodes else 64):  # to decode a word repeats its load many times
            return None
        values[stmt.var] = ir.substitute(stmt.value, values)
    store = ir.substitute(body[-1], values) if body else None
    return store if isinstance(store, ir.Store) and store.value.size <= 768 else None


def _simplify_operands(stmt: ir.Stmt, facts: Facts) -> ir.Stmt:
    return ir.map_operands(stmt, lambda expr: expr if isinstance(expr, ir.Var) else facts.simplify(expr))


def without_names(loop: ir.Parallel) -> ir.Body:
    """Return the loop's body with the values that it names first, such as tests and floats, put in their places."""
    body = inline_lets(loop.body, frozenset(ir.roots_read(loop)))
    while len(body) > 1 and isinstance(named := body[0], ir.Let) and named.value.size <= _LARGEST_NAMED:
        body = ir.substitute(body[1:], {named.var: named.value})
    return body


def simplify_body(body: ir.Body, facts: Facts) -> ir.Body:
    result: list[ir.Stmt] = []
    for stmt in body:
        stmt = _simplify_operands(stmt, facts)
        if isinstance(stmt, ir.If) and isinstance(stmt.condition, ir.Const):
            result += simplify_body(stmt.then if stmt.condition.value else stmt.otherwise, facts)
            continue
        if isinstance(stmt, ir.For) and facts.bounds(stmt.extent)[1] <= 0:
            continue
        if isinstance(stmt, ir.Assume | ir.Assert) and stmt.condition is ir.TRUE:
            continue
        nested = [inner and simplify_body(inner, facts.inside(stmt, n)) for n, inner in enumerate(ir.bodies(stmt))]
        if nested and not any(nested) and not isinstance(stmt, ir.While):
            continue
        result.append(ir.with_bodies(stmt, nested))
        facts = facts.after(stmt)
    return tuple(result)


def drop_unused_lets(body: ir.Body) -> ir.Body:
    used: set[ir.Var] = set()

    def visit(body: ir.Body) -> ir.Body:
        kept = []
        for stmt in reversed(body):
            if not isinstance(stmt, ir.Let) or stmt.var in used:
                kept.append(ir.map_bodies(stmt, visit))
                for expr in ir.expressions(stmt):
                    used.update(expr.vars)
        return tuple(reversed(kept))

    return visit(body)


@kernel_pass(needs={"specialize"})
def simplify(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Later passes see each index as one expression over loop, block and thread variables."""
    return replace(kernel, body=simplify_body(inline_lets(kernel.body), Facts.of(kernel)))
