"""A running sum need not cross lanes in every iteration.

Where a loop only scales row sums and adds them to each other, each thread keeps the sum of its own terms, and the
threads add theirs up once, after the loop. Scaling the parts rounds differently from scaling the whole, so that takes
the fast-math option.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import leaves_loop, overwritten, touches
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.tile_opts.reductions import Expansion
from glasstile.passes.tile_opts.tiles import parallel


def _is_sum(stmt: ir.Stmt) -> bool:
    return (
        isinstance(stmt, ir.Reduce)
        and stmt.op == "sum"
        and stmt.dst.buffer.dtype == ir.FLOAT32
        and len(stmt.dst.extents) == 1
    )


def _is_linear(expr: ir.Expr, sums: set[ir.Buffer], at: tuple[ir.Var, ...], scaling: bool) -> bool:
    match expr:
        case ir.Load(buffer, indices):
            return buffer in sums and indices == at
        case ir.Op("add", (a, b)):
            return _is_linear(a, sums, at, scaling) and _is_linear(b, sums, at, scaling)
        case ir.Op("mul", (a, b)) if scaling:
            return any(_is_linear(x, sums, at, scaling) and sums.isdisjoint(y.buffers) for x, y in ((a, b), (b, a)))
    return False


class _Deferral:
    """`sums` are the fragments that the reduction's result flows into."""

    def __init__(self, loop: ir.For, reduction: ir.Reduce, context: Context) -> None:
        self.loop, self.reduction, self.context = loop, reduction, context
        self.expansion = Expansion(reduction, context.chip.warp_size)
        self.sums = {reduction.dst.buffer}
        for stmt in ir.walk(loop.body):
            if isinstance(stmt, ir.Store) and not self.sums.isdisjoint(stmt.value.buffers):
                self.sums.add(stmt.buffer)
        ordered = [each for each in ir.buffers_in(loop.body) if each in self.sums]
        self.parts = {each: replace(self.expansion.partial, name=f"{each.name}_part") for each in ordered}
        first_use = {each: next(stmt for stmt in loop.body if each in touches(stmt)) for each in ordered}
        self.running = [each for each in ordered if each not in overwritten(first_use[each])]

    def is_possible(self, kernel: ir.Kernel) -> bool:
        rows, scaling = self.expansion.rows, self.context.options.fast_math
        for stmt in self.loop.body:
            if stmt is self.reduction or self.sums.isdisjoint(touches(stmt)):
                continue
            if not isinstance(stmt, ir.Parallel) or stmt.layout != rows:
                return False
            for each in stmt.body:
                if not isinstance(each, ir.Store) or each.buffer not in self.sums or each.indices != stmt.vars:
                    return False
                if not _is_linear(each.value, self.sums, stmt.vars, scaling):
                    return False
        inside = set(ir.walk(self.loop.body))
        outside = {
            effect.buffer for stmt in ir.walk(kernel.body) if stmt not in inside for effect in ir.own_effects(stmt)
        }
        return (
            bool(self.running and self.expansion.parts)
            and all(each.layout == rows and each.dtype == ir.FLOAT32 for each in self.sums)
            and outside.isdisjoint(self.sums.difference(self.running))
        )

    def _on_parts(self, loop: ir.Parallel) -> ir.Parallel:
        stores = tuple(each for each in loop.body if isinstance(each, ir.Store))  # which is all of them

        def body(indices: tuple[ir.Var, ...]) -> ir.Body:
            def part(expr: ir.Expr) -> ir.Expr:
                return (
                    ir.Load(self.parts[expr.buffer], indices)
                    if isinstance(expr, ir.Load) and expr.buffer in self.sums
                    else expr
                )

            moved = ir.map_exprs(ir.substitute(stores, dict(zip(loop.vars, indices))), part)
            return tuple(replace(each, buffer=self.parts[each.buffer], indices=indices) for each in moved)

        return parallel(self.expansion.layout.shape, body, loop.loc, self.expansion.layout)

    def _inside(self, stmt: ir.Stmt) -> ir.Body:
        if stmt is self.reduction:
            layout, terms, total = self.expansion.layout, self.expansion.partial, self.parts[self.reduction.dst.buffer]

            def add(at: tuple[ir.Var, ...]) -> ir.Store:
                value = ir.Load(terms, at) if self.reduction.clear else ir.Load(total, at) + ir.Load(terms, at)
                return ir.Store(total, at, value, loc=stmt.loc)

            return self.expansion.within_threads(), parallel(layout.shape, add, stmt.loc, layout)
        if isinstance(stmt, ir.Parallel) and not self.sums.isdisjoint(touches(stmt)):
            return (self._on_parts(stmt),)
        return (stmt,)

    def deferred(self) -> ir.Body:
        layout, loc = self.expansion.layout, self.reduction.loc
        before, after = [], []
        for total in self.running:
            part = self.parts[total]

            def start(at: tuple[ir.Var, ...], total: ir.Buffer = total, part: ir.Buffer = part) -> ir.Store:
                return ir.Store(part, at, ir.select(ir.eq(at[-1], 0), ir.Load(total, at[:-1]), 0), loc=loc)

            before.append(parallel(layout.shape, start, loc, layout))
            after.append(ir.Reduce("sum", ir.Region.whole(part), ir.Region.whole(total), 1, loc=loc))
        body = tuple(new for stmt in self.loop.body for new in self._inside(stmt))
        return (*before, replace(self.loop, body=body), *after)


@kernel_pass(needs={"infer_layouts"}, before={"expand_reductions"})
def defer_sums(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    def defer(loop: ir.Stmt) -> ir.Body:
        if isinstance(loop, ir.For) and not leaves_loop(loop.body):
            for stmt in filter(_is_sum, loop.body):
                assert isinstance(stmt, ir.Reduce)
                deferral = _Deferral(loop, stmt, context)
                if deferral.expansion.padded == deferral.expansion.layout and deferral.is_possible(kernel):
                    remark(
                        "defer_sum",
                        "deferred-sum",
                        "the threads add up their parts of this sum once, after the loop",
                        stmt.loc,
                    )
                    return deferral.deferred()
                why = "the loop does more than add it up, or scales it without fast math"
                remark("defer_sum", "sum-not-deferred", f"this sum crosses lanes in each iteration: {why}", stmt.loc)
        return (loop,)

    def visit(body: ir.Body) -> ir.Body:
        return tuple(new if new is not stmt else ir.map_bodies(stmt, visit) for stmt in body for new in defer(stmt))

    return replace(kernel, body=visit(kernel.body)) if context.options.defer_reductions else kernel
