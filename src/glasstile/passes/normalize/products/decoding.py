"""A loop that decodes quantised weights runs over the weights, and not over the words that hold them.

    for n, h in parallel(64, 16):                      for n, k in parallel(64, 128):
      for v in range(8):                       ->        w[n, k] = f(words[n, k // 8] >> k % 8 * 4)
        w[n, h * 8 + v] = f(words[n, h] >> v * 4)

Each thread can then decode just the weights that its matrix instructions take, in pairs, and a slice at a time.
"""

from __future__ import annotations

import math
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import users
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.analysis.uniformity import is_static
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.products.steps import decodes, has_free_steps, steps
from glasstile.passes.normalize.simplify import only_store, simplify_body

Extents = dict[ir.Var, int]


def _signature(expr: ir.Op) -> tuple[str, ir.DType, list[ir.DType]]:
    return expr.name, expr.dtype, [each.dtype for each in expr.args]


def _either(condition: ir.Expr, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Return a select between two values, which does once the arithmetic that both end with."""
    if a is b:
        return a
    if isinstance(a, ir.Op) and isinstance(b, ir.Op) and _signature(a) == _signature(b):
        return a.with_args(tuple(_either(condition, x, y) for x, y in zip(a.args, b.args)))
    return ir.select(condition, ir.wrapped(a), ir.wrapped(b))  # a mark of overflow does not reach through a select


def _as_one_store(body: ir.Body, facts: Facts) -> tuple[ir.Store, Extents] | None:
    """Return what an iteration does as one store, and the further variables that it then runs over."""
    names = tuple(each for each in body if isinstance(each, ir.Let))
    match [each for each in body if not isinstance(each, ir.Let)]:
        case [ir.Store() as last] if store := only_store((*names, last)):
            return store, {}
        case [ir.For(var, ir.Const(count), inner)] if store := only_store((*names, *inner)):
            return store, {var: int(count)}
        case [ir.Store() as one, ir.Store() as other] if one.buffer is other.buffer and one.indices:
            first, second = only_store((*names, one)), only_store((*names, other))
            if first is None or second is None:
                return None
            if facts.prove(second.indices[-1] < first.indices[-1]):
                first, second = second, first
            which = ir.Var("which")
            indices = tuple(a + which * facts.simplify(b - a) for a, b in zip(first.indices, second.indices))
            value = _either(ir.eq(which, 0), facts.simplify(first.value), facts.simplify(second.value))
            return replace(first, indices=indices, value=value), {which: 2}
    return None


def _digits(index: ir.Expr, size: int, extents: Extents, whole: ir.Var, facts: Facts) -> dict[ir.Var, ir.Expr] | None:
    """Return the variables of an index in terms of its value `whole`, if they count through `size` as digits do."""
    found: dict[ir.Var, ir.Expr] = {}
    unit = 1
    for monomial, factor in sorted(facts.poly(index).terms.items(), key=lambda term: term[1]):
        if len(monomial) != 1 or not isinstance(var := monomial[0], ir.Var) or var not in extents or factor != unit:
            return None
        found[var] = ir.cast(whole // unit % extents[var], var.dtype)
        unit *= extents[var]
    return found if unit == size else None


def _by_element(loop: ir.Parallel, facts: Facts) -> ir.Parallel | None:
    if (found := _as_one_store(loop.body, facts.inside(loop))) is None:
        return None
    store, extents = found[0], dict(zip(loop.vars, loop.dims)) | found[1]
    tile, known = store.buffer, facts.ranging(*extents.items())
    if len(extents) <= len(tile.shape):
        return None
    variables = tuple(ir.Var(f"i{axis}") for axis in range(len(tile.shape)))
    values: dict[ir.Var, ir.Expr] = {}
    for index, size, whole in zip(store.indices, tile.dims, variables):
        if (digits := _digits(index, size, extents, whole, known)) is None or not values.keys().isdisjoint(digits):
            return None
        values |= digits
    if len(values) < len(extents):
        return None
    element = replace(store, indices=variables, value=ir.substitute(store.value, values))
    new = replace(loop, vars=variables, extents=tile.shape, body=(element,))
    return replace(new, body=simplify_body(new.body, facts.inside(new)))


def _decoding_loops(step: ir.For) -> list[ir.Parallel]:
    """Return the loops that fill one operand of a step's products from integers, or the source of a copy to one."""
    operands = {each.buffer for stmt in step.body if isinstance(stmt, ir.Gemm) for each in (stmt.a, stmt.b)}
    operands |= {each.src.buffer for each in step.body if isinstance(each, ir.Copy) and each.dst.buffer in operands}
    return [
        loop
        for loop in step.body
        if isinstance(loop, ir.Parallel) and loop.layout is None and is_static(loop) and decodes(loop)
        if len(written := ir.roots_written(loop)) == 1 and written <= operands - ir.roots_read(loop)
        if ir.THREAD not in ir.free_vars((loop,)) and all(each.scope is not ir.Scope.GLOBAL for each in written)
    ]


def _explain_several(loop: ir.Parallel) -> None:
    """Leave a remark on a loop whose iterations each still decode several weights of a fragment."""
    (tile,) = ir.roots_written(loop)
    is_smaller = math.prod(loop.dims) < math.prod(tile.dims)
    has_several = len(users(tile, loop.body)) > 1 or any(isinstance(each, ir.For) for each in loop.body)
    if tile.scope is ir.Scope.FRAGMENT and is_smaller and has_several:
        message = f"`{tile.name}` is not decoded beside the products, since an iteration stores several weights"
        fix = "loop over its elements, with one store that finds each weight's word and shift from the indices"
        remark("gemm", "no-sliced-operand", f"{message}; {fix}", loop.loc, slow=True)


@kernel_pass(needs={"simplify"}, before={"keep_tiles_packed", "keep_operands_in_registers"})
def decode_by_element(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """In a loop of products, turn a loop whose iterations each decode several weights into one over the weights."""
    loops = {loop for step in steps(kernel) for loop in _decoding_loops(step)} if has_free_steps(kernel) else set()

    def rule(stmt: ir.Stmt, place: Place) -> ir.Stmt | None:
        if not isinstance(stmt, ir.Parallel) or stmt not in loops:
            return None
        if (new := _by_element(stmt, place.facts)) is None and context.chip.has("wgmma"):
            _explain_several(stmt)
        return new

    return rewrite_kernel(kernel, rule) if loops else kernel
