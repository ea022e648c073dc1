"""The scales of a block-scaled product, and the 4-bit floats that they often scale."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

from glasstile.ir.dtypes import FLOAT8_E4M3, FLOAT8_E8M0, INT32, UINT8, DType
from glasstile.ir.expr import Expr, Load, bitcast, cast, ceildiv, select

if TYPE_CHECKING:
    from glasstile.ir.tile import Region

SCALES_PER_WORD = 4
NVFP4_BLOCK, MX_BLOCK = 16, 32  # the elements along k that share a scale
CHUNK_ROWS, CHUNK_LANES = 128, 32  # a chunk has a word for each of 128 rows: four in each of 32 lanes of tensor memory
CHUNK_COLUMNS = CHUNK_ROWS // CHUNK_LANES
_HALF_IN_E4M3 = 0x30


class ScaleLayout(Enum):
    """Where word `w` of row `r` lies. Only `ROWS` counts words from the start of k; the others from the tile's own."""

    ROWS = "rowmajor"  # [r, w]
    INTERLEAVED = "blockscaled_chunk_kmajor"  # in row-major order, number `w * rows + r % 32 * (rows / 32) + r // 32`
    CHUNKS = "chunks"  # what `tcgen05.cp` reads: [w * chunks + r // 128, r % 32 * 4 + r // 32 % 4]
    TENSOR_MEMORY = "tensor memory"  # what it writes: [r % 32, w * chunks * 4 + r // 32], and again in each 32 lanes


class Scales(NamedTuple):
    """One operand's scales: a byte for each `granularity` elements of a row, four to a word from the low byte up.

    The tile begins at element `start` of k. A `float4` operand has an e4m3 for each element, or an int8 for each two.
    """

    words: Region
    start: Expr
    granularity: int
    layout: ScaleLayout
    float4: bool

    @property
    def dtype(self) -> DType:
        """An e4m3 scale has no sign: its top bit is ignored."""
        return FLOAT8_E4M3 if self.granularity == NVFP4_BLOCK else FLOAT8_E8M0

    @property
    def word_depth(self) -> int:
        """The elements that a word covers."""
        return SCALES_PER_WORD * self.granularity

    def word_count(self, depth: int, alignment: int) -> int:
        """Return the most words of a row that `depth` elements reach, if `start` is a multiple of `alignment`."""
        return ceildiv(self.word_depth - math.gcd(alignment, self.word_depth) + depth, self.word_depth)

    def place(self, rows: int, row: Any, k: Any, start: Any) -> tuple[Any, Any, Any]:
        """Return the row and the column in `words`, and the byte, for element `k` of one of the operand's `rows`.

        The arguments may be expressions or NumPy arrays.
        """
        along = k + (start if self.layout is ScaleLayout.ROWS else start % self.word_depth)
        word, byte = along // self.word_depth, along % self.word_depth // self.granularity
        lane, column, chunks = row % CHUNK_LANES, row // CHUNK_LANES, ceildiv(rows, CHUNK_ROWS)
        match self.layout:
            case ScaleLayout.INTERLEAVED:
                flat, width = word * rows + lane * (rows // CHUNK_LANES) + column, self.words.extents[-1]
                return flat // width, flat % width, byte
            case ScaleLayout.CHUNKS:
                return word * chunks + row // CHUNK_ROWS, lane * CHUNK_COLUMNS + column % CHUNK_COLUMNS, byte
            case ScaleLayout.TENSOR_MEMORY:
                return lane, word * chunks * CHUNK_COLUMNS + column, byte
        return row, word, byte

    def word(self, rows: int, row: Any, k: Any) -> tuple[Expr, Expr]:
        """Return the word of an element's scale, and which byte of it that is."""
        down, across, byte = self.place(rows, row, k, self.start)
        *leading, top, left = self.words.origin
        return Load(self.words.buffer, (*leading, top + down, left + across)), byte

    def shifted_word(self, rows: int, row: Any, k: Any) -> Expr:
        """Return that word, with the scale in its low byte."""
        word, byte = self.word(rows, row, k)
        return word >> cast(byte * 8, word.dtype)


def float4_as_e4m3(bits: Any, choose: Callable[..., Any] = select) -> Any:
    """Return the bits of the e4m3 that equals an e2m1. Both are int32s, of whatever class `choose` selects among."""
    size = bits & 7
    return choose(size < 2, size * _HALF_IN_E4M3, _HALF_IN_E4M3 + size * 4) | (bits & 8) << 4


def e4m3_as_float4(value: Expr) -> Expr:
    """Return, in an int32, the four bits of the e2m1 that equals an e4m3."""
    byte = cast(bitcast(value, UINT8), INT32)
    size = byte & 0x7F
    return select(size > _HALF_IN_E4M3, size - _HALF_IN_E4M3 >> 2, cast(size > 0, INT32)) | byte >> 4 & 8


def float4_in(pair: Expr, position: Expr) -> Expr:
    """Return, as an e4m3, the low half of a byte where `position` is even, and else its high half."""
    bits = float4_as_e4m3(cast(pair, INT32) >> cast(position % 2, INT32) * 4 & 15)
    return bitcast(cast(bits, UINT8), FLOAT8_E4M3)
