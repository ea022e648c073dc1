"""Where the elements of a shared or global buffer lie. These are the `ir.MemoryLayout`s."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from glasstile import ir
from glasstile.diagnostics.frozen import frozen

CHUNK_BYTES = 16  # what a swizzle moves as one piece
BANK_BYTES = 4
LINE_BYTES = 128  # one pass over all banks


def swizzle_address(address: Any, swizzle_bytes: int) -> Any:
    """Return a shared address as TMA and wgmma swizzle it: its chunk's index XORed with the low bits of its line's."""
    chunks = max(swizzle_bytes // CHUNK_BYTES, 1)
    return address ^ (address // LINE_BYTES % chunks * CHUNK_BYTES)


@frozen
class Swizzled:
    """The last dimension is cut into panels `width_bytes` wide, each stored with all its rows, and swizzled.

    In storage order the dimensions are `(*leading, panel, row, column)`. A panel is a TMA box and a wgmma operand in
    the swizzle mode of that width, and any 8 rows of one chunk lie in different banks. Width 16 has no XOR. The buffer
    starts at a multiple of `alignment_bytes`.
    """

    shape: tuple[int, ...]
    item_bytes: int
    width_bytes: int

    def __post_init__(self) -> None:
        assert self.width_bytes in (16, 32, 64, 128) and self.fits(self.shape, self.item_bytes, self.width_bytes), self

    @staticmethod
    def fits(shape: Sequence[int], item_bytes: int, width_bytes: int) -> bool:
        return len(shape) >= 2 and shape[-2] % 8 == 0 and shape[-1] * item_bytes % width_bytes == 0

    @staticmethod
    def widest(shape: Sequence[int], item_bytes: int, most_bytes: int = LINE_BYTES) -> Swizzled | None:
        widths = (each for each in (128, 64, 32, 16) if each <= most_bytes and Swizzled.fits(shape, item_bytes, each))
        return next((Swizzled(tuple(shape), item_bytes, width) for width in widths), None)

    def __repr__(self) -> str:
        return f"swizzled({self.width_bytes} bytes)"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def alignment_bytes(self) -> int:
        return 8 * self.width_bytes

    @property
    def panel_columns(self) -> int:
        return self.width_bytes // self.item_bytes

    def _row_start(self, indices: Sequence[Any]) -> Any:
        *leading, row, column = indices
        outer = sum(index * step for index, step in zip(leading, ir.row_major(self.shape)))
        return outer + (column // self.panel_columns * self.shape[-2] + row) * self.panel_columns

    def plain_offset(self, indices: Sequence[Any]) -> Any:
        """Return the offset before the XOR, which is what descriptors hold: the hardware applies the XOR itself."""
        return self._row_start(indices) + indices[-1] % self.panel_columns

    def offset(self, indices: Sequence[Any]) -> Any:
        row, column = indices[-2:]
        chunk, chunks = CHUNK_BYTES // self.item_bytes, self.width_bytes // CHUNK_BYTES
        line = row // (LINE_BYTES // self.width_bytes)
        return self._row_start(indices) + (column // chunk % chunks ^ line % chunks) * chunk + column % chunk


@frozen
class Mapped:
    """A layout given as a formula: `formula` is the offset of the element at `indices`."""

    indices: tuple[ir.Var, ...]
    formula: ir.Expr
    size: int

    def __repr__(self) -> str:
        return f"mapped({', '.join(var.name for var in self.indices)} -> {self.formula}, size={self.size})"

    def offset(self, indices: Sequence[Any]) -> Any:
        if any(isinstance(index, ir.Expr) for index in indices):
            values = {var: ir.cast(ir.as_expr(index), var.dtype) for var, index in zip(self.indices, indices)}
            return ir.substitute(self.formula, values)
        return ir.evaluate(self.formula, dict(zip(self.indices, indices)))
