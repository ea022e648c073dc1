"""Which lane holds each element of an `mma.sync` operand (PTX ISA, "Matrix Fragments for mma")."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from glasstile.layout import Layout, slot, thread


class Fragment(NamedTuple):
    """`order` gives, for each register of the operand, which register's worth of the layout's slots it holds."""

    layout: Layout
    order: tuple[int, ...]


@cache
def fragment(rows: int, columns: int, adjacent: int, per_register: int, column_major: bool = False) -> Fragment:
    """Return the layout in which four lanes share a row and take `adjacent` columns each, in blocks of 8 rows.

    The instruction takes the blocks of A down first and then across, which is what `column_major` says.
    """
    down, across = rows // 8, columns // (4 * adjacent)
    dims = [[slot(down), thread(8, step=4)], [slot(across), thread(4, step=1), slot(adjacent)]]
    registers = down * across * adjacent // per_register
    order = [n % down * across + n // down if column_major else n for n in range(registers)]
    return Fragment(Layout((rows, columns), dims), tuple(order))


def fragments(m: int, n: int, k: int, operand_bits: int, accumulator_bits: int) -> tuple[Fragment, Fragment, Fragment]:
    """Return the layouts of A over (m, k), B over (n, k) and the accumulator over (m, n)."""
    packed = max(32 // operand_bits, 1)
    return (
        fragment(m, k, packed, packed, column_major=True),
        fragment(n, k, packed, packed),
        fragment(m, n, 2, max(32 // accumulator_bits, 1)),
    )
