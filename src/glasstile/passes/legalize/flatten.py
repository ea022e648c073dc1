"""Guard the accesses to global tensors, and turn every index into one offset into storage."""

from __future__ import annotations

import math
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import in_bounds, is_guarded
from glasstile.arith import Facts
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.simplify import drop_unused_lets, simplify_body

_MAX_UNROLLED = 128  # trips of a loop that must be unrolled to keep an array in registers


def _span(buffer: ir.Buffer) -> ir.Expr | int:
    """The elements from the first to the last of a root's storage, counted in the buffer's type."""
    root = buffer.root
    if root.layout is not None and root.scope is not ir.Scope.LOCAL:
        size = root.layout.size
    elif all(isinstance(each, int) for each in (*root.shape, *root.steps)):
        size = 1 + sum((extent - 1) * abs(step) for extent, step in zip(root.shape, root.steps))
    else:
        wide = [[ir.cast(ir.as_expr(each), ir.INT64) for each in part] for part in (root.shape, root.strides or ())]
        size = sum((a - 1) * b for a, b in zip(*wide)) + 1 if root.strides else math.prod(wide[0])
    return size * root.dtype.bytes // buffer.dtype.bytes


class _Flattener:
    def __init__(self) -> None:
        self.views: dict[tuple[ir.Buffer, ir.DType], ir.Buffer] = {}

    def view(self, buffer: ir.Buffer) -> ir.Buffer:
        key = buffer.root, buffer.dtype
        if key not in self.views:
            self.views[key] = ir.Buffer(
                buffer.root.name,
                buffer.dtype,
                (_span(buffer),),
                buffer.scope,
                base=buffer.root,
                physical=True,
                loc=buffer.loc,
            )
        return self.views[key]

    def element(
        self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], facts: Facts, checked: bool
    ) -> tuple[ir.Buffer, tuple[ir.Expr, ...]]:
        if buffer.scope is ir.Scope.LOCAL and not indices:
            return buffer, ()
        flat = self.view(buffer)
        if buffer.physical:
            return flat, (facts.simplify(indices[0]),)
        narrow = isinstance(flat.shape[0], int) and flat.shape[0] < 1 << 31
        dtype = ir.INT32 if narrow else ir.INT64
        if not narrow:  # products of sizes need the width too
            widened = tuple(each if isinstance(each, int) else ir.cast(each, dtype) for each in buffer.shape)
            buffer = replace(buffer, shape=widened, base=buffer.base)
        indices = tuple(ir.cast(index, dtype) for index in indices)
        if checked and buffer.scope is not ir.Scope.GLOBAL:
            tests = in_bounds(buffer, indices)
            indices = tuple(
                index
                if facts.prove(tests[2 * dim] & tests[2 * dim + 1])
                else ir.Bounded(facts.simplify(index), buffer, dim)
                for dim, index in enumerate(indices)
            )
        return flat, (facts.simplify(ir.cast(ir.as_expr(buffer.offset(indices)), dtype)),)

    def guard(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], facts: Facts) -> ir.Expr:
        return facts.simplify(ir.all_of(in_bounds(buffer, indices))) if is_guarded(buffer) else ir.TRUE

    def expr(self, expr: ir.Expr, facts: Facts) -> ir.Expr:
        if not expr.buffers:
            return expr
        if isinstance(expr, ir.Op) and expr.name == "select":
            condition, then, otherwise = expr.args
            arms = [
                self.expr(arm, facts.given(when)) if arm.buffers else arm
                for arm, when in ((then, condition), (otherwise, ~condition))
            ]
            return ir.select(self.expr(condition, facts), *arms)
        args = tuple(self.expr(arg, facts) for arg in expr.args)
        if isinstance(expr, ir.Registers):
            return ir.Registers(self.view(expr.buffer), args[0], expr.offsets)
        if isinstance(expr, ir.Address):
            return ir.Address(*self.element(expr.buffer, args, facts, True))
        if isinstance(expr, ir.Load):
            present = self.guard(expr.buffer, args, facts)
            return ir.select(present, ir.Load(*self.element(expr.buffer, args, facts, True)), _safe_value(expr.buffer))
        return expr.with_args(args)

    def statement(self, stmt: ir.Stmt, facts: Facts) -> ir.Body:
        stmt = ir.map_operands(stmt, lambda expr: self.expr(expr, facts))
        if not isinstance(stmt, ir.Store | ir.Atomic):
            return (stmt,)
        present, safe = self.guard(stmt.buffer, stmt.indices, facts), _safe_value(stmt.buffer)
        buffer, indices = self.element(stmt.buffer, stmt.indices, facts, True)
        stmt = replace(stmt, buffer=buffer, indices=indices)
        if present is ir.TRUE:
            return (stmt,)
        if isinstance(stmt, ir.Store) or stmt.result is None:
            return (ir.If(present, (stmt,), loc=stmt.loc),)
        old, kept = ir.Var(stmt.result.name, safe.dtype), ir.Buffer(stmt.result.name, safe.dtype, (), ir.Scope.LOCAL)
        taken = replace(stmt, result=old), ir.Store(kept, (), old, loc=stmt.loc)
        choice = ir.If(present, taken, (ir.Store(kept, (), safe, loc=stmt.loc),), loc=stmt.loc)
        return choice, ir.Let(stmt.result, ir.Load(kept), loc=stmt.loc)

    def body(self, body: ir.Body, facts: Facts) -> ir.Body:
        result: list[ir.Stmt] = []
        for stmt in body:
            nested = [
                inner and self.body(inner, facts.inside(stmt, branch)) for branch, inner in enumerate(ir.bodies(stmt))
            ]
            result += self.statement(ir.with_bodies(stmt, nested), facts)
            facts = facts.after(stmt)
        return tuple(result)


def _safe_value(buffer: ir.Buffer) -> ir.Expr:
    return ir.Const(0, buffer.dtype) if buffer.safe_value is None else buffer.safe_value


@kernel_pass(needs={"lower_to_threads"})
def flatten(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Offsets are 64 bits wide unless the tensor is known to be small."""
    return replace(kernel, body=_Flattener().body(kernel.body, Facts.of(kernel)))


def _unroll_for_registers(stmt: ir.Stmt) -> ir.Stmt:
    """An array indexed by a run-time value would live in memory."""
    if (
        isinstance(stmt, ir.For)
        and stmt.kind is ir.LoopKind.SERIAL
        and (ir.as_int(stmt.extent) or _MAX_UNROLLED + 1) <= _MAX_UNROLLED
    ):
        local = (effect for effect in ir.all_effects(stmt) if effect.buffer.scope is ir.Scope.LOCAL)
        if any(stmt.var in index.vars and not index.buffers for effect in local for index in effect.origin or ()):
            return replace(stmt, kind=ir.LoopKind.UNROLLED)
    return stmt


@kernel_pass(needs={"flatten"})
def clean_up(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Simplify the flat offsets, drop the names that nothing uses, and unroll the loops that index local arrays."""
    body = drop_unused_lets(simplify_body(kernel.body, Facts.of(kernel)))
    return replace(kernel, body=ir.rewrite(body, _unroll_for_registers))
