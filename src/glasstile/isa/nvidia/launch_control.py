"""A running cluster cancels one that has not started, to do its work (PTX ISA, "clusterlaunchcontrol").

"sim" runs these instructions whatever its chip, so it is `specialize` that asks the chip for them.
"""

from __future__ import annotations

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.nvidia.sync import Ordering

RESPONSE_BYTES = 16


@frozen
class TryCancel(Ordering):
    """`(response, barrier)`: ask. The response lands in shared memory, and counts its bytes on the barrier.

    With `multicast` it does so at those addresses in every block of the cluster.
    """

    multicast: bool = False
    name = "clusterlaunchcontrol.try_cancel"
    constraints = ("r", "r")
    sees_cluster = True

    @property
    def text(self) -> str:
        mode = ".multicast::cluster::all" * self.multicast
        return f"{self.name}.async.shared::cta.mbarrier::complete_tx::bytes{mode}.b128 [%0], [%1];"

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return (ir.Mode.WRITE,) if position == 0 else ()


@frozen
class QueryCancel(Ordering):
    """`(response) -> (cancelled, x, y, z)`: the index of the cancelled cluster's first block, or else zeros."""

    name = "clusterlaunchcontrol.query_cancel"
    constraints = ("=r", "=r", "=r", "=r", "r")
    text = (
        "{ .reg .pred cancelled; .reg .b128 response; ld.shared.b128 response, [%4];"
        f" {name}.is_canceled.pred.b128 cancelled, response;"
        " selp.u32 %0, 1, 0, cancelled; mov.u32 %1, 0; mov.u32 %2, 0; mov.u32 %3, 0;"
        f" @cancelled {name}.get_first_ctaid.v4.b32.b128 {{%1, %2, %3, _}}, response; }}"
    )

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return (ir.Mode.READ,)
