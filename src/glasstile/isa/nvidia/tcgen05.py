"""Blackwell's tensor memory, and the products that accumulate in it (PTX ISA, "TensorCore 5th Generation").

Tensor memory has 128 lanes of 512 columns of 32 bits. An address is `lane << 16 | column`, and warp `w` of a block
reaches only the 32 lanes from `32 * (w % 4)` on. One thread issues a product for the whole block.

The two blocks of a cluster may be `paired` (`cta_group::2`). One instruction then has 256 rows: each block holds 128
rows of A and of the result, and half of the columns of B. All of a kernel's instructions must agree on that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.machine import Array, Asm, Immediate, Machine
from glasstile.isa.nvidia.sync import Ordering
from glasstile.layout import Digit, slot, thread

LANES, COLUMNS, LEAST_COLUMNS = 128, 512, 32
LANE_SHIFT = 16
WARP_LANES = 32
HALF_LANES = 16
WHOLE_ROWS = 0
MOST_N = 256
PAIR = 2  # blocks
STEP_COLUMNS = 8  # of an A in tensor memory, for one instruction
TILE_ROWS = (64, 128, 256)  # of the matrices that users may keep there
DESCRIPTOR_VERSION = 1 << 46  # with this bit, a wgmma's descriptor of a shared operand is a tcgen05's
FORMATS = {  # each operand type's kind of instruction, and its code in the instruction descriptor
    ir.FLOAT16: ("f16", 0),
    ir.BFLOAT16: ("f16", 1),
    ir.FLOAT32: ("tf32", 2),
    ir.FLOAT8_E4M3: ("f8f6f4", 0),
    ir.FLOAT8_E5M2: ("f8f6f4", 1),
    ir.UINT8: ("i8", 0),
    ir.INT8: ("i8", 1),
}
_DTYPES = {code: dtype for dtype, code in FORMATS.items()}
_SUMS = {ir.FLOAT32: 1 << 4, ir.INT32: 2 << 4}


def n_step(m: int, dtype: ir.DType, a_in_tensor_memory: bool = False) -> int:
    """Return what n must be a multiple of ("Matrix Shape"). `m` counts the rows of both blocks of a pair."""
    if m == PAIR * LANES:
        return 32 if a_in_tensor_memory or dtype.is_integer else 16
    return 8 if m == 64 and not dtype.is_integer else 16


def sums_dtype(operand: ir.DType) -> ir.DType:
    return ir.INT32 if operand.is_integer else ir.FLOAT32


def feature_for(operand: ir.DType) -> str:
    """Return what a chip must have to multiply this type."""
    return "tcgen05_int8" if operand.is_integer else "tcgen05"


def cta_group(paired: bool) -> str:
    return f"cta_group::{PAIR if paired else 1}"


def aligned_columns(count: int) -> int:
    """Return the columns to set aside for a matrix, so that the next starts at a multiple of 16."""
    return ir.ceildiv(count, 16) * 16


def allocated_columns(used: int) -> int:
    """Return the columns that a block must allocate to use so many."""
    return max(1 << (used - 1).bit_length(), LEAST_COLUMNS)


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
    """What an instruction descriptor says. A `transposed` operand has m or n along memory."""

    m: int
    n: int
    a_dtype: ir.DType
    b_dtype: ir.DType
    transpose_a: bool = False
    transpose_b: bool = False

    @property
    def shape_bits(self) -> int:
        return self.transpose_a << 15 | self.transpose_b << 16 | self.n >> 3 << 17 | self.m >> 4 << 24

    @property
    def bits(self) -> int:
        types = FORMATS[self.a_dtype][1] << 7 | FORMATS[self.b_dtype][1] << 10
        return _SUMS[sums_dtype(self.a_dtype)] | types | self.shape_bits

    @staticmethod
    def of_shape(bits: int, a: ir.DType, b: ir.DType) -> Product:
        """The inverse of `shape_bits`."""
        return Product(
            (bits >> 24 & 0x1F) << 4, (bits >> 17 & 0x3F) << 3, a, b, bool(bits >> 15 & 1), bool(bits >> 16 & 1)
        )

    @staticmethod
    def decode(kind: str, bits: int, paired: bool = False) -> Product | None:
        """Return `None` for a descriptor that is invalid, or that uses what we never emit."""
        a, b = (_DTYPES.get((kind, bits >> shift & 7)) for shift in (7, 10))
        if a is None or b is None:
            return None
        product, rows = Product.of_shape(bits, a, b), (PAIR * LANES,) if paired else (64, LANES)
        is_valid = product.m in rows and 0 < product.n <= MOST_N and product.n % n_step(product.m, a) == 0
        return product if is_valid and product.bits == bits else None


@frozen
class Mma(Ordering):
    """`(d, a, b, instruction descriptor, keep)`: `d = a @ b + (d if keep else 0)`, over 32 bytes of k.

    `d` is an address in tensor memory, and so is `a` with `a_in_tensor_memory`. The others are descriptors.
    """

    kind: str
    a_in_tensor_memory: bool = False
    paired: bool = False
    name, needs = "tcgen05.mma", "tcgen05"

    @property
    def constraints(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("r", "r" if self.a_in_tensor_memory else "l", "l", "r", "r")

    @property
    def text(self) -> str:
        a = "[%1]" if self.a_in_tensor_memory else "%1"
        product = f"tcgen05.mma.{cta_group(self.paired)}.kind::{self.kind} [%0], {a}"
        return f"{{ .reg .pred keep; setp.ne.b32 keep, %4, 0; {product}, %2, %3, keep; }}"

    def decode(self, bits: int) -> Product | None:
        return Product.decode(self.kind, bits, self.paired)

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return (ir.Mode.READ,) if position in (1, 2) else ()

    def __str__(self) -> str:
        return f"{self.name}.{self.kind}" + ".pair" * self.paired


@frozen
class Reads(Immediate, Asm):
    """`(shared)`: nothing. Barriers and proxy fences are placed as if each thread's product read that tile here.

    After the `last`, no product or TMA load that started earlier still uses the tile.
    """

    last: bool = False
    name, text, constraints = "tcgen05.reads", "", ("r",)

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return (ir.Mode.READ,)

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        return ()


@frozen
class Commit(Ordering):
    """`(barrier)`: arrive once, when all of this thread's earlier products have completed.

    Users write it too, and "sim" runs it whatever its chip, so it is `lower_tensor_memory` that asks the chip.
    With `multicast`, it arrives at that address in both blocks of the pair.
    """

    paired: bool = False
    multicast: bool = False
    name = "tcgen05.commit"
    constraints = ("r",)

    @property
    def text(self) -> str:
        commit = f"tcgen05.commit.{cta_group(self.paired)}.mbarrier::arrive::one.shared::cluster"
        if not self.multicast:
            return f"{commit}.b64 [%0];"
        mask = f".reg .b16 mask; mov.b16 mask, {(1 << PAIR) - 1};"  # ptxas 12.9 refuses an immediate
        return f"{{ {mask} {commit}.multicast::cluster.b64 [%0], mask; }}"

    def __str__(self) -> str:
        return self.name + ".multicast" * self.multicast


@frozen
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


@frozen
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


@frozen
class Store(Move):
    """`(address, registers)`. It is in flight until `WaitForStores`."""

    name = "tcgen05.st"

    @property
    def constraints(self) -> tuple[str, ...]:
        return ("r", *self.constraint * self.count)

    @property
    def text(self) -> str:
        return f"tcgen05.st.sync.aligned.{self.shape}.b32 [%0], {{{self._registers(1)}}};"


@frozen
class WaitForStores(Ordering):
    name, needs = "tcgen05.wait::st", "tcgen05"
    text = "tcgen05.wait::st.sync.aligned;"
    warp_wide = True


@frozen
class FenceBeforeSync(Ordering):
    """Let the next barrier or arrival speak for this thread's earlier uses of tensor memory."""

    name, needs = "tcgen05.fence::before_thread_sync", "tcgen05"
    text = "tcgen05.fence::before_thread_sync;"


@frozen
class FenceAfterSync(Ordering):
    """Order this thread's later uses of tensor memory after what it has waited for."""

    name, needs = "tcgen05.fence::after_thread_sync", "tcgen05"
    text = "tcgen05.fence::after_thread_sync;"


@frozen
class Management(Ordering):
    """One warp executes it, or if `paired` one warp of each block, and the first may wait for the second."""

    paired: bool = False
    needs = "tcgen05"
    warp_wide = True

    @property
    def opcode(self) -> str:
        return f"{self.name}.{cta_group(self.paired)}.sync.aligned"


@frozen
class Allocate(Management):
    """`(shared, columns)`: wait until a power of two of columns is free, and store their address."""

    name = "tcgen05.alloc"
    constraints = ("r", "r")

    @property
    def text(self) -> str:
        return f"{self.opcode}.shared::cta.b32 [%0], %1;"

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return (ir.Mode.WRITE,) if position == 0 else ()


@frozen
class RelinquishPermit(Management):
    """The block will allocate no more, so the next one on its multiprocessor may."""

    name = "tcgen05.relinquish_alloc_permit"

    @property
    def text(self) -> str:
        return f"{self.opcode};"


@frozen
class Deallocate(Management):
    """`(address, columns)`. A block must free all that it has allocated before it ends."""

    name = "tcgen05.dealloc"
    constraints = ("r", "r")

    @property
    def text(self) -> str:
        return f"{self.opcode}.b32 %0, %1;"
