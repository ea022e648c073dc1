"""Each place at which a launch's threads wait for something, and why."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from glasstile import ir
from glasstile.diagnostics import NOWHERE, Location
from glasstile.isa.nvidia import copies, sync

_USERS_OWN = "written in the program"
_SIGNALS = (
    *(sync.MbarrierArrive, sync.MbarrierArriveRemote, sync.MbarrierArriveExpect),
    *(copies.TmaLoad, copies.CpAsyncArrive),
)
_RING_REASONS = {"full": "`{}` must have landed before it is read", "empty": "`{}` must be free before it is refilled"}


class Wait(NamedTuple):
    """What happens at the lines `before` must come after what happens at the lines `after`."""

    what: str
    reason: str
    loc: Location
    after: tuple[Location, ...] = ()
    before: tuple[Location, ...] = ()


def _hardware_barrier(barrier: ir.Barrier) -> Wait:
    who = "the block" if barrier.count is None else f"{barrier.count} threads"
    what = f"{'barrier' if barrier.wait else 'arrival at barrier'} {barrier.id} for {who}"
    return Wait(what, barrier.reason or _USERS_OWN, barrier.loc, barrier.between[:1], barrier.between[1:])


def _mbarriers(call: ir.Call) -> Iterator[ir.Buffer]:
    return (each.root for operand in call.inputs for each in ir.addressed_buffers(operand) if each.root.arrivals)


def _mbarrier_wait(mbarrier: ir.Buffer, where: Location, signals: Iterable[Location], traced: ir.Program) -> Wait:
    """Describe a wait on an mbarrier. The compiler names those of a ring after the tile that they guard."""
    tile, _, state = mbarrier.name.rpartition("_")
    reason = _RING_REASONS.get(state, "another warp or the copy engine must signal it first").format(tile)
    if any(each.name == mbarrier.name for kernel in traced.kernels for each in kernel.buffers):
        reason = _USERS_OWN
    elif state == "empty":  # it is signalled some statements after the reads that matter
        statements = (stmt for kernel in traced.kernels for stmt in ir.walk(kernel.body))
        effects = ((stmt, effect) for stmt in statements for effect in ir.own_effects(stmt))
        reads = [stmt.loc for stmt, each in effects if each.mode is ir.Mode.READ and each.buffer.root.name == tile]
        signals = reads or signals
    return Wait(f"mbarrier `{mbarrier.name}`", reason, where, tuple(dict.fromkeys(signals)), (where,))


def waits(kernel: ir.Kernel, traced: ir.Program) -> list[Wait]:
    """Return the barriers in program order, once each.

    `kernel` is per-thread code, and `traced` what the user wrote.
    """
    statements = list(ir.walk(kernel.body))
    signals: dict[ir.Buffer, list[Location]] = {}
    for stmt in statements:
        if ir.is_call(stmt, *_SIGNALS) and stmt.loc != NOWHERE:
            for mbarrier in _mbarriers(stmt):
                signals.setdefault(mbarrier, []).append(stmt.loc)
    found = []
    for stmt in statements:
        match stmt:
            case ir.Barrier():
                found.append(_hardware_barrier(stmt))
            case ir.GridBarrier():
                found.append(Wait("barrier for the grid", _USERS_OWN, stmt.loc))
            case ir.Call(sync.ClusterBarrier() | sync.ClusterWait()):
                reason = "blocks of a cluster reach into each other's shared memory"
                found.append(Wait("barrier for the cluster", reason, stmt.loc))
            case ir.Call(sync.MbarrierWait()):
                found += [_mbarrier_wait(each, stmt.loc, signals.get(each, ()), traced) for each in _mbarriers(stmt)]
    return list(dict.fromkeys(found))
