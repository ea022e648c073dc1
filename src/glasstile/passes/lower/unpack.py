"""A bfloat16 is the upper half of a float32, so each half of a register of two widens in one instruction."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.lower.transfers import words


def _filled_in_pairs(kernel: ir.Kernel) -> set[ir.Buffer]:
    """Return the arrays of bfloat16 registers that wide loads fill."""
    targets = (stmt.dst.buffer for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Move))
    arrays = (each for each in targets if each.scope is ir.Scope.LOCAL and each.base is None and len(each.shape) == 1)
    return {each for each in arrays if each.dtype == ir.BFLOAT16 and each.size_bytes % 4 == 0}


@kernel_pass(needs={"lower_to_threads"}, before={"flatten"})
def widen_bfloat16(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Convert loaded bfloat16 values to float32 by one shift or mask. `ptxas` takes two for an upper half."""
    arrays = {each: words(each) for each in _filled_in_pairs(kernel)} if context.options.pack_pairs else {}

    def rule(expr: ir.Expr) -> ir.Expr:
        match expr:
            case ir.Op("cast", (ir.Load(buffer, (index,)),)) if buffer in arrays and expr.dtype == ir.FLOAT32:
                word = ir.Load(arrays[buffer], (index // 2,))
                return ir.bitcast(ir.select(ir.eq(index % 2, 0), word << 16, word & 0xFFFF0000), ir.FLOAT32)
        return expr

    return replace(kernel, body=ir.map_exprs(kernel.body, rule, lambda each: each.buffers)) if arrays else kernel
