"""Hopper's warpgroup product (PTX ISA, "Asynchronous Warpgroup Level Matrix Multiply-Accumulate")."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.machine import Asm
from glasstile.isa.nvidia.sync import Ordering
from glasstile.layout import Layout, Swizzled, slot, swizzle_address, thread

ROWS = 64
DEPTH_BYTES = 32
PTX_TYPES = {
    ir.FLOAT16: "f16", ir.BFLOAT16: "bf16", ir.FLOAT32: "tf32", ir.FLOAT8_E4M3: "e4m3", ir.FLOAT8_E5M2: "e5m2",
    ir.INT8: "s8", ir.UINT8: "u8",
}  # fmt: skip
WORKING_REGISTERS = 32  # beside one instruction's accumulators; with fewer at launch, ptxas refuses the kernel
ADDRESS_MASK = 0x3FFF  # of each address field of a descriptor, which counts in units of 16 bytes
_SWIZZLE_MODES = (16, 128, 64, 32)  # the width in bytes for each value of a descriptor's top two bits


def column_counts(dtype: ir.DType) -> list[int]:
    """Return the values of n that the instruction has ("Matrix Shape")."""
    return [n for n in range(8, 257, 8) if dtype.is_float or n <= 32 or n % 16 == 0]


def accumulator_layout(columns: int) -> Layout:
    """Return the 64 x `columns` result of one warpgroup."""
    return Layout(
        (ROWS, columns), [[thread(4, 32), slot(2), thread(8, 4)], [slot(columns // 8), thread(4, 1), slot(2)]]
    )


def accumulator_order(columns: int) -> NDArray[np.int64]:
    """Return the slot of `accumulator_layout` for each accumulator operand. They go 8 columns at a time."""
    return np.arange(columns // 2).reshape(2, columns // 8, 2).transpose(1, 0, 2).ravel()


def operand_layout(dtype: ir.DType) -> Layout:
    """Return the layout of an A operand in registers: 64 rows of 32 bytes."""
    packed = 4 // dtype.bytes
    return Layout((ROWS, 8 * packed), [[thread(4, 32), slot(2), thread(8, 4)], [slot(2), thread(4, 1), slot(packed)]])


OPERAND_ORDER = (0, 2, 1, 3)  # the 32-bit word of `operand_layout`'s slots for each A operand


def descriptor_bits(width_bytes: int, leading_bytes: int, stride_bytes: int) -> int:
    """Return a matrix descriptor without its start address, which goes in the low 14 bits in units of 16 bytes."""
    return _SWIZZLE_MODES.index(width_bytes) << 62 | stride_bytes >> 4 << 32 | leading_bytes >> 4 << 16


def panel_descriptor(layout: Swizzled, transposed: bool) -> int:
    """Return the `descriptor_bits` for a part of a swizzled tile.

    `transposed` means that m or n runs along its rows.
    """
    width = layout.width_bytes
    eight_rows, panel = 8 * width, layout.shape[-2] * width
    if transposed and width == 16:
        return descriptor_bits(width, eight_rows, panel)
    return descriptor_bits(width, panel if transposed or width == 16 else 16, eight_rows)


def operand_addresses(descriptor: int, extent: int, item_bytes: int, transposed: bool) -> NDArray[np.int64]:
    """Return the shared address of each `[m or n, k]` of the operand that a descriptor names ("Strides", "Canonical
    Layouts").

    `transposed` means that m or n runs along memory.
    """
    start, leading, stride = ((descriptor >> shift & ADDRESS_MASK) << 4 for shift in (0, 16, 32))
    width = _SWIZZLE_MODES[descriptor >> 62]
    mn, k = np.arange(extent, dtype=np.int64)[:, None], np.arange(DEPTH_BYTES // item_bytes, dtype=np.int64)
    if not transposed:
        along = k * item_bytes
        offset = mn // 8 * stride + mn % 8 * width + along // width * leading + along % width
    else:
        along = mn * item_bytes
        across_panels, across_depth = (stride, leading) if width == 16 else (leading, stride)
        offset = along // width * across_panels + along % width + k // 8 * across_depth + k % 8 * width
    return swizzle_address(start + offset, width)


@frozen
class Wgmma(Asm):
    """`(a, b, keep) -> accumulators`, updated in place: `d = a @ b + (d if keep else 0)`, 64 x `columns` x 32 bytes.

    `b` is a uint64 descriptor, and so is `a` unless it is four uint32 `Registers`. `keep` is an int32.
    Accumulators are float32 or int32.
    """

    columns: int
    a_dtype: ir.DType
    b_dtype: ir.DType
    a_in_registers: bool = False
    transpose_a: bool = False
    transpose_b: bool = False
    name, needs = "wgmma", "wgmma"
    warp_wide = orders = True

    @property
    def depth(self) -> int:
        return DEPTH_BYTES // self.a_dtype.bytes

    @property
    def _shape_and_types(self) -> str:
        result = "f32" if self.a_dtype.is_float else "s32"
        return f"m64n{self.columns}k{self.depth}.{result}.{PTX_TYPES[self.a_dtype]}.{PTX_TYPES[self.b_dtype]}"

    @property
    def constraints(self) -> tuple[str, ...]:
        accumulators = ["+f" if self.a_dtype.is_float else "+r"] * (self.columns // 2)
        return (*accumulators, *("rrrr" if self.a_in_registers else "l"), "l", "r")

    @property
    def text(self) -> str:
        *operands, b, keep = (f"%{each}" for each in range(len(self.constraints)))
        d, a = ", ".join(operands[: self.columns // 2]), ", ".join(operands[self.columns // 2 :])
        flags = [1, 1] if self.a_dtype.is_float else []
        if self.a_dtype.bytes == 2:
            flags += [int(self.transpose_a)] * (not self.a_in_registers) + [int(self.transpose_b)]
        return (
            f"{{ .reg .pred keep; setp.ne.b32 keep, {keep}, 0; wgmma.mma_async.sync.aligned.{self._shape_and_types}"
            f" {{{d}}}, {f'{{{a}}}' if self.a_in_registers else a}, {b}, keep{''.join(f', {f}' for f in flags)}; }}"
        )

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return (ir.Mode.READ,)

    def __str__(self) -> str:
        return f"wgmma.{self._shape_and_types}{'.trans_a' * self.transpose_a}{'.trans_b' * self.transpose_b}"


@frozen
class WgmmaFence(Ordering):
    """Needed between any other access to a wgmma's registers and that wgmma."""

    name, needs = "wgmma.fence", "wgmma"
    text = "wgmma.fence.sync.aligned;"
    warp_wide = True


@frozen
class WgmmaCommit(Ordering):
    name, needs = "wgmma.commit_group", "wgmma"
    text = "wgmma.commit_group.sync.aligned;"
    warp_wide = True


@frozen
class WgmmaWait(Ordering):
    """Wait until at most `pending` of this warp's committed groups are in flight."""

    pending: int
    name, needs = "wgmma.wait_group", "wgmma"
    warp_wide = True

    @property
    def text(self) -> str:
        return f"wgmma.wait_group.sync.aligned {self.pending};"

    def __str__(self) -> str:
        return f"{self.name}.{self.pending}"


@frozen
class PinRegisters(Ordering):
    """`-> registers`. It emits nothing and means nothing; it keeps the C compiler from moving their uses across it."""

    count: int
    constraint: str
    name = "pin"
    text = ""

    @property
    def constraints(self) -> tuple[str, ...]:  # type: ignore[override]
        return (f"+{self.constraint}",) * self.count
