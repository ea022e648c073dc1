"""A running sum need not cross lanes in every iteration.

Where a loop only scales row sums and adds them to each other, each thread keeps the sum of its own terms, and the
threads add theirs up once, after the loop. Scaling the parts rounds differently from scaling the whole, so that takes
the fast-math option.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import leaves_loop, overwritten, touches
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.tile_opts.reductions import ReductionSteps
from glasstile.passes.tile_opts.tiles import parallel


def _is_sum(stmt: ir.Stmt) -> bool:
    return (
        isinstance(stmt, ir.Reduce)
        and stmt.op == "sum"
        and stmt.dst.buffer.dtype == ir.FLOAT32
        and len(stmt.dst.extents) == 1
    )


def _weights(expr: ir.Expr, sums: set[ir.Buffer], at: tuple[ir.Var, ...]) -> list[ir.Expr] | None:
    """The factors and divisors of a linear combination of the sums' elements `at`. `None` if `expr` is none."""
    match expr:
        case ir.Load(buffer, indices):
            return [] if buffer in sums and indices == at else None
        case ir.Op("add" | "sub", (a, b)):
            left, right = _weights(a, sums, at), _weights(b, sums, at)
            return None if left is None or right is None else left + right
        case ir.Op("fma", (a, b, c)):
            return _weights(a * b + c, sums, at)
        case ir.Op("mul" | "div" as name, (a, b)):
            term, weight = (b, a) if name == "mul" and sums.isdisjoint(a.buffers) else (a, b)
            inner = _weights(term, sums, at)
            return [*inner, weight] if inner is not None and sums.isdisjoint(weight.buffers) else None
    return None


def _unbranched(body: ir.Body) -> Iterator[ir.Stmt]:
    """The statements of a body, and those under its branches. A branch itself comes without its arms."""
    for stmt in body:
        if isinstance(stmt, ir.If):
            yield from (replace(stmt, then=(), otherwise=()), *_unbranched(stmt.then + stmt.otherwise))
        else:
            yield stmt


def _is_carried(fragment: ir.Buffer, body: ir.Body) -> bool:
    """Whether `body` may read what the fragment held before it."""
    users = [stmt for stmt in body if fragment in touches(stmt)]
    if len(users) == 1 and isinstance(users[0], ir.If):
        return any(_is_carried(fragment, arm) for arm in ir.bodies(users[0]))
    return bool(users) and fragment not in overwritten(users[0])


class _Deferral:
    """`sums` are the fragments that the reduction's result flows into. The loop carries those that are `running`."""

    def __init__(self, loop: ir.For, reduction: ir.Reduce, context: Context) -> None:
        self.loop, self.reduction, self.context = loop, reduction, context
        self.expansion = ReductionSteps(reduction, context.chip.warp_size)
        self.sums = {reduction.dst.buffer}
        for stmt in ir.walk(loop.body):
            if isinstance(stmt, ir.Store) and not self.sums.isdisjoint(stmt.value.buffers):
                self.sums.add(stmt.buffer)
        ordered = [each for each in ir.buffers_in(loop.body) if each in self.sums]
        self.parts = {each: replace(self.expansion.partial, name=f"{each.name}_part") for each in ordered}
        self.running = [each for each in ordered if _is_carried(each, loop.body)]

    def is_possible(self, kernel: ir.Kernel) -> bool:
        rows = self.expansion.rows
        for stmt in _unbranched(self.loop.body):
            if stmt is self.reduction or self.sums.isdisjoint(touches(stmt)):
                continue
            if not isinstance(stmt, ir.Parallel) or stmt.layout != rows:
                return False
            for each in stmt.body:
                if self.sums.isdisjoint(touches(each)):
                    continue
                if not isinstance(each, ir.Store) or each.buffer not in self.sums or each.indices != stmt.vars:
                    return False
                weights = _weights(each.value, self.sums, stmt.vars)
                if weights is None or (weights and not self.context.options.fast_math):
                    return False
        inside = set(ir.walk(self.loop.body))
        outside = {
            effect.buffer for stmt in ir.walk(kernel.body) if stmt not in inside for effect in ir.own_effects(stmt)
        }
        return (
            bool(self.running and self.expansion.parts)
            and self.expansion.padded == self.expansion.layout
            and all(each.layout == rows and each.dtype == ir.FLOAT32 for each in self.sums)
            and outside.isdisjoint(self.sums.difference(self.running))
        )

    def _split(self, loop: ir.Parallel) -> tuple[ir.Body, ir.Body]:
        """What a loop does besides updating the sums, and then those updates. Their weights pass through fragments."""
        if all(not self.sums.isdisjoint(touches(each)) for each in loop.body):
            return (), loop.body
        others: list[ir.Stmt] = []
        updates: list[ir.Stmt] = []
        for stmt in loop.body:
            if not isinstance(stmt, ir.Store) or stmt.buffer not in self.sums:
                others.append(stmt)
                continue
            held: dict[ir.Expr, ir.Expr] = {}
            for weight in dict.fromkeys(_weights(stmt.value, self.sums, loop.vars) or ()):
                kept = replace(stmt.buffer, name=f"{stmt.buffer.name}_weight")
                others.append(ir.Store(kept, loop.vars, weight, loc=stmt.loc))
                held[weight] = ir.Load(kept, loop.vars)
            value = ir.rewrite_expr(stmt.value, lambda expr: expr, done=held)
            updates.append(replace(stmt, value=value))
        return (replace(loop, body=tuple(others)),), tuple(updates)

    def _on_parts(self, loop: ir.Parallel, updates: ir.Body) -> ir.Parallel:
        stores = tuple(each for each in updates if isinstance(each, ir.Store))  # which is all of them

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

    def _inside(self, body: ir.Body) -> Iterator[ir.Stmt]:
        layout, terms, total = self.expansion.layout, self.expansion.partial, self.parts[self.reduction.dst.buffer]

        def add(at: tuple[ir.Var, ...]) -> ir.Store:
            value = ir.Load(terms, at) if self.reduction.clear else ir.Load(total, at) + ir.Load(terms, at)
            return ir.Store(total, at, value, loc=self.reduction.loc)

        for stmt in body:
            if stmt is self.reduction:
                yield from (self.expansion.within_threads(), parallel(layout.shape, add, stmt.loc, layout))
            elif isinstance(stmt, ir.Parallel) and not self.sums.isdisjoint(touches(stmt)):
                others, updates = self._split(stmt)
                yield from (*others, self._on_parts(stmt, updates))
            else:
                yield ir.map_bodies(stmt, self._inside) if isinstance(stmt, ir.If) else stmt

    def deferred(self) -> tuple[ir.Body, ir.For, ir.Body]:
        """What goes before the loop, the loop, and what goes after it."""
        layout, loc = self.expansion.layout, self.reduction.loc
        before, after = [], []
        for total in self.running:
            part = self.parts[total]

            def start(at: tuple[ir.Var, ...], total: ir.Buffer = total, part: ir.Buffer = part) -> ir.Store:
                return ir.Store(part, at, ir.select(ir.eq(at[-1], 0), ir.Load(total, at[:-1]), 0), loc=loc)

            before.append(parallel(layout.shape, start, loc, layout))
            after.append(ir.Reduce("sum", ir.Region.whole(part), ir.Region.whole(total), 1, loc=loc))
        return tuple(before), replace(self.loop, body=tuple(self._inside(self.loop.body))), tuple(after)


@kernel_pass(needs={"infer_layouts"}, before={"expand_reductions"})
def defer_sums(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Keep each thread's part of a running sum in that thread until the loop ends."""

    def defer(loop: ir.Stmt) -> ir.Body:
        before: ir.Body = ()
        after: ir.Body = ()
        if not isinstance(loop, ir.For) or leaves_loop(loop.body):
            return (loop,)
        written = loop
        for stmt in filter(_is_sum, _unbranched(written.body)):
            assert isinstance(stmt, ir.Reduce)
            deferral = _Deferral(written, stmt, context)
            if deferral.is_possible(kernel) and deferral.sums <= touches(*loop.body):
                message = "the threads add up their parts of this sum once, after the loop"
                remark("defer_sum", "deferred-sum", message, stmt.loc)
                start, loop, finish = _Deferral(loop, stmt, context).deferred()
                before, after = before + start, after + finish
            else:
                why = "the loop does more than add it up, or scales it without fast math"
                remark("defer_sum", "sum-not-deferred", f"this sum crosses lanes in each iteration: {why}", stmt.loc)
        return (*before, loop, *after)

    def visit(body: ir.Body) -> ir.Body:
        return tuple(new if new is not stmt else ir.map_bodies(stmt, visit) for stmt in body for new in defer(stmt))

    return replace(kernel, body=visit(kernel.body)) if context.options.defer_reductions else kernel
