"""The warp-wide product and the matrix moves that feed it, as the compiler emits them. `ptx` gives their meaning."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import count as count_from

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.nvidia.ptx import Ptx
from glasstile.isa.nvidia.ptx.fragments import Fragment, fragments
from glasstile.isa.nvidia.wgmma import DEPTH_BYTES, PTX_TYPES
from glasstile.layout import Layout

_OPERAND_TYPES = {**PTX_TYPES, ir.FLOAT64: "f64"}
_ACCUMULATORS = {ir.FLOAT32: ("f32", "f"), ir.FLOAT16: ("f16", "r"), ir.INT32: ("s32", "r"), ir.FLOAT64: ("f64", "d")}


def _vector(numbers: Iterator[int], length: int) -> str:
    return "{" + ", ".join(f"%{next(numbers)}" for _ in range(length)) + "}"


@frozen
class Mma:
    """`c += a @ b.T` in one warp: 16 x 8 x 32 bytes, or 8 x 8 x 4 for float64. float32 operands are read as TF32.

    The layouts `a`, `b` and `c` are over (m, k), (n, k) and (m, n). `a_order`, `b_order` and `c_order` give, for each
    operand of `instruction`, which word of the layout's slots it is; a word is 32 bits, or 64 for float64.
    `c_dtype` is float32, int32 or float64 by default, and may be float16 for float16 operands.
    `half_depth` takes 16 bytes of k, for 16-bit floats and 8-bit integers.
    """

    a_dtype: ir.DType
    b_dtype: ir.DType
    c_dtype: ir.DType | None = None
    half_depth: bool = False
    n = 8

    @property
    def m(self) -> int:
        return 8 if self.a_dtype == ir.FLOAT64 else 16

    @property
    def k(self) -> int:
        return DEPTH_BYTES // self.a_dtype.bytes // (2 if self.half_depth else 1)

    @property
    def accumulator_dtype(self) -> ir.DType:
        natural = ir.INT32 if self.a_dtype.is_integer else ir.FLOAT64 if self.a_dtype == ir.FLOAT64 else ir.FLOAT32
        return self.c_dtype or natural

    @property
    def _fragments(self) -> tuple[Fragment, Fragment, Fragment]:
        return fragments(self.m, self.n, self.k, self.a_dtype.bits, self.accumulator_dtype.bits)

    @property
    def a(self) -> Layout:
        return self._fragments[0].layout

    @property
    def b(self) -> Layout:
        return self._fragments[1].layout

    @property
    def c(self) -> Layout:
        return self._fragments[2].layout

    @property
    def a_order(self) -> tuple[int, ...]:
        return self._fragments[0].order

    @property
    def b_order(self) -> tuple[int, ...]:
        return self._fragments[1].order

    @property
    def c_order(self) -> tuple[int, ...]:
        return self._fragments[2].order

    @property
    def instruction(self) -> Ptx:
        """`(words of a, words of b) -> accumulators`, updated in place."""
        accumulator, letter = _ACCUMULATORS[self.accumulator_dtype]
        types = f"{accumulator}.{_OPERAND_TYPES[self.a_dtype]}.{_OPERAND_TYPES[self.b_dtype]}.{accumulator}"
        numbers = count_from()
        c, a, b = (_vector(numbers, len(order)) for order in (self.c_order, self.a_order, self.b_order))
        word = "d" if self.a_dtype == ir.FLOAT64 else "r"
        return Ptx(
            f"mma.sync.aligned.m{self.m}n{self.n}k{self.k}.row.col.{types} {c}, {a}, {b}, {c};",
            (f"+{letter}",) * len(self.c_order) + (word,) * (len(self.a_order) + len(self.b_order)),
        )


def _matrix_move(name: str, count: int, transposed: bool) -> str:
    return f"{name}.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"


@cache
def load_matrices(count: int, transposed: bool = False) -> Ptx:
    """`(address) -> words`: 1, 2 or 4 matrices of 8 x 8 halves. Lane `8 * i + r` points at row `r` of matrix `i`.

    Word `i` of lane `t` is elements `2 * (t % 4)` and the next in row `t // 4` of matrix `i`, or of its transpose.
    """
    text = f"{_matrix_move('ldmatrix', count, transposed)} {_vector(count_from(), count)}, [%{count}];"
    return Ptx(text, ("=r",) * count + ("r",))


@cache
def store_matrices(count: int, transposed: bool = False) -> Ptx:
    """`(address, words)`: the inverse of `load_matrices`."""
    text = f"{_matrix_move('stmatrix', count, transposed)} [%0], {_vector(count_from(1), count)};"
    return Ptx(text, ("r",) * (count + 1))
