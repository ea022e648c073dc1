"""What `use_2cta` means for the rest of a kernel that is scheduled by hand."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.diagnostics import CompileError
from glasstile.isa.nvidia import tcgen05
from glasstile.isa.nvidia.sync import ClusterBarrier
from glasstile.passes.context import Context, kernel_pass


def _is_paired(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.Call) and isinstance(stmt.instruction, tcgen05.Commit):
        return stmt.instruction.paired
    return isinstance(stmt, ir.TensorMemoryGemm | ir.ScaleCopy) and stmt.paired


@kernel_pass(before={"lower_tensor_memory"})
def find_pairs(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Where two blocks share their products, their loads meet on the first one's barriers, and they end together."""
    first = next(filter(_is_paired, ir.walk(kernel.body)), None)
    if first is None:
        return kernel
    if kernel.cluster != tcgen05.PAIR:
        message = f"products of two blocks need clusters of {tcgen05.PAIR}, and these have {kernel.cluster}"
        raise CompileError("launch", message, first.loc, kernel.loc, fix="pass `cluster_dims=2` to `T.Kernel`")

    def rule(stmt: ir.Stmt) -> ir.Stmt:
        match stmt:
            case ir.TensorMemoryGemm(paired=False) | ir.ScaleCopy(paired=False):
                message = "a kernel cannot mix products or copies of one block with those of two"
                raise CompileError(
                    "tensor_memory", message, stmt.loc, first.loc, fix="give all of them `use_2cta=True`"
                )
            case ir.Call(tcgen05.Commit() as commit):
                return replace(stmt, instruction=replace(commit, paired=True))
            case ir.Copy(barrier=ir.Address(barriers)) if barriers.root.cluster_wide:
                if stmt.mask:
                    message = "a load with a `cluster_mask` cannot complete on the barrier of a pair of blocks"
                    raise CompileError("unsupported", message, stmt.loc, fix="give it one from `T.alloc_barrier`")
                return replace(stmt, paired=True)
        return stmt

    return replace(kernel, body=(*ir.rewrite(kernel.body, rule), ir.Call(ClusterBarrier(), loc=first.loc)), paired=True)
