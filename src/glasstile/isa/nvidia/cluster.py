"""Accesses to the shared memory of other blocks of the cluster (PTX ISA, "mapa", "ld" and "st")."""

from __future__ import annotations

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.machine import Asm
from glasstile.isa.nvidia.sync import Ordering


@frozen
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


@frozen
class SumAcrossCluster(Asm):
    """`(shared)`: add up four words at that address over all `blocks`, in order of rank, and store them in the first.

    It does so `count` times, at addresses `stride_bytes` apart, with all loads in flight together.
    """

    blocks: int
    dtype: ir.DType
    count: int
    stride_bytes: int
    name, needs = "sum.cluster", "cluster"
    orders = synchronizes = True
    constraints = ("r",)

    @property
    def text(self) -> str:
        ranks, rounds, add = range(self.blocks), range(self.count), "add.rn.f32" if self.dtype.is_float else "add.s32"

        def words(at: int, rank: int) -> list[str]:
            return [f"word{(at * self.blocks + rank) * 4 + each}" for each in range(4)]

        lines = [f".reg .b32 base<{self.blocks}>, word<{self.count * self.blocks * 4}>;"]
        lines += [f"mapa.shared::cluster.u32 base{rank}, %0, {rank};" for rank in ranks]
        for at in rounds:
            lines += [
                f"ld.shared::cluster.v4.b32 {{{', '.join(words(at, rank))}}}, [base{rank}+{at * self.stride_bytes}];"
                for rank in ranks
            ]
        for at in rounds:
            lines += [f"{add} {a}, {a}, {b};" for rank in ranks[1:] for a, b in zip(words(at, 0), words(at, rank))]
            lines += [f"st.shared::cluster.v4.b32 [base0+{at * self.stride_bytes}], {{{', '.join(words(at, 0))}}};"]
        return f"{{ {' '.join(lines)} }}"


@frozen
class FenceCluster(Ordering):
    """Order this thread's earlier accesses ahead of its later ones, for every block of the cluster."""

    name, needs = "fence.cluster", "cluster"
    text = "fence.acq_rel.cluster;"
