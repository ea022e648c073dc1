"""Updates of a fragment that several iterations share, such as `totals[f(i, j)] += x[i, j]`.

The tracer collects them by atomics in shared memory, since it cannot know which threads run those iterations. Once the
loop has a layout, each total may turn out to be updated by one thread alone, which then keeps it in a register.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from glasstile import ir
from glasstile.analysis.dependence import leaves_loop, users, writes_fragment
from glasstile.diagnostics import remark
from glasstile.layout import Layout, fit, thread
from glasstile.passes.layouts.infer import Inference, fragments_of
from glasstile.passes.normalize.simplify import inline_lets


def _holders(update: ir.Atomic, loop: ir.Parallel, layout: Layout) -> Layout | None:
    """Return a layout in which each total is held by the only thread that updates it, or `None` if there is none."""
    coordinates, valid = layout.table()
    if layout.copies > 1 or not valid.all():
        return None
    try:
        indices = [ir.evaluate(each, dict(zip(loop.vars, coordinates))) for each in update.indices]
    except ir.NotAnIndex:
        return None
    found = fit(update.buffer.dims, indices, valid.shape, layout.first)
    if found is None or found.copies > 1:
        return None
    slots = np.broadcast_to(found.slot_of(indices), valid.shape)
    return found if (slots == slots[:, :1]).all() else None


def _slot_by_slot(loop: ir.Parallel, layout: Layout) -> ir.Parallel:
    """Return the loop with one iteration for each thread, which goes through its slots in order."""
    lane, slot = ir.Var("lane"), ir.Var("slot")
    at = [
        ir.cast(ir.as_expr(each), var.dtype)
        for var, each in zip(loop.vars, layout.coordinates(lane + layout.first, slot))
    ]
    body = ir.substitute(loop.body, dict(zip(loop.vars, at)))
    slots = ir.For(slot, ir.Const(layout.slots), body, ir.LoopKind.UNROLLED, loc=loop.loc)
    by_thread = Layout((layout.threads,), [[thread(layout.threads, 1)]], layout.threads, layout.first)
    return ir.Parallel((lane,), (layout.threads,), (slots,), by_thread, loc=loop.loc)


def _in_registers(kernel: ir.Kernel, totals: ir.Buffer, inference: Inference) -> ir.Kernel | None:
    loop = next(
        (each for each in inference.loops if any(isinstance(s, ir.Atomic) for s in users(totals, each.body))), None
    )
    if loop is None or leaves_loop(loop.body):
        return None
    layout, inlined = inference.loops[loop], replace(loop, body=inline_lets(loop.body))
    update, *others = users(totals, inlined.body)
    accesses = inference.accesses[loop]
    if others or not all(each.is_owned(layout, inference.fragments[each.buffer]) for each in accesses):
        return None
    assert isinstance(update, ir.Atomic) and update.value is not None
    if (holders := _holders(update, loop, layout)) is None or (writes_fragment(loop) and layout.copies > 1):
        return None
    value = ir.op(update.op, ir.Load(totals, update.indices), update.value)
    store = ir.Store(totals, update.indices, value, loc=update.loc)
    serial = _slot_by_slot(
        replace(loop, body=ir.rewrite(inlined.body, lambda each: store if each is update else each)), layout
    )
    buffers = {each: replace(each, layout=inference.fragments[each]) for each in fragments_of(loop)}
    buffers[totals] = replace(totals, scope=ir.Scope.FRAGMENT, layout=holders, collects="")
    return replace(
        kernel, body=ir.replace_buffers(ir.rewrite(kernel.body, lambda each: serial if each is loop else each), buffers)
    )


def with_own_slots(kernel: ir.Kernel, inference: Inference) -> tuple[ir.Kernel, Inference]:
    """Return the kernel with those totals in registers that need no atomics, and its layouts."""
    for totals in [each for each in kernel.buffers if each.collects]:
        if (changed := _in_registers(kernel, totals, inference)) is not None:
            kernel, inference = changed, Inference(changed, inference.context)
            continue
        message = (
            f"updates of `{totals.collects}` go through shared atomics, since several threads may update one element;"
            " index it by loop variables alone, or use `T.reduce_sum` or its kin"
        )
        remark("reduction", "shared-reduction", message, totals.loc, slow=True)
    return kernel, inference
