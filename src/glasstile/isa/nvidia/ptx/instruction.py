"""The IR instruction that holds PTX text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.diagnostics import CompileError
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.extern import run_model
from glasstile.isa.machine import Array, Asm, Immediate, Machine
from glasstile.isa.nvidia.ptx import interpreter
from glasstile.isa.nvidia.ptx.constraints import CONSTRAINT_BITS, check_operand_numbers, parse_constraints
from glasstile.isa.nvidia.ptx.form import SINCE_HOPPER
from glasstile.isa.nvidia.ptx.syntax import OUTERMOST, normalised, parse
from glasstile.isa.nvidia.ptx.table import forms_of
from glasstile.isa.nvidia.ptx.traits import traits_of

# Each feature here comes with all those before it.
_FEATURES = (None, "fp8", "stmatrix", "vector_atomics", SINCE_HOPPER, "wgmma")
# What can be told of an instruction that the table lacks.
_NEEDS_BY_PREFIX = {"wgmma": "wgmma", "cp.async.bulk": SINCE_HOPPER, "barrier.cluster": SINCE_HOPPER}


def _needs(opcode: str) -> str | None:
    if forms := forms_of(opcode):
        return forms[0].needs
    return next((feature for prefix, feature in _NEEDS_BY_PREFIX.items() if opcode.startswith(prefix)), None)


def _to_bits(value: Any, letter: str) -> Array:
    value, held = np.atleast_1d(value), f"u{CONSTRAINT_BITS[letter] // 8}"
    return (value if value.dtype.kind in "biu" else value.view(f"u{value.itemsize}")).astype(held, copy=False)


def _from_bits(bits: Array, dtype: np.dtype[Any]) -> Array:
    return bits != 0 if dtype.kind == "b" else bits.astype(f"u{dtype.itemsize}", copy=False).view(dtype)


@frozen
class Ptx(Asm, Immediate):
    """Any PTX. Operands are `$0` or `%0`, and travel as bits; `constraints` are LLVM's, as a string or a sequence.

    pure     Heeded unless the text is seen to touch memory or other lanes.
    model    What the simulator calls, with the inputs, if it cannot execute the text.
    ordered  No memory access may be moved across it, whatever the text does.
    """

    text: str
    constraints: tuple[str, ...]
    pure: bool
    orders: bool
    model: Callable[..., Any] | None
    name = "ptx"

    def __init__(
        self,
        text: str,
        constraints: str | Sequence[str] = (),
        pure: bool = False,
        model: Callable[..., Any] | None = None,
        ordered: bool = False,
    ) -> None:
        text, constraints = normalised(text), parse_constraints(constraints)
        snippet = parse(text)
        if any(name.scope == OUTERMOST for name in (*snippet.declared, *snippet.labels)):
            text = f"{{ {text} }}"  # so that it can be emitted more than once
        check_operand_numbers(text, len(constraints))

        traits = traits_of(text, pure, ordered)
        traits = traits._replace(inexact=traits.inexact or model is not None)
        self.__dict__.update(traits._asdict(), text=text, constraints=constraints, model=model)
        self.__dict__["needs"] = _needs(self.demanding)

    @property
    def demanding(self) -> str:
        """The opcode that asks most of the chip."""
        opcodes = (each.opcode for each in parse(self.text).statements)
        return max(opcodes, key=lambda each: _FEATURES.index(_needs(each)), default="")

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return self.__dict__["memory_modes"]

    @cached_property
    def _steps(self) -> tuple[Any, ...] | None:
        """`None` where the model stands in."""
        try:
            return interpreter.bind(self.text, self.constraints)
        except CompileError:
            if self.model is None:
                raise
            return None

    def check_executable(self) -> None:
        _ = self._steps

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        if self._steps is None:
            assert self.model is not None
            return run_model(self.model, machine, inputs, outputs)
        operands = enumerate(zip((*outputs, *inputs), self.constraints, strict=True))
        registers = {f"%{n}": _to_bits(value, each[-1]) for n, (value, each) in operands if each[0] != "="}
        interpreter.run(self._steps, machine, registers)
        for name in {f"%{n}" for n in range(len(outputs))} - registers.keys():
            registers[name] = interpreter.unwritten(machine, np.dtype(np.uint64))
        return [_from_bits(registers[f"%{n}"], old.dtype) for n, old in enumerate(outputs)]

    def __str__(self) -> str:
        flags = ".pure" * self.pure + ".ordered" * self.orders
        return f'ptx{flags}["{self.text}" : {",".join(self.constraints)}]'
