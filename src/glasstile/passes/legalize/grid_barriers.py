"""Implements `T.sync_grid()` by block barriers and atomics on one word, `GRID_COUNTER`.

One thread of each block adds to the counter, and spins until its highest bit has flipped. Block 0 adds so much that the
bit flips when the last block arrives, and the other bits are zero again.

Threads that return early are not waited for, and neither are whole blocks. Then each block counts its live threads in
shared memory, and the last to return takes the block out of the counter, which has three fields:

    phase (1 bit) | blocks that have left (15 bits) | blocks that wait (16 bits)

Whoever makes the two counts add up to the grid flips the phase. Once all blocks have left, both are zero again.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.diagnostics import CompileError, Location
from glasstile.isa.amd.sync import DeviceFence, Sleep
from glasstile.isa.atomics import GRID_COUNTER
from glasstile.isa.chips import Chip
from glasstile.passes.context import Context, kernel_pass

_PHASE = 1 << 31
_LEFT = 1 << 16
_COUNTER = ir.Load(replace(GRID_COUNTER, base=GRID_COUNTER, physical=True), (0,))
_REASON = "the whole block takes part in a barrier for the grid"


def _word(value: ir.Expr | int) -> ir.Expr:
    return ir.cast(ir.as_expr(value), ir.UINT32)


def _atomic(op: str, cell: ir.Load, value: ir.Expr | int | None, order: str, result: ir.Var | None = None) -> ir.Atomic:
    return ir.Atomic(op, cell.buffer, cell.indices, None if value is None else _word(value), result, order)


def _located(body: ir.Body, loc: Location) -> ir.Body:
    return ir.rewrite(body, lambda stmt: replace(stmt, loc=loc))


class _Protocol:
    """For a kernel whose threads all run to its end."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    def wait_for_flip(self, before: ir.Expr) -> ir.While:
        now = ir.Var("now", ir.UINT32)
        poll = _atomic("load", _COUNTER, None, "acquire", now), ir.If((before ^ now) >= _PHASE, (ir.Break(),))
        return ir.While(ir.TRUE, (*poll, *[ir.Call(Sleep())] * (self.chip.vendor == "amd")))

    def between_barriers(self, *body: ir.Stmt) -> ir.Body:
        """On AMD each wave also fences for itself."""
        steps = (ir.Barrier(reason=_REASON), *body, ir.Barrier(reason=_REASON))
        if self.chip.vendor == "amd":
            return ir.Call(DeviceFence("release")), *steps, ir.Call(DeviceFence("acquire"))
        return steps

    def barrier(self) -> ir.Body:
        before, is_first = ir.Var("before", ir.UINT32), ir.eq(ir.BLOCK[0] | ir.BLOCK[1] | ir.BLOCK[2], 0)
        arrive = _atomic("add", _COUNTER, ir.select(is_first, _word(_PHASE + 1) - ir.GRID_BLOCKS, 1), "release", before)
        return self.between_barriers(ir.If(ir.eq(ir.THREAD, 0), (arrive, self.wait_for_flip(before))))


class _ProtocolWithReturns(_Protocol):
    """`state` has the block's live threads, and the number of grid barriers that it has come to."""

    def __init__(self, kernel: ir.Kernel, chip: Chip, state: ir.Buffer) -> None:
        super().__init__(chip)
        flat = replace(state, base=state, physical=True)
        self.threads, self.live, self.passed = kernel.threads, ir.Load(flat, (0,)), ir.Load(flat, (1,))

    def begin(self) -> ir.Body:
        start = _atomic("store", self.live, self.threads, "relaxed"), _atomic("store", self.passed, 0, "relaxed")
        return ir.If(ir.eq(ir.THREAD, 0), start), ir.Barrier(reason="the count of live threads must be set first")

    def _count(self, step: int, before: ir.Var) -> ir.Body:
        waiting, left = (before + step) % _LEFT, (before + step) % _PHASE // _LEFT
        reset = ir.select(ir.ne(waiting, 0), _word(_PHASE) - waiting, _word(0) - left * _LEFT)
        finish = ir.If(ir.eq(waiting + left, ir.GRID_BLOCKS), (_atomic("add", _COUNTER, reset, "release"),))
        return _atomic("add", _COUNTER, step, "acq_rel", before), finish

    def leave(self) -> ir.Body:
        live = ir.Var("live", ir.UINT32)
        last = ir.If(ir.eq(live, 1), self._count(_LEFT, ir.Var("before", ir.UINT32)))
        return _atomic("add", self.live, -1, "acq_rel", live), last

    def barrier(self) -> ir.Body:
        """Any thread may be gone, so the first that comes speaks for the block, and for those that have returned."""
        number, taken, live, before = (ir.Var(name, ir.UINT32) for name in ("number", "taken", "live", "before"))
        speak = _atomic("load", self.live, None, "acquire", live), *self._count(1, before), self.wait_for_flip(before)
        election = _atomic("exchange", self.passed, number + 1, "relaxed", taken), ir.If(ir.eq(taken, number), speak)
        return _atomic("load", self.passed, None, "relaxed", number), *self.between_barriers(*election)


@kernel_pass(needs={"attach_log"})
def expand_grid_barriers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give each grid barrier its block barriers and atomics, and have a thread that returns sign off first."""
    if not kernel.cooperative or GRID_COUNTER in kernel.buffers:
        return kernel
    chip, body = context.chip, kernel.body
    protocol = _Protocol(chip)
    if any(isinstance(stmt, ir.Return) for stmt in ir.walk(body)):
        start = ir.ceildiv(kernel.shared_bytes or 0, 16) * 16
        state = ir.Buffer("grid_state", ir.UINT32, (2,), ir.Scope.SHARED, offset_bytes=start, loc=kernel.loc)
        kernel = replace(kernel, shared_bytes=start + state.size_bytes)
        if start + state.size_bytes > chip.shared_bytes_per_block:
            message = f"`T.sync_grid` beside a return needs {state.size_bytes} more bytes of shared memory"
            raise CompileError("shared_memory", message, kernel.loc, fix="use an `if` in place of the return")
        protocol = _ProtocolWithReturns(kernel, chip, state)
        body = (*_located(protocol.begin(), kernel.loc), *body, ir.Return(loc=kernel.loc))

    def expand(stmt: ir.Stmt) -> ir.Stmt | ir.Body:
        if isinstance(stmt, ir.GridBarrier):
            return ir.ExpandedGridBarrier(_located(protocol.barrier(), stmt.loc), loc=stmt.loc)
        if isinstance(stmt, ir.Return) and isinstance(protocol, _ProtocolWithReturns):
            return *_located(protocol.leave(), stmt.loc), stmt
        return stmt

    return replace(kernel, body=ir.rewrite(body, expand))
