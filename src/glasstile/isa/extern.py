"""Instructions that are printed as C: a compiler's built-in functions, and the user's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.diagnostics import CompileError
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.machine import Array, Immediate, Machine


class Builtin(ir.Instruction):
    """An instruction that is printed as a C statement.

    `template` is for `str.format`: `{0}`, `{1}`, ... are the operands, outputs first, with `ir.Registers` spelt out.
    """

    template: str
    needs: str | None = None  # the chip feature without which it is a located error


def run_model(
    model: Callable[..., Any], machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]
) -> list[Array]:
    """Call the user's NumPy stand-in for code that the simulator cannot run. It sees arrays of shape `[..., lane]`."""
    shape = machine.active.shape
    with np.errstate(all="ignore"):  # inactive lanes hold anything
        returned = model(*(np.broadcast_to(each, shape).copy() for each in inputs))
        if not outputs:
            return []
        results = list(returned) if isinstance(returned, tuple | list) else [] if returned is None else [returned]
        if len(results) != len(outputs):
            message = f"the model returned {len(results)} results where {len(outputs)} are declared"
            raise CompileError("model", message, fix="return one array for each result, as a tuple if several")
        try:
            return [np.broadcast_to(np.asarray(new).astype(old.dtype), shape) for new, old in zip(results, outputs)]
        except (TypeError, ValueError) as error:
            message = f"the model's results are not arrays of its inputs' shape {shape}"
            raise CompileError("model", message, notes=[str(error)], fix="compute them element by element") from None


@frozen
class ExternCall(Builtin, Immediate):
    """`(arguments) -> [result]`: a call of a C function from the kernel's prelude or the vendor's library."""

    function: str
    arity: int
    returns: bool
    pure: bool = False
    model: Callable[..., Any] | None = None
    name = "call_extern"

    @property
    def template(self) -> str:  # type: ignore[override]
        arguments = ", ".join(f"{{{position + self.returns}}}" for position in range(self.arity))
        return f"{'{0} = ' * self.returns}{self.function}({arguments});"

    @property
    def orders(self) -> bool:  # type: ignore[override]
        return not self.pure

    @property
    def synchronizes(self) -> bool:  # type: ignore[override]
        """The function's body is not seen, and may hold a `__syncthreads()`."""
        return not self.pure

    @property
    def memory_fence(self) -> bool:  # type: ignore[override]
        return self.function.startswith("__threadfence")

    @property
    def signals(self) -> bool:  # type: ignore[override]
        return self.memory_fence

    @property
    def inexact(self) -> bool:  # type: ignore[override]
        return self.model is not None

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return (ir.Mode.READ,) if self.pure else (ir.Mode.READ, ir.Mode.WRITE)

    def check_executable(self) -> None:
        if self.model is None:
            raise CompileError(
                "needs_model",
                f"the simulator cannot run the C function `{self.function}`, and needs a model of it",
                fix="pass `model=`, a NumPy function of the arguments, or compile for a GPU",
            )

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        self.check_executable()
        assert self.model is not None
        return run_model(self.model, machine, inputs, outputs)

    def __str__(self) -> str:
        return f"{'call_pure_extern' if self.pure else self.name}[{self.function}]"
