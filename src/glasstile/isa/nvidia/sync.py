"""Barriers in shared memory, fences and register budgets (PTX ISA, "Parallel Synchronization and Communication")."""

from __future__ import annotations

from collections.abc import Sequence

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.machine import Array, Asm, Immediate, Machine


class Ordering(Asm):
    """It orders memory accesses, and the addresses that it takes are not data."""

    orders = synchronizes = True
    constraints: tuple[str, ...] = ()

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return ()


@frozen
class MbarrierInit(Ordering):
    """`(barrier, arrivals)`."""

    name, needs = "mbarrier.init", "mbarrier"
    text = "mbarrier.init.shared::cta.b64 [%0], %1;"
    constraints = ("r", "r")


@frozen
class MbarrierArrive(Ordering):
    """`(barrier)`: one arrival for each thread that executes it."""

    name, needs = "mbarrier.arrive", "mbarrier"
    text = "{ .reg .b64 state; mbarrier.arrive.shared::cta.b64 state, [%0]; }"
    constraints = ("r",)


@frozen
class MbarrierArriveRemote(Ordering):
    """`(barrier, rank)`: arrive on that barrier in block `rank` of the cluster.

    The default scope is the block, which is enough to hand back a slot. One that `publishes` has the cluster's, so
    that the other block sees what this thread wrote before.
    """

    publishes: bool = False
    name, needs = "mbarrier.arrive.remote", "cluster"
    constraints = ("r", "r")

    @property
    def text(self) -> str:
        arrive = f"mbarrier.arrive{'.release.cluster' * self.publishes}.shared::cluster.b64 _, [at];"
        return f"{{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; {arrive} }}"


@frozen
class MbarrierExpect(Ordering):
    """`(barrier, bytes)`: hold the phase open until that many more bytes have landed."""

    name, needs = "mbarrier.expect_tx", "tma"
    text = "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;"
    constraints = ("r", "r")


@frozen
class MbarrierArriveExpect(Ordering):
    """`(barrier, bytes)`: `MbarrierExpect`, then `MbarrierArrive`."""

    name, needs = "mbarrier.arrive.expect_tx", "tma"
    text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
    constraints = ("r", "r")


@frozen
class MbarrierWait(Ordering):
    """`(barrier, parity)`: wait until the barrier's current phase has the other parity, so that this one is complete.

    A new barrier is in phase 0, so a wait for parity 1 returns at once.

    Chips before Hopper cannot sleep on a barrier, so there the thread must `spin`. With `across_blocks` it also sees
    what the other blocks of its cluster published.
    """

    spin: bool = False
    across_blocks: bool = False
    name, needs = "mbarrier.wait", "mbarrier"
    constraints = ("r", "r")

    @property
    def text(self) -> str:
        scope = ".acquire.cluster" * self.across_blocks
        test = f"mbarrier.{'test' if self.spin else 'try'}_wait.parity{scope}.shared::cta.b64 done, [%0], %1;"
        return f"{{ .reg .pred done; AGAIN: {test} @!done bra AGAIN; }}"


@frozen
class FenceMbarrierInit(Ordering):
    """Make this thread's `MbarrierInit`s visible to the cluster and to the copy engine, with the next barrier."""

    name, needs = "fence.mbarrier_init", "tma"
    text = "fence.mbarrier_init.release.cluster;"


@frozen
class FenceProxyAsync(Ordering):
    """Order the ordinary writes before it ahead of later TMA and wgmma accesses, in shared memory or everywhere."""

    everywhere: bool = False
    name, needs = "fence.proxy.async", "tma"

    @property
    def text(self) -> str:
        return "fence.proxy.async;" if self.everywhere else "fence.proxy.async.shared::cta;"

    def __str__(self) -> str:
        return self.text[:-1]


@frozen
class ClusterBarrier(Ordering):
    """A barrier over every thread of the cluster that has not ended."""

    name, needs = "barrier.cluster", "cluster"
    text = "barrier.cluster.arrive; barrier.cluster.wait;"


@frozen
class ClusterArrive(Ordering):
    """The first half of `ClusterBarrier`, which does not block."""

    name, needs = "barrier.cluster.arrive", "cluster"
    text = "barrier.cluster.arrive;"


@frozen
class ClusterWait(Ordering):
    """The second half of `ClusterBarrier`. It orders only what the threads did before they arrived."""

    name, needs = "barrier.cluster.wait", "cluster"
    text = "barrier.cluster.wait;"


@frozen
class SchedulingBreak(Immediate, Asm):
    """`(warp)`: nothing. It is a loop that never runs, which ptxas cannot know, and so moves no instruction across."""

    name = "scheduling_break"
    text = "{ .reg .pred p; AGAIN: setp.lt.s32 p, %0, 0; @p nanosleep.u32 1; @p bra.uni AGAIN; }"
    constraints = ("r",)

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        return ()


@frozen
class Opaque(Immediate, Asm):
    """`(word) -> word`: the same value. The C compiler cannot know that, so it hoists nothing that follows from it."""

    name = "opaque"
    text = "mov.b32 %0, %1;"
    constraints = ("=r", "r")

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        return inputs


@frozen
class SetMaxRegisters(Ordering):
    """A warpgroup gives registers back to its block, or waits until it can take more."""

    count: int
    increase: bool
    name, needs = "setmaxnreg", "setmaxnreg"
    warp_wide = True

    @property
    def text(self) -> str:
        return f"setmaxnreg.{'inc' if self.increase else 'dec'}.sync.aligned.u32 {self.count};"

    def __str__(self) -> str:
        return f"setmaxnreg.{'inc' if self.increase else 'dec'}.{self.count}"
