"""The warp-wide product of a 2:4 sparse matrix (PTX ISA, "Matrix fragments for sparse mma").

Lane `4 * g + q` holds, in words of `p` elements each:

    A, the kept half    word r: row `g + 8 * (r % 2)`, columns from `(4 * (r // 2) + q) * p`
    B                   word r: column `g`, rows from `(4 * r + q) * p`
    C                   element r: row `g + 8 * (r // 2)`, column `2 * q + r % 2`
    positions, 8 bits   the 32 bits of row `g + 8 * (q % 2)` that start at bit `32 * (q // 2)`
    positions, wider    bits `16 * q` to `16 * q + 15` of row `g`, then of row `g + 8`; only lanes with `q < 2` count
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.machine import Array, Asm, Immediate, Machine
from glasstile.isa.nvidia.wgmma import PTX_TYPES

ROWS, COLUMNS, WORDS = 16, 8, 4  # of the result, and of each operand in a lane
_WARP, _GROUP_BITS = 32, 4
_TF32_MASK = 0xFFFFE000


@frozen
class SparseMma(Immediate, Asm):
    """`(4 words of A, 4 words of B, 4 elements of C, positions) -> 4 elements of C + A @ B`."""

    a_dtype: ir.DType
    b_dtype: ir.DType
    name, needs = "mma.sp", "mma"
    pure = warp_wide = lane_exchange = True

    @property
    def per_word(self) -> int:
        return 32 // self.a_dtype.bits

    @property
    def depth(self) -> int:
        """The columns of the dense A."""
        return 16 * self.per_word

    @property
    def accumulator(self) -> ir.DType:
        return ir.FLOAT32 if self.a_dtype.is_float else ir.INT32

    @property
    def text(self) -> str:
        total = "f32" if self.a_dtype.is_float else "s32"
        types = f"{total}.{PTX_TYPES[self.a_dtype]}.{PTX_TYPES[self.b_dtype]}.{total}"
        vectors = ("{" + ", ".join(f"%{first + at}" for at in range(WORDS)) + "}" for first in range(0, 16, WORDS))
        return f"mma.sp.sync.aligned.m16n8k{self.depth}.row.col.{types} {', '.join(vectors)}, %16, 0x0;"

    @property
    def constraints(self) -> tuple[str, ...]:
        letter = "f" if self.a_dtype.is_float else "r"
        return (*[f"={letter}"] * WORDS, *"r" * 2 * WORDS, *[letter] * WORDS, "r")

    def _elements(self, words: Array, dtype: ir.DType) -> Array:
        """From `[..., g, q, word]` to `[..., g, word, q, element]`."""
        bits = np.ascontiguousarray(words.swapaxes(-1, -2), np.uint32)[..., None]
        exact = np.float64 if dtype.is_float else np.int64
        return (bits & np.uint32(_TF32_MASK) if dtype.bits == 32 else bits).view(dtype.numpy).astype(exact)

    def _rows_of_positions(self, words: Array) -> Array:
        """From `[..., g, q]` to a uint64 for each row."""
        words = words.astype(np.uint64)
        if self.a_dtype.bits == 8:
            halves = [words[..., lower] | words[..., 2 + lower] << np.uint64(32) for lower in range(2)]
        else:
            parts = (words[..., :2] >> np.uint64(shift) & np.uint64(0xFFFF) for shift in (0, 16))
            halves = [part[..., 0] | part[..., 1] << np.uint64(16) for part in parts]
        return np.concatenate(halves, -1)

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        shape = machine.active.shape
        lanes = [np.broadcast_to(each, shape).reshape(-1, _WARP // 4, 4) for each in inputs]
        a, b, c = (np.stack(lanes[first : first + WORDS], -1) for first in range(0, 3 * WORDS, WORDS))
        words = self._elements(a, self.a_dtype)
        kept = np.concatenate([words[:, :, lower::2].reshape(len(a), ROWS // 2, -1) for lower in range(2)], 1)
        right = self._elements(b, self.b_dtype).reshape(len(b), COLUMNS, self.depth)
        at, positions = np.arange(self.depth // 2), self._rows_of_positions(lanes[-1])[..., None]
        if self.a_dtype.bits == 32:  # one of two is kept, and counts as two halves
            columns = at * 2 + (positions >> (at * _GROUP_BITS + 1).astype(np.uint64) & np.uint64(1)).astype(int)
        else:
            columns = at // 2 * 4 + (positions >> (at * 2).astype(np.uint64) & np.uint64(3)).astype(int)
        chosen = np.take_along_axis(right[:, None], columns[:, :, None], -1)
        product = (kept[:, :, None] * chosen).sum(-1).reshape(len(a), 2, ROWS // 2, 4, 2)
        totals = (c[..., each] + product[:, each // 2, :, :, each % 2] for each in range(WORDS))
        return [total.astype(self.accumulator.numpy).reshape(shape) for total in totals]
