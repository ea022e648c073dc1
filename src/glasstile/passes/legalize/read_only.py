"""Finds the tensors that nothing changes during a launch. They are printed `__restrict__`, and loaded by `ld.nc`."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.isa.extern import ExternCall
from glasstile.isa.nvidia.ptx import Ptx
from glasstile.passes.context import Context, kernel_pass


def _writes_through_pointer(stmt: ir.Stmt) -> bool:
    """Whether the user's PTX or C may store at an address that is just a number, and so into any tensor."""
    return ir.is_call(stmt, Ptx, ExternCall) and any(
        operand.dtype.bits == 64
        and operand.dtype.is_integer
        and not ir.addressed_buffers(operand)
        and any(mode is not ir.Mode.READ for mode in stmt.instruction.modes(position))
        for position, operand in enumerate(stmt.inputs)
    )


@kernel_pass(needs={"flatten"})
def find_read_only(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """List the tensors whose loads may move ahead of any store: those that no name, address or pointer writes."""
    unseen = {each.buffer.root for each in kernel.tensor_maps}
    for stmt in ir.walk(kernel.body):
        if _writes_through_pointer(stmt):
            return kernel
        if not isinstance(stmt, ir.Move):
            parts = ir.subexpressions(*ir.expressions(stmt), within=lambda each: each.buffers)
            unseen |= {each.buffer.root for each in parts if isinstance(each, ir.Address)}
    read = ir.roots_read(*kernel.body) - ir.roots_written(*kernel.body) - unseen
    tensors = (root for root in kernel.buffers if root in read and root.scope is ir.Scope.GLOBAL)
    return replace(kernel, read_only=tuple(root for root in tensors if not root.may_overlap))
