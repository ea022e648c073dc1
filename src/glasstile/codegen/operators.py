"""Each operator and constant of the IR, for each type, as a C expression of exactly that type."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glasstile import ir
from glasstile.codegen.dialect import Dialect
from glasstile.codegen.library import SMALL_FLOATS, TYPES

# How tightly an expression binds. Shifts and bitwise operators share a level, and are bracketed wherever they meet
# another binary operator, since few readers know their order.
CHOICE, LOGICAL, BITWISE, COMPARISON, SUM, PRODUCT, PREFIX, ATOM = range(8)
_INFIX = {
    "add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "div": ("/", PRODUCT),
    "truncdiv": ("/", PRODUCT), "truncmod": ("%", PRODUCT), "udiv": ("/", PRODUCT), "urem": ("%", PRODUCT),
    "and": ("&", BITWISE), "or": ("|", BITWISE), "xor": ("^", BITWISE), "shl": ("<<", BITWISE), "shr": (">>", BITWISE),
    "lt": ("<", COMPARISON), "le": ("<=", COMPARISON), "eq": ("==", COMPARISON), "ne": ("!=", COMPARISON),
}  # fmt: skip
_SUFFIXES = {ir.INT32: "", ir.UINT32: "u", ir.INT64: "LL", ir.UINT64: "ULL"}


class Code(NamedTuple):
    text: str
    binding: int = ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def call(function: str, *arguments: Code) -> Code:
    return Code(f"{function}({', '.join(each.text for each in arguments)})")


def c_cast(value: Code, dtype: ir.DType) -> Code:
    return Code(f"({TYPES[dtype]}){value.within(PREFIX)}", PREFIX)


def infix(operator: str, left: Code, right: Code) -> Code:
    symbol, binding = _INFIX[operator]
    if binding == BITWISE:
        return Code(f"{left.within(PREFIX)} {symbol} {right.within(PREFIX)}", binding)
    return Code(f"{left.within(max(binding, SUM))} {symbol} {right.within(binding + 1)}", binding)


def polynomial(name: str, args: Sequence[Code]) -> Code:
    return _negated(args[0]) if name == "neg" else infix(name, *args)


def _negated(value: Code) -> Code:
    return Code(f"-({value.text})" if value.text[0] == "-" else f"-{value.within(PREFIX)}", PREFIX)


def _from_bits(bits: Code, dtype: ir.DType) -> Code:
    return call(f"{TYPES[dtype]}::from_bits", bits)


def _bits(value: Code) -> Code:
    return Code(f"{value.within(ATOM)}.bits")


def bits_of(value: float, dtype: ir.DType) -> int:
    return int(np.array(value, np.float64).astype(dtype.numpy).view(ir.unsigned(dtype.bits).numpy))


def constant(value: bool | int | float, dtype: ir.DType) -> Code:
    if dtype == ir.BOOL:
        return Code("true" if value else "false")
    if dtype.is_float:
        bits = hex(bits_of(value, dtype))
        if dtype in SMALL_FLOATS:
            return _from_bits(Code(f"{bits} /* {value:g} */"), dtype)
        if not math.isfinite(value):
            return Code(f"gt_bitcast<{TYPES[dtype]}>({bits}{_SUFFIXES[ir.unsigned(dtype.bits)]} /* {value} */)")
        text = (
            f"{np.float32(value)!s}f" if dtype == ir.FLOAT32 else repr(value)
        )  # the fewest digits that read back the same
    elif dtype.bits < 32:
        return c_cast(Code(str(value)), dtype)
    elif value == -(1 << dtype.bits - 1):  # its magnitude is no literal of the type
        return Code(f"{value + 1}{_SUFFIXES[dtype]} - 1", SUM)
    else:
        text = (f"{value:#x}" if dtype.kind == "uint" and value > 0xFFFFF else str(value)) + _SUFFIXES[dtype]  # type: ignore[str-format]
    return Code(text, PREFIX if text[0] == "-" else ATOM)


def bitcast(value: Code, source: ir.DType, target: ir.DType) -> Code:
    if source == target:
        return value
    if source in SMALL_FLOATS:
        return bitcast(_bits(value), ir.unsigned(source.bits), target)
    if target in SMALL_FLOATS:
        return _from_bits(value, target)
    return call(f"gt_bitcast<{TYPES[target]}>", value) if source.is_float or target.is_float else c_cast(value, target)


class Operators:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect

    def apply(self, expr: ir.Op, args: Sequence[Code]) -> Code:
        name, dtype = expr.name, expr.args[-1].dtype
        if name == "cast":
            return self.cast(args[0], dtype, expr.dtype)
        if name == "bitcast":
            return bitcast(args[0], dtype, expr.dtype)
        if name == "select":
            # Choosing between two structs would choose between their addresses, and so take them out of registers.
            condition, a, b = args[0], *(_bits(each) if dtype in SMALL_FLOATS else each for each in args[1:])
            choice = Code(f"{condition.within(COMPARISON)} ? {a.within(LOGICAL)} : {b.within(LOGICAL)}", CHOICE)
            return _from_bits(choice, dtype) if dtype in SMALL_FLOATS else choice
        if dtype.is_float:
            return self._float(name, dtype, args)
        if name in ir.COMPARISONS:
            return infix(name, *args)
        if name in ir.TESTS:
            return constant(name == "isfinite", ir.BOOL)
        if dtype == ir.BOOL and name in ("and", "or", "not"):
            return _logical(expr, args)
        result = self._integer(expr, args)
        return c_cast(result, dtype) if dtype.bits < 32 else result

    def cast(self, value: Code, source: ir.DType, target: ir.DType) -> Code:
        if source == target:
            return value
        if native := self.dialect.conversion(source, target):
            return call(native, value)
        if source in SMALL_FLOATS:
            return self.cast(c_cast(value, ir.FLOAT32), ir.FLOAT32, target)
        if target in SMALL_FLOATS:
            # Only these two reach the integers that `float` does not hold exactly.
            reaches = target in (ir.BFLOAT16, ir.FLOAT8_E8M0)
            twice = source == ir.FLOAT64 or (source.is_integer and source.bits >= 32 and reaches)
            odd = "gt_odd_word" if source.bits == 32 else "gt_odd_float"
            return c_cast(call(odd, value) if twice else self.cast(value, source, ir.FLOAT32), target)
        if source.is_float and target.is_integer:
            if target.bits < 32 and (native := self.dialect.conversion(source, ir.INT32)):
                low, high = (constant(limit, ir.INT32) for limit in ir.finite_range(target))
                return c_cast(call("gt_clamp", call(native, value), low, high), target)
            return call("gt_saturate", value, *(constant(limit, target) for limit in ir.finite_range(target)))
        return c_cast(value, target)

    def _float(self, name: str, dtype: ir.DType, args: Sequence[Code]) -> Code:
        if dtype in SMALL_FLOATS:
            if native := self.dialect.function(name, dtype):
                return call(native, *args)
            # `float` has over twice the digits, so rounding twice is rounding once, for all but fma.
            singles = [c_cast(each, ir.FLOAT32) for each in args]
            result = call("gt_odd_fma", *singles) if name == "fma" else self._float(name, ir.FLOAT32, singles)
            return result if name in ir.COMPARISONS or name in ir.TESTS else c_cast(result, dtype)
        if name == "neg":
            return _negated(args[0])
        if name == "isnan":
            return call("gt_isnan", *args)
        if name in ir.TESTS:
            return infix("eq" if name == "isinf" else "lt", self._float("abs", dtype, args), constant(math.inf, dtype))
        if name in ("floordiv", "truncdiv"):
            return self._float(name.removesuffix("div"), dtype, [infix("div", *args)])
        if name == "floormod":
            return infix("sub", args[0], infix("mul", self._float("floordiv", dtype, args), args[1]))
        if name in ("add", "sub", "mul", "div", *ir.COMPARISONS):
            return infix(name, *args)
        function = self.dialect.function("fmod" if name == "truncmod" else name, dtype)
        assert function is not None
        return call(function, *args)

    def _integer(self, expr: ir.Op, args: Sequence[Code]) -> Code:
        """Print an integer operation. The result has the operands' type, or a 32-bit type if they are narrower."""
        name, dtype = expr.name, expr.dtype
        word, unsigned_word = (dtype if dtype.bits >= 32 else ir.INT32), ir.unsigned(max(dtype.bits, 32))
        if name in ("shl", "shr") and ir.as_int(expr.args[1]) not in range(dtype.bits):
            return call(f"gt_{name}", *args)
        if name in ir.DIVISIONS or name == "fmod":
            return call(f"gt_{name.replace('fmod', 'truncmod')}", *args)
        if name in ("shl", "udiv", "urem") or (name == "mul" and dtype.bits < 32):
            # In C a negative number may not be shifted left, and the product of two `unsigned short` is an `int`.
            left = args[0] if dtype == unsigned_word else c_cast(args[0], ir.unsigned(dtype.bits))
            result = infix(name, c_cast(left, unsigned_word) if dtype.bits < 32 else left, args[1])
            return c_cast(result, dtype) if dtype.kind == "int" and dtype == word else result
        if name in ir.POLYNOMIAL:
            return polynomial(name, args)
        if name in _INFIX:
            return infix(name, *args)
        if name == "not":
            return Code(f"~{args[0].within(PREFIX)}", PREFIX)
        if name in ("popcount", "clz"):
            count = call(f"gt_{name}{'64' * (dtype.bits == 64)}", c_cast(args[0], ir.unsigned(dtype.bits)))
            if name == "clz" and dtype.bits < 32:
                count = infix("sub", count, Code(str(32 - dtype.bits)))
            return count if word == ir.INT32 else c_cast(count, dtype)
        if name == "fma":
            return c_cast(infix("add", infix("mul", c_cast(args[0], unsigned_word), args[1]), args[2]), word)
        if name in ("min", "max", "abs"):
            return args[0] if name == "abs" and dtype.kind != "int" else call(f"gt_{name}", *args)
        doubles = [c_cast(each, ir.FLOAT64) for each in args]
        return self.cast(self._float(name, ir.FLOAT64, doubles), ir.FLOAT64, dtype)


def _logical(expr: ir.Op, args: Sequence[Code]) -> Code:
    if expr.name == "not":
        return Code(f"!{args[0].within(PREFIX)}", PREFIX)
    symbol = "&&" if expr.name == "and" else "||"
    left, right = (
        code.within(LOGICAL if isinstance(operand, ir.Op) and operand.name == expr.name else COMPARISON)
        for operand, code in zip(expr.args, args)
    )
    return Code(f"{left} {symbol} {right}", LOGICAL)
