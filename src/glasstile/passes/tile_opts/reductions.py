"""A reduction follows the digits of its dimension.

Slot digits become a loop in each thread. Lane digits that are powers of two become shuffles. Any other thread digit
goes through shared memory. The steps are ordinary parallel loops, so they get their barriers like any others.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from glasstile import ir
from glasstile.isa.warp import Shuffle
from glasstile.layout import Digit, Layout, thread
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.tile_opts.tiles import parallel, temporary

_MAX_UNROLLED = 32
_TREE_TERMS = 4


def combine(stmt: ir.Reduce, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Return two partial results of a reduction, combined."""
    name = ir.COMBINERS[stmt.op]
    if a.dtype == ir.BOOL:
        name = {"add": "or", "max": "or", "min": "and"}.get(name, name)
    if stmt.nan_propagate and a.dtype.is_float:
        return ir.select(ir.op("isnan", a) | ir.op("isnan", b), a + b, ir.op(name, a, b))
    return ir.op(name, a, b)


def as_term(stmt: ir.Reduce, element: ir.Expr) -> ir.Expr:
    """Return what an element of the source contributes to a reduction."""
    value = ir.cast(element, stmt.dst.buffer.dtype)
    return ir.op("abs", value) if stmt.op.startswith("abs") and value.dtype.kind in ("float", "int") else value


def _split_lanes(digits: list[Digit], layout: Layout, warp_size: int) -> list[tuple[Digit, bool]]:
    """Return the thread digits, cut where a shuffle stops reaching, each with whether it does."""
    whole_warps = layout.first % warp_size == 0 and layout.threads % warp_size == 0
    parts = []
    for extent, step in digits:
        assert step is not None
        lanes = math.gcd(extent, warp_size // step) if whole_warps and warp_size % step == 0 else 1
        parts += [(thread(extent // lanes, step * lanes), False), (thread(lanes, step), True)]
    return [part for part in parts if part[0].extent > 1]


class ReductionSteps:
    """`partial` has one more dimension than the result: the threads that share the work of one element."""

    def __init__(self, stmt: ir.Reduce, warp_size: int) -> None:
        self.stmt, self.loc = stmt, stmt.loc
        self.src, self.dst = stmt.src.buffer, stmt.dst.buffer
        source: Layout = self.src.layout
        self.kept = [axis for axis, extent in enumerate(source.shape) if axis != stmt.dim and extent != 1]
        self.rows = source.select(self.kept)
        self.parts = _split_lanes([each for each in source.dims[stmt.dim] if each.step], source, warp_size)
        sharers = [digit for digit, _ in self.parts]
        shape = (*self.rows.shape, math.prod(each.extent for each in sharers))
        self.layout = Layout(shape, [*self.rows.dims, sharers], source.threads, source.first)
        self.padded = self.layout.with_shape(self.layout.padded_shape)  # shuffles need whole warps, padding or not
        self.partial = temporary(self.dst, "partial", ir.Scope.FRAGMENT, self.padded.shape, self.padded)

    def _term(self, at: tuple[ir.Expr, ...], step: ir.Expr) -> ir.Expr:
        """Return the element in a thread's `step`th slot along the dimension."""
        source, dim = self.src.layout, self.stmt.dim
        digits = source.dims[dim]
        by_slot = iter(ir.unravel(step, [each.extent for each in digits if not each.step]))
        by_thread = iter(ir.unravel(at[-1], [each.extent for each in digits if each.step]))
        index: ir.Expr = ir.ZERO
        for digit in digits:
            index = index * digit.extent + next(by_thread if digit.step else by_slot)
        along = {**dict(zip(self.kept, at)), dim: index}
        value = as_term(self.stmt, ir.Load(self.src, [along.get(axis, 0) for axis in range(len(source.shape))]))
        if source.padded_shape[dim] == source.shape[dim]:
            return value
        return ir.select(index < source.shape[dim], value, ir.identity(self.stmt.op, value.dtype))

    def _accumulate(self, buffer: ir.Buffer, at: tuple[ir.Expr, ...], value: ir.Expr) -> ir.Store:
        return ir.Store(buffer, at, combine(self.stmt, ir.Load(buffer, at), value), loc=self.loc)

    def _tree(self, at: tuple[ir.Expr, ...], start: ir.Expr, count: int) -> ir.Expr:
        if count == 1:
            return self._term(at, start)
        return combine(self.stmt, self._tree(at, start, count // 2), self._tree(at, start + count // 2, count // 2))

    def within_threads(self) -> ir.Parallel:
        """Return the loop in which each thread reduces its own terms.

        It takes a few at a time, as a tree: one long chain would leave it waiting for each result.
        """
        terms = self.src.layout.slot_shape[self.stmt.dim]
        together = math.gcd(terms, _TREE_TERMS)

        def element(at: tuple[ir.Var, ...]) -> ir.Body:
            step, steps = ir.Var("r"), terms // together - 1
            update = self._accumulate(self.partial, at, self._tree(at, (step + 1) * together, together))
            rest = ir.For(step, ir.Const(steps), (update,), ir.LoopKind.UNROLLED, loc=self.loc)
            return (ir.Store(self.partial, at, self._tree(at, ir.ZERO, together), loc=self.loc), rest)[
                : 1 + bool(steps)
            ]

        return parallel(self.layout.shape, element, self.loc, self.layout)

    def _across_lanes(self) -> ir.Body:
        distances = [
            (digit.step or 0) << bit
            for digit, by_shuffle in self.parts
            if by_shuffle
            for bit in range(digit.extent.bit_length() - 1)
        ]

        def exchange(distance: int, at: tuple[ir.Var, ...]) -> ir.Body:
            other, mine = ir.Var("other", self.dst.dtype), ir.Load(self.partial, at)
            shuffle = ir.Call(Shuffle("xor"), (mine, ir.Const(distance)), (other,), loc=self.loc)
            return shuffle, self._accumulate(self.partial, at, other)

        return tuple(parallel(self.padded.shape, partial(exchange, each), self.loc, self.padded) for each in distances)

    def _finish(self, at: tuple[ir.Expr, ...], value: ir.Expr, first: bool = True) -> ir.Store:
        indices = self.stmt.dst.at(at)
        if first and self.stmt.clear:
            if value.dtype.is_float and "sum" not in self.stmt.op and not self.stmt.nan_propagate:
                value = combine(self.stmt, value, ir.identity(self.stmt.op, value.dtype))  # if every term is a NaN
            return ir.Store(self.dst, indices, value, loc=self.loc)
        return self._accumulate(self.dst, indices, value)

    def across_threads(self) -> ir.Body:
        count = math.prod(digit.extent for digit, by_shuffle in self.parts if not by_shuffle)
        if count == 1:
            # The shuffles leave the same value in every lane, so each replica of the result has it at hand.
            finish = parallel(
                self.rows.shape, lambda at: self._finish(at, ir.Load(self.partial, (*at, 0))), self.loc, self.rows
            )
            return (*self._across_lanes(), finish)
        scratch = temporary(self.dst, "partials", ir.Scope.SHARED, (count, *self.rows.shape))

        def publish(at: tuple[ir.Var, ...]) -> ir.Stmt:
            position, leads = ir.ZERO + 0, []
            for (digit, by_shuffle), value in zip(self.parts, ir.unravel(at[-1], [d.extent for d, _ in self.parts])):
                if by_shuffle:
                    leads.append(ir.eq(value, 0))
                else:
                    position = position * digit.extent + value
            store = ir.Store(scratch, (position, *at[:-1]), ir.Load(self.partial, at), loc=self.loc)
            return ir.If(ir.all_of(leads), (store,), loc=self.loc) if leads else store

        def gather(at: tuple[ir.Var, ...]) -> ir.Body:
            step = ir.Var("r")
            kind = ir.LoopKind.UNROLLED if count <= _MAX_UNROLLED else ir.LoopKind.SERIAL
            update = self._finish(at, ir.Load(scratch, (step + 1, *at)), first=False)
            return self._finish(at, ir.Load(scratch, (0, *at))), ir.For(
                step, ir.Const(count - 1), (update,), kind, loc=self.loc
            )

        return (
            *self._across_lanes(),
            parallel(self.layout.shape, publish, self.loc, self.layout),
            parallel(self.rows.shape, gather, self.loc, self.rows),
        )


@kernel_pass(needs={"infer_layouts"})
def expand_reductions(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Replace each reduction by a loop in each thread, shuffles within warps, and shared memory between warps."""

    def expand(stmt: ir.Stmt) -> ir.Body:
        if not isinstance(stmt, ir.Reduce):
            return (stmt,)
        expansion = ReductionSteps(stmt, context.chip.warp_size)
        return expansion.within_threads(), *expansion.across_threads()

    return replace(kernel, body=ir.rewrite(kernel.body, expand))
