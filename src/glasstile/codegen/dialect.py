"""What differs between CUDA C++ and HIP."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from glasstile import ir
from glasstile.codegen.library import TYPES, Library
from glasstile.isa.chips import Chip

ACQUIRING = ("acquire", "acq_rel", "seq_cst")
RELEASING = ("release", "acq_rel", "seq_cst")


class Dialect(ABC):
    """Statements are returned as C text. So are their operands given, with `values` bracketed if need be."""

    thread_index: ClassVar[str]
    block_indices: ClassVar[tuple[str, str, str]]
    vectors: ClassVar[dict[int, str]]  # the type of one access, by its bytes
    whole_stores: ClassVar[dict[int, str]] = {}  # for a tensor of dynamic size, where the compiler would split a store

    def __init__(self, chip: Chip, prelude: str) -> None:
        self.chip = chip
        self.prelude = prelude

    @abstractmethod
    def preamble(self) -> str:
        """What every source begins with."""

    @abstractmethod
    def library(self) -> Library: ...

    @abstractmethod
    def attributes(self, kernel: ir.Kernel) -> str:
        """What stands between `__global__ void` and the kernel's name."""

    @abstractmethod
    def function(self, operator: str, dtype: ir.DType) -> str | None:
        """The function for an operator on floats. For one of the small floats, `None` means to compute in `float`."""

    @abstractmethod
    def conversion(self, source: ir.DType, target: ir.DType) -> str | None:
        """The function for a cast that the chip does better than the portable code."""

    @abstractmethod
    def barrier(self, stmt: ir.Barrier, number: str, count: str, threads: int) -> str: ...

    @abstractmethod
    def atomic(self, stmt: ir.Atomic, dtype: ir.DType, pointer: str, values: Sequence[str], result: str) -> str:
        """The operation on a `dtype` at `pointer`, which the chip has an instruction for. `result` may be empty."""

    def view_type(self, dtype: ir.DType) -> str:
        """The type through which to reach storage that was declared with another."""
        return TYPES[dtype]

    def foreign_type(self, dtype: ir.DType) -> str | None:
        """What the prelude calls one of the small floats, if it has the vendor's type for it."""
        return None
