"""What a CDNA wave needs around a wait for other blocks. The simulator follows the atomics, and so skips these."""

from __future__ import annotations

from collections.abc import Sequence

from glasstile.diagnostics.frozen import frozen
from glasstile.isa.extern import Builtin
from glasstile.isa.machine import Array, Immediate, Machine


class _WithoutResult(Builtin, Immediate):
    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        return []


@frozen
class DeviceFence(_WithoutResult):
    """`()`: a `release` writes the wave's stores back for the whole device, and an `acquire` drops its cached loads."""

    order: str
    name = "device_fence"
    orders = True

    @property
    def template(self) -> str:  # type: ignore[override]
        return f'__builtin_amdgcn_fence(__ATOMIC_{self.order.upper()}, "agent");'

    def __str__(self) -> str:
        return f"{self.name}.{self.order}"


@frozen
class Sleep(_WithoutResult):
    """`()`: lets other waves issue for about 64 cycles (CDNA ISA, `S_SLEEP`)."""

    name = "sleep"
    template = "__builtin_amdgcn_s_sleep(1);"
