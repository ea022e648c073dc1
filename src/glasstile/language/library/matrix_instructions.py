"""TVM's spellings of `mma.sync` and `ldmatrix`, from which programs build their own emitters."""

from __future__ import annotations

import math
import re
from typing import Any

from glasstile import ir
from glasstile.language.ops.assembly import inline_asm
from glasstile.language.ops.memory import access_ptr, reshape
from glasstile.language.tracer.buffers import Element, Handle
from glasstile.language.tracer.tracing import error
from glasstile.language.tracer.values import Value, to_address, to_index, to_int
from glasstile.language.tracer.vectors import regrouped

_LANES = 32
# From each name that TVM or this language has for an operand's type to PTX's name and the bits.
_TYPES = {
    name: (names[0], bits)
    for bits, *names in (
        *((16, "f16", "fp16", "float16"), (16, "bf16", "bfloat16"), (32, "f32", "fp32", "float32"), (32, "tf32")),
        *((8, "e4m3", "float8_e4m3", "float8_e4m3fn"), (8, "e5m2", "float8_e5m2"), (64, "f64", "fp64", "float64")),
        *((8, "s8", "int8"), (8, "u8", "uint8"), (32, "s32", "int32")),
    )
    for name in names
}


def _elements(array: Any, first: Any, size_bits: int) -> list[Element]:
    """Return the elements in so many bits of a thread's array, from a row-major offset on."""
    start = to_address(array)
    buffer = start.buffer
    if buffer.scope is not ir.Scope.LOCAL or size_bits % buffer.dtype.bits:
        raise error("type", f"the registers of a matrix instruction are a `T.alloc_local`, and `{buffer.name}` is none")
    offset = sum(index * step for index, step in zip(start.indices, buffer.steps)) + to_index(first, "an offset")
    flat = buffer if len(buffer.shape) == 1 else reshape(Handle(buffer, named=True), math.prod(buffer.dims)).buffer
    return [Element(flat, (offset + at,)) for at in range(size_bits // buffer.dtype.bits)]


def _store(places: list[Element], words: Any) -> None:
    for place, value in zip(places, regrouped(words, places[0].buffer.dtype)):
        place.store(value)


def _type(name: Any, is_operand: bool) -> tuple[str, int]:
    if str(name) not in _TYPES:
        raise error("dtype", f"`T.ptx_mma` has no type {name!r}", f"use one of {', '.join(_TYPES)}")
    return _TYPES["tf32" if is_operand and _TYPES[str(name)][0] == "f32" else str(name)]


def ptx_mma(
    dtype: Any,
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: Any,
    B_dtype: Any,
    C_dtype: Any,
    multiplicand_a: Any,
    a_index: Any,
    multiplicand_b: Any,
    b_index: Any,
    accumulator: Any,
    c_index: Any,
    saturate: Any = False,
) -> None:
    """One `mma.sync` of a shape such as "m16n8k16". Each operand is in a local array, in the order of its registers."""
    if not (found := re.fullmatch(r"m(\d+)n(\d+)k(\d+)", str(shape))) or (A_layout, B_layout) != ("row", "col"):
        raise error("value", f'`T.ptx_mma` takes a shape such as "m16n8k16", "row" and "col", not {shape!r}')
    m, n, k = map(int, found.groups())
    (a, a_bits), (b, b_bits), (c, c_bits) = _type(A_dtype, True), _type(B_dtype, True), _type(C_dtype, False)
    word, letter = (ir.FLOAT64, "d") if c == "f64" else (ir.UINT32, "r")
    sizes = [bits // _LANES for bits in (m * k * a_bits, k * n * b_bits, m * n * c_bits)]
    if any(not each or each % word.bits for each in sizes):
        raise error("value", f"there is no `mma.sync` of {shape} for {a}, {b} and {c}")
    operands = list(map(_elements, (multiplicand_a, multiplicand_b, accumulator), (a_index, b_index, c_index), sizes))
    inputs, counts = [x for each in operands for x in regrouped(each, word)], [each // word.bits for each in sizes]
    numbers = iter(range(counts[2] + len(inputs)))
    groups = ("{" + ", ".join(f"${next(numbers)}" for _ in range(count)) + "}" for count in (counts[2], *counts))
    text = f"mma.sync.aligned.{shape}.row.col{'.satfinite' * bool(saturate)}.{c}.{a}.{b}.{c} {', '.join(groups)};"
    constraints = ",".join([f"={letter}"] * counts[2] + [letter] * len(inputs))
    _store(operands[2], inline_asm(text, constraints, *inputs, dtype=(word,) * counts[2]))


def ptx_ldmatrix(*args: Any) -> None:
    """`(trans, num, shared, local)` loads `num` 8 x 8 matrices of 16 bits. Each lane gives the address of one row.

    Older programs write `(dtype, trans, num, ".b16", local, local_offset, shared, shared_offset)`.
    """
    if len(args) not in (4, 8):
        raise error("type", "`T.ptx_ldmatrix` takes `trans`, the number of matrices, a shared address and a local one")
    trans, num, _, local, first, shared, skipped = (
        args[1:] if len(args) == 8 else (*args[:2], "", args[3], 0, args[2], 0)
    )
    row, count = access_ptr(shared, offset=skipped), to_int(num, "the number of matrices")
    source = row.address().buffer
    if count not in (1, 2, 4) or source.scope is not ir.Scope.SHARED or (trans and source.dtype.bits != 16):
        raise error("value", "`ldmatrix` loads 1, 2 or 4 matrices from shared memory, and transposes 16-bit ones only")
    outputs = ", ".join(f"${at}" for at in range(count))
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * bool(trans)}.shared.b16 {{{outputs}}}, [${count}];"
    words: tuple[Value, ...] = inline_asm(text, "=r," * count + "r", row, dtype=(ir.UINT32,) * count)
    _store(_elements(local, first, count * ir.UINT32.bits), words)
