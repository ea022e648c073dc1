"""Fix which thread runs each iteration of a parallel loop, where the program's result shows it."""

from __future__ import annotations

import math

from glasstile import ir
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.analysis.private_state import draws_from_threads_stream, loops_that_show_their_threads
from glasstile.diagnostics import remark
from glasstile.layout import Layout, thread
from glasstile.passes.context import Context, kernel_pass


@kernel_pass(before={"simplify"})
def assign_round_robin(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give iteration `n` to thread `n % threads`, as "sim" does, if another choice would change the result.

    It would if each thread stores what its iterations left, or if they draw from the thread's random numbers.

    for i in Parallel(1024):            for t in Parallel(128):  # on thread t
        total += A[i]           ->          for turn in range(8):
    Y[thread] = total                           total += A[turn * 128 + t]
    """

    def rule(stmt: ir.Stmt, place: Place) -> ir.Stmt | None:
        if not isinstance(stmt, ir.Parallel):
            return None
        if roots := shown.get(stmt):
            names = ", ".join(sorted(f"`{root.name}`" for root in roots))
            why = f"a tensor gets each thread's own {names}, which depends on the iterations that the thread runs"
            fix = "combine the threads' values with a reduction or an atomic"
        elif draws_from_threads_stream(stmt):
            why = "this loop draws from each thread's random numbers"
            fix = "give each iteration a stream of its own, with `T.rng_init(seed, index)` in the loop"
        else:
            return None
        message = (
            f"{why}, so the threads take one iteration each in turn and make no wide accesses; to allow those, {fix}"
        )
        remark("layout", "round-robin-loop", message, stmt.loc, slow=True)
        first, count = place.group
        extents = [ir.maximum(ir.as_expr(each), 0) for each in stmt.extents]
        total = ir.as_expr(math.prod(extents))
        lane, turn = ir.Var("lane"), ir.Var("turn", total.dtype)
        number = turn * count + lane
        names_of_indices = (
            ir.Let(var, ir.cast(index, var.dtype), loc=stmt.loc)
            for var, index in zip(stmt.vars, ir.unravel(number, extents))
        )
        iteration = ir.If(number < total, (*names_of_indices, *stmt.body), loc=stmt.loc)
        turns = ir.For(turn, ir.ceildiv(total, count), (iteration,), loc=stmt.loc)
        return ir.Parallel(
            (lane,), (count,), (turns,), Layout((count,), [[thread(count, 1)]], count, first), loc=stmt.loc
        )

    if not any(buffer.scope is ir.Scope.LOCAL for buffer in kernel.buffers):
        return kernel
    shown = loops_that_show_their_threads(kernel)
    return rewrite_kernel(kernel, rule)
