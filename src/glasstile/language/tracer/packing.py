"""Stores of single elements to a global 4-bit tensor, in which two neighbours share a byte.

They are traced as stores to `Nibbles`, and become stores of bytes when the kernel closes. A loop that runs along the
last dimension takes two iterations at a time:

    for i in T.Parallel(64):        ->    for i in T.Parallel(32):
        Y[i] = f(i)                           Y_bytes[i] = f(2 * i) | f(2 * i + 1) << 4

Any other store changes its half of the byte with atomics, since another thread may be writing the other half.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeGuard

from glasstile import ir
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.diagnostics.frozen import frozen_by_identity
from glasstile.language.tracer.extents import Extent, expanded, sources
from glasstile.language.tracer.tracing import current


@frozen_by_identity
class Nibbles(ir.Buffer):
    """A view of a 4-bit tensor with an int32 for each element, whose low four bits count. `pairs` has its bytes."""

    pairs: ir.Buffer | None = None


def is_even(number: Extent) -> bool:
    return ir.as_int(Facts().simplify(expanded(ir.as_expr(number)) % 2)) == 0


def _is_nibble_store(stmt: ir.Stmt) -> TypeGuard[ir.Store]:
    return isinstance(stmt, ir.Store) and isinstance(stmt.buffer, Nibbles)


def _byte_of(store: ir.Store) -> tuple[ir.Buffer, tuple[ir.Expr, ...]]:
    assert isinstance(store.buffer, Nibbles) and store.buffer.pairs is not None
    return store.buffer.pairs, (*store.indices[:-1], store.indices[-1] // 2)


def _runs_along(store: ir.Store, var: ir.Var, loop: ir.For | ir.Parallel) -> bool:
    """Whether iterations `2n` and `2n + 1` of `var` store to one byte, and nothing else in the loop touches it."""
    *rows, last = store.indices
    start = Facts().simplify(expanded(last) - var)
    changed = ir.roots_written(loop)
    found = [sources(each, current().definitions) for each in (*rows, start)]
    inside = {each for stmt in ir.walk(loop.body) if not isinstance(stmt, ir.Let) for each in stmt.defines()}
    steady = all(variables.isdisjoint({var, *inside}) and roots.isdisjoint(changed) for variables, roots in found)
    uses = sum(effect.buffer.root is store.buffer.root for effect in ir.all_effects(loop))
    return steady and uses == 1 and is_even(start)


def _in_pairs(loop: ir.For | ir.Parallel, var: ir.Var, stores: list[ir.Store]) -> ir.Body:
    """The body of two iterations, with `var` counting the pairs."""
    lows = {store: ir.Var("low") for store in stores}

    def joined(store: ir.Store) -> ir.Store:
        buffer, indices = _byte_of(store)
        return ir.Store(buffer, indices, ir.cast(lows[store] | store.value << 4, buffer.dtype), loc=store.loc)

    first = (ir.Let(lows[each], each.value, loc=each.loc) if each in lows else each for each in loop.body)
    second = tuple(joined(each) if each in lows else each for each in loop.body)  # type: ignore[arg-type]
    return *ir.substitute(tuple(first), {var: var * 2}), *ir.substitute(ir.with_fresh_vars(second), {var: var * 2 + 1})


def _paired(loop: ir.Stmt) -> ir.Stmt:
    if not isinstance(loop, ir.For | ir.Parallel) or getattr(loop, "layout", None) or getattr(loop, "stages", 0):
        return loop
    candidates = [each for each in loop.body if _is_nibble_store(each)]
    if not candidates or any(isinstance(each, ir.Break | ir.Continue | ir.Return) for each in ir.walk(loop.body)):
        return loop
    variables, extents = ((loop.var,), (loop.extent,)) if isinstance(loop, ir.For) else (loop.vars, loop.extents)
    for axis, (var, extent) in enumerate(zip(variables, extents)):
        if is_even(extent) and (stores := [each for each in candidates if _runs_along(each, var, loop)]):
            body = _in_pairs(loop, var, stores)
            if isinstance(loop, ir.For):
                return replace(loop, extent=loop.extent // 2, body=body)
            return replace(loop, extents=(*extents[:axis], extent // 2, *extents[axis + 1 :]), body=body, vector=None)
    return loop


def _by_atomics(stmt: ir.Stmt) -> ir.Body:
    if not _is_nibble_store(stmt):
        return (stmt,)
    message = "this 4-bit store takes two atomics; an unguarded loop along the last dimension would write whole bytes"
    remark("copy", "atomic-nibbles", message, stmt.loc, slow=True)
    names = [ir.Var(f"at{axis}", index.dtype) for axis, index in enumerate(stmt.indices)]
    bits, (buffer, indices) = ir.Var("bits"), _byte_of(replace(stmt, indices=tuple(names)))
    shift = ir.cast(names[-1] % 2, ir.INT32) * 4
    return (
        *(ir.Let(name, value, loc=stmt.loc) for name, value in zip((*names, bits), (*stmt.indices, stmt.value))),
        ir.Atomic("and", buffer, indices, ir.cast(ir.as_expr(0xF0) >> shift, buffer.dtype), loc=stmt.loc),
        ir.Atomic("or", buffer, indices, ir.cast(bits << shift, buffer.dtype), loc=stmt.loc),
    )


def with_whole_bytes(body: ir.Body) -> ir.Body:
    if not any(map(_is_nibble_store, ir.walk(body))):
        return body
    return ir.rewrite(ir.rewrite(body, _paired), _by_atomics)
