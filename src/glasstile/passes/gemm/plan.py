"""One instruction, and how copies of it tile a product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from glasstile import ir
from glasstile.analysis.groups import Group
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.amd.mfma import Mfma
from glasstile.isa.chips import Chip
from glasstile.isa.nvidia import wgmma
from glasstile.isa.nvidia.mma import Mma
from glasstile.layout import Digit, Layout, blocked, slot, thread

FP8 = (ir.FLOAT8_E4M3, ir.FLOAT8_E5M2)
_INT8 = (ir.INT8, ir.UINT8)
BY_DESCRIPTORS = ("wgmma", "tcgen05")  # the kinds that read shared tiles themselves, while the threads go on
_TF32_MASK = 0xFFFFE000


def tf32_bits(word: ir.Expr) -> ir.Expr:
    """The bits of a float32 that a product reads."""
    return word & ir.Const(_TF32_MASK, ir.UINT32)


def word_dtype(dtype: ir.DType) -> ir.DType:
    """What an instruction's operand registers hold."""
    return ir.FLOAT64 if dtype == ir.FLOAT64 else ir.UINT32


@frozen
class Piece:
    """One operand of one instruction. `order` gives the word of the layout's slots for each of its registers."""

    dtype: ir.DType
    layout: Layout
    order: tuple[int, ...]

    def registers(self, words: ir.Buffer, tile: Layout, row: Any, column: Any) -> ir.Registers:
        """The registers of piece `(row, column)` of a thread's share of `tile`, whose slots `words` holds."""
        packed = words.dtype.bytes // self.dtype.bytes
        rows, width = self.layout.slot_shape[0], self.layout.slot_shape[1] // packed
        pitch = tile.slot_shape[1] // packed
        offsets = [word // width * pitch + word % width for word in self.order]
        return ir.Registers(words, row * (rows * pitch) + column * width, offsets)


@frozen
class Atom:
    """One instruction, over (m, k), (n, k) and (m, n). wgmma's B is never in registers, and has only a type."""

    kind: str
    a: Piece
    b: Piece
    c: Piece
    instruction: ir.Instruction | None = None

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.c.layout.shape[0], self.c.layout.shape[1], self.a.layout.shape[1]

    @property
    def threads(self) -> int:
        return self.c.layout.threads


def accumulator_dtype(gemm: ir.Gemm) -> ir.DType:
    a, b, c = (each.buffer.dtype for each in (gemm.a, gemm.b, gemm.c))
    if a.is_float or b.is_float or gemm.scales:
        return ir.FLOAT64 if ir.FLOAT64 in (a, b) else ir.FLOAT32
    return ir.INT64 if max(a.bits, b.bits) == 64 or (max(a.bits, b.bits) > 8 and c.bits == 64) else ir.INT32


def has_tensor_core_form(a: ir.DType, b: ir.DType) -> bool:
    """Whether NVIDIA's products, wgmma among them, take these two types together."""
    return (a == b and a in wgmma.PTX_TYPES) or any(a in family and b in family for family in (FP8, _INT8))


def warp_atom(a: ir.DType, b: ir.DType, chip: Chip) -> Atom | None:
    """The warp-wide instruction for these operands, which may want them converted to float16."""
    if a.bits == b.bits == 8 and (a.is_float or b.is_float) and not (chip.has("fp8") and a in FP8 and b in FP8):
        a = b = ir.FLOAT16  # which holds every 8-bit value exactly
    if chip.has("mma") and (has_tensor_core_form(a, b) or a == b == ir.FLOAT64):
        mma = Mma(a, b)
        result = Piece(mma.accumulator_dtype, mma.c, mma.c_order)
        return Atom("mma", Piece(a, mma.a, mma.a_order), Piece(b, mma.b, mma.b_order), result, mma.instruction)
    if chip.has("mfma") and a == b and (mfma := Mfma.of(a, chip)):
        # It is given B first, so it computes the transpose. Then a result is laid out like the next product's A.
        operand = Piece(a, mfma.operand, tuple(range(mfma.words)))
        transposed = mfma.result.select((1, 0))
        result = Piece(ir.FLOAT32 if a.is_float else ir.INT32, transposed, tuple(range(transposed.slots)))
        return Atom("mfma", operand, operand, result, mfma)
    return None


def warpgroup_atom(a: ir.DType, b: ir.DType, columns: int) -> Atom:
    order = tuple(map(int, wgmma.accumulator_order(columns)))
    result = Piece(ir.FLOAT32 if a.is_float else ir.INT32, wgmma.accumulator_layout(columns), order)
    left = Piece(a, wgmma.operand_layout(a), wgmma.OPERAND_ORDER)
    return Atom("wgmma", left, Piece(b, left.layout, ()), result)


@frozen
class Tiling:
    """A `grid` of units (warps or warpgroups) over the result, each with `repeats` instructions down and across.

    Units take rows in turn and columns in blocks, which makes a result laid out alike under wgmma and `mma.sync`.
    The units of the group that the grid leaves over hold replicas. What sticks out of `mnk` is padding.

    With `swapped` operands it is all of the transposed product, whose rows are the columns of the user's B.
    """

    atom: Atom
    mnk: tuple[int, int, int]
    grid: tuple[int, int]
    group: Group
    swapped: bool = False

    @property
    def repeats(self) -> tuple[int, int]:
        down, across = (ir.ceildiv(*pair) for pair in zip(self.mnk, self._covered))
        return down, across

    @property
    def _covered(self) -> tuple[int, int]:
        return self.atom.mnk[0] * self.grid[0], self.atom.mnk[1] * self.grid[1]

    @property
    def share(self) -> tuple[int, int]:
        """The rows and columns that one unit computes."""
        return self.repeats[0] * self.atom.mnk[0], self.repeats[1] * self.atom.mnk[1]

    def _digits(self, axis: int, inner: Sequence[Digit]) -> list[Digit]:
        if axis == 0:
            return [slot(self.repeats[0]), thread(self.grid[0], self.atom.threads), *inner]
        return [thread(self.grid[1], self.atom.threads * self.grid[0]), slot(self.repeats[1]), *inner]

    def operand(self, axis: int, depth: int) -> Layout:
        """`depth` columns of A over (m, k) for axis 0, or of B over (n, k) for axis 1."""
        across, along = (self.atom.a, self.atom.b)[axis].layout.dims
        dims = [self._digits(axis, across), [slot(ir.ceildiv(depth, self.atom.mnk[2])), *along]]
        return Layout((self.mnk[axis], depth), dims, self.group.count, self.group.first)

    @property
    def result(self) -> Layout:
        dims = [self._digits(axis, inner) for axis, inner in enumerate(self.atom.c.layout.dims)]
        return Layout(self.mnk[:2], dims, self.group.count, self.group.first)

    def __str__(self) -> str:
        (m, n, k), (down, across) = self.atom.mnk, self.grid
        units = {128: "warpgroups", 256: "pairs of warpgroups"}.get(self.atom.threads, "warps")
        return (
            f"{self.atom.kind} m{m}n{n}k{k} on {down}x{across} {units}" + ", with its operands swapped" * self.swapped
        )


@frozen
class MmaPlan:
    """How a `Gemm` runs. `kind` is "wgmma", "tcgen05", "mma", "mfma", or "fma", which has no `tiling`.

    `c`, `a` and `b` are the layouts that its fragments must have, and `None` for an operand in shared memory.
    A fragment A is (m, k) and a fragment B is (n, k).
    """

    kind: str
    c: Layout
    a: Layout | None = None
    b: Layout | None = None
    tiling: Tiling | None = None

    @staticmethod
    def tiled(tiling: Tiling, a_in_registers: bool, b_in_registers: bool) -> MmaPlan:
        """The operands are named as the instruction takes them."""
        depth = tiling.mnk[2]
        a, b = (
            tiling.operand(axis, depth) if held else None for axis, held in enumerate((a_in_registers, b_in_registers))
        )
        if tiling.swapped:
            return MmaPlan(tiling.atom.kind, tiling.result.select((1, 0)), b, a, tiling)
        return MmaPlan(tiling.atom.kind, tiling.result, a, b, tiling)

    @staticmethod
    def scalar(shape: Sequence[int], group: Group) -> MmaPlan:
        return MmaPlan("fma", blocked(shape, group.count, first=group.first))

    @property
    def asynchronous(self) -> bool:
        """Whether the threads go on while the tensor cores work, until a `WaitGemm`."""
        return self.kind in BY_DESCRIPTORS

    @property
    def swapped(self) -> bool:
        return self.tiling is not None and self.tiling.swapped

    def queues_behind(self, other: MmaPlan) -> bool:
        """Whether it may follow `other` on one accumulator with no wait: their instructions' results are alike."""
        mine, theirs = (each.tiling and (each.tiling.atom.c, each.tiling.atom.instruction) for each in (self, other))
        return self.c == other.c and mine is not None and mine == theirs

    @property
    def launch_registers(self) -> int:
        """The least that the kernel can be compiled for, whatever `setmaxnreg` later grants."""
        return self.tiling.atom.c.layout.slots + wgmma.WORKING_REGISTERS if self.tiling and self.kind == "wgmma" else 0

    def __str__(self) -> str:
        return str(self.tiling or self.kind)

    __repr__ = __str__
