"""What an instruction's NumPy meaning may ask of the simulator.

Values are arrays that broadcast to `[..., lane]`. The last axis runs over consecutive threads and covers whole warps,
and leading axes are the iterations of independent loops that run at once. A value that is the same for all may be a
scalar or have axes of length 1.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from glasstile import ir
from glasstile.diagnostics import CompileError

Array = NDArray[Any]


def compare_and_swap(old: Array, expected: Array, new: Array) -> Array:
    return np.where(old == expected, new, old)


def exchange(old: Array, new: Array) -> Array:
    """Return the new value, as an atomic exchange or store does."""
    return new


class Machine(Protocol):
    """The lanes that execute one instruction. `space` is `"shared"` or `"global"`, and addresses are in bytes.

    The memory methods check bounds, alignment to the access size, and races, and touch only the lanes in `mask`.
    """

    @property
    def warp_size(self) -> int: ...

    @property
    def threads(self) -> NDArray[np.int32]:
        """Each lane's thread index in its block."""

    @property
    def active(self) -> NDArray[np.bool_]:
        """The lanes that execute the instruction. It has the full shape `[..., lane]`."""

    def load(self, space: str, address: Array, size_bytes: int, mask: Array) -> NDArray[np.uint8]:
        """Return the loaded bytes, as `[..., lane, size_bytes]`."""

    def store(self, space: str, address: Array, data: NDArray[np.uint8], mask: Array) -> None:
        """Store `data`, which is `[..., lane, size_bytes]`."""

    def atomic(
        self,
        space: str,
        address: Array,
        dtype: np.dtype[Any],
        update: Callable[..., Array] | None,
        *operands: Array,
        mask: Array,
        order: str = "relaxed",
    ) -> Array:
        """Replace each value by `update(old, *operands)`, one lane after another, and give the old values.

        Without `update` it is an atomic load. With `exchange`, the old values need not have been written.
        """

    def converge(self, members: Array, mask: Array, orders_memory: bool = False) -> None:
        """Make each lane in `mask` wait for the lanes of its warp in the bit mask `members`.

        A missing one is a fault.
        """

    def undefined(self, stand_in: Array, what: str) -> Array:
        """Return bits for a result that the hardware leaves open.

        To use them is a fault, which names `what` made them.
        """

    def fault(self, kind: str, message: str, fix: str = "") -> NoReturn:
        """Raise a `KernelFault` at the current statement."""


class Immediate(ir.Instruction):
    """An instruction that completes at once, so that its whole meaning is one function.

    The simulator gives the others, which block or stay in flight, their timing, and takes only data movement from here.
    """

    @abstractmethod
    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        """Return the new outputs, one array per operand, with each `ir.Registers` spelt out.

        `outputs` holds their old values, which are zeros of the right type for a new variable. Results match them.
        """

    def check_executable(self) -> None:
        """Raise a `CompileError` if `execute` cannot work. Only the simulator asks, before it runs anything."""


def check_executable(program: ir.Program) -> None:
    """Refuse a program that the simulator could not run to its end, whether or not a call would get that far."""
    for stmt in ir.walk(stmt for kernel in program.kernels for stmt in kernel.body):
        if isinstance(stmt, ir.Call) and isinstance(stmt.instruction, Immediate):
            try:
                stmt.instruction.check_executable()
            except CompileError as error:
                raise error.at(stmt.loc) from None


class Asm(ir.Instruction):
    """An instruction that is printed as inline assembly.

    Operands are `%0`, `%1`, ... in `text`, outputs first, with each `ir.Registers` spelt out; `%%` is a percent sign.
    `constraints` has one entry for each: `h r l f d` or `n`, after `=` or `+` for an output.
    """

    needs: str | None = None  # the chip feature without which it is a located error

    if TYPE_CHECKING:  # read-only, so that a subclass may give a constant, a field or a property

        @property
        def text(self) -> str: ...

        @property
        def constraints(self) -> tuple[str, ...]: ...

    def __str__(self) -> str:
        return self.name
