"""A loop that stores an accumulator to several tensors becomes one loop for each, since each is staged by itself.

for i, j in parallel(128, 128):                 for i, j in parallel(128, 128):
  sum = total[i, j] + Bias[j]                     Before[i, j] = total[i, j] + Bias[j]
  Before[i, j] = sum                  ->        for i, j in parallel(128, 128):
  After[i, j] = max(sum, 0)                       After[i, j] = max(total[i, j] + Bias[j], 0)
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import touches, writes
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.epilogue.staging import accumulator_loops
from glasstile.passes.normalize.simplify import drop_unused_lets


def _one_loop_each(loop: ir.Parallel) -> ir.Body:
    stores = [stmt for stmt in loop.body if not isinstance(stmt, ir.Let)]
    if len(stores) < 2 or not all(isinstance(s, ir.Store) and s.buffer.scope is ir.Scope.GLOBAL for s in stores):
        return (loop,)
    bodies = [tuple(stmt for stmt in loop.body if stmt is store or stmt not in stores) for store in stores]
    parts = [replace(loop, body=drop_unused_lets(body)) for body in bodies]
    if any(not writes(part).isdisjoint(touches(*parts[at + 1 :])) for at, part in enumerate(parts)):
        return (loop,)
    return tuple(new for part in parts for new in ir.with_fresh_vars((part,)))


@kernel_pass(needs={"infer_layouts"}, before={"schedule_loops"})
def split_outputs(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give each tensor that an epilogue stores a loop of its own, so that all can leave by TMA."""
    if not (context.chip.has("tma") and context.options.tma and context.options.stage_results):
        return kernel
    split: dict[ir.Stmt, ir.Body] = {loop: _one_loop_each(loop) for loop, _ in accumulator_loops(kernel)}
    return replace(kernel, body=ir.rewrite(kernel.body, lambda stmt: split.get(stmt, stmt)))
