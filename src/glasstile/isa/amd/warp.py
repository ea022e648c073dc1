"""What the 64 lanes of a CDNA wave do together.

A wave runs in lockstep, so the hardware needs no mask to wait on. The last input of each, a uint64, is one all the
same: with it the simulator finds a lane that is missing.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from glasstile.diagnostics.frozen import frozen
from glasstile.isa.extern import Builtin
from glasstile.isa.machine import Array, Immediate, Machine

LANES = 64
_BITS = np.uint64(1) << np.arange(LANES, dtype=np.uint64)


def _by_wave(machine: Machine, value: Array) -> Array:
    shape = machine.active.shape
    return np.broadcast_to(value, shape).reshape(*shape[:-1], -1, LANES)


def _ballot(machine: Machine, holds: Array) -> Array:
    return (_by_wave(machine, holds & machine.active) * _BITS).sum(-1, np.uint64).repeat(LANES, -1)


@frozen
class Permute(Builtin, Immediate):
    """`(word, lane, mask) -> word`: that lane's word, or 0 if it is inactive (CDNA ISA, `DS_BPERMUTE_B32`)."""

    name = "ds_bpermute"
    template = "{0} = __builtin_amdgcn_ds_bpermute(({2}) * 4, {1});"
    warp_wide = True

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        word, lane, members = inputs
        machine.converge(members, machine.active)
        offered = _by_wave(machine, word * machine.active)
        return [np.take_along_axis(offered, _by_wave(machine, lane % LANES), -1).reshape(machine.active.shape)]


@frozen
class Ballot(Builtin, Immediate):
    """`(predicate, mask) -> uint64`: the lanes of the mask in which it holds."""

    name = "ballot"
    template = "{0} = __builtin_amdgcn_ballot_w64({1}) & ({2});"
    warp_wide = True

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        holds, members = inputs
        machine.converge(members, machine.active)
        return [_ballot(machine, holds) & members]


@frozen
class ReadExec(Builtin, Immediate):
    """`-> uint64`: the active lanes."""

    name = "read_exec"
    template = "{0} = __builtin_amdgcn_ballot_w64(true);"
    warp_wide = True

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        return [_ballot(machine, machine.active)]


@frozen
class WaveBarrier(Builtin, Immediate):
    """`(mask)`: keeps the compiler from moving the wave's memory accesses across it."""

    name = "wave_barrier"
    template = (
        '__builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront"); __builtin_amdgcn_wave_barrier(); '
        '__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");'
    )
    warp_wide = orders = True

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        machine.converge(inputs[0], machine.active, orders_memory=True)
        return []
