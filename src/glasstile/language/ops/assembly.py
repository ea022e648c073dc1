"""Inline PTX."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

from glasstile import ir
from glasstile.diagnostics import CompileError
from glasstile.isa.nvidia.ptx import Ptx
from glasstile.isa.nvidia.ptx.constraints import CONSTRAINT_BITS, check_operand_numbers, parse_constraints
from glasstile.isa.nvidia.ptx.syntax import OPERAND, normalised
from glasstile.language.ops import kernel
from glasstile.language.ops.warp import check_outside_parallel
from glasstile.language.tracer.buffers import Element
from glasstile.language.tracer.dtypes import as_dtype, holds
from glasstile.language.tracer.tracing import current, emit, error, here, launch
from glasstile.language.tracer.values import Addressable, Value, plain, to_expr, type_of

Model = Callable[..., Any]

# Blocks are launched flat, and passes may reorder them or add threads, so the hardware's registers would mislead.
_LAUNCH_REGISTERS = {
    "tid": kernel.get_thread_binding,
    "ntid": kernel.get_thread_extent,
    "ctaid": kernel.get_block_binding,
    "nctaid": kernel.get_block_extent,
}
_LAUNCH_REGISTER = re.compile(rf"%%({'|'.join(_LAUNCH_REGISTERS)})\.([xyz])\b")
_ADDRESS_LETTERS = {ir.Scope.SHARED: "r", ir.Scope.GLOBAL: "l"}


def natural_letter(dtype: ir.DType) -> str:
    if dtype in (ir.FLOAT32, ir.FLOAT64):
        return "f" if dtype == ir.FLOAT32 else "d"
    return "r" if dtype == ir.BOOL else {8: "h", 16: "h", 32: "r", 64: "l"}[dtype.bits]


def _check_fits(dtype: ir.DType, letter: str, what: str) -> None:
    natural = natural_letter(dtype)
    if CONSTRAINT_BITS[letter] != CONSTRAINT_BITS[natural] or (letter in "fd" and not dtype.is_float):
        held = f"a {CONSTRAINT_BITS[letter]}-bit {'float' if letter in 'fd' else 'register'}"
        message = f'{what} is of type {dtype}, but the constraint "{letter}" is {held}'
        raise error("asm_constraint", message, f'use "{natural}", or another type')


def to_argument(value: Any) -> ir.Expr:
    """A buffer or a slice stands for its address, and an element for its value."""
    is_tile = isinstance(value, Addressable) and not isinstance(value, Value)
    return value.address() if is_tile else to_expr(value)


def _register_input(value: Any, letter: str) -> ir.Expr:
    value, bits = plain(value), CONSTRAINT_BITS[letter]
    if isinstance(value, int | float) and letter in "fd":
        return ir.Const(value, ir.DTYPES[f"float{bits}"])
    if isinstance(value, int):
        for dtype in (ir.DTYPES[f"int{bits}"], ir.unsigned(bits)):
            if holds(dtype, value):
                return ir.Const(value, dtype)
    expr = to_argument(value)
    if isinstance(expr, ir.Address):
        name, scope = expr.buffer.name, expr.buffer.scope
        if scope not in _ADDRESS_LETTERS:
            message = f"`{name}` is in registers, so PTX cannot take its address"
            raise error("asm_constraint", message, "pass its elements, or put it in shared memory")
        if letter != _ADDRESS_LETTERS[scope]:
            message = f'the address of `{name}`, in {scope.value} memory, does not fit the constraint "{letter}"'
            raise error("asm_constraint", message, f'use "{_ADDRESS_LETTERS[scope]}"')
    _check_fits(expr.dtype, letter, f"`{value!r}`")
    return expr


def _immediate(value: Any) -> tuple[ir.Const, str]:
    """A constant, and how PTX spells it."""
    value = plain(value)
    expr = ir.Const(value, ir.FLOAT64) if isinstance(value, float) else to_argument(value)
    if not isinstance(expr, ir.Const):
        message = f"`{value!r}` is known only at run time, but its constraint asks for a constant"
        raise error("asm_constraint", message, f'use "{natural_letter(expr.dtype)}", or a Python number')
    if not expr.dtype.is_float:
        return expr, str(int(expr.value))
    is_single = ir.representable(expr.value, ir.FLOAT32) == expr.value
    return expr, f"0f{struct.pack('>f', expr.value).hex()}" if is_single else f"0d{struct.pack('>d', expr.value).hex()}"


def _escaped_addresses() -> list[ir.Address]:
    """The buffers whose addresses the kernel has turned into numbers so far, which any later operand may hold."""
    found: dict[ir.Buffer, None] = {}
    for stmt in ir.walk(stmt for block in current().block.outwards() for stmt in block.body):
        computes = isinstance(stmt, ir.Call) and stmt.outputs and not stmt.instruction.modes(0)
        if computes or isinstance(stmt, ir.Let | ir.Store):
            found.update((each, None) for expr in ir.expressions(stmt) for each in ir.addressed_buffers(expr))
    return [ir.Address(each, (0,) * len(each.shape)) for each in found if each.scope in _ADDRESS_LETTERS]


class _Statement:
    """An inline assembly statement, rewritten so that each output is only written and each input only read."""

    def __init__(self, text: str, constraints: str, arguments: Sequence[Any]) -> None:
        given = parse_constraints(constraints, allow_ties=True)
        self.outputs = [each for each in given if each[0] in "=+"]
        self.letters: list[str] = []
        self.inputs: list[ir.Expr] = []
        self.text = normalised(text)
        check_operand_numbers(self.text, len(given))
        wanted = [(number, each) for number, each in enumerate(given) if each[0] != "="]
        if len(wanted) != len(arguments):
            message = f'the constraints "{constraints}" take {len(wanted)} inputs, and {len(arguments)} are given'
            raise error("asm_operands", message, "pass one for each constraint that does not start with `=`")
        spellings, moves = {}, ""
        for (number, constraint), argument in zip(wanted, arguments):
            if constraint == "n":
                constant, spellings[number] = _immediate(argument)
                self.add_input(constant, natural_letter(constant.dtype))  # for the model
                continue
            tied = number if constraint[0] == "+" else int(constraint) if constraint.isdigit() else None
            letter = (constraint if tied is None else self.outputs[tied])[-1]
            register = self.add_input(_register_input(argument, letter), letter)
            if tied is not None:
                moves += f"mov.b{CONSTRAINT_BITS[letter]} %{tied}, {register}; "
            spellings[number] = register if tied is None else f"%{tied}"
        self.text = OPERAND.sub(lambda found: spellings.get(int(found[1] or -1), found[0]), self.text)
        self.text = moves + _LAUNCH_REGISTER.sub(self.launch_register, self.text)

    def add_input(self, expr: ir.Expr, letter: str) -> str:
        self.inputs.append(expr)
        self.letters.append(letter)
        return f"%{len(self.outputs) + len(self.inputs) - 1}"

    def launch_register(self, found: re.Match[str]) -> str:
        return self.add_input(to_expr(_LAUNCH_REGISTERS[found[1]]("xyz".index(found[2])), ir.INT32), "r")

    def instruction(self, pure: bool, model: Model | None) -> Ptx:
        constraints = [f"={each[-1]}" for each in self.outputs] + self.letters
        return Ptx(self.text, constraints, pure, model, ordered=not pure)


def check_model(model: Any) -> None:
    if model is not None and not callable(model):
        raise error("type", f"`model` must be a function, not {model!r}")


def _mark_places(constraints: str, dtype: Any, arguments: Sequence[Any]) -> None:
    """Make the operands that are updated in place read what they hold now, however long they have been kept."""
    declared = len(dtype) if isinstance(dtype, tuple | list) else int(dtype is not None)
    for each in arguments[: constraints.count("+")] if declared == constraints.count("=") else ():
        if isinstance(each, Element):
            each.is_place = True


def _results(outputs: list[str], dtype: Any, arguments: Sequence[Any]) -> list[tuple[ir.Var, Element | None]]:
    """A variable for each output, and the element that it goes back into, if `dtype` leaves it out."""
    dtypes = [as_dtype(each) for each in (dtype if isinstance(dtype, tuple | list) else [dtype] * (dtype is not None))]
    in_place = len(dtypes) != len(outputs)
    if in_place and len(dtypes) != sum(each[0] == "=" for each in outputs):
        message = f"the constraints have {len(outputs)} outputs, and `dtype` names {len(dtypes)} types"
        raise error("asm_operands", message, "give one type for one output, and a tuple of them for several")
    declared, updated, results = iter(dtypes), iter(arguments), []
    for number, constraint in enumerate(outputs):
        home = next(updated) if in_place and constraint[0] == "+" else None
        if home is not None and not isinstance(home, Element):
            message = f'`{home!r}` cannot be assigned to, so "{constraint}" cannot update it in place'
            raise error("asm_operands", message, "give its type in `dtype` and use the result, or pass a `T.alloc_var`")
        result = ir.Var("asm", next(declared) if home is None else type_of(home))
        _check_fits(result.dtype, constraint[-1], f"output {number}")
        results.append((result, home))
    return results


def inline_asm(
    text: str, constraints: str, *inputs: Any, dtype: Any = None, pure: bool = False, model: Model | None = None
) -> Any:
    """PTX, executed by each thread or `T.Parallel` iteration that gets here. docs/inline-ptx.md has the rules.

    The operands `$0`, `$1`, ... follow `constraints`, outputs first. It gives a value of `dtype`, or a tuple of them.
    """
    launch()
    if not isinstance(text, str) or not isinstance(constraints, str):
        raise error("type", "the text and the constraints must be strings", 'as in `T.inline_asm("...;", "=r,r", x)`')
    check_model(model)
    stand_in = model and (lambda *operands: model(*operands[: len(inputs)]))
    _mark_places(constraints, dtype, inputs)
    try:
        statement = _Statement(text, constraints, inputs)
        results = _results(statement.outputs, dtype, inputs)
        pure = bool(pure and results)
        if statement.instruction(pure, stand_in).modes(0):
            for address in _escaped_addresses():  # so that passes see which buffers it may touch
                statement.add_input(address, _ADDRESS_LETTERS[address.buffer.scope])
        instruction = statement.instruction(pure, stand_in)
    except CompileError as problem:
        raise problem.at(here()) from None
    if instruction.warp_wide:
        check_outside_parallel()
    emit(ir.Call(instruction, tuple(statement.inputs), tuple(var for var, _ in results)))
    for var, home in results:
        if home is not None:
            home.store(Value(var))
    values = tuple(Value(var) for var, home in results if home is None)
    return values if isinstance(dtype, tuple | list) else values[0] if values else None
