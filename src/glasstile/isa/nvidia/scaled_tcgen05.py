"""`tcgen05.mma` with block scales, and `tcgen05.cp`, which brings them to tensor memory (PTX ISA, "Block Scaling for
tcgen05.mma").

The word with the scales of row `r` is in column `r // 32` of lane `r % 32`, and again in each other 32 lanes. The
instruction descriptor names the first byte of it to use. One thread's copies and products run in order.
"""

from __future__ import annotations

from typing import Any

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.nvidia import tcgen05, wgmma
from glasstile.isa.nvidia.block_scale import MXFP4, MXFP8, NVFP4, PAIRS, Kind
from glasstile.isa.nvidia.sync import Ordering

CHUNK_BYTES = ir.CHUNK_ROWS * ir.UINT32.bytes
CHUNK_DESCRIPTOR = wgmma.descriptor_bits(16, 0, 128) | tcgen05.DESCRIPTOR_VERSION  # 32 rows of 16 bytes, end to end
_KINDS = {each.name: each for each in (MXFP8, MXFP4, NVFP4)}
_TYPES = {MXFP8: {ir.FLOAT8_E4M3: 0, ir.FLOAT8_E5M2: 1}, MXFP4: {PAIRS: 1}, NVFP4: {PAIRS: 1}}
_BYTE_SHIFTS = (29, 4)  # in the descriptor, for A and for B


@frozen
class ScaledMma(tcgen05.Mma):
    """`(d, a, b, instruction descriptor, keep, A's scales, B's scales)`. The last two are in tensor memory.

    `n` repeats that of the descriptor, which may be a run-time value, for the time model.
    """

    n: int = 0
    name, needs = "tcgen05.mma.block_scale", "scaled_tcgen05"

    @property
    def scaling(self) -> Kind:
        return _KINDS[self.kind]

    @property
    def constraints(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*super().constraints, "r", "r")

    @property
    def text(self) -> str:
        form = f"{tcgen05.cta_group(self.paired)}.kind::{self.kind}.block_scale.block{self.scaling.block}"
        return f"{{ .reg .pred keep; setp.ne.b32 keep, %4, 0; tcgen05.mma.{form} [%0], %1, %2, %3, [%5], [%6], keep; }}"

    def descriptor(self, product: tcgen05.Product, a_byte: Any = 0, b_byte: Any = 0) -> Any:
        """Return the instruction descriptor. The bytes at which the scales start are ints, or uint32 expressions."""
        codes, is_e8m0 = _TYPES[self.scaling], self.scaling.scale_dtype == ir.FLOAT8_E8M0
        types = codes[product.a_dtype] << 7 | codes[product.b_dtype] << 10 | is_e8m0 << 23
        return a_byte << _BYTE_SHIFTS[0] | b_byte << _BYTE_SHIFTS[1] | (types | product.shape_bits)

    def first_bytes(self, bits: int) -> list[int]:
        return [bits >> shift & 3 for shift in _BYTE_SHIFTS]

    def decode(self, bits: int) -> tcgen05.Product | None:
        types = {code: dtype for dtype, code in _TYPES[self.scaling].items()}
        a, b = (types.get(bits >> shift & 7) for shift in (7, 10))
        if a is None or b is None or any(each % self.scaling.scales for each in self.first_bytes(bits)):
            return None
        product = tcgen05.Product.of_shape(bits, a, b)
        is_valid = (
            product.m == tcgen05.LANES * (tcgen05.PAIR if self.paired else 1)
            and 0 < product.n <= tcgen05.MOST_N
            and product.n % tcgen05.n_step(product.m, ir.FLOAT8_E4M3) == 0
            and not (a == PAIRS and (product.transpose_a or product.transpose_b))
        )
        return product if is_valid and self.descriptor(product, *self.first_bytes(bits)) == bits else None


@frozen
class CopyChunk(Ordering):
    """`(address, descriptor)`: copy 32 rows of 16 bytes to four columns, in each 32 lanes. A commit covers it.

    If `paired`, each block's own shared memory is copied to its own tensor memory.
    """

    paired: bool = False
    name, needs = "tcgen05.cp", "scaled_tcgen05"
    constraints = ("r", "l")

    @property
    def text(self) -> str:
        return f"tcgen05.cp.{tcgen05.cta_group(self.paired)}.32x128b.warpx4 [%0], %1;"

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return (ir.Mode.READ,) if position == 1 else ()
