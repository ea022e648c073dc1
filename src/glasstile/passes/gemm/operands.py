"""A product's A and B, seen alike: as matrices over (m or n, k)."""

from __future__ import annotations

from typing import Any

from glasstile import ir
from glasstile.arith import Facts
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.nvidia.wgmma import DEPTH_BYTES
from glasstile.layout import Swizzled

CORE_ROWS = 8  # ldmatrix and wgmma read blocks of this many rows of 16 bytes


@frozen
class Operand:
    """`k_major` says that k is the region's last dimension."""

    name: str
    region: ir.Region
    k_major: bool

    @staticmethod
    def both(gemm: ir.Gemm, swapped: bool = False) -> tuple[Operand, Operand]:
        """A and B, or B and A: in the order in which the instruction takes them."""
        a, b = Operand("A", gemm.a, not gemm.transpose_a), Operand("B", gemm.b, gemm.transpose_b)
        return (b, a) if swapped else (a, b)

    @property
    def buffer(self) -> ir.Buffer:
        return self.region.buffer

    @property
    def dtype(self) -> ir.DType:
        return self.buffer.dtype

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.region.extents[-2:]
        assert isinstance(rows, int) and isinstance(columns, int)
        return (rows, columns) if self.k_major else (columns, rows)

    def at(self, across: Any, k: Any) -> tuple[ir.Expr, ...]:
        """The buffer's indices of one element."""
        *leading, top, left = self.region.origin
        row, column = (across, k) if self.k_major else (k, across)
        return (*leading, top + row, left + column)

    def has_aligned_runs(self, run_bytes: int, facts: Facts) -> bool:
        """Whether every row of a shared operand starts on, and is stored in, aligned runs of up to 16 bytes."""
        if not isinstance(self.buffer.root.layout, Swizzled | None) or self.buffer.steps[-1] != 1:
            return False
        starts = (facts.alignment(self.region.origin[-1]), *self.buffer.steps[:-1])
        return all(each * self.dtype.bytes % run_bytes == 0 for each in starts)

    def fits_descriptor(self, layout: Swizzled | None, span: int, facts: Facts, least_bytes: int = 2) -> bool:
        """Whether wgmma can read it, `span` of m or n at a time, if its buffer has this layout.

        It transposes only 16-bit elements. `tcgen05` does so down to a `least_bytes` of 1.
        """
        if layout is None or not (self.k_major or least_bytes <= self.dtype.bytes <= 2):
            return False
        top, left = map(facts.alignment, self.region.origin[-2:])
        if self.k_major:  # a step of k stays in one panel, or takes two whole ones
            return top % CORE_ROWS == 0 and left % min(layout.panel_columns, DEPTH_BYTES // self.dtype.bytes) == 0
        return top % CORE_ROWS == 0 and left % layout.panel_columns == 0 and span % layout.panel_columns == 0


def is_whole_fragment(region: ir.Region) -> bool:
    buffer = region.buffer
    return buffer.scope is ir.Scope.FRAGMENT and buffer.base is None and len(buffer.shape) == 2 and region.is_whole
