"""Stores to the shared memory of another block of the cluster (PTX ISA, "mapa" and "st")."""

from __future__ import annotations

from dataclasses import dataclass

from glasstile import ir
from glasstile.isa.machine import Asm
from glasstile.isa.nvidia.sync import Ordering


@dataclass(frozen=True)
class StoreRemote(Asm):
    """`(shared, rank, bits)`: store the low `size_bytes` of `bits` at that address in block `rank`."""

    size_bytes: int
    name, needs = "store.remote", "cluster"
    orders = synchronizes = True

    @property
    def text(self) -> str:
        store = f"st.shared::cluster.u{8 * self.size_bytes} [at], %2;"
        return f"{{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; {store} }}"

    @property
    def constraints(self) -> tuple[str, ...]:
        return "r", "r", "l" if self.size_bytes == 8 else "r"

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        """The rank may be this block's own."""
        return (ir.Mode.WRITE,)


@dataclass(frozen=True)
class FenceCluster(Ordering):
    """Order this thread's earlier accesses ahead of its later ones, for every block of the cluster."""

    name, needs = "fence.cluster", "cluster"
    text = "fence.acq_rel.cluster;"
