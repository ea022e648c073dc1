"""The check that no iteration of a `Parallel` reads what another one wrote to a local buffer.

A read of what the same iteration has written is fine. Any other read clashes with every other iteration's write to that
element, in whichever thread, since a chip may give the two to one thread.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from glasstile import ir
from glasstile.diagnostics import KernelFault, Location
from glasstile.isa.machine import Array
from glasstile.sim.engine.strand import Strand
from glasstile.sim.state.events import Agent, Use, describe_lane
from glasstile.sim.state.storage import BoundBuffer


class _Visit(NamedTuple):
    iteration: int
    loc: Location


class _LoopAccesses:
    """`writers` has the last iteration to write each byte. `visits` has, by use and element, up to two iterations."""

    def __init__(self, size_bytes: int) -> None:
        self.writers = np.full(size_bytes, -1, np.int64)
        self.visits: dict[tuple[Use, int], list[_Visit]] = {}


class CarriedState:
    """Guards one local root of a block. It checks the accesses of the loops between their `begin` and their `end`."""

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._loops: dict[Agent | None, _LoopAccesses] = {}

    def begin(self, agent: Agent) -> None:
        self._loops[agent] = _LoopAccesses(self._size_bytes)

    def end(self, agent: Agent | None) -> None:
        self._loops.pop(agent, None)

    def touch(self, strand: Strand, place: BoundBuffer, use: Use, offsets: Array) -> None:
        running = strand.iterations
        if running is None or running.agent is None or (loop := self._loops.get(running.agent)) is None:
            return
        iterations = np.broadcast_to(running.numbers, strand.shape)[strand.active]
        if use is Use.WRITE:
            loop.writers[offsets] = iterations
        else:
            inherited = loop.writers[offsets] != iterations
            offsets, iterations = offsets[inherited], iterations[inherited]
        elements = offsets % place.pitch_bytes
        for element in np.unique(elements).tolist():
            visits, chosen = loop.visits.setdefault((use, element), []), iterations[elements == element]
            for iteration in (int(chosen.min()), int(chosen.max())):
                if len(visits) < 2 and all(each.iteration != iteration for each in visits):
                    visits.append(_Visit(iteration, strand.site.loc))
            for read in loop.visits.get((Use.READ, element), ()):
                for write in loop.visits.get((Use.WRITE, element), ()):
                    if read.iteration != write.iteration:
                        raise _fault(strand, running.agent, place.buffer.root, place.element(element), read, write)


def _fault(strand: Strand, agent: Agent, root: ir.Buffer, element: str, read: _Visit, write: _Visit) -> KernelFault:
    return KernelFault(
        "race",
        f"`{root.name}` carries a value from one iteration of a parallel loop to another",
        read.loc,
        write.loc,
        labels=[f"reads, {describe_lane(agent, read.iteration)}", f"writes, {describe_lane(agent, write.iteration)}"],
        notes=[
            f"first clash: {element} in block {strand.block.index}",
            f"why: each thread has its own `{root.name}`, and the compiler chooses which iterations share a thread",
        ],
        fix="set it at the start of each iteration, make the loop `T.serial`, or use `T.cumsum` or a reduction",
    )
