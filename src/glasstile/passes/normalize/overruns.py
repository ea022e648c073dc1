"""A fragment's index becomes a thread and a register, where the simulator can no longer check it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from glasstile import ir
from glasstile.analysis.dependence import leaves_loop
from glasstile.diagnostics import CompileError
from glasstile.passes.context import Context, kernel_pass

_Ends = dict[ir.Var, tuple[int, int]]  # the first and the last value of each variable that is sure to take both


def _always_evaluated(expr: ir.Expr) -> Iterator[ir.Load]:
    if isinstance(expr, ir.Load):
        yield expr
    is_lazy = isinstance(expr, ir.Op) and expr.name in ("select", "and", "or")
    for arg in expr.args[:1] if is_lazy else expr.args:
        if arg.buffers:
            yield from _always_evaluated(arg)


def _check_element(stmt: ir.Stmt, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], ends: _Ends) -> None:
    for dim, index in enumerate(indices if buffer.scope is ir.Scope.FRAGMENT else ()):
        used = [var for var in ends if var in index.vars]
        if not used or len(used) < len(index.vars):
            continue
        for corner in itertools.product(*(ends[var] for var in used)):
            try:
                value = int(ir.evaluate(index, dict(zip(used, corner))))
            except (ir.NotAnIndex, ZeroDivisionError):
                break
            if not 0 <= value < buffer.dims[dim]:
                raise CompileError(
                    "out_of_bounds",
                    f"index {value} is outside dimension {dim} of `{buffer.name}`, which has the shape {buffer.shape}",
                    stmt.loc,
                    labels=[", ".join(f"{var.name} = {at}" for var, at in zip(used, corner))],
                    fix=f"shorten the loop, guard the access, or enlarge `{buffer.name}`",
                )


def with_ends(body: ir.Body, ends: _Ends) -> Iterator[tuple[ir.Stmt, _Ends]]:
    """Yield each statement that may run, with the loops around it of which it is sure to run in every iteration."""
    for stmt in body:
        yield stmt, ends
        inner: _Ends = {}
        if isinstance(stmt, ir.For | ir.Parallel) and not leaves_loop(stmt.body):
            extents = [ir.as_int(each) for each in ((stmt.extent,) if isinstance(stmt, ir.For) else stmt.extents)]
            if any(extent is not None and extent <= 0 for extent in extents):
                continue
            if None not in extents:
                inner = ends | {var: (0, extent - 1) for var, extent in zip(ir.loop_vars(stmt), extents) if extent}
        for nested in ir.bodies(stmt):
            yield from with_ends(nested, inner)


@kernel_pass(needs={"simplify"}, before={"infer_layouts"})
def check_fragment_indices(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Refuse a loop that is sure to run past the end of a fragment."""
    for stmt, ends in with_ends(kernel.body, {}):
        for load in (each for expr in ir.expressions(stmt) if expr.buffers for each in _always_evaluated(expr)):
            _check_element(stmt, load.buffer, load.indices, ends)
        if isinstance(stmt, ir.Store):
            _check_element(stmt, stmt.buffer, stmt.indices, ends)
    return kernel
