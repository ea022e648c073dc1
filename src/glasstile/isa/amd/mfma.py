"""CDNA's wave-wide product (CDNA 2 and 3 ISA guides, "Matrix Arithmetic Instructions")."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.chips import Chip
from glasstile.isa.extern import Builtin
from glasstile.isa.machine import Array, Immediate, Machine
from glasstile.layout import Layout, slot, thread

WAVE = 64
SIDE = 16
_QUARTERS = WAVE // SIDE  # each run of 16 lanes holds a quarter of k, and a quarter of the result's rows

# By operand type and depth: the built-in function, and the C type and count of the elements of each operand.
_FORMS = {
    (ir.FLOAT16, 16): ("f32_16x16x16f16", "_Float16", 4),
    (ir.BFLOAT16, 16): ("f32_16x16x16bf16_1k", "short", 4),
    (ir.FLOAT32, 4): ("f32_16x16x4f32", "float", 1),
    (ir.INT8, 16): ("i32_16x16x16i8", "int", 1),
    (ir.INT8, 32): ("i32_16x16x32_i8", "long", 1),
}


def _vector(element: str, count: int) -> str:
    return element if count == 1 else f"{element} __attribute__((ext_vector_type({count})))"


@frozen
class Mfma(Builtin, Immediate):
    """`(words of a, words of b) -> accumulators`, updated in place: `d += a @ b.T`, 16 x 16 x `depth`.

    Words are uint32, and the four accumulators float32 or int32. float32 operands keep all their bits.
    """

    dtype: ir.DType
    depth: int
    name, needs = "mfma", "mfma"
    warp_wide = True

    @staticmethod
    def of(dtype: ir.DType, chip: Chip) -> Mfma | None:
        """Return the chip's instruction for an operand type. CDNA 3 replaced the int8 one by one of twice the depth."""
        depth = 4 if dtype == ir.FLOAT32 else 32 if dtype == ir.INT8 and chip.name != "gfx90a" else 16
        return Mfma(dtype, depth) if (dtype, depth) in _FORMS else None

    @property
    def operand(self) -> Layout:
        """The layout of `a` over (m, k), which is also that of `b` over (n, k)."""
        return Layout((SIDE, self.depth), [[thread(SIDE, 1)], [thread(_QUARTERS, SIDE), slot(self.depth // _QUARTERS)]])

    @property
    def result(self) -> Layout:
        return Layout((SIDE, SIDE), [[thread(_QUARTERS, SIDE), slot(SIDE // _QUARTERS)], [thread(SIDE, 1)]])

    @property
    def words(self) -> int:
        return self.operand.slots * self.dtype.bytes // 4

    @property
    def template(self) -> str:  # type: ignore[override]
        function, element, count = _FORMS[self.dtype, self.depth]
        slots, words = self.result.slots, self.words

        def braced(first: int, length: int) -> str:
            return "{{" + ", ".join(f"{{{first + each}}}" for each in range(length)) + "}}"

        a, b = (f"__builtin_bit_cast(mfma_in, mfma_words{braced(first, words)})" for first in (slots, slots + words))
        return (
            f"{{{{ typedef {_vector('unsigned', words)} mfma_words; typedef {_vector(element, count)} mfma_in;"
            f" typedef {_vector('float' if self.dtype.is_float else 'int', slots)} mfma_out;"
            f" mfma_out mfma_sum = {braced(0, slots)};"
            f" mfma_sum = __builtin_amdgcn_mfma_{function}({a}, {b}, mfma_sum, 0, 0, 0);"
            f"{''.join(f' {{{each}}} = mfma_sum[{each}];' for each in range(slots))} }}}}"
        )

    def _matrix(self, words: Sequence[Array], shape: tuple[int, ...]) -> Array:
        """Gather the lanes' registers into `[..., wave, m or n, k]`."""
        stacked = np.stack([np.broadcast_to(each, shape) for each in words], axis=-1).astype(np.uint32, order="C")
        values = stacked.view(self.dtype.numpy).astype(np.float32 if self.dtype.is_float else np.float64)
        by_lane = values.reshape(*shape[:-1], -1, _QUARTERS, SIDE, self.operand.slots)
        return by_lane.swapaxes(-2, -3).reshape(*by_lane.shape[:-3], SIDE, self.depth)

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        shape = machine.active.shape
        machine.converge(np.array([2**WAVE - 1], np.uint64), machine.active)
        with np.errstate(all="ignore"):  # inactive waves hold anything
            a, b = self._matrix(inputs[: self.words], shape), self._matrix(inputs[self.words :], shape)
            product = (a @ b.swapaxes(-1, -2)).reshape(*a.shape[:-2], _QUARTERS, len(outputs), SIDE)
            return [old + product[..., row, :].reshape(shape).astype(old.dtype) for row, old in enumerate(outputs)]

    def __str__(self) -> str:
        return f"mfma.{_FORMS[self.dtype, self.depth][0]}"
