"""Single instructions, as inline assembly or as a statement of C."""

from __future__ import annotations

from glasstile import ir
from glasstile.codegen.expressions import ExpressionPrinter
from glasstile.codegen.library import SMALL_FLOATS, TYPES
from glasstile.codegen.operators import PREFIX, Code, bitcast, bits_of, c_cast, call
from glasstile.diagnostics import CompileError
from glasstile.diagnostics.line_directives import c_string
from glasstile.isa.extern import Builtin, ExternCall
from glasstile.isa.machine import Asm

_CARRIERS = {"h": ir.UINT16, "r": ir.UINT32, "l": ir.UINT64, "f": ir.FLOAT32, "d": ir.FLOAT64}

Operands = list[tuple[Code, ir.Expr]]


def print_call(out: ExpressionPrinter, stmt: ir.Call) -> None:
    instruction, chip = stmt.instruction, out.dialect.chip
    if not isinstance(instruction, Asm | Builtin) or (instruction.needs and not chip.has(instruction.needs)):
        raise CompileError(
            "unsupported", f"{chip} has no `{instruction}`", out.loc, fix="compile for a chip that has it"
        )
    inputs = _spelt_out(out, stmt.inputs)
    for var in stmt.defines():
        out.line(f"{TYPES[var.dtype]} {out.bind(var)}{{}};")
    outputs = _spelt_out(out, stmt.outputs)
    if isinstance(instruction, Builtin):
        _builtin(out, instruction, outputs, inputs)
    elif chip.vendor == "nvidia":
        _assembly(out, stmt, instruction, outputs, inputs)
    else:
        message = f"`{instruction}` is PTX, which {chip} cannot run"
        raise CompileError(
            "unsupported", message, out.loc, fix="use the language's own operations, or an NVIDIA target"
        )


def _spelt_out(out: ExpressionPrinter, operands: tuple[ir.Expr, ...]) -> Operands:
    return [
        (code, operand)
        for operand in operands
        for code in (out.registers(operand) if isinstance(operand, ir.Registers) else (out.code(operand),))
    ]


def _fits(dtype: ir.DType, carrier: ir.DType) -> bool:
    return dtype == carrier or (dtype.is_integer and carrier.is_integer and dtype.bits == carrier.bits)


def _as_bits(value: Code, source: ir.DType, target: ir.DType) -> Code:
    """The same bits in a type of any width. An integer is extended by its sign, and a bool is 0 or 1."""
    if _fits(source, target):
        return value
    if source.bits == target.bits and ir.BOOL not in (source, target):
        return bitcast(value, source, target)
    if source.is_float:
        value = bitcast(value, source, ir.unsigned(source.bits))
    if target.is_float:
        return bitcast(c_cast(value, ir.unsigned(target.bits)), ir.unsigned(target.bits), target)
    return c_cast(value, target)


def _assembly(out: ExpressionPrinter, stmt: ir.Call, instruction: Asm, outputs: Operands, inputs: Operands) -> None:
    constraints = instruction.constraints
    assert len(constraints) == len(outputs) + len(inputs), f"{instruction} has the wrong number of operands"
    written, read, afterwards = [], [], []
    for constraint, (code, operand) in zip(constraints, outputs):
        dtype, carrier = operand.dtype, _CARRIERS[constraint[-1]]
        if dtype in SMALL_FLOATS and dtype.bits == carrier.bits:
            code = bitcast(code, dtype, carrier)
        elif not _fits(dtype, carrier):
            old = _as_bits(code, dtype, carrier).text if constraint[0] == "+" else None
            register = out.code(out.temporary(carrier, old))
            afterwards.append(f"{code.text} = {_as_bits(register, carrier, dtype).text};")
            code = register
        written.append(f'"{constraint}"({code.text})')
    for constraint, (code, operand) in zip(constraints[len(outputs) :], inputs):
        if constraint in _CARRIERS:
            code = _as_bits(code, operand.dtype, _CARRIERS[constraint])
        elif isinstance(operand, ir.Const) and operand.dtype.is_float:
            code = Code(hex(bits_of(operand.value, operand.dtype)))
        elif operand.dtype.bits < 32:
            code = c_cast(code, ir.INT32)
        read.append(f'"{constraint}"({code.text})')
    sections = [c_string(instruction.text), ", ".join(written), ", ".join(read)]
    by_pointer = any(each.dtype.bits == 64 and instruction.modes(at) for at, each in enumerate(stmt.inputs))
    if instruction.orders or by_pointer or any(effect.buffer.scope is not ir.Scope.LOCAL for effect in stmt.effects()):
        sections.append('"memory"')
    keyword = "asm" if instruction.pure and outputs else "asm volatile"
    out.line(f"{keyword}({' :'.join(f' {each}' if each else '' for each in sections).lstrip()});")
    for text in afterwards:
        out.line(text)


def _builtin(out: ExpressionPrinter, instruction: Builtin, outputs: Operands, inputs: Operands) -> None:
    texts, afterwards = [], []
    foreign_type = out.dialect.foreign_type if isinstance(instruction, ExternCall) else lambda _: None
    for code, operand in outputs:
        if foreign := foreign_type(operand.dtype):
            name = out.names.claim_own("gt_t")
            out.line(f"{foreign} {name};")
            afterwards.append(f"{code.text} = gt_bitcast<{TYPES[operand.dtype]}>({name});")
            code = Code(name)
        texts.append(code.text)
    for code, operand in inputs:
        if isinstance(operand, ir.Address):
            foreign = foreign_type(operand.buffer.dtype)
            code = Code(f"{f'({foreign} *)' if foreign else ''}&{out.element(operand)}", PREFIX)
        elif foreign := foreign_type(operand.dtype):
            code = call(f"gt_bitcast<{foreign}>", code)
        texts.append(code.within(PREFIX))
    text = instruction.template.format(*texts).rstrip()
    for each in (text if text.endswith((";", "}")) else f"{text};", *afterwards):
        out.line(each)
