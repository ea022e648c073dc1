"""Dependent launch. Launches run in turn here, and an access that could have met an earlier one is reported."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from glasstile import ir
from glasstile.analysis.launch_overlap import ahead_of_wait, tensors_touched
from glasstile.diagnostics import KernelFault
from glasstile.isa.nvidia.dependent_launch import TriggerLaunch, WaitForLaunch, is_dependent
from glasstile.sim.engine.block import Block, Unit
from glasstile.sim.engine.code import Builder, compiles
from glasstile.sim.engine.launch import Launch
from glasstile.sim.engine.strand import Step, Strand
from glasstile.sim.state import threadsets

_FIX = "move `T.pdl_sync()` ahead of it, or leave it out and let the compiler place the wait"


class _Waits(Unit):
    """Which threads of a block have waited, and at which tick."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.bits = 0
        self._ticks = np.full(self._clocks.threads, np.iinfo(np.int64).max)

    def add(self, bits: int) -> None:
        if new := bits & ~self.bits:
            self._ticks[threadsets.members(new)] = self._clocks.tick()
            self.bits |= new

    def cover(self, bits: int) -> bool:
        """Whether each of these threads has waited, or is ordered after one that has."""
        rows = (row for part, row in self._clocks.parts if part & bits & ~self.bits)
        return all((row.times[: len(self._ticks)] >= self._ticks).any() for row in rows)


@compiles(WaitForLaunch)
def _wait(builder: Builder, stmt: ir.Call) -> None:
    builder.emit(lambda strand: _Waits.of(strand.block).add(strand.bits))


@compiles(TriggerLaunch)
def _trigger(builder: Builder, stmt: ir.Call) -> None:
    """It changes nothing but speed: with or without it, only the next launch's wait orders the two."""


def _in_flight(launch: Launch) -> Iterator[ir.Kernel | None]:
    """Yield the launches that may be running as this one starts, latest first. `None` stands for earlier calls."""
    for earlier in reversed(launch.earlier):
        if min(earlier.grid):
            kernel = earlier.info.kernel
            yield kernel
            if not any(ir.is_call(stmt, TriggerLaunch) for stmt in ahead_of_wait(kernel.body)):
                return
    yield None


def _race(strand: Strand, tensor: ir.Buffer, writes: bool) -> KernelFault | None:
    launch, does = strand.block.launch, "writes" if writes else "reads"
    message = f"a race between launches: `{launch.info.kernel.name}` {does} `{tensor.name}` before it has waited"
    for kernel in _in_flight(launch):
        if kernel is None:
            if tensor.constant and not writes:
                return None
            notes = ["why: the launch of an earlier call may still be using that memory"]
            promise = f"; if nothing in flight writes it, say `T.annotate_constant({tensor.name})`" * (not writes)
            return strand.fault("race", message, notes=notes, fix=_FIX + promise)
        for stmt in ir.walk(kernel.body):
            other_writes = tensors_touched(stmt, kernel).get(tensor)
            if other_writes or (writes and other_writes is not None):
                labels = [does, f"`{kernel.name}` may still {'write' if other_writes else 'read'} it"]
                return KernelFault("race", message, strand.site.loc, stmt.loc, labels=labels, fix=_FIX)
    return None


def _access_check(touched: dict[ir.Buffer, bool]) -> Step:
    def check(strand: Strand) -> None:
        if not _Waits.of(strand.block).cover(strand.bits):
            for tensor, writes in touched.items():
                if fault := _race(strand, tensor, writes):
                    raise fault

    return check


def _end_check(strand: Strand) -> None:
    if not _Waits.of(strand.block).cover(strand.bits & strand.block.bits):
        message = "a race between launches: a thread ends without having waited, so the next launch may overtake"
        raise strand.fault("race", message)


def checks_ahead_of_wait(kernel: ir.Kernel) -> dict[ir.Stmt | None, Step]:
    """Return what to check before each statement that may precede the wait, and under `None` at the end.

    Only in per-thread code must every thread wait before it ends, since the compiler adds those waits.
    """
    if not is_dependent(kernel):
        return {}
    checks: dict[ir.Stmt | None, Step] = {None: _end_check} if kernel.per_thread else {}
    for stmt in ahead_of_wait(kernel.body):
        if touched := tensors_touched(stmt, kernel):
            checks[stmt] = _access_check(touched)
        elif isinstance(stmt, ir.Return) and kernel.per_thread:
            checks[stmt] = _end_check
    return checks
