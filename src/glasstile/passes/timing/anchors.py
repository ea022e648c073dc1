"""Keeps the time of a span from slipping into a later one. Left alone, that happens in two ways.

A load into registers takes a few cycles to issue, and the first line that uses them then stalls. If that is in the next
span, the stamp between them waits for the load.

The device compiler sinks arithmetic on an accumulator to the product that uses it, past any waits. The accumulator is
pinned anyway before that product, so pinning it before the stamp too changes no result.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from glasstile import ir
from glasstile.isa.nvidia.stamps import Stamp
from glasstile.isa.nvidia.wgmma import PinRegisters
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.gemm.warpgroup import pinned


def _is_next_pinned(root: ir.Buffer, later: ir.Body) -> bool:
    use = next((stmt for stmt in later if any(each.buffer.root is root for each in ir.all_effects(stmt))), None)
    return use is not None and ir.is_call(use, PinRegisters)


def _loaded(span: ir.Body) -> list[ir.Buffer]:
    """The fragments that `span` fills from tensors, in order."""
    loads = (stmt for stmt in span if any(root.scope is ir.Scope.GLOBAL for root in ir.roots_read(stmt)))
    written = (each.buffer.root for stmt in loads for each in ir.all_effects(stmt) if each.mode is ir.Mode.WRITE)
    return [root for root in written if root.holds is not None]


def _anchored(stamp: ir.Call, before: ir.Body, later: ir.Body) -> ir.Body:
    assert isinstance(stamp.instruction, Stamp)
    arithmetic = [stmt for stmt in before if not any(isinstance(each, ir.Call) for each in ir.walk((stmt,)))]
    written = (each.buffer.root for stmt in arithmetic for each in ir.all_effects(stmt) if each.mode is ir.Mode.WRITE)
    pins = pinned(root for root in dict.fromkeys(written) if root.dtype.bits == 32 and _is_next_pinned(root, later))
    used = ir.roots_read(*takewhile(lambda s: not any(ir.is_call(each, Stamp) for each in ir.walk((s,))), later))
    if awaited := [root for root in _loaded(before) if root in used]:
        last = ir.Load(awaited[-1], (ir.Const(awaited[-1].dims[0] - 1),))
        stamp = replace(stamp, instruction=replace(stamp.instruction, awaits=True), inputs=(*stamp.inputs, last))
    return *pins, stamp


def _anchor(body: ir.Body) -> ir.Body:
    result: list[ir.Stmt] = []
    first = 0  # of the open span's statements
    for position, stmt in enumerate(body):
        if ir.is_call(stmt, Stamp):
            result += _anchored(stmt, body[first:position], body[position + 1 :])
        else:
            result.append(ir.map_bodies(stmt, _anchor))
        if any(ir.is_call(each, Stamp) for each in ir.walk((stmt,))):
            first = position + 1
    return tuple(result)


@kernel_pass(needs={"stamp_time", "lower_to_threads"}, before={"flatten"})
def anchor_stamps(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Make each stamp wait for the loads and the arithmetic of the span that it ends."""
    return replace(kernel, body=_anchor(kernel.body))
