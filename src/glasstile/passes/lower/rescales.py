"""A running softmax rescales its output in every step, but by exactly 1 unless a row's maximum has grown.

    mix[i, j] *= shrink[i]    ->    mix[i, j] = select(shrink[i] != 1, mix[i, j] * shrink[i], mix[i, j])

That changes no result, and `row_branches` makes a branch of it. In step n of random scores, a maximum grows with a
chance of 1 / n, so the later steps of a long loop are mostly spared a multiplication for each element.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.lower.row_branches import LEAST_SLOTS
from glasstile.passes.normalize.simplify import without_names

_LEAST_TRIPS = 12  # in fewer, one of the 8 rows that share a branch has a new maximum in most steps
_EXPONENTIALS = ("exp", "exp2", "exp10")


class _Sources:
    """What a loop computes its values from, whatever their order and their indices."""

    def __init__(self, loop: ir.For) -> None:
        self.values: dict[ir.Buffer | ir.Var, list[ir.Expr]] = {}
        for stmt in ir.walk(loop.body):
            if isinstance(stmt, ir.Store | ir.Let):
                target = stmt.buffer.root if isinstance(stmt, ir.Store) else stmt.var
                self.values.setdefault(target, []).append(stmt.value)

    def _behind(self, expr: ir.Expr) -> list[ir.Expr]:
        if isinstance(expr, ir.Load):
            return self.values.get(expr.buffer.root, [])
        return self.values.get(expr, []) if isinstance(expr, ir.Var) else list(expr.args)

    def _follows_a_maximum(self, expr: ir.Expr) -> bool:
        found = [expr]
        for each in found:
            found += [source for source in self._behind(each) if source.dtype.is_float and source not in found]
        return any(isinstance(each, ir.Op) and each.name == "max" for each in found)

    def is_often_one(self, factor: ir.Expr, seen: frozenset[ir.Expr] = frozenset()) -> bool:
        """Whether it is the exponential of a difference of maxima, or a copy of one."""
        if isinstance(factor, ir.Op) and factor.name.removeprefix("fast_") in _EXPONENTIALS:
            return self._follows_a_maximum(factor)
        if factor in seen or (isinstance(factor, ir.Op) and factor.name not in ("cast", "select")):
            return False
        return any(self.is_often_one(each, seen | {factor}) for each in self._behind(factor))


def _where_it_changes(loop: ir.Parallel, sums: set[ir.Buffer], sources: _Sources) -> ir.Parallel | None:
    match without_names(loop):
        case (ir.Store(buffer, indices, ir.Op("mul" | "div" as name, (a, b)) as value) as store,) if buffer in sums:
            old = ir.Load(buffer, indices)
        case _:
            return None
    if old is not a and (old is not b or name == "div"):
        return None
    factor = b if old is a else a
    shared_by = [slots for var, slots in zip(loop.vars, loop.layout.slot_shape) if var not in factor.vars]
    if max(shared_by, default=1) < LEAST_SLOTS or buffer in factor.buffers or not sources.is_often_one(factor):
        return None
    message = f"a row of `{buffer.name}` is rescaled only in a step in which its maximum has grown"
    remark("rows", "rescales-skipped", message, store.loc)
    return replace(loop, body=(replace(store, value=ir.select(ir.ne(factor, 1), value, old)),))


@kernel_pass(needs={"schedule_loops"}, before={"lower_to_threads"})
def skip_rescales(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Rescale a row of a running softmax's output only where the factor is not 1."""
    products = (stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Gemm))
    sums = {stmt.c.buffer for stmt in products if stmt.plan.kind == "wgmma"}
    if not (sums and context.options.skip_rescales and context.options.skip_rows):
        return kernel

    def rule(stmt: ir.Stmt, place: Place) -> ir.Parallel | None:
        loops = [each for each in place.parents if isinstance(each, ir.For) and not each.over_blocks]
        if not isinstance(stmt, ir.Parallel) or sums.isdisjoint(ir.roots_written(stmt)) or not loops:
            return None
        if all(place.facts.bounds(each.extent)[1] < _LEAST_TRIPS for each in loops):
            return None
        return _where_it_changes(stmt, sums, _Sources(loops[0]))

    return rewrite_kernel(kernel, rule)
