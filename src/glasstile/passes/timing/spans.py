"""What a statement is on a timeline: a load, a store, a product, arithmetic, a wait, or too little to be timed."""

from __future__ import annotations

from collections.abc import Callable

from glasstile import ir
from glasstile.analysis.products import is_async_mma
from glasstile.diagnostics import Location
from glasstile.isa.nvidia.copies import BulkWait, CpAsync, CpAsyncWait
from glasstile.isa.nvidia.stamps import Span
from glasstile.isa.nvidia.sync import ClusterBarrier, ClusterWait, MbarrierWait

_FEW_SLOTS = 2  # arithmetic on so few registers takes less time than the stamp that would time it


def is_wait(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.Barrier):
        return stmt.wait
    waits = MbarrierWait, CpAsyncWait, BulkWait, ClusterBarrier, ClusterWait
    return isinstance(stmt, ir.WaitGemm | ir.GridBarrier) or ir.is_call(stmt, *waits)


def _is_cp_async(stmt: ir.Stmt) -> bool:
    return (isinstance(stmt, ir.Parallel) and stmt.asynchronous) or ir.is_call(stmt, CpAsync)


def _is_tma_store(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Copy) and stmt.dst.buffer.scope is ir.Scope.GLOBAL


def starts_copy(stmt: ir.Stmt) -> bool:
    """Whether it holds a copy that an engine finishes while the threads go on."""
    return any(isinstance(each, ir.Copy) or _is_cp_async(each) for each in ir.walk((stmt,)))


def kind_of(stmt: ir.Stmt) -> str | None:
    """The kind of work in a statement that has no wait, or `None` for bookkeeping such as an index or an arrival.

    Whatever writes a tensor is a store, and whatever else reads one is a load, with any arithmetic that it has.
    """
    inside = list(ir.walk((stmt,)))
    if any(isinstance(each, ir.Gemm) for each in inside):
        return "product"
    modes = {each.mode for each in ir.all_effects(stmt) if each.buffer.scope is ir.Scope.GLOBAL}
    if modes:
        return "load" if modes == {ir.Mode.READ} else "store"
    return "math" if any(isinstance(each, ir.Parallel | ir.For | ir.While) for each in inside) else None


def is_slight(stmt: ir.Stmt) -> bool:
    """Whether it only sets or copies a few registers, as the saving of a running maximum does."""
    if not isinstance(stmt, ir.Parallel) or stmt.layout is None or stmt.layout.slots > _FEW_SLOTS:
        return False
    in_registers = all(each.buffer.scope in (ir.Scope.FRAGMENT, ir.Scope.LOCAL) for each in ir.all_effects(stmt))
    return in_registers and all(isinstance(s, ir.Store) and isinstance(s.value, ir.Load | ir.Const) for s in stmt.body)


class Waits:
    """Says what each wait of a kernel waits for."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.statements = list(ir.walk(kernel.body))
        self.positions = {stmt: position for position, stmt in enumerate(self.statements)}

    def _nearest(self, wait: ir.Stmt, wanted: Callable[[ir.Stmt], object]) -> Location | None:
        """The last such statement before `wait`, or else the last of all, which an earlier iteration ran."""
        position = self.positions[wait]
        order = (*reversed(self.statements[:position]), *reversed(self.statements[position + 1 :]))
        return next((each.loc for each in order if wanted(each)), None)

    def _on_mbarrier(self, wait: ir.Call) -> tuple[Location | None, str]:
        roots = {each.root for each in ir.addressed_buffers(wait.inputs[0])}

        def names_it(*operands: ir.Expr) -> bool:
            return any(buffer.root in roots for each in operands for buffer in ir.addressed_buffers(each))

        loads = [s for s in self.statements if isinstance(s, ir.Copy) and s.barrier is not None and names_it(s.barrier)]
        if loads:
            tiles = dict.fromkeys(f"`{each.dst.buffer.root.name}`" for each in loads)
            return loads[-1].loc, f"the load of {' and '.join(tiles)}"
        arrival = self._nearest(wait, lambda s: isinstance(s, ir.Call) and not is_wait(s) and names_it(*s.inputs))
        return arrival, f"an arrival on {' or '.join(sorted(f'`{each.name}`' for each in roots)) or 'an mbarrier'}"

    def _cause(self, wait: ir.Stmt) -> tuple[Location | None, str]:
        match wait:
            case ir.WaitGemm():
                return self._nearest(wait, is_async_mma), "a product in flight"
            case ir.Call(MbarrierWait()):
                return self._on_mbarrier(wait)
            case ir.Call(CpAsyncWait()):
                return self._nearest(wait, _is_cp_async), "asynchronous loads"
            case ir.Call(BulkWait()):
                return self._nearest(wait, _is_tma_store), "a TMA store"
            case ir.Barrier(ping_pong=True):
                return self._last_of_turn(wait), "its turn at the tensor cores"
            case ir.Barrier(between=(first, *_)):
                return first, f"the other threads: {wait.reason}"
        others = "the other threads" if isinstance(wait, ir.Barrier) else "the other blocks"
        return self._nearest(wait, lambda each: not ir.bodies(each) and kind_of(each)), others

    def _last_of_turn(self, take: ir.Barrier) -> Location | None:
        """The product after which a warpgroup gives up the turn that it takes here."""
        later = self.statements[self.positions[take] + 1 :]
        give = next((each for each in later if isinstance(each, ir.Barrier) and each.ping_pong), take)
        return self._nearest(give, is_async_mma)

    def span(self, wait: ir.Stmt) -> Span:
        waits_for, reason = self._cause(wait)
        pending = wait.pending if isinstance(wait, ir.WaitGemm) else None
        return Span("wait", (wait.loc,), waits_for or wait.loc, reason, pending=pending)
