"""A gather of an image's patches, as a convolution makes it, becomes one copy for TMA's im2col mode.

    for i, j in parallel(128, 64):                  with p = row * 128 + i
        tile[i, j] = X[p // 3136, p // 56 % 56 + k // 3 - 1, p % 56 + k % 3 - 1, j]

    ->  copy(X[row * 128 :+ 128, k // 3, k % 3, 0 :+ 64], tile, window=Window((56, 56), (1, 1), (-1, -1)))

It goes by what the indices compute, so `T.im2col` and a loop written by hand are alike to it. Each spatial index
must be a sum of a position and a tap, and the positions of consecutive rows must count through the output in order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

from glasstile import ir
from glasstile.analysis.dependence import covers
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.lower.tma import why_not_tma
from glasstile.passes.normalize.simplify import inline_lets
from glasstile.passes.schedule.loads.channels import find_producer_loads, governing_loop
from glasstile.passes.schedule.model.uses import as_gather

_RANKS = (3, 4, 5)  # the batch, one to three spatial dimensions, and the channels
_MOST_VARIABLES = 5  # whose roles are tried
_MOST_POSITIONS = 1 << 31


class _Axis(NamedTuple):
    """A spatial index, as `position * stride + lower + tap`, where the position is less than `outputs`."""

    position: ir.Expr
    outputs: int
    stride: int
    lower: int
    tap: ir.Expr


def _axis(index: ir.Expr, moving: Collection[ir.Var], facts: Facts) -> _Axis | None:
    """The terms with one of the `moving` variables make up the position, and the others the tap."""
    scaled, rest = facts.poly(index).split(lambda atoms, _: any(not atom.vars.isdisjoint(moving) for atom in atoms))
    stride = math.gcd(*scaled.terms.values()) or 1
    position, offset = scaled.divmod(stride)[0].to_expr(), rest.to_expr()
    (first, last), (lower, _) = facts.bounds(position), facts.bounds(offset)
    if first < 0 or last >= _MOST_POSITIONS or lower <= -_MOST_POSITIONS:
        return None
    return _Axis(position, int(last) + 1, stride, int(lower), facts.simplify(offset - int(lower)))


def _undivided(index: ir.Expr) -> tuple[ir.Expr, int]:
    """Return `(a, c)` for an index `a // c`, where `c` may be 1."""
    match index:
        case ir.Op("floordiv", (numerator, ir.Const(divisor))) if divisor > 0:
            return numerator, int(divisor)
    return index, 1


def _within(index: ir.Expr, size: ir.Expr | int) -> ir.Expr:
    """`0 <= index < size`, and what that says of a numerator, such as the number of a pixel."""
    numerator, divisor = _undivided(index)
    inside = (index >= 0) & (index < size)
    fits = index.dtype == ir.INT32 and isinstance(size, int) and size * divisor < _MOST_POSITIONS
    return inside & (numerator < size * divisor) if fits else inside


def _unwrapped(value: ir.Expr, facts: Facts) -> ir.Expr:
    """In a dynamic batch, the `pixel` of `pixel % width` may seem to wrap. As part of the image's index, it may not."""
    pixels = [_undivided(load.indices[0])[0] for load in ir.loads(value) if load.indices]

    def rule(expr: ir.Expr) -> ir.Expr:
        match expr:
            case ir.Op("wrapped", (inner,)):
                bounds = (each for each in pixels if each.dtype == inner.dtype)
                return inner if any(facts.prove((inner >= 0) & (inner <= each)) for each in bounds) else expr
        return expr

    return ir.rewrite_expr(value, rule)


def _resembles_patches(stmt: ir.Parallel) -> bool:
    """Whether it fills a tile from an image, with rows that are spread over several of the image's dimensions."""
    body = inline_lets(stmt.body, frozenset())
    loads = ir.loads(*(expr for each in ir.walk(body) for expr in ir.expressions(each)))
    return any(root.scope is ir.Scope.SHARED for root in ir.roots_written(stmt)) and any(
        load.buffer.scope is ir.Scope.GLOBAL
        and len(load.indices) in _RANKS
        and not any(index.buffers for index in load.indices)
        and any(sum(var in index.vars for index in load.indices[:-1]) > 1 for var in stmt.vars[:1])
        for load in loads
    )


def _plain_load(value: ir.Expr, facts: Facts) -> ir.Load | None:
    """The load that gives the value, also behind a test that only repeats the tensor's own zeros past its edges."""
    match value:
        case ir.Load():
            return value
        case ir.Op("select", (condition, ir.Load(buffer, indices) as load, zero)) if zero is ir.Const(0, zero.dtype):
            inside = ir.all_of([_within(index, size) for index, size in zip(indices, buffer.shape)])
            return load if facts.given(inside).prove(condition) else None
    return None


def _as_patches(stmt: ir.Parallel, facts: Facts) -> ir.Copy | None:
    if (gather := as_gather(stmt)) is None or len(gather.vars) != 2:
        return None
    (store,), (row, column), facts = gather.body, gather.vars, facts.inside(gather)
    assert isinstance(store, ir.Store)
    load = _plain_load(_unwrapped(store.value, facts), facts)
    if load is None or len(load.indices) not in _RANKS or store.indices != gather.vars or not covers(gather, store):
        return None
    if any(index.buffers or index.dtype != ir.INT32 for index in load.indices):
        return None
    item, *spatial, channel = map(facts.simplify, load.indices)
    first_channel = facts.simplify(channel - column)
    others = list(dict.fromkeys(e for e in ir.subexpressions(*spatial) if isinstance(e, ir.Var) and e is not row))
    if column in others or len(others) > _MOST_VARIABLES:
        return None
    for moving in (each for count in range(len(others) + 1) for each in itertools.combinations(others, count)):
        axes = [axis for index in spatial if (axis := _axis(index, (row, *moving), facts)) is not None]
        if len(axes) < len(spatial):
            continue
        pixel = item
        for axis in axes:
            pixel = pixel * axis.outputs + axis.position
        origin = (facts.simplify(pixel - row), *(axis.tap for axis in axes), first_channel)
        in_range = facts.prove(item >= 0) and all(each.dtype == ir.INT32 for each in origin)
        if in_range and all(each.vars.isdisjoint(gather.vars) for each in origin):
            window = ir.Window(*(tuple(each) for each in zip(*((a.outputs, a.stride, a.lower) for a in axes))))
            source = ir.Region(load.buffer, origin, (gather.extents[0], *[1] * len(axes), gather.extents[1]))
            return ir.Copy(source, ir.Region.whole(store.buffer), window=window, loc=stmt.loc)
    return None


@kernel_pass(needs={"expand_reductions"}, before={"schedule_loops"})
def load_patches_by_tma(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give each gather of an image's patches in a pipelined loop to TMA's im2col mode, if a producer can make it."""
    if not (context.options.tma_im2col and context.chip.has("wgmma")):
        return kernel
    made: list[ir.Copy] = []

    def rule(stmt: ir.Stmt, place: Place) -> ir.Stmt | None:
        if not isinstance(stmt, ir.Parallel):
            return None
        loop = governing_loop(place.parents)
        if loop is None or not loop.stages:
            return stmt
        if (copy := _as_patches(stmt, place.facts)) is None:
            if _resembles_patches(stmt):
                fix = "use `T.im2col`, or one plain load with `//` and `%`, which gives zeros past the edges"
                remark("tma", "no-im2col", f"TMA sees no patches of an image in this gather; {fix}", stmt.loc)
            return stmt
        if (obstacle := why_not_tma(copy, place.facts, context)) is not None:
            remark("tma", "no-im2col", f"TMA cannot gather these patches: {obstacle}", stmt.loc, slow=True)
            return stmt
        made.append(copy)
        return copy

    result = rewrite_kernel(kernel, rule)
    if not made or not {copy.dst.buffer.root for copy in made} <= set(find_producer_loads(result, True, context).roots):
        return kernel
    for copy in made:
        remark("tma", "im2col", f"TMA gathers the patches of `{copy.src.buffer.name}`, in its im2col mode", copy.loc)
    return result
