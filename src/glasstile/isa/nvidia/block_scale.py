"""Products whose operands have a scale for each block along k (PTX ISA, "Block Scaling").

An instruction takes 32 bytes of each row: 32 fp8 elements, or 64 of e2m1 with the first of each pair in the low bits.
On sm_120a it is an `mma.sync` with the fragments of the fp8 one, and on sm_100a a `tcgen05.mma`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.machine import Array, Asm, Immediate, Machine
from glasstile.isa.nvidia.wgmma import DEPTH_BYTES, PTX_TYPES

PAIRS = ir.INT8  # the type of a tile that holds two e2m1 in each byte
_WARP = 32


class Kind(NamedTuple):
    """An instruction takes `scales` consecutive bytes for each row, each for a `block` of its elements."""

    name: str
    block: int
    scales: int

    @property
    def depth(self) -> int:
        return self.block * self.scales

    @property
    def scale_dtype(self) -> ir.DType:
        return ir.FLOAT8_E4M3 if self.block == ir.NVFP4_BLOCK else ir.FLOAT8_E8M0


MXFP8, MXFP4, NVFP4 = (
    Kind("mxf8f6f4", ir.MX_BLOCK, 1),
    Kind("mxf4", ir.MX_BLOCK, 2),
    Kind("mxf4nvf4", ir.NVFP4_BLOCK, 4),
)


def kind_of(gemm: ir.Gemm) -> Kind:
    """Return the instruction for a product's operands as they are stored."""
    if gemm.a.buffer.dtype != PAIRS:
        return MXFP8
    return NVFP4 if gemm.operand_scales[0].granularity == ir.NVFP4_BLOCK else MXFP4


def depth_of(gemm: ir.Gemm) -> int:
    """Return a product's K in elements. That of `Gemm.mnk` counts bytes."""
    return gemm.mnk[2] * kind_of(gemm).depth // DEPTH_BYTES


@cache
def _table(dtype: ir.DType) -> Array:
    """Return `[byte, element]`: the values that each byte holds."""
    every = np.arange(256, dtype=np.uint8)[:, None]
    if dtype != PAIRS:
        return every.view(dtype.numpy).astype(np.float64)
    codes = np.concatenate([every & 15, every >> 4], 1).astype(int)
    exponent, fraction = codes >> 1 & 3, codes & 1
    return np.where(exponent, np.ldexp(2.0 + fraction, exponent - 2), fraction / 2) * np.where(codes & 8, -1, 1)


def elements(data: Array, dtype: ir.DType) -> Array:
    """Return the float64 values of `[..., row, byte]`, as `[..., row, k]`."""
    return _table(dtype).take(data.view(np.uint8), 0).reshape(*data.shape[:-1], -1)


def scale_values(data: Array, dtype: ir.DType) -> Array:
    """Return the float64 value of each of these bytes."""
    return _table(dtype)[data & 0x7F if dtype == ir.FLOAT8_E4M3 else data, 0]


def scaled(kind: Kind, data: Array, dtype: ir.DType, scales: Array) -> Array:
    """Return `[..., row, byte]` times the low bytes of each row's word in `scales`, as `[..., row, k]`. It is exact."""
    found = scales[..., None] >> np.arange(0, 8 * kind.scales, 8, dtype=np.uint32) & np.uint32(0xFF)
    return elements(data, dtype) * scale_values(found, kind.scale_dtype).repeat(kind.block, -1)


def rounded_sum(total: Array) -> Array:
    """Round an instruction's float64 sum to float32 as the tensor cores do: towards zero, but 2**128 to infinity."""
    nearest = total.astype(np.float32)
    is_above = (np.abs(nearest) > np.abs(total)) & (np.abs(total) < 2.0**128)
    return np.where(is_above, np.nextafter(nearest, np.float32(0)), nearest)


def scale_row(axis: int, lane: Any) -> Any:
    """Return the row of A (axis 0) or of B whose scales a lane gives to `mma.sync`, if it gives any."""
    return lane // 4 + (0 if axis else lane % 2 * 8)


_GIVING_LANES = tuple(
    np.array([next(lane for lane in range(_WARP) if scale_row(axis, lane) == row) for row in range(rows)])
    for axis, rows in enumerate((16, 8))
)


@frozen
class ScaledMma(Immediate, Asm):
    """`(4 words of A, 2 of B, A's scales, B's scales) -> 4 accumulators`, updated in place: 16 x 8 x 32 bytes.

    All four selectors are 0, so scales are the low bytes of lanes `4 * g` and `4 * g + 1` for A, and `4 * g` for B.
    MXFP4 is spelt with the kind of NVFP4, as in CUTLASS and Triton.
    """

    kind: Kind
    a_dtype: ir.DType
    b_dtype: ir.DType
    name, needs = "mma.block_scale", "scaled_mma"
    constraints = (*["+f"] * 4, *"r" * 8)
    warp_wide = lane_exchange = inexact = True

    @property
    def text(self) -> str:
        kind = self.kind
        a, b = ("e2m1" if each == PAIRS else PTX_TYPES[each] for each in (self.a_dtype, self.b_dtype))
        form = f"kind::{(MXFP8 if kind == MXFP8 else NVFP4).name}.block_scale.scale_vec::{kind.scales}X"
        types = f"f32.{a}.{b}.f32.{'ue4m3' if kind.scale_dtype == ir.FLOAT8_E4M3 else 'ue8m0'}"
        operands = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0}"
        return f"mma.sync.aligned.m16n8k{kind.depth}.row.col.{form}.{types} {operands};"

    def _operand(self, axis: int, registers: Sequence[Array], scales: Array) -> Array:
        """Lane `4 * g + q` holds words `q` and `4 + q` of row `g`. For A, its odd registers are of row `g + 8`."""

        def by_warp(each: Array) -> Array:
            return each.reshape(*each.shape[:-1], -1, _WARP)

        words = np.stack([by_warp(each) for each in np.broadcast_arrays(*registers)], -2).astype(np.uint32)
        *warps, _, _ = words.shape
        rows = np.moveaxis(words.reshape(*warps, 2, -1, 8, 4), -4, -2)
        data = np.ascontiguousarray(rows).view(np.uint8).reshape(*warps, -1, DEPTH_BYTES)
        dtype = (self.a_dtype, self.b_dtype)[axis]
        return scaled(self.kind, data, dtype, by_warp(scales)[..., _GIVING_LANES[axis]].astype(np.uint32))

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        lanes = machine.active.shape[-1:]
        given = [np.broadcast_to(each, np.broadcast_shapes(np.shape(each), lanes)) for each in inputs]
        product = self._operand(0, given[:4], given[6]) @ self._operand(1, given[4:6], given[7]).swapaxes(-1, -2)
        parts = (product[..., 8 * (at // 2) : 8 * (at // 2) + 8, at % 2 :: 2] for at in range(4))
        return [rounded_sum(part.reshape(*part.shape[:-3], -1) + old) for part, old in zip(parts, outputs)]

    def __str__(self) -> str:
        return f"{self.name}.{self.kind.name}"
