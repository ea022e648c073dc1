"""Sums that the user keeps in tensor memory, but whose schedule is left to the compiler, become fragments.

A fragment that only products touch stays in tensor memory anyway, and the scheduler can then pipeline their loop.
"""

from __future__ import annotations

import math
from dataclasses import fields, replace

from glasstile import ir
from glasstile.analysis.blocks import depends_on_block_order
from glasstile.analysis.groups import Place, walk_places
from glasstile.diagnostics import collect_remarks
from glasstile.isa.chips import WARPGROUP
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.gemm.more_threads import add_threads
from glasstile.passes.normalize.target import replace_kernel_buffers

_MOST_SUMS = 128  # of each thread, since a fragment is loaded whole


def _is_left_to_us(stmt: ir.Stmt, place: Place) -> bool:
    """Whether a statement is no part of a protocol, and would use a fragment as well as it uses tensor memory."""
    if isinstance(stmt, ir.Role | ir.Return) or (isinstance(stmt, ir.Call) and stmt.instruction.synchronizes):
        return False
    used = {effect.buffer for effect in ir.own_effects(stmt) if effect.buffer.root.tensor_memory}
    if any(each.base is not None or len(each.shape) != 2 or each.dtype.bits != 32 for each in used):
        return False
    if isinstance(stmt, ir.TensorMemoryGemm):  # nothing waits on its barrier, if it has one
        return stmt.wait and not stmt.scales and stmt.c.is_whole and used == {stmt.c.buffer}
    if isinstance(stmt, ir.Copy) and used == {stmt.src.buffer}:
        unrolled = {
            each.var for each in place.parents if isinstance(each, ir.For) and each.kind is ir.LoopKind.UNROLLED
        }
        return all(each.vars <= unrolled and not each.buffers for each in stmt.src.origin)
    return not used


def _as_plain(stmt: ir.Stmt) -> ir.Stmt:
    if not isinstance(stmt, ir.TensorMemoryGemm):
        return stmt
    return ir.Gemm(**{each.name: getattr(stmt, each.name) for each in fields(ir.Gemm)})


@kernel_pass(needs={"find_roles"}, before={"lower_tensor_memory"})
def schedule_tensor_memory(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Make fragments of the sums of a pipelined `T.gemm` into tensor memory, unless the user places barriers."""
    buffers = [each for each in kernel.buffers if each.tensor_memory]
    if not (buffers and context.chip.has("tcgen05") and context.options.tcgen05):
        return kernel
    statements = list(walk_places(kernel.body, Place.of(kernel)))
    around = (each for stmt, place in statements if isinstance(stmt, ir.TensorMemoryGemm) for each in place.parents)
    if not any(isinstance(each, ir.For) and each.stages for each in around):
        return kernel
    if kernel.cluster > 1 or kernel.threads % WARPGROUP or depends_on_block_order(kernel):
        return kernel
    if not all(_is_left_to_us(stmt, place) for stmt, place in statements):
        return kernel
    fragments = {each: replace(each, scope=ir.Scope.FRAGMENT, tensor_memory=False, layout=None) for each in buffers}
    hints = tuple(each for each in kernel.layout_hints if each[0] not in fragments)
    plain = replace_kernel_buffers(
        replace(kernel, body=ir.rewrite(kernel.body, _as_plain), layout_hints=hints), fragments
    )
    with collect_remarks():
        (widened,) = add_threads.run(ir.Program(kernel.name, (), (plain,)), context).kernels
    return plain if sum(math.prod(each.dims) for each in buffers) <= _MOST_SUMS * widened.threads else kernel
