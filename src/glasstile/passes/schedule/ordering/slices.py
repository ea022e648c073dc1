"""A product's register operand is computed a slice of k at a time, each beside the product of the slice before.

    w = convert(packed)                w_even = convert(packed[:, :64]);  gemm(w_even, a[:, :64], total)
    gemm(w, a, total)         ->       w_odd = convert(packed[:, 64:]);   gemm(w_odd, a[:, 64:], total)

As written, the tensor cores idle while the threads convert, since wgmma reads its registers until it completes. With
two slices in turn, one product is always in flight, also from one iteration into the next. This is the main loop of
CUTLASS's mixed-input products.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import covers, depends, is_pinned, users
from glasstile.analysis.registers import registers_of
from glasstile.diagnostics import remark
from glasstile.passes.gemm.operands import Operand
from glasstile.passes.gemm.plan import MmaPlan, Tiling

_REGISTERS = 16  # of one slice, where the operand is large enough
_MOST_SLICES = 8


def _filling(body: ir.Body, product: ir.Gemm, held: ir.Buffer, kernel: ir.Kernel) -> ir.Parallel | None:
    """Return the loop that computes `held` for the product alone, if it can move down to it."""
    before = body[: body.index(product)]
    fill = next((stmt for stmt in reversed(before) if held in ir.roots_written(stmt)), None)
    if not isinstance(fill, ir.Parallel) or fill.layout != held.layout or is_pinned(fill):
        return None
    *named, store = fill.body
    if not isinstance(store, ir.Store) or (store.buffer, store.indices) != (held, fill.vars) or not covers(fill, store):
        return None
    alone = len(users(held, kernel.body)) == 2 and ir.roots_read(fill).isdisjoint((held, product.c.buffer))
    # After a barrier or an arrival, other threads may overwrite what it reads.
    stays = any(is_pinned(each) or depends(each, fill) for each in before[before.index(fill) + 1 :])
    return fill if alone and not stays and all(isinstance(each, ir.Let) for each in named) else None


def _count(held: ir.Buffer, steps: int) -> int:
    """Return into how many slices `steps` instructions along k are cut. It is even, or else 1."""
    counts = [each for each in range(2, _MOST_SLICES + 1, 2) if steps % each == 0]
    return next((each for each in counts if registers_of(held) <= each * _REGISTERS), max(counts, default=1))


def _along_k(operand: Operand, start: int, depth: int) -> ir.Region:
    *leading, rows, columns = operand.region.extents
    extents = (*leading, rows, depth) if operand.k_major else (*leading, depth, columns)
    return replace(operand.region, origin=operand.at(0, start), extents=extents)


def _sliced(fill: ir.Parallel, product: ir.Gemm, count: int) -> ir.Body:
    whole: Tiling = product.plan.tiling
    (held, shared), depth = Operand.both(product, whole.swapped), whole.mnk[2] // count
    tiling = replace(whole, mnk=(*whole.mnk[:2], depth))
    layout, plan, k = tiling.operand(0, depth), MmaPlan.tiled(tiling, True, False), fill.vars[1]
    names = (f"{held.buffer.name}_{each}" for each in ("even", "odd"))
    parts = [replace(held.buffer, name=name, shape=layout.shape, layout=layout) for name in names]
    steps: list[ir.Stmt] = []
    for number in range(count):
        part = parts[number % 2]
        *named, store = ir.substitute(fill.body, {k: k + number * depth})
        assert isinstance(store, ir.Store)
        body = (*named, replace(store, buffer=part, indices=fill.vars))
        steps += ir.with_fresh_vars((replace(fill, extents=layout.shape, body=body, layout=layout),))
        first, second = ir.Region.whole(part), _along_k(shared, number * depth, depth)
        a, b = (second, first) if whole.swapped else (first, second)
        steps.append(replace(product, a=a, b=b, clear=ir.FALSE if number else product.clear, plan=plan))
    return tuple(steps)


def with_sliced_operand(body: ir.Body, kernel: ir.Kernel) -> ir.Body:
    """Return a loop's body with the operand of its only product in slices. Several products cover for each other."""
    match [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Gemm)]:
        case [product] if product in body and product.plan.kind == "wgmma" and (product.plan.a or product.plan.b):
            held = Operand.both(product, product.plan.swapped)[0].buffer
        case _:
            return body
    count = _count(held, product.mnk[2] // product.plan.tiling.atom.mnk[2])
    if count == 1 or (fill := _filling(body, product, held, kernel)) is None:
        return body
    message = f"`{held.name}` is computed in {count} slices, each beside the product of the one before"
    remark("overlap", "sliced-operand", message, fill.loc)
    replaced: dict[ir.Stmt, ir.Body] = {fill: (), product: _sliced(fill, product, count)}
    return tuple(each for stmt in body for each in replaced.get(stmt, (stmt,)))
