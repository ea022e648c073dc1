"""Blackwell's tensor memory, and the products that accumulate in it (PTX ISA, "TensorCore 5th Generation").

Tensor memory has 128 lanes of 512 columns of 32 bits. An address is `lane << 16 | column`, and warp `w` of a block
reaches only the 32 lanes from `32 * (w % 4)` on. One thread issues a product for the whole block.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from glasstile import ir
from glasstile.isa.machine import Array, Asm, Immediate, Machine
from glasstile.isa.nvidia.sync import Ordering
from glasstile.layout import Digit, slot, thread

LANES, COLUMNS, LEAST_COLUMNS = 128, 512, 32
LANE_SHIFT = 16
WARP_LANES = 32
HALF_LANES = 16
WHOLE_ROWS = 0
MOST_N = 256
STEP_COLUMNS = 8  # of an A in tensor memory, for one instruction
TILE_ROWS = (64, 128, 256)  # of the matrices that users may keep there
DESCRIPTOR_VERSION = 1 << 46  # with this bit, a wgmma's descriptor of a shared operand is a tcgen05's
FORMATS = {  # each operand type's kind of instruction, and its code in the instruction descriptor
    ir.FLOAT16: ("f16", 0),
    ir.BFLOAT16: ("f16", 1),
    ir.FLOAT32: ("tf32", 2),
    ir.FLOAT8_E4M3: ("f8f6f4", 0),
    ir.FLOAT8_E5M2: ("f8f6f4", 1),
}
_DTYPES = {code: dtype for dtype, code in FORMATS.items()}
_FLOAT32_SUMS = 1 << 4


def n_step(m: int) -> int:
    """Return what n must be a multiple of ("Matrix Shape")."""
    return 8 if m == 64 else 16


def aligned_columns(count: int) -> int:
    """Return the columns to set aside for a matrix, so that the next starts at a multiple of 16."""
    return ir.ceildiv(count, 16) * 16


def row_lanes(m: int) -> NDArray[np.int64]:
    """Return the lane of each row of a result, or of an A in tensor memory ("Data Path Layout Organization").

    Each warp's quarter of the lanes starts with a quarter of the rows.
    """
    rows = np.arange(m, dtype=np.int64)
    return rows // (m // 4) * WARP_LANES + rows % (m // 4)


def row_digits(m: int, warpgroups: int) -> list[Digit]:
    """Return which thread gets each row, where `warpgroups` share the groups of 16 lanes in each quarter."""
    halves = m // 4 // HALF_LANES
    return [thread(4, 32), thread(warpgroups, 128), slot(halves // warpgroups), slot(2), thread(8, 4)]


def moved_cells(words: int, repeats: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the lane and the column of each `[thread, register]` of a move ("Matrix Fragments for Shape 16x256b").

    Four threads cover a row with `words` neighbours each: 2 for the shape 16x256b, and 1 for 16x128b. With
    `words` of `WHOLE_ROWS`, the shape is 32x32b, and each thread has a lane of its own.
    """
    if words == WHOLE_ROWS:
        lanes, columns = np.indices((WARP_LANES, repeats))
        return lanes, columns
    threads, registers = np.indices((32, 2 * words * repeats))
    repeat, lower, word = registers // (2 * words), registers // words % 2, registers % words
    return threads // 4 + 8 * lower, (4 * repeat + threads % 4) * words + word


class Product(NamedTuple):
    """What an instruction descriptor says. Sums are float32, and a `transposed` operand has m or n along memory."""

    m: int
    n: int
    a_dtype: ir.DType
    b_dtype: ir.DType
    transpose_a: bool = False
    transpose_b: bool = False

    @property
    def bits(self) -> int:
        types = FORMATS[self.a_dtype][1] << 7 | FORMATS[self.b_dtype][1] << 10
        shape = self.n >> 3 << 17 | self.m >> 4 << 24
        return _FLOAT32_SUMS | types | self.transpose_a << 15 | self.transpose_b << 16 | shape

    @staticmethod
    def decode(kind: str, bits: int) -> Product | None:
        """Return `None` for a descriptor that is invalid, or that uses what we never emit."""
        m, n = (bits >> 24 & 0x1F) << 4, (bits >> 17 & 0x3F) << 3
        a, b = (_DTYPES.get((kind, bits >> shift & 7)) for shift in (7, 10))
        if a is None or b is None or m not in (64, 128) or not 0 < n <= MOST_N or n % n_step(m):
            return None
        product = Product(m, n, a, b, bool(bits >> 15 & 1), bool(bits >> 16 & 1))
        return product if product.bits == bits else None


@dataclass(frozen=True)
class Mma(Ordering):
    """`(d, a, b, instruction descriptor, keep)`: `d = a @ b + (d if keep else 0)`, over 32 bytes of k.

    `d` is an address in tensor memory, and so is `a` with `a_in_tensor_memory`. The others are descriptors.
    """

    kind: str
    a_in_tensor_memory: bool = False
    name, needs = "tcgen05.mma", "tcgen05"

    @property
    def constraints(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("r", "r" if self.a_in_tensor_memory else "l", "l", "r", "r")

    @property
    def text(self) -> str:
        product = f"tcgen05.mma.cta_group::1.kind::{self.kind} [%0], {'[%1]' if self.a_in_tensor_memory else '%1'}"
        return f"{{ .reg .pred keep; setp.ne.b32 keep, %4, 0; {product}, %2, %3, keep; }}"

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return (ir.Mode.READ,) if position in (1, 2) else ()

    def __str__(self) -> str:
        return f"{self.name}.{self.kind}"


@dataclass(frozen=True)
class Reads(Immediate, Asm):
    """`(shared)`: nothing. Barriers and proxy fences are placed as if each thread's product read that tile here."""

    name, text, constraints = "tcgen05.reads", "", ("r",)

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return (ir.Mode.READ,)

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        return ()


@dataclass(frozen=True)
class Commit(Ordering):
    """`(barrier)`: arrive once, when all of this thread's earlier products have completed.

    Users write it too, and "sim" runs it whatever its chip, so it is `lower_tensor_memory` that asks the chip.
    """

    name = "tcgen05.commit"
    text = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
    constraints = ("r",)


@dataclass(frozen=True)
class Move(Asm):
    """A warp's load or store, with the registers laid out as `moved_cells` says."""

    words: int
    repeats: int
    constraint: str
    needs = "tcgen05"
    warp_wide = orders = True

    @property
    def count(self) -> int:
        return (2 * self.words or 1) * self.repeats

    @property
    def lanes(self) -> int:
        return WARP_LANES if self.words == WHOLE_ROWS else HALF_LANES

    @property
    def shape(self) -> str:
        return f"{self.lanes}x{128 * self.words or 32}b.x{self.repeats}"

    def _registers(self, first: int) -> str:
        return ", ".join(f"%{first + each}" for each in range(self.count))

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return ()

    def __str__(self) -> str:
        return f"{self.name}.{self.shape}"


@dataclass(frozen=True)
class Load(Move):
    """`(address) -> registers`. It holds its own wait: the C compiler could move their uses before a later one."""

    name = "tcgen05.ld"

    @property
    def constraints(self) -> tuple[str, ...]:
        return (*[f"={self.constraint}"] * self.count, "r")

    @property
    def text(self) -> str:
        load = f"tcgen05.ld.sync.aligned.{self.shape}.b32 {{{self._registers(0)}}}, [%{self.count}];"
        return f"{load} tcgen05.wait::ld.sync.aligned;"


@dataclass(frozen=True)
class Store(Move):
    """`(address, registers)`. It is in flight until `WaitForStores`."""

    name = "tcgen05.st"

    @property
    def constraints(self) -> tuple[str, ...]:
        return ("r", *self.constraint * self.count)

    @property
    def text(self) -> str:
        return f"tcgen05.st.sync.aligned.{self.shape}.b32 [%0], {{{self._registers(1)}}};"


@dataclass(frozen=True)
class WaitForStores(Ordering):
    name, needs = "tcgen05.wait::st", "tcgen05"
    text = "tcgen05.wait::st.sync.aligned;"
    warp_wide = True


@dataclass(frozen=True)
class FenceBeforeSync(Ordering):
    """Let the next barrier or arrival speak for this thread's earlier uses of tensor memory."""

    name, needs = "tcgen05.fence::before_thread_sync", "tcgen05"
    text = "tcgen05.fence::before_thread_sync;"


@dataclass(frozen=True)
class FenceAfterSync(Ordering):
    """Order this thread's later uses of tensor memory after what it has waited for."""

    name, needs = "tcgen05.fence::after_thread_sync", "tcgen05"
    text = "tcgen05.fence::after_thread_sync;"


@dataclass(frozen=True)
class Allocate(Ordering):
    """`(shared, columns)`: one warp waits until a power of two of columns is free, and stores their address."""

    name, needs = "tcgen05.alloc", "tcgen05"
    text = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;"
    constraints = ("r", "r")
    warp_wide = True

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return (ir.Mode.WRITE,) if position == 0 else ()


@dataclass(frozen=True)
class RelinquishPermit(Ordering):
    """The block will allocate no more, so the next one on its multiprocessor may."""

    name, needs = "tcgen05.relinquish_alloc_permit", "tcgen05"
    text = "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
    warp_wide = True


@dataclass(frozen=True)
class Deallocate(Ordering):
    """`(address, columns)`. A block must free all that it has allocated before it ends."""

    name, needs = "tcgen05.dealloc", "tcgen05"
    text = "tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;"
    constraints = ("r", "r")
    warp_wide = True
