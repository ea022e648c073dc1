"""The first passes: they write what is known of the chip and of the launch into the program."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.diagnostics import CompileError
from glasstile.isa.nvidia.dependent_launch import LaunchControl
from glasstile.isa.nvidia.launch_control import QueryCancel, TryCancel
from glasstile.passes.context import VECTOR_BYTES, Context, kernel_pass, program_pass


@kernel_pass()
def bind_chip(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give the warp size its number, and refuse what the chip lacks."""
    chip = context.chip
    if kernel.cluster > 1 and not chip.has("cluster"):
        fix = "leave out `cluster_dims`, or compile for sm_90a"
        raise CompileError("unsupported", f"{chip} has no clusters of blocks", kernel.loc, fix=fix)
    for stmt in ir.walk(kernel.body):
        if isinstance(stmt, ir.Copy) and stmt.engine is ir.Engine.TMA and not chip.has("tma"):
            raise CompileError("unsupported", f"{chip} has no TMA", stmt.loc, fix="use `T.copy`, or compile for sm_90a")
    body = ir.substitute(kernel.body, {ir.WARP_SIZE: ir.Const(chip.warp_size)})
    if not chip.has(LaunchControl.needs):  # its launches never overlap
        body = ir.rewrite(body, lambda stmt: () if ir.is_call(stmt, LaunchControl) else stmt)
    kernel = replace(kernel, body=body)
    if kernel.implicit_barriers and context.options.implicit_barriers:
        return kernel
    shared = (each for each in kernel.buffers if each.scope is ir.Scope.SHARED and each.base is None)
    by_hand = {each: replace(each, by_hand=True) for each in shared}
    return replace_kernel_buffers(replace(kernel, implicit_barriers=False), by_hand)


def replace_kernel_buffers(kernel: ir.Kernel, buffers: dict[ir.Buffer, ir.Buffer]) -> ir.Kernel:
    """`ir.replace_buffers` on a whole kernel."""
    hints = tuple((buffers.get(buffer, buffer), layout) for buffer, layout in kernel.layout_hints)
    return replace(kernel, body=ir.replace_buffers(kernel.body, buffers), layout_hints=hints)


def split_promises(body: ir.Body) -> tuple[ir.Body, ir.Body]:
    """The assumptions about sizes that open a kernel's body, and the rest of it."""
    about_sizes = (
        isinstance(stmt, ir.Assume) and stmt.condition.vars.isdisjoint((ir.THREAD, *ir.BLOCK)) for stmt in body
    )
    count = next((position for position, opens in enumerate(about_sizes) if not opens), len(body))
    return body[:count], body[count:]


def _promises(tensor: ir.Buffer) -> list[ir.Expr]:
    """What being aligned says about a tensor's run-time sizes and strides."""
    promises = [extent >= 1 for extent in tensor.shape if isinstance(extent, ir.Expr)]
    for stride in tensor.steps[:-1]:
        if isinstance(stride, ir.Expr):
            promises += [stride >= 1, ir.eq(stride % (VECTOR_BYTES // tensor.dtype.bytes), 0)]
    return promises


def _check_launch_control(kernel: ir.Kernel, context: Context) -> None:
    for stmt in ir.walk(kernel.body):
        if ir.is_call(stmt, TryCancel, QueryCancel) and not context.chip.has("launch_control"):
            fix = "loop with `T.Persistent`, or compile for sm_100a or sm_120a"
            raise CompileError("unsupported", f"{context.chip} has no cluster launch control", stmt.loc, fix=fix)


@program_pass(needs={"bind_chip"})
def specialize(program: ir.Program, context: Context) -> ir.Program:
    """State what the launch has checked: no size is negative, and which tensors are aligned or may overlap."""
    buffers: dict[ir.Buffer, ir.Buffer] = {}
    signed_strides = {var for each in program.tensors for step in each.strides or () for var in ir.as_expr(step).vars}
    promises = [size >= 0 for size in program.sizes if size not in signed_strides]
    used = {buffer for kernel in program.kernels for buffer in kernel.buffers}  # the launch checks no others
    for position, tensor in enumerate(program.tensors):
        aligned, strides = position not in context.unaligned, tensor.strides
        if aligned and tensor in used:
            promises += _promises(tensor)
            if strides and isinstance(strides[-1], ir.Expr):
                strides = (*strides[:-1], 1)
        buffers[tensor] = replace(tensor, aligned=aligned, strides=strides, may_overlap=context.overlapping)

    def specialized(kernel: ir.Kernel) -> ir.Kernel:
        _check_launch_control(kernel, context)
        assumed = (ir.Assume(each, loc=kernel.loc) for each in dict.fromkeys(promises) if each is not ir.TRUE)
        return replace_kernel_buffers(replace(kernel, body=(*assumed, *kernel.body)), buffers)

    return replace(
        program,
        params=tuple(buffers[each] if isinstance(each, ir.Buffer) else each for each in program.params),
        scratch=tuple(buffers[each] for each in program.scratch),
        kernels=tuple(map(specialized, program.kernels)),
    )
